"""What the factorisations share. They work on stacks of matrices, of shape [batch, rows, columns].

Each has one step per column, written on whole matrices with masks. The steps of a narrow matrix are unrolled.
Those of a wide one run on panels, and matrix products do the rest of the work.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from codegen.targets.costs.passes import PassCosts
from codegen.tensor.integers import round_up
from transfer.element_type import S32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, Body, Index, apply, constant, for_loop, full, iota, unpack, where

ROWS, COLUMNS = 1, 2


def by_panels(
    a: Array, factor_panel: Body, factor_block: Body, element_type: ElementType, costs: PassCosts
) -> tuple[Array, Array]:
    """A factorisation that leaves its factors in `a`, and one number of `element_type` for each step."""
    batch, rows, columns = a.shape
    steps = min(rows, columns)
    if steps <= costs.panel_columns:
        factors, numbers, *_ = factor_panel(a, 0, costs)
    else:
        height, width, count = (round_up(size, costs.panel_columns) for size in (rows, columns, steps))
        carries = [a.pad_to(height, width), full([batch, 1, count], 0, element_type)]
        factors, numbers = for_loop(count // costs.panel_columns, partial(factor_block, costs), carries)
    return factors[:, :rows, :columns], numbers[:, 0, :steps]


def for_columns(
    count: int, step: Body, carries: Sequence[Array], first_row: Index, costs: PassCosts
) -> list[Array]:
    """Runs `step(j, first_row, *carries)` on each column of a panel whose diagonal begins at `first_row`."""

    def body(j: Index, *arrays: Array) -> Sequence[Array]:
        return step(j, first_row if isinstance(first_row, int) else arrays[-1], *arrays[:-1])

    invariant = constant(first_row, S32) if isinstance(first_row, int) else first_row
    return for_loop(count, body, carries, [invariant], unroll=count <= costs.most_unrolled_columns)


def row_numbers(matrix: Array) -> Array:
    return iota([1, matrix.shape[ROWS], 1], ROWS)


def column_numbers(matrix: Array) -> Array:
    return iota([1, 1, matrix.shape[COLUMNS]], COLUMNS)


def identity_like(matrix: Array) -> Array:
    return (row_numbers(matrix) == column_numbers(matrix)).astype(matrix.type).broadcast_to(matrix.shape)


def lower_triangle(matrix: Array) -> Array:
    return where(row_numbers(matrix) >= column_numbers(matrix), matrix, 0)


def extended_by_identity(matrix: Array, size: int) -> Array:
    padded = matrix.pad_to(size, size)
    return where(row_numbers(padded) < matrix.shape[ROWS], padded, identity_like(padded))


def diagonal(matrix: Array) -> Array:
    """The main diagonals, as [batch, size]."""
    batch, rows, columns = matrix.shape
    return matrix.reshape(batch, rows * columns)[:, :: columns + 1][:, : min(rows, columns)]


def first_true(flags: Array) -> Array:
    """For each row of [batch, size], the place of the first true flag counted from 1, or else 0."""
    batch, size = flags.shape
    first = where(flags, iota(flags.shape, 1), size).reduce("minimum", size, 1).reshape(batch)
    return where(first == size, 0, first + 1)


def in_order(values: Array, direction: str) -> list[Array]:
    """Values of shape [batch, size] in order, and where each came from."""
    shapes = [Shape(values.type)] * 2 + [Shape(S32)] * 2
    comparator = ops.trace(lambda x, y, *_: ops.compare(x, direction, y, total_order=True), shapes)
    return unpack(ops.sort([values.instruction, iota(values.shape, 1).instruction], 1, comparator))


def take_rows(matrix: Array, order: Array) -> Array:
    """Row `i` of each result is row `order[batch, i]` of its matrix."""
    return Array(ops.take(matrix.instruction, order.instruction, ROWS))


def squared_magnitude(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.type.is_complex else x * x


def times_real(x: Array, factor: Array) -> Array:
    return apply("complex", x.real * factor, x.imag * factor) if x.type.is_complex else x * factor


def over_real(x: Array, divisor: Array) -> Array:
    return apply("complex", x.real / divisor, x.imag / divisor) if x.type.is_complex else x / divisor


def safe_scale(x: Array, *axes: int) -> Array:
    """The largest magnitude along some axes, or 1 in place of 0: dividing by it makes squares safe."""
    largest = abs(x).reduce("maximum", 0, *axes)
    return where(largest == 0, 1, largest)
