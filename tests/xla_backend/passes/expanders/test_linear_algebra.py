import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

from codegen.targets.costs import CPU_COSTS
from tests.support.expansion import (
    assert_near,
    expand,
    lowered,
    opcodes_of,
    random_array,
    run_expanded,
    run_jax,
    run_on_xla,
    traced,
)
from transfer.element_type import S32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.passes.expanders.expansion import prefers_lapack
from xla_backend.support.errors import InvalidArgumentError

SQUARE = [((), 1), ((2,), 3), ((), 8), ((2, 1), 11), ((2,), 45), ((0,), 3), ((), 0)]
RECTANGULAR = [(1, 1), (2, 3, 3), (5, 2), (2, 5), (12, 3), (2, 10, 13), (2, 40, 35), (33, 66), (0, 3, 2)]
TYPES = [np.float32, np.complex128]


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def positive_definite(batch, size, dtype):
    a = random_array([*batch, size, size], dtype)
    return a @ adjoint(a) + size * np.eye(size, dtype=dtype)


def spoil(a, lower):
    """With NaNs in the triangle that must not be read."""
    keep = np.tri(a.shape[-1], dtype=bool)
    return np.where(keep if lower else keep.T, a, np.nan)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("batch", "size"), SQUARE)
def test_cholesky(batch, size, dtype):
    a = positive_definite(batch, size, dtype)
    expected = np.linalg.cholesky(a)
    for lower in (True, False):
        (actual,) = run_expanded(traced(lambda a, lower=lower: ops.cholesky(a, lower), a), spoil(a, lower))
        assert_near(actual, expected if lower else adjoint(expected), 8)
    assert_near(run_jax(linalg.cholesky, a)[0], expected, 8)


@pytest.mark.parametrize("platform", ["cpu", "generic"])
def test_cholesky_fails_for_one_matrix_of_a_batch(platform):
    a = np.array([[[4, 2], [2, 2]], [[1, 2], [2, 1]], [[1, 1], [1, 1]]], np.float32)
    np.testing.assert_array_equal(
        run_jax(linalg.cholesky, a, platform=platform)[0], run_on_xla(linalg.cholesky, a)[0]
    )


@pytest.mark.parametrize(("batch", "size"), [((2,), 3), ((), 9), ((2,), 37), ((), 0)])
@pytest.mark.parametrize("transpose", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_triangular_solve(batch, size, transpose):
    for left, lower, unit in itertools.product([False, True], repeat=3):
        a = random_array([*batch, size, size], np.complex64) / 8 + 2 * np.eye(size, dtype=np.complex64)
        b = random_array([*batch, *((size, 2) if left else (2, size))], np.complex64, seed=1)
        flags = {"left_side": left, "lower": lower, "unit_diagonal": unit, "transpose_a": transpose}
        module = traced(lambda a, b, flags=flags: ops.triangular_solve(a, b, **flags), a, b)
        (x,) = run_expanded(module, spoil(a, lower), b)
        a = np.tril(a) if lower else np.triu(a)
        a = np.where(np.eye(size, dtype=bool) & unit, 1, a)
        a = {"NO_TRANSPOSE": a, "TRANSPOSE": a.swapaxes(-1, -2), "ADJOINT": adjoint(a)}[transpose]
        assert_near(a @ x if left else x @ a, b, 8)


@pytest.mark.parametrize(("left", "lower", "transpose"), list(itertools.product([False, True], repeat=3)))
def test_trsm_matches_lapack(left, lower, transpose):
    def solve(a, b):
        flags = {"left_side": left, "lower": lower, "transpose_a": transpose, "conjugate_a": left}
        return linalg.triangular_solve(a, b, unit_diagonal=lower, **flags)

    a, b = positive_definite([], 3, np.complex64), random_array((3, 2) if left else (2, 3), np.complex64)
    assert_near(run_jax(solve, a, b)[0], run_on_xla(solve, a, b)[0], 8)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", RECTANGULAR)
def test_lu_matches_lapack(shape, dtype):
    a = random_array(shape, dtype)
    actual, expected = run_jax(linalg.lu, a), run_on_xla(linalg.lu, a)
    assert_near(actual[0], expected[0], 100)
    np.testing.assert_array_equal(actual[1], expected[1])


def test_lu_of_singular_matrices():
    a = np.array(
        [[[0, 1, 2], [0, 2, 4], [0, 4, 1]], [[1, 2, 4], [2, 4, 8], [4, 8, 16]], np.zeros((3, 3))], np.float32
    )
    for actual, expected in zip(run_jax(linalg.lu, a), run_on_xla(linalg.lu, a), strict=True):
        np.testing.assert_array_equal(actual, expected)

    def getrf(a):
        shapes = [a.shape, Shape(S32, (3, 3)), Shape(S32, (3,))]
        layouts = ((1, 2, 0),), ((1, 2, 0), (1, 0), (0,))
        return ops.unpack(ops.custom_call("lapack_sgetrf_ffi", [a], shapes, layouts=layouts))

    assert run_expanded(traced(getrf, a), a.swapaxes(1, 2))[2].tolist() == [1, 2, 1]


@pytest.mark.parametrize(("dtype", "platform"), [(np.float32, "generic"), (np.complex128, "cpu")])
@pytest.mark.parametrize("shape", RECTANGULAR)
def test_qr_matches_lapack(shape, dtype, platform):
    a = random_array(shape, dtype)
    for actual, expected in zip(
        run_jax(linalg.qr, a, platform=platform), run_on_xla(linalg.qr, a), strict=True
    ):
        assert_near(actual, expected, 100)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_qr_at_extreme_scales(scale):
    a = random_array([4, 3], np.float32) * np.float32(scale)
    a[:, 1] = 0
    for actual, expected in zip(run_jax(linalg.qr, a), run_on_xla(linalg.qr, a), strict=True):
        assert_near(actual, expected, 8)


def check_eigh(a, vectors, values):
    assert_near(values, np.linalg.eigvalsh(a.astype(np.complex128)), 16)
    assert_near(vectors * values[..., None, :] @ adjoint(vectors), a, 32)
    assert_near(adjoint(vectors) @ vectors, np.broadcast_to(np.eye(a.shape[-1]), a.shape), 16)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("batch", "size"), [((), 1), ((), 2), ((2,), 3), ((2,), 8), ((), 17), ((0,), 2)])
def test_eigh(batch, size, dtype):
    a = random_array([*batch, size, size], dtype)
    a, lower = a + adjoint(a), size % 2 == 0
    check_eigh(a, *run_jax(lambda a: linalg.eigh(a, lower=lower, symmetrize_input=False), spoil(a, lower)))


def test_eigh_of_degenerate_matrices():
    def eigh(a):
        shapes = [a.shape, Shape(a.element_type, a.dimensions[:-1])]
        return ops.unpack(ops.custom_call("Eigh", [a], shapes, backend_config=b"1,1,100,1e-6"))

    a = np.array([np.zeros((5, 5)), np.eye(5), np.ones((5, 5)), np.full((5, 5), np.nan)], np.float32)
    vectors, values = run_expanded(traced(eigh, a), a * np.float32(1e30))
    check_eigh(a[:3], vectors[:3], values[:3] / np.float32(1e30))
    assert np.isnan(values[3]).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (7, 4), (2, 5), (14, 11)])
def test_svd(shape, dtype):
    """Of a full-rank, a rank-one and a zero matrix."""
    a = np.stack([random_array(shape, dtype), np.ones(shape, dtype), np.zeros(shape, dtype)])
    u, values, v = run_jax(lambda a: jnp.linalg.svd(a, full_matrices=dtype is np.float32), a)
    assert_near(values, np.linalg.svd(a.astype(np.complex128), compute_uv=False), 16)
    assert_near(u[..., : min(shape)] * values[:, None] @ v[:, : min(shape)], a, 32)
    for gram in (adjoint(u) @ u, v @ adjoint(v)):
        assert_near(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape), 16)


@pytest.mark.parametrize(
    ("target", "shape", "result_count"),
    [("Eigh", (2, 3), 2), ("Qr", (3,), 2), ("Qr", (3, 3), 2), ("Qr", (3, 3), 1), ("ApproxTopK", (3,), 1)],
)
def test_a_malformed_call_is_refused(target, shape, result_count):
    module = traced(
        lambda a: ops.unpack(ops.custom_call(target, [a], [a.shape] * result_count)), np.ones(shape)
    )
    with pytest.raises(InvalidArgumentError, match=r"custom_call\(f64"):
        expand(module)


def test_half_precision_is_factored_in_single():
    a = positive_definite([], 6, np.float16)
    (actual,) = run_expanded(traced(lambda a: ops.cholesky(a, True), a), a)
    assert_near(actual, np.linalg.cholesky(a.astype(np.float64)), 1)


@pytest.mark.parametrize(
    ("function", "size", "calls"),
    [(jnp.linalg.inv, 3, 0), (jnp.linalg.inv, 20, 3), (jnp.linalg.cholesky, 6, 0), (jnp.linalg.eigh, 2, 1)],
)
def test_only_tiny_factorisations_leave_lapack(function, size, calls):
    module = expand(
        lowered(function, np.eye(size, dtype=np.float32)), keep=lambda x: prefers_lapack(x, CPU_COSTS.passes)
    )
    assert opcodes_of(module).count("custom_call") == calls
