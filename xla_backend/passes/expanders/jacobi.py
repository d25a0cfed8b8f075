"""Hermitian eigenvalues and singular values, by Jacobi rotations.

A round rotates each row of the upper half against its partner in the lower half, all at once, and then
moves the rows as in a round-robin tournament. A sweep of size - 1 rounds pairs every two rows once and
leaves them in their first order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from transfer.element_type import PRED, S32
from xla_backend.hlo.arrays import (
    Array,
    Index,
    apply,
    concatenate,
    constant,
    copysign,
    for_loop,
    full,
    sqrt,
    where,
    while_loop,
)
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.matrices import COLUMNS, ROWS, column_numbers, row_numbers, take_rows

_MOST_SWEEPS = 60


class _Rotation(NamedTuple):
    """For each pair of rows, the rotation that diagonalises [[p, g], [conj(g), q]], as [batch, pairs, 1]."""

    sine: Array
    """The sine of its angle, times the phase of g."""
    versine: Array
    """One less the cosine. Adding small corrections keeps thousands of rotations orthogonal."""
    shift: Array
    """What p loses and q gains."""

    @staticmethod
    def of(p: Array, q: Array, g: Array, is_needed: Array) -> _Rotation:
        size = where(is_needed, abs(g), 1)
        ratio = (q - p) / (size * 2)
        tangent = where(is_needed, copysign(1 / (abs(ratio) + sqrt(ratio * ratio + 1)), ratio), 0)
        secant = sqrt(tangent * tangent + 1)
        sine = matrices.times_real(matrices.over_real(g, size), tangent / secant)
        return _Rotation(sine, tangent * tangent / (secant * (secant + 1)), tangent * size)

    def of_rows(self, matrix: Array) -> Array:
        upper, lower = _halves(matrix)
        new_upper = upper - (matrices.times_real(upper, self.versine) + self.sine * lower)
        new_lower = lower - (matrices.times_real(lower, self.versine) - self.sine.conj() * upper)
        return concatenate([new_upper, new_lower], ROWS)


def _halves(matrix: Array) -> tuple[Array, Array]:
    half = matrix.shape[ROWS] // 2
    return matrix[:, :half], matrix[:, half:]


def _next_round(matrix: Array) -> Array:
    upper, lower = _halves(matrix)
    if upper.shape[ROWS] == 1:
        return matrix
    return concatenate([upper[:, :1], lower[:, :1], upper[:, 1:-1], lower[:, 1:], upper[:, -1:]], ROWS)


def _sweep_until_still(
    rotate: Callable[[Array, Array], tuple[Array, Array, Array]], matrix: Array
) -> tuple[Array, Array, Array]:
    """The final matrix, the product of the rotations of its rows, and LAPACK's `info`.

    `rotate` does one round on the first two, and also tells which pairs needed it. A matrix that needs none
    is not changed by the sweeps that the rest of its batch still needs.
    """
    batch, size, _ = matrix.shape

    def one_round(_: Index, matrix: Array, basis: Array, moved: Array) -> list[Array]:
        matrix, basis, is_needed = rotate(matrix, basis)
        return [matrix, basis, moved | is_needed]

    def sweep(count: Array, matrix: Array, basis: Array, moved: Array) -> list[Array]:
        return [count + 1, *for_loop(size - 1, one_round, [matrix, basis, full(moved.shape, False, PRED)])]

    basis = matrices.identity_like(full([batch, size, size], 0, matrix.type))
    carries = [constant(0, S32), matrix, basis, full([batch, size // 2, 1], True, PRED)]
    _, matrix, basis, moved = while_loop(
        lambda count, *state: (count < _MOST_SWEEPS) & state[2].any(), sweep, carries
    )
    is_spoiled = ~apply("is_finite", abs(matrix))
    failed = moved.reduce("or", False, ROWS) | is_spoiled.reduce("or", False, ROWS, COLUMNS)
    return matrix, basis, failed.astype(S32).reshape(batch)


def _rotate_both_sides(a: Array, basis: Array) -> tuple[Array, Array, Array]:
    """One round for `eigh`, which rotates rows and columns alike."""
    half = a.shape[ROWS] // 2
    p, q = _halves(matrices.diagonal(a).real[..., None])
    g = matrices.diagonal(a[:, :half, half:])[..., None]
    epsilon = float(np.finfo(p.type.dtype).eps)
    # The matrix was scaled to a largest element of 1.
    is_needed = abs(g) > sqrt(abs(p * q)) * (epsilon / 2) + epsilon**2
    rotation = _Rotation.of(p, q, g, is_needed)
    a = rotation.of_rows(rotation.of_rows(a).adjoint)
    # The elements that the rotations aim at are known better than they were just computed.
    new_diagonal = concatenate([p - rotation.shift, q + rotation.shift], ROWS).astype(a.type)
    distance = abs(row_numbers(a) - column_numbers(a))
    a = where(distance == 0, new_diagonal, where(distance == half, 0, a))
    return _next_round(_next_round(a).transposed).transposed, _next_round(rotation.of_rows(basis)), is_needed


def eigh(a: Array) -> tuple[Array, Array, Array]:
    """The eigenvectors as columns, the ascending eigenvalues and `info`, from the lower triangle alone."""
    size = a.shape[ROWS]
    rows, columns = row_numbers(a), column_numbers(a)
    a = where(rows > columns, a, where(rows == columns, a.real.astype(a.type), a.adjoint))
    scale = matrices.safe_scale(a, ROWS, COLUMNS)
    even = size + size % 2
    a, basis, info = _sweep_until_still(_rotate_both_sides, matrices.over_real(a, scale).pad_to(even, even))
    values, order = matrices.in_order(matrices.diagonal(a).real[:, :size] * scale[:, 0], "LT")
    return take_rows(basis[:, :size, :size], order).adjoint, values, info


def _rotate_one_side(a: Array, basis: Array) -> tuple[Array, Array, Array]:
    """One round for `right_vectors`, which makes pairs of rows orthogonal."""
    upper, lower = _halves(a)
    p, q = (matrices.squared_magnitude(rows).sum(COLUMNS) for rows in (upper, lower))
    g = (upper * lower.conj()).sum(COLUMNS)
    epsilon = float(np.finfo(p.type.dtype).eps)
    tolerance = epsilon * max(2, a.shape[COLUMNS] ** 0.5 / 2)
    # A row far below the rounding error of the largest element, which is 1, needs no direction.
    is_needed = (abs(g) > sqrt(p) * sqrt(q) * tolerance) & (apply("minimum", p, q) > epsilon**4)
    rotation = _Rotation.of(p, q, g, is_needed)
    return _next_round(rotation.of_rows(a)), _next_round(rotation.of_rows(basis)), is_needed


def right_vectors(a: Array) -> tuple[Array, Array, Array]:
    """As `Svd.right_vectors`."""
    size = a.shape[ROWS]
    rows, basis, info = _sweep_until_still(_rotate_one_side, a.adjoint.pad_to(size + size % 2, size))
    return rows[:, :size], basis[:, :size, :size], info
