"""The Cholesky factorisation."""

from __future__ import annotations

import functools

from codegen.targets.costs.passes import PassCosts
from codegen.tensor.integers import round_up
from xla_backend.hlo.arrays import Array, Index, for_loop, sqrt, where, window, with_window
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.matrices import COLUMNS, ROWS, column_numbers, row_numbers


def cholesky(a: Array, costs: PassCosts) -> tuple[Array, Array]:
    """The lower factor, from the lower triangle alone, and LAPACK's `info`.

    That is 0, or the order of the first leading minor that is not positive definite.
    """
    size = a.shape[ROWS]
    if size <= costs.panel_columns:
        factor = _factor_panel(a, 0, costs)
    else:
        padded = matrices.extended_by_identity(a, round_up(size, costs.panel_columns))
        count = padded.shape[ROWS] // costs.panel_columns
        factor = for_loop(count, functools.partial(_factor_block, costs), [padded])[0][:, :size, :size]
    return matrices.lower_triangle(factor), matrices.first_true(~(matrices.diagonal(factor).real > 0))


def _factor_block(costs: PassCosts, block: Index, a: Array) -> list[Array]:
    """Factors one panel, left-looking: earlier columns hold their factor, and the rest are untouched."""
    width = costs.panel_columns
    start = block * width
    done = where(column_numbers(a) < start, a, 0)
    panel = window(a, COLUMNS, start, width) - done @ window(done, ROWS, start, width).adjoint
    panel = _factor_panel(panel, start, costs)
    panel = where(row_numbers(panel) >= column_numbers(panel) + start, panel, 0)
    return [with_window(a, COLUMNS, start, panel)]


def _factor_panel(panel: Array, first_row: Index, costs: PassCosts) -> Array:
    """Factor columns whose diagonal begins at `first_row`. What lies above it is left meaningless."""
    width = panel.shape[COLUMNS]

    def step(j: Index, top: Index, panel: Array) -> list[Array]:
        column = window(panel, COLUMNS, j)
        root = sqrt(window(column, ROWS, top + j).real)
        below = matrices.over_real(column, root)
        column = where(row_numbers(panel) == top + j, root.astype(panel.type), below)
        updated = panel - column * window(column, ROWS, top, width).adjoint
        columns = column_numbers(panel)
        return [where(columns > j, updated, where(columns == j, column, panel))]

    return matrices.for_columns(width, step, [panel], first_row, costs)[0]
