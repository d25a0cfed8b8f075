"""The LU factorisation with partial pivoting."""

from __future__ import annotations

import numpy as np

from transfer.element_type import S32
from xla_backend.hlo.arrays import Array, full, iota, is_nan, where
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.loops import Index, for_loop, window, with_window
from xla_backend.passes.expanders.matrices import BLOCK, COLUMNS, ROWS, column_numbers, row_numbers
from xla_backend.passes.expanders.triangular_solve import solve_lower


def lu(a: Array) -> tuple[Array, Array, Array]:
    """As `getrf`: both factors in one matrix, the row swapped at each step and the first zero pivot.

    Both count from 1.
    """
    batch, rows, columns = a.shape
    steps = min(rows, columns)
    if steps <= BLOCK:
        factors, pivots, _ = _factor_panel(a, 0)
    else:
        padded = a.pad_to(matrices.whole_blocks(rows), matrices.whole_blocks(columns))
        pivots = full([batch, 1, matrices.whole_blocks(steps)], 0, S32)
        factors, pivots = for_loop(pivots.shape[COLUMNS] // BLOCK, _factor_block, [padded, pivots])
        factors = factors[:, :rows, :columns]
    return factors, pivots[:, 0, :steps] + 1, matrices.first_true(matrices.diagonal(factors) == 0)


def _factor_block(block: Index, a: Array, pivots: Array) -> list[Array]:
    start = block * BLOCK
    panel, new_pivots, order = _factor_panel(window(a, COLUMNS, start, BLOCK), start)
    a = with_window(matrices.take_rows(a, order[..., 0]), COLUMNS, start, panel)
    is_right, is_below = column_numbers(a) >= start + BLOCK, row_numbers(a) >= start + BLOCK
    rows = window(a, ROWS, start, BLOCK)
    rows = where(is_right, solve_lower(window(panel, ROWS, start, BLOCK), rows, unit_diagonal=True), rows)
    a = with_window(where(is_right & is_below, a - panel @ rows, a), ROWS, start, rows)
    return [a, with_window(pivots, COLUMNS, start, new_pivots)]


def _factor_panel(panel: Array, first_row: Index) -> list[Array]:
    """Factor columns whose diagonal begins at `first_row`. Also gives the pivots and the rows' new order."""
    batch, height, width = panel.shape

    def step(j: Index, panel: Array, pivots: Array, order: Array, start: Array) -> list[Array]:
        top = (first_row if isinstance(first_row, int) else start) + j
        pivot = _pivot(window(panel, COLUMNS, j), top)
        (panel, row), (order, _) = _swapped(panel, top, pivot), _swapped(order, top, pivot)
        head = window(row, COLUMNS, j)
        multipliers = window(panel, COLUMNS, j) / where(head == 0, 1, head)
        columns = column_numbers(panel)
        updated = where(columns > j, panel - multipliers * row, where(columns == j, multipliers, panel))
        pivots = where(column_numbers(pivots) == j, pivot, pivots)
        return [where(row_numbers(panel) > top, updated, panel), pivots, order]

    steps = min(height, width)
    carries = [panel, full([batch, 1, steps], 0, S32), iota([batch, height, 1], ROWS)]
    return matrices.for_columns(steps, step, carries, [matrices.as_array(first_row)])


def _pivot(column: Array, top: Index) -> Array:
    """The first row from `top` on with the largest |real| + |imag|, as [batch, 1, 1].

    As in BLAS, a NaN neither displaces an earlier row nor is displaced.
    """
    size = abs(column.real) + abs(column.imag) if column.type.is_complex else abs(column)
    height, rows = column.shape[ROWS], row_numbers(column)
    if isinstance(top, int) and height <= matrices.LARGEST_UNROLLED:
        best, pivot = window(size, ROWS, top), full([column.shape[0], 1, 1], top, S32)
        for row in range(top + 1, height):
            candidate = window(size, ROWS, row)
            is_better = candidate > best
            best, pivot = where(is_better, candidate, best), where(is_better, row, pivot)
        return pivot
    size = where(is_nan(size), where(rows == top, np.inf, full([], -1, size.type)), size)
    size = where(rows >= top, size, -1)
    return where(size == size.reduce("maximum", -1, ROWS), rows, height).reduce("minimum", height, ROWS)


def _swapped(matrix: Array, top: Index, pivot: Array) -> tuple[Array, Array]:
    """The matrix with two rows exchanged, and the row that is now at `top`."""
    height, rows = matrix.shape[ROWS], row_numbers(matrix)
    displaced = chosen = window(matrix, ROWS, top)
    if isinstance(top, int) and height <= matrices.LARGEST_UNROLLED:
        for row in range(top + 1, height):
            chosen = where(pivot == row, window(matrix, ROWS, row), chosen)
    else:
        chosen = matrices.take_rows(matrix, pivot[:, 0])
    return where(rows == top, chosen, where(rows == pivot, displaced, matrix)), chosen
