"""Computes equal values once."""

from __future__ import annotations

from collections.abc import Hashable

from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.hlo.traits import attribute_key
from xla_backend.passes.base import ComputationPass


class CommonSubexpressionElimination(ComputationPass):
    """Replaces an op by an earlier twin, unless it has a side effect or is a barrier."""

    def enters(self, instruction: Instruction) -> bool:
        return True

    def run_on(self, computation: Computation) -> Computation:
        first: dict[Hashable, Instruction] = {}

        def earlier_twin(instruction: Instruction) -> Instruction | None:
            if instruction.has_side_effect or instruction.opcode == "optimization_barrier":
                return None
            key = instruction.opcode, instruction.shape, instruction.operands, attribute_key(instruction)
            return first.setdefault(key, instruction)

        return rewrite(computation, earlier_twin)
