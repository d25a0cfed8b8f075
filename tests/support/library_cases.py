"""Products and convolutions that are large enough for NVIDIA's libraries. Their sums are exact."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.opencl_devices import whole_numbers

NHWC = ("NHWC", "HWIO", "NHWC")


def _einsum(formula):
    return lambda *operands: jnp.einsum(formula, *operands)


def _convolve(x, w, strides=(1, 1), padding="SAME", layout=NHWC, **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def _with_gradients(**options):
    def all_three(x, w):
        y, pull_back = jax.vjp(lambda x, w: _convolve(x, w, **options), x, w)
        return y, *pull_back(jnp.sign(y))

    return all_three


PRODUCTS = {
    "plain": (jnp.matmul, [(130, 96), (96, 120)]),
    "odd sizes": (jnp.matmul, [(131, 97), (97, 101)]),
    "transposed operands": (lambda x, y: x.T @ y.T, [(96, 136), (120, 96)]),
    "transposed result": (lambda x, y: (x @ y).T, [(136, 96), (96, 120)]),
    "bias": (lambda x, y, bias: x @ y + bias, [(4, 40, 96), (96, 120), (120,)]),
    "batched": (jnp.matmul, [(3, 2, 64, 48), (3, 2, 48, 72)]),
    "interleaved batch": (_einsum("qhd,khd->hqk"), [(64, 6, 48), (72, 6, 48)]),
    "two batch levels": (_einsum("bhqk,bkhd->bqhd"), [(2, 3, 64, 72), (2, 72, 3, 48)]),
    "batch last": (_einsum("ikb,kjb->bij"), [(64, 48, 6), (48, 72, 6)]),
    "crossed contraction": (_einsum("iab,baj->ij"), [(136, 8, 12), (12, 8, 120)]),
    "two rows": (jnp.matmul, [(2, 100), (100, 6000)]),
}
"""Each is one call of cuBLASLt, in f32 at least."""

INTEGER_PRODUCTS = {
    "plain": ("ik,kj->ij", [(132, 100), (100, 124)]),
    "transposed": ("ki,jk->ji", [(96, 136), (120, 96)]),
    "interleaved batch": ("qhd,khd->hqk", [(64, 6, 52), (76, 6, 52)]),
    "twelve rows": ("ik,jk->ij", [(12, 100), (6004, 100)]),
}


def integer_product(name):
    formula, shapes = INTEGER_PRODUCTS[name]
    arguments = [np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in shapes]
    return lambda x, y: jnp.einsum(formula, x, y, preferred_element_type=np.int32), arguments


CONVOLUTIONS = {
    "strided with uneven padding": (_with_gradients(strides=(2, 2)), [(4, 16, 14, 16), (3, 3, 16, 24)], 3),
    "three channels": (_with_gradients(strides=(2, 1)), [(4, 20, 20, 3), (5, 5, 3, 16)], 3),
    "channels first": (_with_gradients(layout=None, padding="VALID"), [(2, 12, 15, 17), (20, 12, 3, 2)], 3),
    "dilated groups": (
        _with_gradients(rhs_dilation=(2, 1), feature_group_count=2),
        [(3, 12, 12, 16), (3, 3, 8, 16)],
        3,
    ),
    "depthwise": (_with_gradients(feature_group_count=32), [(4, 16, 16, 32), (3, 3, 1, 32)], 1),
    "one channel": (_with_gradients(), [(4, 40, 40, 1), (3, 3, 1, 16)], 0),
    "one dimension": (_with_gradients(strides=(1,), layout=None), [(4, 16, 99), (16, 16, 5)], 3),
    "three dimensions": (
        _with_gradients(strides=(1, 1, 2), layout=None),
        [(2, 8, 6, 7, 9), (16, 8, 3, 3, 3)],
        3,
    ),
    "negative padding": (_with_gradients(padding=((-1, 2), (1, -2))), [(4, 12, 12, 16), (3, 3, 16, 16)], 3),
    "transposed": (
        lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"),
        [(2, 9, 9, 16), (3, 3, 16, 16)],
        1,
    ),
    "transposed with gradients": (
        _with_gradients(padding=((0, 0), (3, 3)), lhs_dilation=(2, 2)),
        [(3, 12, 18, 64), (5, 5, 64, 32)],
        3,
    ),
    "relu alone": (lambda x, w: jax.nn.relu(_convolve(x, w)), [(2, 12, 12, 16), (3, 3, 16, 16)], 1),
    "residual": (
        lambda x, w, bias: jax.nn.relu(_convolve(x, w) * 0.5 + bias + 2 * x),
        [(2, 12, 12, 16), (3, 3, 16, 16), (16,)],
        1,
    ),
    "residual with channels first": (
        lambda x, w: _convolve(x, w, layout=None) + x,
        [(4, 4, 24, 24), (4, 4, 3, 3)],
        1,
    ),
}
"""Each with its calls of cuDNN."""


def operands(shapes, dtype=np.float32):
    return [whole_numbers(*shape, dtype=dtype, limit=1, seed=seed) for seed, shape in enumerate(shapes)]


def _fp8(shapes, types=("float8_e4m3fn",) * 2):
    return [
        whole_numbers(*shape, dtype=jnp.dtype(type), limit=2)
        for shape, type in zip(shapes, types, strict=True)
    ]


def _wide_dot(x, y, **options):
    return jnp.matmul(x, y, preferred_element_type=np.float32, **options)


def _scaled_operands(x, y, x_scale, y_scale):
    return (x.astype(jnp.bfloat16) * x_scale) @ (y.astype(jnp.bfloat16) * y_scale).T


def _powers(*shape):
    return np.exp2(whole_numbers(*shape, limit=1)).astype(jnp.bfloat16)


_E4M3 = {"lhs_type": "float8_e4m3fn", "rhs_type": "float8_e4m3fn"}
_WIDENED = {"lhs_type": "bfloat16"}
_ALIGNED, _BY_ROWS = [(131, 96), (96, 128)], [(131, 96), (128, 96)]
FP8_PRODUCTS = {
    "plain": (_wide_dot, _fp8(_ALIGNED), _E4M3 | {"result_type": "float32", "has_scale": False}),
    "two types in a batch": (
        lambda x, y: lax.dot_general(x, y, (([2], [1]), ([0], [0])), preferred_element_type=np.float16),
        _fp8([(3, 75, 96), (3, 96, 80)], ["float8_e5m2", "float8_e4m3fn"]),
        {"lhs_type": "float8_e5m2", "rhs_type": "float8_e4m3fn", "result_type": "float16"},
    ),
    "scaled result and bias": (
        lambda x, y, scale, bias: (_wide_dot(x, y) * scale).astype(bias.dtype) + bias,
        [*_fp8(_ALIGNED), np.float32(0.25), whole_numbers(128, dtype=jnp.bfloat16)],
        _E4M3 | {"result_type": "bfloat16", "has_scale": True, "has_bias": True},
    ),
    "scaled operands": (
        _scaled_operands,
        [*_fp8(_BY_ROWS), np.array(0.5, jnp.bfloat16), np.array(3, jnp.bfloat16)],
        _E4M3 | {"result_type": "bfloat16", "has_scale": True},
    ),
    "scales by row and column": (
        _scaled_operands,
        [*_fp8(_BY_ROWS), _powers(131, 1), _powers(128, 1)],
        _E4M3,
    ),
    "scales by term": (_scaled_operands, [*_fp8([(144, 96), (144, 96)]), _powers(96), _powers(96)], _WIDENED),
    "odd terms": (_wide_dot, _fp8([(131, 97), (97, 128)]), _WIDENED),
    "two of e5m2": (_wide_dot, _fp8(_ALIGNED, ["float8_e5m2"] * 2), _WIDENED),
    "highest precision": (lambda x, y: _wide_dot(x, y, precision="highest"), _fp8(_ALIGNED), _WIDENED),
}
"""Each with its arguments, and some fields of its call on a GPU that has FP8."""


def random_product(seed):
    """Any order of each array's axes, sizes that may be odd or 1, and sometimes a bias or a wider result."""
    dice = random.Random(seed)
    batch, rows, columns, depth = (x[: dice.choice([1, 1, 2])] for x in ("ab", "ij", "mn", "kl"))
    batch = batch * dice.randrange(2)
    sizes = {axis: dice.choice([1, 2, 5]) for axis in "abjnl"}
    sizes |= {axis: dice.choice([48, 104, 129, 130]) for axis in "im"} | {"k": dice.choice([33, 96, 100])}
    arrays = batch + rows + depth, batch + depth + columns, batch + rows + columns
    lhs, rhs, result = ("".join(dice.sample(x, len(x))) if dice.random() < 0.6 else x for x in arrays)
    dtype, bias_factor = dice.choice([np.float32, jnp.bfloat16, np.float16]), dice.randrange(2)
    result_type = dice.choice([dtype, np.float32])

    def product(x, y, bias):
        z = jnp.einsum(f"{lhs},{rhs}->{result}", x, y, preferred_element_type=result_type)
        return z + bias.astype(result_type) if bias_factor else z

    return product, operands([[sizes[axis] for axis in axes] for axes in (lhs, rhs, result[-1])], dtype)
