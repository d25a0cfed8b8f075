"""Random products and convolutions with awkward sizes, zero points and epilogues, whose results are exact."""

import jax.numpy as jnp
import numpy as np
from jax import lax

_BYTES = [(x, y) for x in (np.int8, np.uint8) for y in (np.int8, np.uint8)]
_TYPES = [*_BYTES, *_BYTES, (np.int8, np.int8), (np.int16, np.int8), (np.int16, np.int16)]
_TYPES += [(np.int32, np.int32), (np.float32, np.float32), (np.float32, np.int8)]
_SIZES = [1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 33, 40]
_EINSUMS = [
    "mk,kn->mn",
    "mk,nk->mn",
    "km,kn->nm",
    "bmk,bkn->bmn",
    "mkb,knb->mnb",
    "bmk,nk->mbn",
    "kmb,bnk->mn",
]
_LAYOUTS = [("NHWC", "HWIO", "NHWC"), ("NHWC", "OHWI", "NHWC"), ("NCHW", "OIHW", "NCHW")]


def _pick(generator, choices):
    return choices[generator.integers(len(choices))]


def _codes(generator, shape, type, is_small):
    """Integers over the type's whole range, or else so small that sums of floats are exact."""
    low, high = (-4, 4) if is_small else (np.iinfo(type).min, np.iinfo(type).max)
    return np.clip(generator.integers(2 * low - 2, 2 * high + 2, shape), low, high).astype(type)


def _product(generator):
    formula = _pick(generator, _EINSUMS)
    sizes = {"b": _pick(generator, [1, 2, 5, 9]), "k": _pick(generator, [*_SIZES, 64, 131, 700])}
    sizes |= {name: _pick(generator, _SIZES) for name in "mn"}
    shapes = [[sizes[name] for name in names] for names in formula.partition("-")[0].split(",")]
    return (lambda x, w, sums: jnp.einsum(formula, x, w, preferred_element_type=sums)), shapes


def _convolution(generator):
    layouts = _pick(generator, _LAYOUTS)
    size = _pick(generator, _SIZES)
    groups, inputs, outputs = _pick(
        generator, [(1, size, _pick(generator, _SIZES))] * 3 + [(size, 1, 1), (size, 1, 2), (2, size, 5)]
    )
    window = generator.integers(1, 5, 2) if generator.integers(4) else (1, 1)
    strides, dilations = generator.choice([1, 1, 2], (2, 2))
    spreads = (1, 1) if generator.integers(5) else (2, 2)
    padding = generator.integers(-1, 3, (2, 2)) * generator.integers(2)
    images = {"N": generator.integers(1, 3), "C": groups * inputs, "H": 9, "W": generator.integers(9, 12)}
    filters = {"O": groups * outputs, "I": inputs, "H": window[0], "W": window[1]}
    shapes = [images[name] for name in layouts[0]], [filters[name] for name in layouts[1]]

    def convolve(x, w, sums):
        if x.dtype != w.dtype:
            x, w = x.astype(sums), w.astype(sums)
        steps = strides if spreads == (1, 1) else (1, 1), padding.tolist(), spreads, dilations
        return lax.conv_general_dilated(x, w, *steps, layouts, groups, preferred_element_type=sums)

    return convolve, shapes


def _with_zero_point(generator, type, sums):
    if np.dtype(type).itemsize == 4 or generator.integers(2):
        return lambda codes: codes
    zero = int(_pick(generator, [3, 3, 128, -128, 300] if sums is np.int32 else [3]))
    wide = _pick(generator, [sums, np.int16])
    return lambda codes: codes.astype(wide) - zero


def _epilogue(generator):
    def requantize(sums):
        channels = np.arange(sums.shape[-1], dtype=np.int32)
        return jnp.clip((sums.astype(np.int32) + channels) >> (channels % 5 + 7), -128, 127).astype(np.int8)

    return _pick(generator, [lambda sums: sums, requantize, lambda sums: sums.astype(np.float32) * 2.0**-130])


def quantized_layer(seed):
    """A function and its arguments. The weights are among those, or else constant."""
    generator = np.random.default_rng(seed)
    multiply, shapes = _pick(generator, [_product, _convolution])(generator)
    types = _pick(generator, _TYPES)
    sums = np.float32 if np.float32 in types else np.int32
    x, w = (_codes(generator, *pair, sums is np.float32) for pair in zip(shapes, types, strict=True))
    left, right = (_with_zero_point(generator, type, sums) for type in types)
    finish = _epilogue(generator)

    def layer(x, weights=w):
        return finish(multiply(left(x), right(jnp.asarray(weights)), sums))

    return (layer, x, w) if generator.integers(3) == 0 else (layer, x)
