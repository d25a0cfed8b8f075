"""Triangular systems, by substitution."""

from __future__ import annotations

import functools

from codegen.targets.costs.passes import PassCosts
from codegen.tensor.integers import round_up
from xla_backend.hlo.arrays import Array, Index, concatenate, for_loop, where, window, with_window
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.matrices import COLUMNS, ROWS, column_numbers, row_numbers


def triangular_solve(
    a: Array,
    b: Array,
    costs: PassCosts,
    *,
    left_side: bool,
    lower: bool,
    unit_diagonal: bool,
    transpose_a: str,
) -> Array:
    """Solves any kind of triangular system. Transposing and reversing make it a forward substitution."""
    if transpose_a == "ADJOINT":
        a = a.conj()
    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a, lower = a.transposed, not lower
    b = b if left_side else b.transposed
    if lower:
        x = solve_lower(a, b, costs, unit_diagonal)
    else:
        x = solve_lower(a.flip(ROWS, COLUMNS), b.flip(ROWS), costs, unit_diagonal).flip(ROWS)
    return x if left_side else x.transposed


def solve_lower(a: Array, b: Array, costs: PassCosts, unit_diagonal: bool) -> Array:
    """Solve a x = b. Neither the upper triangle nor a unit diagonal is read."""
    size = a.shape[ROWS]
    width = costs.panel_columns
    if size <= costs.most_unrolled_columns:
        return _solve_by_rows(a, b, unit_diagonal)
    if size <= width:
        return for_loop(size, functools.partial(_substitute, unit_diagonal), [b], [a])[0]

    def solve_block(block: Index, x: Array, a: Array) -> list[Array]:
        start = block * width
        rows = window(a, ROWS, start, width)
        known = where(column_numbers(rows) < start, rows, 0) @ where(row_numbers(x) < start, x, 0)
        remaining = window(x, ROWS, start, width) - known
        solved = solve_lower(window(rows, COLUMNS, start, width), remaining, costs, unit_diagonal)
        return [with_window(x, ROWS, start, solved)]

    padded = round_up(size, width)
    b = b.pad_to(padded, b.shape[COLUMNS])
    a = matrices.extended_by_identity(a, padded)
    return for_loop(padded // width, solve_block, [b], [a])[0][:, :size]


def _solve_by_rows(a: Array, b: Array, unit_diagonal: bool) -> Array:
    """Each row is an array of its own, so that the whole substitution is elementwise work for one kernel."""
    solved: list[Array] = []
    for i in range(a.shape[ROWS]):
        row = b[:, i : i + 1]
        for j, earlier in enumerate(solved):
            row = row - a[:, i : i + 1, j : j + 1] * earlier
        solved.append(row if unit_diagonal else row / a[:, i : i + 1, i : i + 1])
    return concatenate(solved, ROWS)


def _substitute(unit_diagonal: bool, j: Index, x: Array, a: Array) -> list[Array]:
    """Finish row `j` and take its share out of the rows below."""
    column, row = window(a, COLUMNS, j), window(x, ROWS, j)
    if not unit_diagonal:
        row = row / window(column, ROWS, j)
    rows = row_numbers(x)
    return [where(rows > j, x - column * row, where(rows == j, row, x))]
