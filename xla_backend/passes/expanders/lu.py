"""The LU factorisation with partial pivoting."""

from __future__ import annotations

import numpy as np

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import S32
from xla_backend.hlo.arrays import Array, Index, full, iota, is_nan, where, window, with_window
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.matrices import COLUMNS, ROWS, column_numbers, row_numbers
from xla_backend.passes.expanders.triangular_solve import solve_lower


def lu(a: Array, costs: PassCosts) -> tuple[Array, Array, Array]:
    """As `getrf`: both factors in one matrix, the row swapped at each step and the first zero pivot.

    Both count from 1.
    """
    factors, pivots = matrices.by_panels(a, _factor_panel, _factor_block, S32, costs)
    return factors, pivots + 1, matrices.first_true(matrices.diagonal(factors) == 0)


def _factor_block(costs: PassCosts, block: Index, a: Array, pivots: Array) -> list[Array]:
    """Factors one panel, and updates the rows and columns beyond it."""
    width = costs.panel_columns
    start = block * width
    panel, new_pivots, order = _factor_panel(window(a, COLUMNS, start, width), start, costs)
    a = with_window(matrices.take_rows(a, order[..., 0]), COLUMNS, start, panel)
    is_right, is_below = column_numbers(a) >= start + width, row_numbers(a) >= start + width
    rows = window(a, ROWS, start, width)
    solved = solve_lower(window(panel, ROWS, start, width), rows, costs, unit_diagonal=True)
    rows = where(is_right, solved, rows)
    a = with_window(where(is_right & is_below, a - panel @ rows, a), ROWS, start, rows)
    return [a, with_window(pivots, COLUMNS, start, new_pivots)]


def _factor_panel(panel: Array, first_row: Index, costs: PassCosts) -> list[Array]:
    """Factor columns whose diagonal begins at `first_row`. Also gives the pivots and the rows' new order."""
    batch, height, width = panel.shape
    is_short = height <= costs.most_unrolled_columns

    def step(j: Index, start: Index, panel: Array, pivots: Array, order: Array) -> list[Array]:
        top = start + j
        pivot = _pivot(window(panel, COLUMNS, j), top, is_short)
        panel, row = _swapped(panel, top, pivot, is_short)
        order, _ = _swapped(order, top, pivot, is_short)
        head = window(row, COLUMNS, j)
        multipliers = window(panel, COLUMNS, j) / where(head == 0, 1, head)
        columns = column_numbers(panel)
        updated = where(columns > j, panel - multipliers * row, where(columns == j, multipliers, panel))
        pivots = where(column_numbers(pivots) == j, pivot, pivots)
        return [where(row_numbers(panel) > top, updated, panel), pivots, order]

    steps = min(height, width)
    carries = [panel, full([batch, 1, steps], 0, S32), iota([batch, height, 1], ROWS)]
    return matrices.for_columns(steps, step, carries, first_row, costs)


def _pivot(column: Array, top: Index, is_short: bool) -> Array:
    """The first row from `top` on with the largest |real| + |imag|, as [batch, 1, 1].

    As in BLAS, a NaN neither displaces an earlier row nor is displaced.
    """
    size = abs(column.real) + abs(column.imag) if column.type.is_complex else abs(column)
    height = column.shape[ROWS]
    rows = row_numbers(column)
    if isinstance(top, int) and is_short:
        best, pivot = window(size, ROWS, top), full([column.shape[0], 1, 1], top, S32)
        for row in range(top + 1, height):
            candidate = window(size, ROWS, row)
            is_better = candidate > best
            best, pivot = where(is_better, candidate, best), where(is_better, row, pivot)
        return pivot
    size = where(is_nan(size), where(rows == top, np.inf, full([], -1, size.type)), size)
    size = where(rows >= top, size, -1)
    return where(size == size.reduce("maximum", -1, ROWS), rows, height).reduce("minimum", height, ROWS)


def _swapped(matrix: Array, top: Index, pivot: Array, is_short: bool) -> tuple[Array, Array]:
    """The matrix with two rows exchanged, and the row that is now at `top`."""
    height = matrix.shape[ROWS]
    rows = row_numbers(matrix)
    displaced = chosen = window(matrix, ROWS, top)
    if isinstance(top, int) and is_short:
        for row in range(top + 1, height):
            chosen = where(pivot == row, window(matrix, ROWS, row), chosen)
    else:
        chosen = matrices.take_rows(matrix, pivot[:, 0])
    return where(rows == top, chosen, where(rows == pivot, displaced, matrix)), chosen
