"""A tile of sums that stays in registers: the heart of matrix products and of direct convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.ir import Builder, Type, Value
from codegen.targets.target import Target
from codegen.tensor.integers import ceil_divide

CACHE_LINE = 64
"""In bytes."""


def most_rows(vectors: int, target: Target) -> int:
    """The rows of so many vectors that leave registers for a row of right factors and one left factor."""
    return min(target.costs.simd.most_tile_rows, (target.vector_registers - 1) // vectors - 1)


def odd_pitch(length: int, lanes: int) -> int:
    """Room for a row, in an odd number of vectors so that rows fall into different cache sets."""
    return (ceil_divide(length, lanes) | 1) * lanes


class RegisterTile:
    """`height` by `width` sums of a scalar type, which start at zero. `is_paired` is the `Product`'s."""

    def __init__(
        self, builder: Builder, type: Type, height: int, width: int, is_paired: bool = False
    ) -> None:
        self._builder = builder
        self._type = type
        self._is_paired = is_paired
        lanes = builder.target.lanes(type.element_bytes)
        self._vectors = {x: type.with_lanes(min(lanes, width - x)) for x in range(0, width, lanes)}
        """The types of a row's vectors, by their first column."""
        self._sums = [
            {column: builder.variable(0, vector) for column, vector in self._vectors.items()}
            for _ in range(height)
        ]

    def add_products(
        self, rows: Sequence[Value], row_offset: Value, right: Value, right_offset: Value
    ) -> None:
        """Add one term to each sum: an element of its row, times its column's element from `right`."""
        builder = self._builder
        factors = {x: builder.load(vector, right, right_offset + x) for x, vector in self._vectors.items()}
        for row, sums in zip(rows, self._sums, strict=True):
            left = builder.load(self._type, row, row_offset)
            for column, total in sums.items():
                if self._is_paired:
                    total.set(total.value + builder.pair_products(left, factors[column]))
                else:
                    total.set(builder.multiply_add(left, factors[column], total.value))

    def store(self, rows: Sequence[tuple[Value, int]], accumulate: Value) -> None:
        """Write each row at a pointer and an offset, plus what is there if `accumulate` is not zero."""
        builder = self._builder
        places = [
            (total, pointer, offset + column)
            for (pointer, offset), sums in zip(rows, self._sums, strict=True)
            for column, total in sums.items()
        ]
        with builder.if_(accumulate.ne(0)):
            for total, pointer, offset in places:
                total.set(builder.load(total.type, pointer, offset) + total.value)
        for total, pointer, offset in places:
            builder.store(total.value, pointer, offset)
