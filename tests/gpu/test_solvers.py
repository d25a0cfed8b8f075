"""cuSOLVER, cuBLAS's triangular solves and cuFFT, against the host's libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import xla_backend as xb
from tests.support.solver_cases import (
    FACTORISATIONS,
    TRANSFORMS,
    TYPES,
    assert_is_svd,
    assert_like_lapack,
    awkward_matrices,
    random_operands,
)


@pytest.fixture(autouse=True)
def wide_types_and_whole_graphs(caplog):
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        yield
    assert not [record for record in caplog.get_records("call") if "without a CUDA graph" in record.message]


def _check(function, shapes, dtype):
    """A replay must follow its operands, and repeat its bits."""
    executable = xb.compile(function, *random_operands(shapes, dtype), platform="cuda")
    for seed in (0, 5):
        arguments = random_operands(shapes, dtype, seed)
        results = jax.tree.leaves(executable(*arguments))
        assert_like_lapack(results, function, arguments)
    for again, first in zip(jax.tree.leaves(executable(*arguments)), results, strict=True):
        assert_array_equal(again, first)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_factorisations(name, dtype):
    _check(*FACTORISATIONS[name][:2], dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("size", "rows", "columns"), [(30, 30, 30), (67, 67, 67), (300, 300, 201), (90, 41, 90)]
)
def test_an_svd_is_as_accurate_as_its_type(size, rows, columns, dtype):
    a = awkward_matrices(size, dtype)[:, :rows, :columns].copy()
    executable = xb.compile(lambda a: tuple(jnp.linalg.svd(a, full_matrices=False)), a, platform="cuda")
    results = executable(a)
    assert_is_svd(a, *results)
    a[2, 1, 3] = np.nan
    for spoiled, whole in zip(executable(a), results, strict=True):
        assert np.isnan(spoiled[2]).all()
        assert_array_equal(spoiled[:2], whole[:2])


@pytest.mark.parametrize("shape", [(1100, 33, 33), (2049, 2049)])
def test_eigenproblems_that_are_too_large_for_one_batched_call(shape):
    _check(jnp.linalg.eigvalsh, [shape], np.float32)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, dtype):
    _check(TRANSFORMS[name][0], [TRANSFORMS[name][1]], dtype)


@pytest.mark.parametrize("shape", [(40, 40), (200, 200), (1500, 1500), (50, 12, 12), (9, 300, 300)])
def test_inside_a_loop_of_a_graph(shape):
    def program(x):
        def step(carry):
            trips, x = carry
            square = x @ x.mT / x.shape[-1] + 9 * jnp.eye(x.shape[-1], dtype=x.dtype)
            x = jnp.linalg.solve(square, x) + jnp.linalg.cholesky(square)
            x = x + jnp.linalg.eigvalsh(square)[..., None] / 9 if x.shape[-1] <= 32 else x
            return trips + 1 + (x.max() > 1e9), jnp.fft.irfft(jnp.fft.rfft(x) * 0.5)

        return lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))[1]

    _check(program, [shape], np.float32)


@pytest.mark.parametrize("shape", [(2, 300, 300), (200, 6, 6)])
@pytest.mark.parametrize("fault", [-1, np.nan])
def test_only_the_matrix_that_is_not_positive_definite_fails(shape, fault):
    a = np.broadcast_to(4 * np.eye(shape[-1], dtype=np.float32), shape).copy()
    a[1, -1, -1] = fault
    factors = xb.compile(jnp.linalg.cholesky, a, platform="cuda")(a)
    assert np.isnan(np.diag(factors[1])).all()
    assert_array_equal(factors[0], a[0] / 2)


@pytest.mark.parametrize("fault", [np.inf, np.nan])
def test_only_the_matrix_that_is_not_finite_has_no_eigenvalues(fault):
    a = np.stack([np.diag(np.arange(99, dtype=np.float32))] * 2)
    a[1, 5, 2] = fault
    values = xb.compile(jnp.linalg.eigvalsh, a, platform="cuda")(a)
    assert_allclose(values, [np.arange(99), np.full(99, np.nan)], atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 130, 130), (200, 6, 6)])
def test_a_solve_does_not_hide_a_nan(shape):
    a = np.broadcast_to(np.eye(shape[-1])[::-1], shape).copy()
    a[1, 3, -4] = np.nan
    inverses = xb.compile(jnp.linalg.inv, a, platform="cuda")(a)
    assert np.isnan(inverses[1]).any()
    assert_array_equal(inverses[0], a[0])


@pytest.mark.parametrize("shift", [9, 0])
def test_tridiagonal_systems_with_and_without_pivoting(shift):
    def program(lower, diagonal, upper, right):
        return lax.linalg.tridiagonal_solve(lower, diagonal + shift, upper, right)

    _check(program, [(70, 300)] * 3 + [(70, 300, 2)], np.float64)


def test_a_saved_executable_keeps_its_calls(tmp_path):
    def program(x):
        return jnp.fft.irfft(jnp.linalg.solve(x + 99 * jnp.eye(70, dtype=x.dtype), x))

    arguments = random_operands([(70, 70)], np.complex64)
    xb.compile(program, *arguments, platform="cuda").save(tmp_path / "solve.xbx")
    assert_like_lapack([xb.load(tmp_path / "solve.xbx")(*arguments)], program, arguments)
