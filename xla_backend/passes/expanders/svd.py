"""The singular value decomposition, given a way to find the right singular vectors of a square matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from transfer.element_type import C128, F64
from xla_backend.hlo.arrays import Array, concatenate, full, sqrt, where
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.matrices import COLUMNS, ROWS, take_rows

Factorisation = Callable[[Array], tuple[Array, Array, Array]]


@dataclass(frozen=True, kw_only=True)
class Svd:
    """Gives U, the descending singular values, the adjoint of V, and `info`."""

    right_vectors: Factorisation
    """For a square A whose largest element is 1: the adjoints of A V and of V, in any order, and `info`."""
    qr: Callable[[Array], tuple[Array, Array]]
    householder_product: Callable[[Array, Array], Array]

    def __call__(self, a: Array, full_matrices: bool) -> tuple[Array, Array, Array, Array]:
        _, height, width = a.shape
        if height == width:
            return self._of_square(a)
        if height < width:
            v, values, u_adjoint, info = self(a.adjoint, full_matrices)
            return u_adjoint.adjoint, values, v.adjoint, info
        packed, taus = self.qr(a)
        triangle = matrices.lower_triangle(packed[:, :width].transposed).transposed
        u, values, v_adjoint, info = self._of_square(triangle)
        if full_matrices:
            packed = packed.pad_to(height)
            u = matrices.extended_by_identity(u, height)
        return self.householder_product(packed, taus) @ u, values, v_adjoint, info

    def _of_square(self, a: Array) -> tuple[Array, Array, Array, Array]:
        scale = matrices.safe_scale(a, ROWS, COLUMNS)
        rows, basis, info = self.right_vectors(matrices.over_real(a, scale))
        values, order = matrices.in_order(sqrt(matrices.squared_magnitude(rows).sum(COLUMNS))[..., 0], "GT")
        # The rows are orthogonal. Their QR factorisation normalises them and supplies those that vanish.
        packed, taus = self.qr(take_rows(rows, order).adjoint)
        u = self.householder_product(packed, taus)
        is_flipped = matrices.diagonal(packed).real[:, None] < 0
        return where(is_flipped, -u, u), values * scale[:, 0], take_rows(basis, order), info


def right_vectors_by_eigh(
    a: Array, eigh: Factorisation, orthonormalised: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """`Svd.right_vectors` from one Hermitian eigenproblem. As in LAPACK, errors are relative to all of A."""
    size = a.shape[ROWS]
    wide = a.astype(C128 if a.type.is_complex else F64)
    if a.type is not wide.type:
        # Squaring loses half of the digits, which leaves all that the narrow type has.
        v, _, info = eigh(wide.adjoint @ wide)
    else:
        # The eigenvalues of [[0, A^H], [A, 0]] are the singular values and their negatives, and the upper
        # half of an eigenvector is a multiple of v. Near zero they mix, which the larger ones must not feel.
        vectors, _, info = eigh(concatenate([full(a.shape, 0, a.type), a], ROWS).pad_to(2 * size))
        v = orthonormalised(vectors[:, :size, size:].flip(COLUMNS))
    return (wide @ v).adjoint.astype(a.type), v.adjoint.astype(a.type), info
