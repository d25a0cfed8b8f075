"""What docs/numerics.md promises of subnormals in products, convolutions, factorisations and calls."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.cpu import HOST, check, whole_numbers
from tests.support.custom_calls import call_of
from tests.support.ffi_library import ffi_library
from tests.support.matrix_units import UNITS, target_with
from xla_backend.runtime.call_registry import bind

STEP = 2.0**-133
"""The smallest bf16. Its small multiples are subnormal in f32 too, and their sums are exact."""


def _dot(subscripts):
    return functools.partial(jnp.einsum, subscripts, preferred_element_type=np.float32)


def _ragged(x, w, precision):
    return lax.ragged_dot(x, w, np.int32([20, 0, 28]), precision, np.float32)


def _convolve(x, w, precision, layout=("NHWC", "HWIO", "NHWC"), **options):
    x, w = x.astype(np.float32), w.astype(np.float32)
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=layout, precision=precision, **options
    )


def _data_gradient(dy, w, precision):
    x = jax.ShapeDtypeStruct((*dy.shape[:3], w.shape[2]), np.float32)
    return jax.linear_transpose(lambda x: _convolve(x, w, precision), x)(dy.astype(np.float32))[0]


def _filter_gradient(x, dy, precision):
    w = jax.ShapeDtypeStruct((3, 3, x.shape[3], dy.shape[3]), np.float32)
    return jax.linear_transpose(lambda w: _convolve(x, w, precision), w)(dy.astype(np.float32))[0]


PRODUCTS = {
    "tiles": (_dot("mk,kn->mn"), (50, 70), (70, 45)),
    "batched": (_dot("bkm,bnk->bmn"), (3, 40, 20), (3, 33, 40)),
    "split sums": (_dot("mk,kn->mn"), (16, 6000), (6000, 32)),
    "few rows": (_dot("mk,kn->mn"), (3, 600), (600, 700)),
    "few rows, transposed": (_dot("mk,nk->mn"), (3, 600), (700, 600)),
    "vector": (_dot("mk,k->m"), (70, 90), (90,)),
    "tiny": (_dot("bmk,bkn->bmn"), (20, 3, 3), (20, 3, 3)),
    "ragged": (_ragged, (48, 40), (3, 40, 35)),
    "windows": (_convolve, (2, 9, 8, 16), (3, 3, 16, 32)),
    "channels first": (
        functools.partial(_convolve, layout=("NCHW", "OIHW", "NCHW")),
        (1, 5, 9, 20),
        (4, 5, 3, 3),
    ),
    "pointwise": (_convolve, (2, 9, 8, 24), (1, 1, 24, 32)),
    "depthwise": (functools.partial(_convolve, feature_group_count=20), (1, 9, 8, 20), (3, 3, 1, 20)),
    "data gradient": (_data_gradient, (2, 9, 8, 32), (3, 3, 16, 32)),
    "filter gradient": (_filter_gradient, (2, 9, 8, 16), (2, 9, 8, 32)),
}
each_product = pytest.mark.parametrize("name", PRODUCTS)
each_type = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])


def _operands(name, dtype, *scales):
    shapes = PRODUCTS[name][1:]
    return [(whole_numbers(*x) * scale).astype(dtype) for x, scale in zip(shapes, scales, strict=True)]


@each_type
@each_product
def test_the_highest_precision_keeps_subnormals(name, dtype):
    multiply = functools.partial(PRODUCTS[name][0], precision="highest")
    check(multiply, *_operands(name, dtype, STEP, 1))


@pytest.mark.parametrize("unit", [name for name, offer in UNITS.items() if not offer.unit.keeps_subnormals])
@pytest.mark.parametrize("name", ["tiles", "windows"])
def test_the_highest_precision_avoids_a_unit_that_flushes(name, unit):
    multiply = functools.partial(PRODUCTS[name][0], precision="highest")
    flushing = target_with(unit).matrix_units[0]
    # A model of the unit may keep subnormals, but without instructions it cannot be used at all.
    broken = flushing._replace(instructions=tuple((x, "unreachable") for x, _ in flushing.instructions))
    target = dataclasses.replace(target_with(unit), matrix_units=(broken,))
    check(multiply, *_operands(name, jnp.bfloat16, 2.0**-70, 2.0**-70), target=target)


@each_type
@each_product
def test_a_prologue_and_an_epilogue_keep_subnormals_at_any_precision(name, dtype):
    def function(x, w):
        product = PRODUCTS[name][0](x * 2.0**70 * 2.0**63, w * 2.0**70 * 2.0**63, precision="default")
        return product * 2.0**-70 * 2.0**-70

    check(function, *_operands(name, dtype, STEP, STEP))


@pytest.mark.skipif(HOST.architecture != "x86_64", reason="only x86-64 flushes")
@pytest.mark.parametrize("name", ["tiles", "windows"])
def test_the_default_precision_flushes_on_x86(name):
    multiply = functools.partial(PRODUCTS[name][0], precision="default")
    operands = _operands(name, np.float32, STEP, 1)
    assert not xb.compile(multiply, *operands)(*operands).view(np.uint32).any()


# Factorisations and calls

SIZE = 12
"""Too large to be expanded, and too small for OpenBLAS to use its own threads."""
SUBNORMAL = np.float32(2.0**-140)


@pytest.mark.skipif(HOST.architecture != "x86_64", reason="only x86-64 flushes")
@pytest.mark.parametrize("batch", [1, 600])
def test_lapack_flushes_and_what_follows_it_does_not(batch):
    def function(a, b):
        solved = lax.linalg.triangular_solve(a, b, left_side=True)
        later = b + solved
        doubled = jax.pure_callback(lambda x: np.asarray(x) * 2, b, later)
        return solved, later * 2, doubled

    a = np.tile(np.eye(SIZE, dtype=np.float32) / 2, (batch, 1, 1))
    b = np.full_like(a, SUBNORMAL)
    with jax.default_device(jax.devices("xb_cpu")[0]):
        solved, later, doubled = map(np.asarray, jax.jit(function)(a, b))
    assert (solved == 0).all()
    assert (later == 2 * SUBNORMAL).all() and (doubled == 2 * SUBNORMAL).all()


def test_a_failed_lapack_call_puts_the_mode_back():
    call = bind(call_of("lapack_spotrf_ffi", [SUBNORMAL], [SUBNORMAL]), "cpu")
    with pytest.raises(xb.ExecutionError, match="lapack_spotrf_ffi"):
        call([SUBNORMAL])
    assert (SUBNORMAL * 2).view(np.uint32) == 2 * SUBNORMAL.view(np.uint32)


@pytest.mark.parametrize("name", ["ScaleOfSubnormals", "lapack_of_a_user"])
def test_a_users_handler_keeps_subnormals(name):
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ffi_library().Scale))
    call = bind(call_of(name, [SUBNORMAL], [SUBNORMAL], config=(("factor", np.float32(2)),)), "cpu")
    assert call([SUBNORMAL])[0] == 2 * SUBNORMAL


def _from_eigh(a):
    values, vectors = jnp.linalg.eigh(a)
    return vectors, jnp.diag(values), vectors.T


def _from_svd(a):
    u, values, v_adjoint = jnp.linalg.svd(a)
    return u, jnp.diag(values), v_adjoint


FACTORS = {
    "cholesky": lambda a: (factor := jnp.linalg.cholesky(a), factor.T),
    "eigh": _from_eigh,
    "lu": jax.scipy.linalg.lu,
    "qr": jnp.linalg.qr,
    "schur": lambda a: ((pair := jax.scipy.linalg.schur(a))[1], pair[0], pair[1].T),
    "solve": lambda a: (a, jnp.linalg.solve(a, a)),
    "svd": _from_svd,
}


@pytest.mark.parametrize("size", [4, 40])
@pytest.mark.parametrize("name", FACTORS)
def test_factorisations_of_tiny_and_huge_normal_numbers_are_right(name, size):
    noise = np.random.default_rng(0).normal(size=(size, size))
    matrix = noise @ noise.T / size + np.eye(size)
    with jax.default_device(jax.devices("xb_cpu")[0]):
        factorise = jax.jit(FACTORS[name])
        for scale in (1e-30, 1e30):
            factors = [np.asarray(x, np.float64) for x in factorise(np.float32(matrix * scale))]
            np.testing.assert_allclose(np.linalg.multi_dot(factors) / scale, matrix, rtol=0, atol=2e-5)
