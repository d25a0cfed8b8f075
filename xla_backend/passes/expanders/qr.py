"""The QR factorisation by Householder reflectors, in LAPACK's packed form.

Reflector `j` is I - tau v v^H, where v is 0 above row `j`, 1 in it, and the packed column `j` below it.
"""

from __future__ import annotations

from codegen.targets.costs.passes import PassCosts
from codegen.tensor.integers import ceil_divide
from xla_backend.hlo.arrays import Array, Index, copysign, for_loop, full, sqrt, where, window, with_window
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.matrices import COLUMNS, ROWS, column_numbers, row_numbers
from xla_backend.passes.expanders.triangular_solve import solve_lower


def qr(a: Array, costs: PassCosts) -> tuple[Array, Array]:
    """As `geqrf`: R with the reflectors below it, and their factors tau."""
    return matrices.by_panels(a, _factor_panel, _factor_block, a.type, costs)


def householder_product(packed: Array, taus: Array, costs: PassCosts) -> Array:
    """As `orgqr`: the leading columns of the product of as many reflectors as there are taus."""
    count = taus.shape[1]
    q = matrices.identity_like(packed)
    if count == 0:
        return q
    width = 1 if count <= costs.most_unrolled_columns else min(count, costs.panel_columns)
    blocks = ceil_divide(count, width)

    def step(index: Index, q: Array, packed: Array, taus: Array) -> list[Array]:
        start = (blocks - 1 - index) * width
        vectors = _vectors(window(packed, COLUMNS, start, width), start)
        own_taus = window(taus, COLUMNS, start, width)
        if width == 1:
            updated = _reflected(q, vectors, own_taus)
        else:
            updated = q - vectors @ (_block_factor(vectors, own_taus, costs).adjoint @ (vectors.adjoint @ q))
        return [where((row_numbers(q) >= start) & (column_numbers(q) >= start), updated, q)]

    invariants = [array.pad_to(blocks * width) for array in (packed[..., :count], taus[:, None])]
    return for_loop(blocks, step, [q], invariants, unroll=width == 1)[0]


def _vectors(panel: Array, first_row: Index) -> Array:
    """The v of each reflector in a packed panel whose diagonal begins at `first_row`."""
    rows, heads = row_numbers(panel), column_numbers(panel) + first_row
    return where(rows > heads, panel, (rows == heads).astype(panel.type))


def _reflected(matrix: Array, vector: Array, tau: Array) -> Array:
    return matrix - vector * (tau * (vector.conj() * matrix).sum(ROWS))


def _block_factor(vectors: Array, taus: Array, costs: PassCosts) -> Array:
    """The lower triangle S for which the adjoint of the reflectors' product is I - V S V^H."""
    gram = vectors.adjoint @ vectors
    scales = taus.adjoint
    return solve_lower(scales * gram, scales * matrices.identity_like(gram), costs, unit_diagonal=True)


def _factor_block(costs: PassCosts, block: Index, a: Array, taus: Array) -> list[Array]:
    """Factors one panel, and reflects the columns beyond it."""
    start = block * costs.panel_columns
    panel, new_taus = _factor_panel(window(a, COLUMNS, start, costs.panel_columns), start, costs)
    vectors = _vectors(panel, start)
    updated = a - vectors @ (_block_factor(vectors, new_taus, costs) @ (vectors.adjoint @ a))
    a = where((column_numbers(a) >= start) & (row_numbers(a) >= start), updated, a)
    return [with_window(a, COLUMNS, start, panel), with_window(taus, COLUMNS, start, new_taus)]


def _factor_panel(panel: Array, first_row: Index, costs: PassCosts) -> list[Array]:
    """Factor columns whose diagonal begins at `first_row`."""
    batch, height, width = panel.shape

    def step(j: Index, start: Index, panel: Array, taus: Array) -> list[Array]:
        top = start + j
        rows, columns = row_numbers(panel), column_numbers(panel)
        vector, tau, head = _reflector(window(panel, COLUMNS, j), top)
        reflected = _reflected(where(rows >= top, panel, 0), vector, tau.conj())
        updated = where(columns == j, where(rows == top, head, vector), where(tau == 0, panel, reflected))
        taus = where(column_numbers(taus) == j, tau, taus)
        return [where((rows >= top) & (columns >= j), updated, panel), taus]

    steps = min(height, width)
    carries = [panel, full([batch, 1, steps], 0, panel.type)]
    return matrices.for_columns(steps, step, carries, first_row, costs)


def _reflector(column: Array, top: Index) -> tuple[Array, Array, Array]:
    """As `larfg`: the v and tau that clear a column below row `top`, and the real value left in that row."""
    rows = row_numbers(column)
    active = where(rows >= top, column, 0)
    scale = matrices.safe_scale(active, ROWS)
    scaled = matrices.over_real(active, scale)
    alpha = window(scaled, ROWS, top)
    beta = -copysign(sqrt(matrices.squared_magnitude(scaled).sum(ROWS)), alpha.real)
    is_clear = ~((rows > top) & (column != 0)).reduce("or", False, ROWS)
    if column.type.is_complex:
        is_clear &= alpha.imag == 0
    gap = beta.astype(column.type) - alpha
    tau = where(is_clear, 0, matrices.over_real(gap, beta))
    vector = where(rows == top, 1, scaled / where(is_clear, 1, -gap))
    return vector, tau, where(is_clear, window(column, ROWS, top), (beta * scale).astype(column.type))
