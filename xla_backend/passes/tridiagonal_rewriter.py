"""Finds the tridiagonal solves that need not go to the host."""

from __future__ import annotations

import re

from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass

_TARGET = re.compile(r"lapack_[sdcz]gtsv_ffi")
_SOLUTION = 3
"""The results before it are factors, which only LAPACK makes."""
_MOST_ROWS = 1 << 29


def _is_solve(instruction: Instruction) -> bool:
    """Whether this is a call of `gtsv` with column-major right sides, as JAX emits them."""
    if instruction.opcode != "custom_call" or not _TARGET.fullmatch(instruction.name):
        return False
    diagonal, right = instruction.operands[0], instruction.operands[_SOLUTION]
    return (
        right.dimensions == (*diagonal.dimensions[:-1], right.dimensions[-2], diagonal.dimensions[-1])
        and (instruction.attributes.operand_layouts or [()])[-1][:1] == (right.rank - 2,)
        and right.shape.element_count > 0
        and right.dimensions[-1] <= _MOST_ROWS
    )


class TridiagonalRewriter(ComputationPass):
    """Expands a computation's calls of `gtsv`, unless it reads the factors of any."""

    def enters(self, instruction: Instruction) -> bool:
        return True

    def run_on(self, computation: Computation) -> Computation:
        solves = set(filter(_is_solve, computation.instructions))
        if not solves:
            return computation
        from xla_backend.passes.expanders.tridiagonal import expand  # Few compiles need to load it.

        parts = (x for x in computation.instructions if not solves.isdisjoint(x.operands))
        reads_factors = any(part.attributes.index < _SOLUTION for part in parts)
        if reads_factors or not solves.isdisjoint(computation.results):
            return computation
        return rewrite(computation, lambda x: expand(x) if _is_solve(x) else None)
