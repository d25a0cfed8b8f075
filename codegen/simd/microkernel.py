"""The innermost loop of a matrix product: one tile of the result, held in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from codegen.ir import I32, POINTER, Builder, Function, KernelModule, Type, Value
from codegen.simd.register_tile import CACHE_LINE, RegisterTile, most_rows
from codegen.targets.target import Target
from codegen.tensor.integers import ceil_divide

_FMA_LATENCY = 4
_NEARLY_AS_GOOD = 1.035
"""Tiles whose cycles are within this factor of the best lose to the first, so that products share code."""
_LONGEST_PREFETCHED_STRIDE = 32 * CACHE_LINE
"""In bytes. Hardware prefetchers do not follow longer ones."""
_PREFETCH_STEPS = 16


def _step_cycles(rows: int, vectors: int) -> float:
    """With two multiply-adds and two loads a cycle, and the right operand streaming from L2."""
    return max(rows * vectors / 2, (rows + vectors) / 2 + 0.5, 1.5 * vectors, _FMA_LATENCY) + 0.2


def choose_tile(
    strips: Sequence[tuple[int, int]], columns: int, type: Type, target: Target
) -> tuple[int, int]:
    """The rows and columns of the register tile that soonest covers so many strips of so many rows."""
    lanes = target.lanes(type.element_bytes)

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        across = columns // width * _step_cycles(height, width // lanes)
        across += _step_cycles(height, ceil_divide(columns % width, lanes)) if columns % width else 0
        return across * sum(count * ceil_divide(rows, height) for count, rows in strips)

    tiles = [
        (height, vectors * lanes)
        for vectors in (4, 3, 2, 1)
        for height in range(most_rows(vectors, target), 0, -1)
    ]
    best = min(map(cycles, tiles))
    height, width = next(tile for tile in tiles if cycles(tile) <= _NEARLY_AS_GOOD * best)
    return min(height, max(rows for _, rows in strips)), width


@dataclass(frozen=True)
class Microkernel:
    """`f(lhs, lhs_pitch, rhs, rhs_pitch, result, result_pitch, rows, tiles, depth, accumulate)` multiplies
    `rows` rows by `tiles` panels of the right operand. Pitches count elements between rows or panels.

    The result is the product, plus what it held if `accumulate` is not zero.
    """

    type: Type
    height: int
    width: int
    lhs_step: int
    rhs_step: int
    """The elements between one term of the sum and the next."""
    is_paired: bool

    def function(self, module: KernelModule) -> Function:
        if self not in module.shared:
            index = module.index_type
            builder = Builder(module, "microkernel", [*[POINTER, index] * 3, index, index, index, I32])
            self._build(builder)
            module.shared[self] = builder.function
        return module.shared[self]

    def _build(self, builder: Builder) -> None:
        lhs, lhs_pitch, rhs, rhs_pitch, result, result_pitch, rows, tiles, depth, accumulate = (
            builder.parameters
        )
        with builder.loop(0, rows, self.height, runs=True) as top:
            # A short last tile repeats its last row, and stores the same sums there more than once.
            numbers = [builder.minimum(top + row, rows - 1) if row else top for row in range(self.height)]
            lhs_rows = [builder.offset(lhs, lhs_pitch * number, self.type) for number in numbers]
            with builder.loop(0, tiles, runs=True) as tile:
                panel = builder.offset(rhs, tile * rhs_pitch, self.type)
                sums = self._multiply(builder, lhs_rows, panel, depth)
                corner = builder.offset(result, tile * self.width, self.type)
                starts = [builder.offset(corner, result_pitch * number, self.type) for number in numbers]
                sums.store([(start, 0) for start in starts], accumulate)

    def _multiply(
        self, builder: Builder, lhs_rows: Sequence[Value], rhs: Value, depth: Value
    ) -> RegisterTile:
        sums = RegisterTile(builder, self.type, self.height, self.width, self.is_paired)
        size = self.type.element_bytes
        with builder.loop(0, depth, runs=True) as term:
            rhs_offset = term * self.rhs_step
            if self.rhs_step * size > _LONGEST_PREFETCHED_STRIDE:
                for start in range(0, self.width, CACHE_LINE // size):
                    builder.prefetch(rhs, rhs_offset + (_PREFETCH_STEPS * self.rhs_step + start), self.type)
            sums.add_products(lhs_rows, term * self.lhs_step, rhs, rhs_offset)
        return sums
