"""Products that take each path of a grid's schedules, on matrix units above all. Their sums are exact."""

import random

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.opencl_devices import whole_numbers
from transfer import Shape
from transfer.element_type import ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Module

bf16 = jnp.bfloat16
BYTES = np.int8, np.uint8
TYPE_PAIRS = [(bf16, bf16), (np.float16, np.float16), *((x, y) for x in BYTES for y in BYTES)]


def numbers(shape, dtype, seed=0):
    """Bytes take their whole range."""
    if dtype in BYTES:
        return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)
    return whole_numbers(*shape, dtype=dtype, seed=seed)


def _wide(x):
    return np.int32 if x.dtype in BYTES else np.float32


def wide_einsum(formula):
    def product(x, y):
        sums = _wide(x)
        operands = (x, y) if x.dtype == y.dtype else (x.astype(sums), y.astype(sums))
        return jnp.einsum(formula, *operands, preferred_element_type=sums)

    return product


def _scales(*shape, dtype=bf16):
    return (whole_numbers(*shape, limit=3) / 4).astype(dtype)


def _by_channel(x, w, scale):
    return jnp.dot(x, w.astype(x.dtype) * scale, preferred_element_type=np.float32)


def _by_group(x, w, scale):
    weights = (w.astype(x.dtype) * scale).reshape(len(w), -1)
    return jnp.dot(x, weights.T, preferred_element_type=np.float32)


def _from_nibbles(x, w):
    weights = jnp.stack([w & 15, w >> 4], -1).reshape(len(w), -1).astype(x.dtype) - 8
    return jnp.dot(x, weights.T, preferred_element_type=np.float32)


def _convolution(layout, strides):
    return lambda x, w: lax.conv_general_dilated(
        x, w, strides, "SAME", dimension_numbers=layout, preferred_element_type=_wide(x)
    )


def _requantised(x, w, bias):
    return jnp.clip((wide_einsum("ik,jk->ij")(x, w) + bias) >> 10, -127, 127).astype(np.int8)


DEQUANTISING = {
    "scales by channel": (
        _by_channel,
        [numbers((4, 1056), bf16), numbers((1056, 272), np.int8), _scales(272)],
    ),
    "scales by group": (
        _by_group,
        [numbers((11, 384), np.float16), numbers((70, 6, 64), jnp.int4), _scales(70, 6, 1, dtype=np.float16)],
    ),
    "packed nibbles": (_from_nibbles, [numbers((3, 512), bf16), numbers((90, 256), np.uint8)]),
}
"""Products of few rows, each of which decodes its weights as it reads them."""

CASES = DEQUANTISING | {
    "bytes with an epilogue": (
        _requantised,
        [numbers((130, 144), np.uint8), numbers((72, 144), np.int8), numbers((72,), np.int32)],
    ),
    "deep and transposed": (wide_einsum("ki,kj->ji"), [numbers((2100, 24), bf16), numbers((2100, 40), bf16)]),
    "few rows and terms": (
        wide_einsum("bik,bjk->bij"),
        [numbers((3, 4, 48), bf16), numbers((3, 300, 48), bf16)],
    ),
    "convolution": (
        _convolution(("NHWC", "HWIO", "NHWC"), (2, 1)),
        [numbers((2, 11, 9, 16), np.int8), numbers((3, 3, 16, 20), np.int8)],
    ),
    "convolution with channels first": (
        _convolution(None, (1, 1)),
        [numbers((2, 3, 10, 12), bf16), numbers((24, 3, 3, 3), bf16)],
    ),
}


def random_product(seed, longest=200):
    """Any types and orientations, on sizes that may be odd. One side is often short."""
    dice = random.Random(seed)

    def size(least, most):
        unit = dice.choice([1, 2, 8, 16, 32])
        return -(-dice.randint(least, most) // unit) * unit

    sizes = {"b": dice.choice([1, 1, 3]), "i": size(64, longest), "k": size(64, 2 * longest)}
    sizes["j"] = dice.randint(2, 16) if dice.randrange(2) else size(17, longest)
    sizes["i"] = max(sizes["i"], (1 << 16) // (sizes["j"] * sizes["k"]) + 1)
    lhs, rhs, result = ("b" + "".join(dice.sample(x, 2)) for x in ("ik", "kj", "ij"))
    types = TYPE_PAIRS[seed % len(TYPE_PAIRS)]
    arguments = [
        numbers([sizes[x] for x in axes], type, seed) for axes, type in zip((lhs, rhs), types, strict=True)
    ]
    return wide_einsum(f"{lhs},{rhs}->{result}"), arguments


def ragged_product(seed, dtype, longest=130):
    """A module with both kinds of `ragged_dot`, and its arguments.

    Groups may be empty, end with a tile, leave rows over, or overlap. Floats have NaNs in one group's matrix
    and in one row, which must reach no other sums.
    """
    dice = random.Random(seed)
    rows, terms, columns = (dice.randint(48, longest) // unit * unit for unit in dice.choices([1, 8], k=3))
    batch, groups = dice.choice([(), (), (2,)]), dice.choice([1, 3, 9])
    ends = np.random.default_rng(seed).choice(
        [-1, 32, 64, rows + 5, *dice.sample(range(rows), 9)], (*batch, groups)
    )
    ends = np.int32(ends if seed % 3 == 0 else np.sort(ends))
    x, w = numbers((*batch, rows, terms), dtype), numbers((*batch, groups, terms, columns), dtype)
    if dtype not in BYTES:
        x[..., dice.randrange(rows), 1] = w[..., dice.randrange(groups), 2, 3] = np.nan
    arguments = x, w, numbers((*batch, rows, columns), dtype, seed=1), ends
    sums = ElementType.from_dtype(np.dtype(_wide(x)))

    def both(x, w, y, ends):
        transposed = ops.transpose(x, [*range(len(batch)), x.rank - 1, x.rank - 2])
        forward = ops.elementwise("add", ops.ragged_dot(x, w, ends, "rows", sums), 1)
        return [forward, ops.ragged_dot(transposed, y, ends, "terms", sums)]

    return Module(name="ragged", entry=ops.trace(both, map(Shape.of, arguments))), arguments
