"""The compiler of a device that has an LLVM backend.

It imports code generation only when it compiles, so that a platform starts without it.
"""

from __future__ import annotations

import dataclasses
import re
from abc import abstractmethod
from typing import TYPE_CHECKING, Literal

from codegen.llvm.grid_target import LlvmTarget
from codegen.targets.target import Target
from stream_executor import StreamExecutor
from xla_backend.backends.grid.capabilities import Capabilities
from xla_backend.backends.grid.compiler import KernelCompiler
from xla_backend.support.errors import InvalidArgumentError

if TYPE_CHECKING:
    from codegen import ir

_CALLED_FOR_BY = {
    "item_id": "max_group_size",
    "barrier": "max_group_size",
    "subgroup_shuffle": "subgroup_size",
}
"""The optional intrinsics, each with the capability that needs it when above 1."""


def _check(target: LlvmTarget, capabilities: Capabilities) -> None:
    """Refuse a description whose faults LLVM would not notice, or could not explain."""
    if not isinstance(target, LlvmTarget):
        raise InvalidArgumentError(f"llvm_target must return an LlvmTarget, not {target!r}")
    for field in dataclasses.fields(LlvmTarget):
        value = getattr(target, field.name)
        if type(value).__name__ != field.type:
            raise InvalidArgumentError(
                f"an LlvmTarget's {field.name} has the type {field.type}, unlike {value!r}"
            )
    if not re.fullmatch(r"[\w.-]+", target.triple, re.ASCII):
        raise InvalidArgumentError(f"{target.triple!r} is no LLVM triple, such as amdgcn-amd-amdhsa")
    if not target.group_id.strip():
        raise InvalidArgumentError(f"the LlvmTarget for {target.triple} needs group_id")
    for intrinsic, capability in _CALLED_FOR_BY.items():
        if getattr(capabilities, capability) > 1 and not getattr(target, intrinsic).strip():
            raise InvalidArgumentError(
                f"the LlvmTarget for {target.triple} needs {intrinsic}, unless {capability} is 1"
            )


class LlvmCompiler(KernelCompiler):
    """A `KernelCompiler` whose programs' source is LLVM IR.

    `build` may give the source to the device's own tools, or to the methods here, which use llvmlite's LLVM.
    That runs in another process, so whatever it rejects or crashes on is an `InvalidArgumentError`.
    """

    @abstractmethod
    def llvm_target(self, executor: StreamExecutor) -> LlvmTarget:
        """How to spell kernels for the device. The answer must never change."""

    def object_code(self, source: str, executor: StreamExecutor) -> bytes:
        """A relocatable, position-independent object for a program's source, which may be added to."""
        return self._run_llvm(source, executor, "obj")

    def assembly(self, source: str, executor: StreamExecutor) -> str:
        """The same as assembly text."""
        return self._run_llvm(source, executor, "asm").decode()

    def _checked_target(self, executor: StreamExecutor) -> LlvmTarget:
        target = self.llvm_target(executor)
        _check(target, self.capabilities(executor))
        return target

    def _run_llvm(self, source: str, executor: StreamExecutor, file_type: Literal["obj", "asm"]) -> bytes:
        from codegen.targets.table import TargetDescription, TargetError
        from xla_backend.backends.cross_compiler import cross_compile

        target = self._checked_target(executor)
        description = TargetDescription(triple=target.triple, cpu=target.cpu, features=target.features)
        try:
            return cross_compile(description, source, file_type, target.optimize).content
        except TargetError as error:
            raise InvalidArgumentError(str(error)) from None

    def kernel_target(self, executor: StreamExecutor, index_bits: int) -> Target:
        target = self._checked_target(executor)
        usual = super().kernel_target(executor, index_bits)
        return dataclasses.replace(usual, triple=target.triple, cpu=target.cpu, features=target.features)

    def print_kernels(self, code: ir.KernelModule, executor: StreamExecutor) -> str:
        from codegen.llvm.grid import emit_grid_llvm

        return emit_grid_llvm(code, self.llvm_target(executor))
