"""Solves tridiagonal systems by parallel cyclic reduction, for devices far from the host's LAPACK."""

from __future__ import annotations

import re

from transfer.element_type import S32
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, Index, constant, for_loop, iota, where, window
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


def _neighbours(array: Array, distance: Array) -> tuple[Array, Array]:
    """Each row's value in the rows that far before and after it, and zero beyond the ends."""
    size = array.shape[-1]
    padded = Array(ops.pad(array.instruction, 0, [0, 0, size], [0, 0, size]))
    return window(padded, 2, size - distance, size), window(padded, 2, size + distance, size)


def _double_distance(step: Index, lower: Array, upper: Array, right: Array) -> list[Array]:
    """One step, on rows with a unit diagonal. Each eliminates its two neighbours, and takes on theirs."""
    distance = constant(1, S32) << step
    (lower_before, lower_after), (upper_before, upper_after), (right_before, right_after) = (
        _neighbours(array, distance) for array in (lower, upper, right)
    )
    diagonal = 1 - lower * upper_before - upper * lower_after
    return [
        -lower * lower_before / diagonal,
        -upper * upper_after / diagonal,
        (right - lower * right_before - upper * right_after) / diagonal,
    ]


def _expand(call: Instruction) -> Instruction:
    """Solves a `gtsv` call whose factors nobody reads. The call still runs if a system needs pivoting or
    has no finite solution."""
    size = call.operands[0].dimensions[-1]
    count = call.operands[0].shape.element_count // size
    lower, diagonal, upper = (Array(x).reshape(count, 1, size) for x in call.operands[:3])
    right = Array(call.operands[3]).reshape(count, call.operands[3].dimensions[-2], size)
    rows = iota(diagonal.shape, 2)
    lower, upper = where(rows > 0, lower, 0), where(rows < size - 1, upper, 0)
    scaled = [array / diagonal for array in (lower, upper, right)]
    solution = for_loop((size - 1).bit_length(), _double_distance, scaled)[2]
    is_safe = (abs(lower) + abs(upper) <= abs(diagonal)) & (abs(solution) < float("inf"))

    operands = [*call.operands, solution.reshape(*call.operands[3].dimensions).instruction]
    info_shape = call.shape.tuple_shapes[-1]
    branches = (
        lambda *given: [given[-1], ops.full(info_shape, 0)],
        lambda *given: ops.unpack(call.with_operands(given[:-1]))[3:],
    )
    traced = [ops.trace(branch, [operand.shape for operand in operands]) for branch in branches]
    chosen = ops.case((~is_safe).any().astype(S32).instruction, traced, operands)
    return ops.make_tuple([*call.operands[:3], *ops.unpack(chosen)])


class TridiagonalRewriter(ComputationPass):
    """Expands a computation's calls of `gtsv`, unless it reads the factors of any."""

    def enters(self, instruction: Instruction) -> bool:
        return True

    def run_on(self, computation: Computation) -> Computation:
        solves = set(filter(_is_solve, computation.instructions))
        if not solves:
            return computation
        parts = (x for x in computation.instructions if not solves.isdisjoint(x.operands))
        reads_factors = any(part.attributes.index < _SOLUTION for part in parts)
        if reads_factors or not solves.isdisjoint(computation.results):
            return computation
        return rewrite(computation, lambda x: _expand(x) if _is_solve(x) else None)
