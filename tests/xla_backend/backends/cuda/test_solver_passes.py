"""The calls of cuSOLVER and cuFFT that programs become. SciPy stands in for those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from tests.support.cuda import absent_gpu, library_calls, optimized
from tests.support.expansion import lowered
from tests.support.solver_cases import (
    FACTORISATIONS,
    TRANSFORMS,
    TYPES,
    assert_is_svd,
    assert_like_lapack,
    awkward_matrices,
    random_operands,
)
from xla_backend.hlo.evaluator import evaluate


@pytest.fixture(autouse=True)
def wide_types():
    absent_gpu()
    with jax.enable_x64():
        yield


def _lapack(routine, a, other=None):
    """The matrix's new contents, and the further results."""
    name = routine.name.replace("syevj", "syevd")
    name = {"orgqr": "ungqr", "syevd": "heevd"}.get(name, name) if a.dtype.kind == "c" else name
    function = (get_blas_funcs if name == "trsm" else get_lapack_funcs)(name, [a])
    if routine.name == "trsm":
        operation = ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"].index(routine.transpose_a)
        options = not routine.left_side, routine.lower, operation, routine.unit_diagonal
        return [function(1, other.T, a, *options)]
    if routine.name == "potrf":
        return function(a, lower=True, clean=False)
    if routine.name == "getrf":
        factors, pivots, info = function(a)
        return factors, pivots + 1, info
    if routine.name in ("syevd", "syevj"):
        values, vectors, info = function(a, lower=True)
        return vectors, values, info
    *results, _, info = function(a) if other is None else function(a, other)
    return *results, info


def _transform(transform, x):
    axes = range(-len(transform.lengths), 0)
    norm = "forward" if transform.kind.startswith("I") else "backward"
    y = getattr(np.fft, f"{transform.kind.lower()}n")(x, transform.lengths, axes, norm)
    if transform.kind != "IRFFT":
        return [y]
    hermitian = np.fft.rfftn(y, transform.lengths, axes, "forward")
    assert_allclose(x, hermitian, atol=1e-4)
    return [y, np.full_like(x, np.nan)]


def _serve(instruction, arrays):
    call, shapes = instruction.attributes["library_call"], instruction.shape.tuple_shapes
    if hasattr(call, "lengths"):
        results = _transform(call, *arrays)
    else:
        each = [_lapack(call, a.T, *others) for a, *others in zip(*arrays, strict=True)]
        results = zip(*[(a.T, *rest) for a, *rest in each], strict=True)
    return [np.array(x, shape.element_type.dtype) for x, shape in zip(results, shapes, strict=True)]


def _check(function, arguments):
    module = optimized(function, *arguments, lower=lowered)
    assert_like_lapack(evaluate(module.entry, arguments, _serve), function, arguments)
    return library_calls(module)


@pytest.mark.parametrize(("number", "name"), list(enumerate(FACTORISATIONS)))
def test_factorisations(number, name):
    function, shapes, routines = FACTORISATIONS[name]
    calls = _check(function, random_operands(shapes, [np.float32, np.complex128][number % 2]))
    assert [("all " if call.is_batched else "") + call.name for call in calls] == routines


@pytest.mark.parametrize("dtype", TYPES)
def test_an_svd_through_eigenvectors_is_as_accurate_as_its_type(dtype):
    a = awkward_matrices(35, dtype)
    module = optimized(lambda a: tuple(jnp.linalg.svd(a)), a, lower=lowered)
    assert "syevd" in [call.name for call in library_calls(module)]
    assert_is_svd(a, *evaluate(module.entry, [a], _serve))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    function, shape = TRANSFORMS[name]
    assert _check(function, random_operands([shape], np.complex64))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (jnp.linalg.cholesky, (30, 30)),
        (jnp.linalg.inv, (5000, 3, 3)),
        (jnp.linalg.qr, (500, 9, 9)),
        (jnp.linalg.inv, (0, 50, 50)),
        (jnp.fft.fft, (4, 64)),
        (jnp.fft.fft, (0, 8192)),
    ],
)
def test_small_problems_stay_ours(function, shape):
    assert not library_calls(optimized(function, jax.ShapeDtypeStruct(shape, np.float32), lower=lowered))
