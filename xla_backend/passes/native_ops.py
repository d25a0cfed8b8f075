"""Sets aside the ops that a device runs itself, as native calls, which no other pass looks into."""

from __future__ import annotations

from dataclasses import dataclass

from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass


@dataclass(frozen=True)
class NativeOps(ComputationPass):
    """Wraps each op that the device wants, and each of the backend's own, in a `native_call`."""

    names: frozenset[str]
    """The opcodes and custom calls' targets that it wants."""

    def _is_native(self, op: Instruction) -> bool:
        if opcodes.is_own(op.opcode):
            return True
        if op.opcode == "custom_call":
            return op.name in self.names
        # An op on empty arrays vanishes in simplification.
        shapes = [*op.result_shapes, *(operand.shape for operand in op.operands)]
        return op.opcode in self.names and all(shape.byte_size for shape in shapes)

    def _wrap(self, op: Instruction) -> Instruction | None:
        if not self._is_native(op):
            return None
        call = ops.native_call(op)
        return call if op.shape.is_tuple else ops.get_tuple_element(call, 0)

    def run_on(self, computation: Computation) -> Computation:
        return rewrite(computation, self._wrap)
