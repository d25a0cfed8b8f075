"""Cyclic reduction where it is safe, and LAPACK elsewhere."""

import jax
import numpy as np
import pytest
from jax.lax.linalg import tridiagonal_solve
from numpy.testing import assert_array_equal

import xla_backend as xb
from tests.support.expansion import assert_near, lowered, random_array, run_on_xla
from xla_backend.hlo.evaluator import evaluate
from xla_backend.passes.tridiagonal_rewriter import TridiagonalRewriter


def _dominant(shape, columns, dtype):
    lower, diagonal, upper = (random_array(shape, dtype, seed) for seed in range(3))
    diagonal *= 1.01 * (abs(lower) + abs(upper)) / abs(diagonal)
    lower[..., 0] = upper[..., -1] = np.nan  # They lie outside the matrix.
    return lower, diagonal, upper, random_array((*shape, columns), dtype, 3)


def _without_lapack(*arguments):
    module = TridiagonalRewriter().run(lowered(tridiagonal_solve, *arguments))
    return evaluate(module.entry, arguments, lambda *_: pytest.fail("LAPACK was called"))[0]


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize(("shape", "columns"), [((2,), 1), ((3, 2, 17), 4), ((5, 64), 1), ((1000,), 2)])
def test_dominant_systems_need_no_lapack(shape, columns, dtype):
    arguments = _dominant(shape, columns, dtype)
    assert_near(_without_lapack(*arguments), run_on_xla(tridiagonal_solve, *arguments)[0], 16)


def test_a_laplacian_has_a_small_residual():
    ones, right = np.ones(500, np.float32), random_array((500, 1), np.float32)
    x = _without_lapack(-ones, 2 * ones, -ones, right)[:, 0].astype(np.float64)
    residual = np.convolve(x, [-1, 2, -1], "same") - right[:, 0]
    assert abs(residual).max() <= 64 * np.finfo(np.float32).eps * abs(x).max()


@pytest.mark.parametrize("middle", [(1, 0, 1), (3, 1e-9, 2), (0, 0, 0), (0, np.nan, 0)])
def test_other_systems_get_lapacks_answer(middle):
    pytest.importorskip("pyopencl")
    arguments = _dominant((2, 9), 2, np.float32)
    for array, value in zip(arguments, middle, strict=False):
        array[1, 4] = value
    executable = xb.compile(tridiagonal_solve, *arguments, platform="opencl")
    assert_array_equal(executable(*arguments), run_on_xla(tridiagonal_solve, *arguments)[0])


def test_a_call_whose_factors_are_read_stays():
    def factors(*arrays):
        layouts = [(0,)] * 3 + [(1, 0)]
        shapes = [*arrays, jax.ShapeDtypeStruct((), np.int32)]
        call = jax.ffi.ffi_call(
            "lapack_sgtsv_ffi", shapes, input_layouts=layouts, output_layouts=[*layouts, ()]
        )
        return call(*arrays)[1]

    module = lowered(factors, *_dominant((9,), 2, np.float32))
    assert TridiagonalRewriter().run(module) is module
