"""Factorisations and Fourier transforms that are large enough for NVIDIA's libraries."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax.lax import linalg

from tests.support.expansion import assert_near, random_array, run_on_xla

TYPES = [np.float32, np.float64, np.complex64, np.complex128]


def _adjoint(a):
    return a.conj().swapaxes(-1, -2)


def _dominant(a):
    """Well conditioned, whichever triangle is read and whatever is on the diagonal."""
    size = a.shape[-1]
    return a / size + 2 * jnp.eye(size, dtype=a.dtype)


def _cholesky(a):
    """The upper triangle is not the lower one's mirror, and must not be read."""
    lower = jnp.tril(_dominant(a), -1) + 3 * jnp.eye(a.shape[-1], dtype=a.dtype)
    return linalg.cholesky(lower + jnp.triu(a, 1), symmetrize_input=False)


def _lu(a):
    """Pivots that no rounding could change: the largest of each column is in the next row."""
    rows, columns = a.shape[-2:]
    return linalg.lu(a + 40 * jnp.roll(jnp.eye(rows, columns, dtype=a.dtype), 1, 0))


def _eigh(a, lower):
    vectors, values = linalg.eigh(a, lower=lower, symmetrize_input=False)
    return values, (vectors * values[..., None, :].astype(a.dtype)) @ _adjoint(vectors)


def awkward_matrices(size, dtype):
    """A stack whose singular values are random, graded, equal, mostly zero, and all zero."""
    a = random_array((5, size, size), np.promote_types(dtype, np.float64), 1)
    u, _, v_adjoint = np.linalg.svd(a)
    a[1] = (u[1] * np.logspace(0, -20, size)) @ v_adjoint[1]
    a[2], a[3], a[4] = u[2], a[3, :, :3] @ a[3, :3], 0
    return a.astype(dtype)


def assert_is_svd(a, u, values, v_adjoint):
    """Each matrix's errors must be a few roundings of its own largest singular value."""
    wide = np.promote_types(a.dtype, np.float64)
    expected = np.linalg.svd(a.astype(wide), compute_uv=False)
    tolerance = 50 * np.finfo(a.dtype).eps
    assert (abs(values - expected) <= tolerance * expected[..., :1]).all()
    product = (u.astype(wide) * values[..., None, :]) @ v_adjoint
    assert (abs(product - a) <= tolerance * expected[..., :1, None]).all()
    for columns in (u.astype(wide), _adjoint(v_adjoint).astype(wide)):
        assert (abs(_adjoint(columns) @ columns - np.eye(columns.shape[-1])) <= tolerance).all()


def _solve(**options):
    return lambda a, b: linalg.triangular_solve(_dominant(a), b, **options)


def _solve_itself(a):
    a = _dominant(a)
    return linalg.triangular_solve(a, a, left_side=True)


FACTORISATIONS = {
    "cholesky": (_cholesky, [(70, 70)], ["potrf"]),
    "a few choleskys": (_cholesky, [(2, 301, 301)], ["potrf"]),
    "many choleskys": (_cholesky, [(3, 100, 7, 7)], ["all potrf"]),
    "lu": (_lu, [(70, 70)], ["getrf"]),
    "tall lus": (_lu, [(2, 90, 67)], ["getrf"]),
    "wide lu": (_lu, [(35, 90)], ["getrf"]),
    "many lus": (_lu, [(300, 9, 9)], ["all getrf"]),
    "tall qrs": (jnp.linalg.qr, [(2, 90, 67)], ["geqrf", "orgqr"]),
    "wide qr": (jnp.linalg.qr, [(35, 90)], ["geqrf", "orgqr"]),
    "complete qr": (lambda a: jnp.linalg.qr(a, "complete"), [(90, 35)], ["geqrf", "orgqr"]),
    "lower eighs": (lambda a: _eigh(a, True), [(2, 67, 67)], ["all syevd"]),
    "upper eigh": (lambda a: _eigh(a, False), [(40, 40)], ["all syevd"]),
    "many eighs": (lambda a: _eigh(a, True), [(90, 9, 9)], ["all syevj"]),
    "a few solves": (_solve(left_side=True), [(2, 301, 301), (2, 301, 3)], ["trsm"]),
    "solve with itself": (_solve_itself, [(40, 40)], ["trsm"]),
}
"""A function, its operands' dimensions, and the routines that it calls."""

for _left, _lower, _transpose in itertools.product([False, True], repeat=3):
    _options = {"left_side": _left, "lower": _lower, "transpose_a": _transpose}
    _options |= {"conjugate_a": _left, "unit_diagonal": _left == _lower}
    _batch = (5,) if _lower == _transpose else ()
    FACTORISATIONS[f"solve {_left} {_lower} {_transpose}"] = (
        _solve(**_options),
        [(*_batch, 37, 37), (*_batch, *((37, 5) if _left else (5, 37)))],
        ["all trsm" if _batch else "trsm"],
    )

TRANSFORMS = {
    "forward": (jnp.fft.fft, (5, 1024)),
    "inverse of a prime length": (jnp.fft.ifft, (5, 1009)),
    "leading axis": (lambda x: jnp.fft.fft(x, axis=0), (100, 50)),
    "three dimensions": (lambda x: jnp.fft.ifftn(jnp.fft.fftn(x) * x), (12, 20, 21)),
    "from real": (lambda x: jnp.fft.rfft2(x.real), (3, 40, 45)),
    "to real": (lambda x: (jnp.fft.irfft(x), x), (9, 257)),
    "to real of odd length": (lambda x: jnp.fft.irfft(x, 513), (9, 257)),
    "to real in two dimensions": (jnp.fft.irfft2, (3, 40, 25)),
    "to real in three dimensions": (lambda x: jnp.fft.irfftn(x, (13, 16, 21)), (13, 16, 11)),
}
"""A function of a complex array, which is not Hermitian, and that array's dimensions."""


def random_operands(shapes, dtype, seed=0):
    return [random_array(shape, dtype, seed + number) for number, shape in enumerate(shapes)]


def assert_like_lapack(results, function, arguments):
    for actual, expected in zip(results, run_on_xla(function, *arguments), strict=True):
        if expected.dtype.kind == "i":
            np.testing.assert_array_equal(actual, expected)
        else:
            assert_near(actual, expected, 100)
