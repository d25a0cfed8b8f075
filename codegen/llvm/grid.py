"""Prints grid kernels as LLVM IR for a GPU, given how it spells a few things.

All pointers are generic inside a kernel. LLVM works out where each points: for NVPTX as it selects
instructions, and for AMDGPU only in its optimiser.
"""

from __future__ import annotations

from codegen.ir.grid import WIDEST_ACCESS
from codegen.ir.nodes import Function, KernelModule, Value
from codegen.ir.types import Type
from codegen.llvm import spelling
from codegen.llvm.emitter import FunctionEmitter
from codegen.llvm.grid_target import LlvmTarget


def _instructions(intrinsic: str) -> list[str]:
    return [line.strip() for line in intrinsic.splitlines() if line.strip()]


def _filled(text: str, **words: object) -> str:
    """The text with each `{name}` replaced. Other braces stay, since LLVM writes structures with them."""
    for name, word in words.items():
        text = text.replace(f"{{{name}}}", str(word))
    return text


class _GridEmitter(FunctionEmitter):
    """Prints a grid kernel, or a function that one calls, in a device's own `words`."""

    def __init__(self, module: KernelModule, function: Function, words: LlvmTarget) -> None:
        super().__init__(module.target)
        self.words = words
        self.shared_name = f"@{function.name}.shared"

    def _generic(self, pointer: str, space: int) -> str:
        return self.define(f"addrspacecast ptr addrspace({space}) {pointer} to ptr") if space else pointer

    def _alignment(self, type: Type) -> int:
        return type.element_bytes * type.lanes

    def _leaf(self, value: Value) -> str:
        name = super()._leaf(value)
        if value.op == "address" and (space := self.words.global_space):
            return f"addrspacecast (ptr addrspace({space}) {name} to ptr)"
        return name

    def kernel(self, function: Function) -> str:
        assert function.body is not None
        words = self.words
        for number, parameter in enumerate(function.parameters):
            self.names[parameter] = self._generic(f"%p{number}", words.global_space)
        for local in function.locals:
            type, count = local.attribute
            place = f"align {WIDEST_ACCESS}, addrspace({words.private_space})"
            array = self.define(f"alloca [{count * type.element_bytes} x i8], {place}")
            self.names[local] = self._generic(array, words.private_space)
        self.block(function.body)
        pointers = [f"ptr addrspace({words.global_space}) %p{n}" for n in range(len(function.parameters))]
        attributes = _filled(words.attributes, group_size=function.group_size)
        if function.resident_groups > 1 and self.target.architecture == "nvptx64":
            attributes += f' "nvvm.minctasm"="{function.resident_groups}"'
        alignment = max(function.shared_alignment, WIDEST_ACCESS)
        shared = f"[{max(function.shared_bytes, 1)} x i8] undef, align {alignment}"
        header = (
            f"{self.shared_name} = internal addrspace({words.shared_space}) global {shared}\n"
            f"define {words.calling_convention} void @{function.name}({', '.join(pointers)}) "
            f'convergent nounwind "no-builtins" {attributes} {{\nentry:'
        )
        return "\n  ".join([header, *self.lines, "ret void"]) + "\n}"

    def _intrinsic(self, intrinsic: str, **operands: str) -> str:
        result = ""
        for text in _instructions(intrinsic):
            result = self.define(_filled(text, previous=result, **operands))
        return result

    def emit_regular(self, value: Value) -> str:
        if value.op in ("item_id", "group_id"):
            return self._intrinsic(getattr(self.words, value.op))
        if value.op == "shared_memory":
            return self._generic(self.shared_name, self.words.shared_space)
        if value.op == "barrier":
            self.lines += _instructions(self.words.barrier)
            return ""
        if value.op == "subgroup_shuffle":
            word, lane = map(self.name, value.operands)
            return self._intrinsic(self.words.subgroup_shuffle, value=word, lane=lane)
        return super().emit_regular(value)


def emit_grid_llvm(module: KernelModule, words: LlvmTarget) -> str:
    parts = [f'target triple = "{module.target.triple}"', words.declarations]
    for data in module.data:
        array = f"{spelling.byte_array(bytes(data.content))}, align {WIDEST_ACCESS}"
        parts.append(f"@{data.name} = private addrspace({words.global_space}) constant {array}")
    for function in module.functions:
        emitter = _GridEmitter(module, function, words)
        parts.append(emitter.kernel(function) if function.group_size else emitter.function(function, False))
    return "\n\n".join(filter(None, parts)) + "\n"
