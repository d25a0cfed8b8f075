"""The HLO passes of a device that has only some ops. Nothing is expanded, so errors name the user's op."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.targets.costs import CPU_COSTS
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.algebraic_simplifier import AlgebraicSimplifier
from xla_backend.passes.base import HloPass
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination
from xla_backend.passes.empty_array_elimination import EmptyArrayElimination
from xla_backend.passes.loop_invariant_motion import LoopInvariantMotion
from xla_backend.passes.own_passes import PassFunction, own_passes


class RealSimplifier(AlgebraicSimplifier):
    """Simplifies only ops on real numbers: complex ones round as their expansion does, so must not fold."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        is_complex = any(operand.element_type.is_complex for operand in instruction.operands)
        return None if is_complex else super().rewrite(instruction)


def library_passes(own: Sequence[PassFunction]) -> list[HloPass]:
    return [
        CallInliner(),
        EmptyArrayElimination(),
        LoopInvariantMotion(CPU_COSTS.passes),
        RealSimplifier(CPU_COSTS.passes),
        CommonSubexpressionElimination(),
        *own_passes(own),
    ]
