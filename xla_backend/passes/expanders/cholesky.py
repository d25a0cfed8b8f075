"""The Cholesky factorisation."""

from __future__ import annotations

from xla_backend.hlo.arrays import Array, sqrt, where
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.loops import Index, for_loop, window, with_window
from xla_backend.passes.expanders.matrices import BLOCK, COLUMNS, ROWS, column_numbers, row_numbers


def cholesky(a: Array) -> tuple[Array, Array]:
    """The lower factor, from the lower triangle alone, and LAPACK's `info`.

    That is 0, or the order of the first leading minor that is not positive definite.
    """
    size = a.shape[ROWS]
    if size <= BLOCK:
        factor = _factor_panel(a, 0)
    else:
        padded = matrices.extended_by_identity(a, matrices.whole_blocks(size))
        (factor,) = for_loop(padded.shape[ROWS] // BLOCK, _factor_block, [padded])
        factor = factor[:, :size, :size]
    return matrices.lower_triangle(factor), matrices.first_true(~(matrices.diagonal(factor).real > 0))


def _factor_block(block: Index, a: Array) -> list[Array]:
    """Left-looking: the columns before the block hold their factor, and the others are untouched."""
    start = block * BLOCK
    done = where(column_numbers(a) < start, a, 0)
    panel = window(a, COLUMNS, start, BLOCK) - done @ window(done, ROWS, start, BLOCK).adjoint
    panel = _factor_panel(panel, start)
    panel = where(row_numbers(panel) >= column_numbers(panel) + start, panel, 0)
    return [with_window(a, COLUMNS, start, panel)]


def _factor_panel(panel: Array, first_row: Index) -> Array:
    """Factor columns whose diagonal begins at `first_row`. What lies above it is left meaningless."""
    width = panel.shape[COLUMNS]

    def step(j: Index, panel: Array, start: Array) -> list[Array]:
        top: Index = first_row if isinstance(first_row, int) else start
        column = window(panel, COLUMNS, j)
        root = sqrt(window(column, ROWS, top + j).real)
        column = where(
            row_numbers(panel) == top + j, root.astype(panel.type), matrices.over_real(column, root)
        )
        updated = panel - column * window(column, ROWS, top, width).adjoint
        columns = column_numbers(panel)
        return [where(columns > j, updated, where(columns == j, column, panel))]

    return matrices.for_columns(width, step, [panel], [matrices.as_array(first_row)])[0]
