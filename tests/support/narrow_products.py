"""Seeded products and convolutions of narrow operands, whose sums are exact in any order."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BYTES = [(x, y) for x in (np.int8, np.uint8) for y in (np.int8, np.uint8)]
BFLOATS = [(jnp.bfloat16, jnp.bfloat16)]


def operand_types(unit):
    """The pairs of types that a unit can take."""
    if unit.sums == "f32":
        return BFLOATS
    return [*BYTES, (np.int16, np.int16), (np.uint8, np.int16)] if unit.group == 2 else BYTES


def values(dice, shape, dtype):
    """Integers cover their whole range, with many at its ends."""
    generator = np.random.default_rng(dice.getrandbits(32))
    if not np.issubdtype(dtype, np.integer):
        return generator.integers(-8, 9, shape).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return generator.integers(low - 60, high + 61, shape).clip(low, high).astype(dtype)


def sum_type(types):
    return np.int32 if np.issubdtype(types[0], np.integer) else np.float32


def multiply(x, w):
    return lax.dot(
        x, w, preferred_element_type=np.int32 if jnp.issubdtype(x.dtype, np.integer) else np.float32
    )


def operands(types, rows=37, terms=70, columns=45):
    dice = random.Random(0)
    return values(dice, (rows, terms), types[0]), values(dice, (terms, columns), types[1])


def _supplied(dice, multiply, x, w):
    """A function that multiplies by weights which are an argument, a constant, or invariant in a loop."""

    def looped(xs, w):
        return lax.map(lambda x: multiply(x, w), xs)

    return dice.choice(
        [
            (multiply, x, w),
            (multiply, x, w),
            (lambda x: multiply(x, w), x),
            (looped, np.stack([x, x[::-1]]), w),
            (lambda xs: looped(xs, w), np.stack([x, x[::-1]])),
        ]
    )


def random_product(seed, types):
    """A function and its arguments."""
    dice = random.Random(f"product {seed}")
    sizes = {
        "b": dice.choice([1, 1, 3]),
        "m": dice.choice([9, 17, 32, 50, 131]),
        "h": dice.choice([1, 1, 3]),
        "n": dice.choice([5, 16, 24, 47, 64, 150]),
        "g": dice.choice([1, 1, 3]),
        "k": dice.choice([9, 30, 64, 101, 256]),
    }
    left, right = dice.choice(["bmgk", "bmgk", "gmbk", "bgkm"]), dice.choice(["bgkhn", "bhngk", "hgbkn"])
    result = dice.choice(["bmhn", "bmhn", "bhmn", "bhnm"])
    prologue = dice.choice(
        [lambda x: x, lambda x: x, lambda x: x[::-1], lambda x: x[jnp.arange(len(x)) // 2]]
    )
    epilogue = dice.choice([lambda y: y, lambda y: jnp.maximum(y, 3) + 1])

    def multiply(x, w):
        sums = sum_type(types)
        x, w = prologue(jnp.asarray(x)).astype(sums), prologue(jnp.asarray(w)).astype(sums)
        return epilogue(jnp.einsum(f"{left},{right}->{result}", x, w))

    x, w = (values(dice, [sizes[x] for x in names], t) for names, t in zip((left, right), types, strict=True))
    return _supplied(dice, multiply, x, w)


def random_convolution(seed, types):
    """A function and its arguments. Half of those on floats give both gradients."""
    dice = random.Random(f"convolution {seed}")
    layout = dice.choice([("NHWC", "HWIO", "NHWC"), ("NHWC", "OHWI", "NHWC"), ("NCHW", "OIHW", "NCHW")])
    groups, channels, features = (
        dice.choice([1, 1, 2]),
        dice.choice([3, 8, 13, 64]),
        dice.choice([16, 21, 40]),
    )
    height, width = dice.choice([(1, 1), (3, 3), (3, 3), (2, 5)])
    data = {
        "N": dice.choice([1, 2]),
        "H": dice.choice([6, 9]),
        "W": dice.choice([7, 12]),
        "C": groups * channels,
    }
    kernel = {"H": height, "W": width, "I": channels, "O": groups * features}
    options = {
        "window_strides": dice.choice([(1, 1), (1, 1), (2, 1), (2, 2)]),
        "padding": dice.choice(["SAME", "VALID"]),
        "rhs_dilation": dice.choice([(1, 1), (2, 1)]),
        "dimension_numbers": layout,
        "feature_group_count": groups,
    }

    def convolve(x, w):
        return lax.conv_general_dilated(*(jnp.asarray(a).astype(sum_type(types)) for a in (x, w)), **options)

    x = values(dice, [data[name] for name in layout[0]], types[0])
    w = values(dice, [kernel[name] for name in layout[1]], types[1])
    if sum_type(types) is np.int32 or dice.random() < 0.5:
        return _supplied(dice, convolve, x, w)

    def gradients(x, w, dy):
        return jax.vjp(convolve, x.astype(np.float32), w.astype(np.float32))[1](dy.astype(np.float32))

    return gradients, x, w, values(dice, jax.eval_shape(convolve, x, w).shape, types[0])
