"""Weights in the forms in which programs keep them, each with the function that decodes it."""

import jax.numpy as jnp
import numpy as np
from jax import lax

BF16 = jnp.bfloat16
GROUP = 32


def _integers(shape, low, high, dtype):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def _scales(*shape, dtype=BF16):
    """Numbers with eight significant bits, so that their products with weights round."""
    return (_integers(shape, 128, 256, np.float32) / 128).astype(dtype)


def _by_group(w, scale, axis):
    return w.astype(scale.dtype) * jnp.repeat(scale, GROUP, axis)


def _halved(shape, axis, divisor=2):
    return tuple(size // divisor if number == axis else size for number, size in enumerate(shape))


def nibbles(packed, axis):
    shape = list(packed.shape)
    shape[axis] *= 2
    return jnp.stack([packed & 15, packed >> 4], axis + 1).reshape(shape)


def plain(shape, axis, dtype=BF16):
    return (lambda w: w), [_integers(shape, -99, 100, dtype)]


def half(shape, axis):
    return plain(shape, axis, np.float16)


def cast(shape, axis):
    return (lambda w: w.astype(BF16)), [_integers(shape, -999, 1000, np.float32)]


def int8_by_channel(shape, axis, dtype=BF16):
    scale = np.expand_dims(_scales(shape[1 - axis], dtype=dtype), axis)
    return (lambda w, scale: w.astype(dtype) * scale), [_integers(shape, -128, 128, np.int8), scale]


def int4_by_group(shape, axis):
    arrays = [_integers(shape, -8, 8, jnp.int4), _scales(*_halved(shape, axis, GROUP))]
    return (lambda w, scale: _by_group(w, scale, axis)), arrays


def nibbles_with_zero_points(shape, axis):
    def decode(packed, zero, scale):
        return _by_group(nibbles(packed, axis).astype(BF16) - jnp.repeat(zero, GROUP, axis), scale, axis)

    groups = _halved(shape, axis, GROUP)
    packed = _integers(_halved(shape, axis), 0, 256, np.uint8)
    return decode, [packed, _integers(groups, 0, 16, BF16), _scales(*groups)]


def nibbles_across_channels(shape, axis):
    def decode(packed, scale):
        return _by_group(nibbles(packed, 1 - axis).astype(np.int8) - 8, scale, axis)

    packed = _integers(_halved(shape, 1 - axis), 0, 256, np.uint8)
    return decode, [packed, _scales(*_halved(shape, axis, GROUP))]


def nibbles_in_halves(shape, axis):
    def decode(packed, scale):
        return _by_group(jnp.concatenate([(packed << 4) >> 4, packed >> 4], axis), scale, axis)

    packed = _integers(_halved(shape, axis), -128, 128, np.int8)
    return decode, [packed, _scales(*_halved(shape, axis, GROUP))]


def nibbles_in_words(shape, axis):
    def decode(packed, scale):
        shifts = np.arange(0, 32, 4, dtype=np.uint32).reshape(-1, *[1] * (1 - axis))
        return _by_group(((jnp.expand_dims(packed, axis + 1) >> shifts) & 15).reshape(shape), scale, axis)

    packed = _integers(_halved(shape, axis, 8), 0, 1 << 32, np.uint32)
    return decode, [packed, _scales(*_halved(shape, axis, GROUP))]


FORMS = [
    *(plain, half, cast, int8_by_channel, int4_by_group),
    *(nibbles_with_zero_points, nibbles_across_channels, nibbles_in_halves, nibbles_in_words),
]
"""Each takes the weights' shape and their axis of terms. It gives a decoder, and the arrays for it."""


def layer(form, rows, terms, columns, axis):
    """A product of a few rows with weights of some form, whose sums are exact, and its arguments."""
    decode, arrays = form((columns, terms) if axis else (terms, columns), axis)

    def function(x, *arrays):
        w = decode(*arrays)
        return lax.dot_general(x.astype(w.dtype), w, (((1,), (axis,)), ((), ())), preferred_element_type="f")

    return function, [_integers((rows, terms), -1, 2, BF16), *arrays]
