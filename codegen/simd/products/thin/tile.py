"""The arithmetic of a thin product: sums in registers, and the factors that are added to them.

Each lane of a factor is a cell: one term in the type of the sums, or for a matrix unit a word of terms.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from codegen.ir import I32, Builder, Type, Value
from codegen.targets.units import UnitUse
from codegen.tensor import lanes as lane_ops
from codegen.tensor.integers import ceil_divide

_FLIPPED_ZEROS = 0x80808080
"""What a word of zeros becomes in the other signedness."""


def cells_along(terms: Value, group: int, lanes: int) -> list[Value]:
    """Consecutive terms as vectors of cells. Zeros fill the last."""
    size = group * lanes
    runs = [lane_ops.padded_slice(terms, start, size) for start in range(0, terms.type.lanes, size)]
    return runs if group == 1 else [terms.builder.regroup(run, I32) for run in runs]


def cells_across(terms: Sequence[Value], group: int, lanes: int) -> list[Value]:
    """Up to a group of terms, each of consecutive columns, as vectors of cells. Zeros fill those."""
    builder, type = terms[0].builder, terms[0].type
    terms = [*terms, *[builder.constant(0, type)] * (group - len(terms))]
    cells = []
    for start in range(0, type.lanes, lanes):
        run = lane_ops.interleave([lane_ops.padded_slice(term, start, lanes) for term in terms])
        cells.append(run if group == 1 else builder.regroup(run, I32))
    return cells


class ThinTile:
    """`height` by `width` vectors of sums, which start at zero. With no `use`, they take multiply-adds."""

    def __init__(self, builder: Builder, vector: Type, use: UnitUse | None, height: int, width: int) -> None:
        self._builder = builder
        self._vector = vector
        self._use = use
        self._flips_sign = use is not None and use.flips_sign
        rows = range(height + self._flips_sign)
        self._sums = [[builder.variable(0, vector) for _ in range(width)] for _ in rows]
        """If signs are flipped, a last row sums what that adds to every other."""

    def add_products(self, lefts: Iterable[Value], rights: Sequence[Value]) -> None:
        """Add each row's factor times each of the columns' factors. A scalar stands for all lanes."""
        builder = self._builder
        flipped_zeros = [builder.constant(_FLIPPED_ZEROS, I32)] if self._flips_sign else []
        for factor, sums in zip(itertools.chain(lefts, flipped_zeros), self._sums, strict=True):
            left = builder.splat(factor, self._vector.lanes)
            for total, right in zip(sums, rights, strict=True):
                if self._use is None:
                    total.set(builder.multiply_add(left, right, total.value))
                else:
                    text = self._use.instruction
                    total.set(builder.spelled(text, self._vector, sums=total.value, lhs=left, rhs=right))

    def _vectors(self) -> list[Value]:
        """The finished sums, row after row."""
        if not self._flips_sign:
            return [total.value for row in self._sums for total in row]
        *rows, excess = self._sums
        return [total.value - extra.value for row in rows for total, extra in zip(row, excess, strict=True)]

    def runs(self, length: int) -> list[Value]:
        """The sums in runs of so many columns, each of which began a vector."""
        vectors = self._vectors()
        count = ceil_divide(length, self._vector.lanes)
        return [lane_ops.join(vectors[x : x + count], length) for x in range(0, len(vectors), count)]

    def folded_runs(self, length: int) -> list[Value]:
        """The same, if each vector holds parts of one column's sum."""
        return lane_ops.sum_runs(self._vectors(), length)
