"""Products on tensor cores, in our own kernels and in FP8, against the evaluator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import xla_backend as xb
from stream_executor.cuda.blas import OLDEST_FP8_ARCHITECTURE
from tests.support.cuda import library_calls
from tests.support.grid_products import CASES, numbers, ragged_product, random_product, wide_einsum
from tests.support.library_cases import FP8_PRODUCTS
from tests.support.opencl_devices import check, check_module
from tests.support.programs import module_of, run
from xla_backend.backends.cuda.backend import CudaCompiler
from xla_backend.passes.call_inliner import CallInliner


@pytest.fixture
def no_libraries(monkeypatch):
    """With no such pass at all, convolutions would go to the device's DNN library."""
    monkeypatch.setattr(CudaCompiler, "library_passes", lambda *_: [CallInliner()])


def uses_unit(executable):
    return "mma.sync" in executable.text("asm")


@pytest.mark.parametrize("name", CASES)
def test_fused_products(cuda, no_libraries, name):
    function, arguments = CASES[name]
    assert uses_unit(check(cuda, function, *arguments))


@pytest.mark.parametrize("seed", range(60))
def test_random_products(cuda, no_libraries, seed):
    function, arguments = random_product(seed, longest=300)
    assert uses_unit(check(cuda, function, *arguments))


@pytest.mark.parametrize("formula", ["ik,kj->ij", "ki,jk->ij"])
def test_the_largest_tiles(cuda, no_libraries, formula):
    check(
        cuda,
        wide_einsum(formula),
        *(numbers(x, jnp.bfloat16) for x in _shapes(formula, i=2056, j=2312, k=104)),
    )


def _shapes(formula, **sizes):
    return [[sizes[axis] for axis in axes] for axes in formula.partition("->")[0].split(",")]


def test_sums_of_bytes_wrap(cuda):
    x = np.full((32, 40_000), 255, np.uint8)
    assert uses_unit(check(cuda, wide_einsum("ik,jk->ij"), x, x))


@pytest.mark.parametrize("weights", [np.int8, np.uint8, jnp.int4, jnp.float8_e4m3fn])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_weights_round_as_the_program_says(cuda, rows, dtype, weights):
    """Each row picks one row of weights, so the sums show their every bit."""
    x = np.eye(rows, 160, 7, dtype=dtype)
    w = np.random.default_rng(0).integers(-128, 128, (160, 520)).astype(weights)
    scale = np.random.default_rng(1).normal(size=520).astype(dtype)
    precision = "highest" if dtype is np.float32 else None
    check(cuda, lambda x, w, s: jnp.dot(x, w.astype(dtype) * s, precision=precision), x, w, scale)


@pytest.mark.parametrize("size", [48, 256])
def test_the_highest_precision_keeps_subnormals(cuda, size):
    x, y = numbers((size, size), jnp.bfloat16) * jnp.bfloat16(2.0**-130), np.eye(size, dtype=jnp.bfloat16)
    check(cuda, lambda x, y: jnp.dot(x, y, precision="highest"), x, y)


@pytest.mark.parametrize("seed", range(24))
def test_ragged_products(cuda, seed):
    dtype = [jnp.bfloat16, np.int8, np.float16, np.float32][seed % 4]
    assert uses_unit(check_module(cuda, *ragged_product(seed, dtype, longest=400))) == (
        dtype is not np.float32
    )


def test_the_gradients_of_ragged_dot():
    def with_gradients(x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
        return y, *pull_back(jnp.sign(y))

    sizes = np.int32([700, 0, 1, 299, 1024, 10])
    arguments = numbers((2050, 136), jnp.bfloat16), numbers((6, 136, 264), jnp.bfloat16), sizes
    actual = xb.compile(with_gradients, *arguments, platform="cuda")(*arguments)
    for pair in zip(actual, run(module_of(with_gradients, *arguments), *arguments), strict=True):
        assert_array_equal(*pair)


@pytest.mark.parametrize("name", FP8_PRODUCTS)
def test_fp8_products(cuda, name):
    function, arguments, expected = FP8_PRODUCTS[name]
    (gemm,) = library_calls(check(cuda, function, *arguments).module)
    has_fp8 = cuda.executor.architecture >= OLDEST_FP8_ARCHITECTURE
    assert gemm.lhs_type == (expected["lhs_type"] if has_fp8 else "bfloat16")


@pytest.mark.parametrize("rows", [2, 17, 1000])
def test_fp8_takes_any_rows_a_nan_and_a_scale_of_zero(cuda, rows):
    x, y = (numbers(shape, jnp.float8_e4m3fn) for shape in [(rows, 528), (528, 1040)])
    x[1, 3] = np.nan
    for scale in np.float32([0, 2]):
        check(cuda, lambda x, y, s: jnp.dot(x, y, preferred_element_type=np.float32) * s, x, y, scale)


def test_a_chain_of_overlapping_launches_reads_nothing_too_early(cuda):
    """Its weights change between products, and all its arrays take turns in the same memory."""

    def step(_, carry):
        x, w = carry
        y = jnp.sign(jnp.dot(x, w, preferred_element_type=np.float32) - 1).astype(x.dtype)
        return y, jnp.roll(w, 1, 0) * (1 - 2 * y[0] ** 2)

    x, w = numbers((4, 1024), jnp.bfloat16), numbers((1024, 1024), jnp.bfloat16)
    check(cuda, lambda *carry: lax.fori_loop(0, 100, step, carry), x, w)
