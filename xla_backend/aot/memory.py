"""How much memory a built function needs, and the checks that it has that much."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from codegen import ir
from codegen.targets.target import Target
from xla_backend.aot.functions import AotFunction
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Compute, all_steps
from xla_backend.hlo.ir import Module
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_RETURN_ADDRESS_BYTES = {"x86_64": 8}
"""What a call puts on the stack outside the frames that LLVM counts."""
_NAMED_BUFFERS = 5


def deepest_stack(root: ir.Function, module: ir.KernelModule, frame_bytes: Mapping[str, int]) -> int:
    """The most bytes of stack that a call of `root` takes.

    An indirect call may reach any function whose address is taken, but nothing recurses.
    """
    code = {function: list(function.body.walk()) for function in module.functions if function.body}
    operands = (operand for values in code.values() for value in values for operand in value.operands)
    addressed = {x.attribute for x in operands if x.op == "address" and isinstance(x.attribute, ir.Function)}
    per_call = _RETURN_ADDRESS_BYTES.get(module.target.architecture, 0)

    @functools.cache
    def depth(function: ir.Function) -> int:
        callees = {value.attribute for value in code[function] if value.op == "call"}
        if any(value.op == "call_indirect" for value in code[function]):
            callees |= addressed - {function}
        return per_call + frame_bytes.get(function.name, 0) + max(map(depth, callees), default=0)

    return depth(root)


@dataclass(frozen=True, kw_only=True)
class MemoryUse:
    """The RAM that one call of a function needs."""

    function: AotFunction
    optimized: Module
    workspace_bytes: int
    stack_bytes: int = 0

    def _interface(self) -> list[tuple[int, str]]:
        """The sizes and descriptions of the arguments and results. A pair that is updated in place is one."""
        function = self.function
        entry = function.module.entry
        named = list(zip(function.argument_paths, entry.parameters, strict=True))
        results = enumerate(zip(function.result_paths, entry.results, strict=True))
        named += [pair for number, pair in results if number not in function.module.aliases]
        return [(value.shape.byte_size, f"{path}, {value.shape}") for path, value in named]

    @property
    def ram_bytes(self) -> int:
        return sum(size for size, _ in self._interface()) + self.workspace_bytes + self.stack_bytes

    def largest_buffers(self) -> str:
        """Where the memory goes, for an error's message."""
        plan = assign_buffers(self.optimized)
        temporaries = {}
        for run in [step for step in all_steps(plan.steps) if isinstance(step, Compute)]:
            origin = run.instruction.location and f" from {run.instruction.location}"
            for slot in run.results:
                if slot.kind == "temporary" and slot not in temporaries:
                    temporaries[slot] = slot.shape.byte_size, f"a temporary {slot.shape}{origin}"
        scratch = self.workspace_bytes - plan.arena_bytes, "the kernels' scratch"
        buffers = [*self._interface(), *temporaries.values(), scratch, (self.stack_bytes, "the stack")]
        largest = sorted(buffers, reverse=True)[:_NAMED_BUFFERS]
        return "The largest buffers:" + "".join(f"\n  {size} bytes: {what}" for size, what in largest if size)

    def check_ram(self, limit: int | None) -> None:
        if limit is not None and self.ram_bytes > limit:
            raise InvalidArgumentError(
                f"{self.function.prefix} needs {self.ram_bytes} bytes of RAM, and the limit is {limit}. "
                + self.largest_buffers()
            )

    def check_address_space(self, target: Target, weight_bytes: int) -> None:
        """Refuse a program that needs half of all addresses or more, since offsets are signed."""
        total = self.ram_bytes + weight_bytes
        limit = 1 << target.pointer_bits - 1
        if total >= limit:
            raise TooLargeError(
                f"{self.function.prefix} is too large for a {target.pointer_bits}-bit target: it needs "
                f"{total} bytes, {weight_bytes} of them for weights, and the limit is {limit}. "
                + self.largest_buffers()
            )


class TooLargeError(UnsupportedError):
    """A program that the target's addresses cannot span."""


def check_element_counts(module: Module, target: Target) -> None:
    """Refuse an array too long for counters as wide as an address, even if it is never stored."""
    for instruction in module.entry.walk():
        shapes = instruction.shape.tuple_shapes or [instruction.shape]
        if any(shape.element_count >> target.pointer_bits - 1 for shape in shapes):
            raise TooLargeError(f"{instruction!r} is too large for a {target.pointer_bits}-bit target")
