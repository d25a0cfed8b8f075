"""Small models, and awkward values, for builds on every target. Each is a function and its arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xla_backend.aot.functions import AotFunction
from xla_backend.frontend.programs import read_program
from xla_backend.hlo.evaluator import evaluate
from xla_backend.runtime.call_registry import bind

f32, i32 = np.float32, np.int32


def normal(*shape):
    return f32(np.random.default_rng(shape).normal(0, np.prod(shape[:-1]) ** -0.5, shape))


def convolve(x, weights, stride=1):
    return lax.conv_general_dilated(
        x, weights, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def cnn(images):
    x = jax.nn.relu(convolve(images, normal(3, 3, 3, 8)) + normal(8))
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = jax.nn.relu(convolve(x, normal(3, 3, 8, 12), 2))
    return jax.nn.softmax(x.reshape(len(x), -1) @ normal(48, 10))


def transformer(x):
    q, k, v = jnp.moveaxis((jax.nn.standardize(x) @ normal(16, 48)).reshape(len(x), 3, 2, 8), 1, 0)
    scores = jnp.where(np.tri(len(x), dtype=bool), jnp.einsum("qhd,khd->hqk", q, k) / 8**0.5, -np.inf)
    x += jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), v).reshape(x.shape) @ normal(16, 16)
    return x + jax.nn.gelu(x @ normal(16, 32)) @ normal(32, 16)


def kalman(readings):
    dynamics, sensor = f32(np.eye(4) + 0.1 * np.eye(4, k=2)), f32(np.eye(2, 4))

    def step(state, reading):
        mean, covariance = dynamics @ state[0], dynamics @ state[1] @ dynamics.T + 0.01 * jnp.eye(4)
        gain = jnp.linalg.solve(sensor @ covariance @ sensor.T + 0.1 * jnp.eye(2), sensor @ covariance).T
        mean += gain @ (reading - sensor @ mean)
        return (mean, covariance - gain @ sensor @ covariance), mean

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1]


MODELS = {
    "cnn": (cnn, 7 * normal(2, 8, 8, 3)),
    "transformer": (transformer, 3 * normal(7, 16)),
    "kalman": (kalman, 4 * normal(20, 2)),
}

_FLOATS = f32([0, -0.0, 1e-45, -3e-39, 0.5, -1.5, 2.5, 65520, 2**31, -3e38, np.inf, -np.inf, np.nan])
_INTEGERS = i32([0, 1, -1, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31), 12345678])


def _integers(x, y):
    shifts = lax.shift_left(x, y), lax.shift_right_arithmetic(x, y), lax.shift_right_logical(x, y)
    return lax.div(x, y), lax.rem(x, y), *shifts, lax.clz(x), jnp.abs(x.astype(np.int8) * 5), x.astype(f32)


def _floats(x, y):
    narrow = x.astype(jnp.bfloat16), x.astype(np.float16).astype(f32), x.astype(i32), x.astype(np.uint8)
    return (
        jnp.minimum(x, y),
        jnp.maximum(x, y),
        jnp.floor(x),
        jnp.round(x),
        jnp.sqrt(x),
        x * 2,
        x / y,
        *narrow,
    )


def _selections(x, y):
    """These resemble a minimum or a maximum, but for zeros and NaNs."""
    pairs = [(x, y), (x, 0.0), (0.0, x)]
    relations = jnp.less, jnp.less_equal, jnp.greater, lambda a, b: ~(a > b)
    return [jnp.where(holds(a, b), a, b) for holds in relations for a, b in pairs]


def _bytes(x):
    pieces = lax.bitcast_convert_type(x, np.uint8)
    return pieces, lax.bitcast_convert_type(pieces[:, 1:3], np.int16), x + _INTEGERS


def _unaligned(data):
    """Bytes lie at odd addresses, where some processors fault on a wider access."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(data, f32) * 2, np.uint8), data + 1


def _indexing(x, indices):
    gathered, dropped = jnp.take(x, indices, mode="clip"), x.at[indices].set(9, mode="drop")
    return (
        gathered,
        dropped,
        lax.dynamic_slice(x, [indices[8]], [3]),
        x[:0].sum(),
        lax.pad(x, 5.0, [(-2, 3, 1)]),
    )


def _orders(x, key):
    bits = jax.random.bits(jax.random.wrap_key_data(key), [40])
    return lax.top_k(x, 3)[1], x.max(), x[1:2].max(), jnp.argsort(bits), jnp.cumsum(bits)


def _loop(a, b, count):
    return lax.fori_loop(0, count, lambda _, pair: (pair[1], pair[0][::-1]), (a, b))


def _calls(x):
    """A function that is called too often to be inlined."""
    function = jax.jit(lambda x: 3 * x[::-1] + 1)
    for _ in range(10):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    return function(x)


EXACT = {
    "integers": (_integers, _INTEGERS.repeat(11), np.tile(_INTEGERS, 11)),
    "floats": (_floats, _FLOATS.repeat(13), np.tile(_FLOATS, 13)),
    "selections": (_selections, _FLOATS.repeat(13), np.tile(_FLOATS, 13)),
    "scalar_selection": (lambda x: jnp.where(x < 0, x, 0), f32(-0.0)),
    "bytes": (_bytes, _INTEGERS[::-1].copy()),
    "unaligned": (_unaligned, _FLOATS[:-1].view(np.uint8).reshape(-1, 4)),
    "indexing": (_indexing, _FLOATS, _INTEGERS),
    "orders": (_orders, _FLOATS, np.uint32([1, 2])),
    "calls": (_calls, _INTEGERS),
    "loop": (_loop, np.arange(70, dtype=i32), -np.arange(70, dtype=i32), i32(3)),
}


@functools.cache
def case(name):
    """The function as a build takes it, its arguments, and the evaluator's results."""
    function, *arguments = (MODELS | EXACT)[name]
    imported = AotFunction.of_program(f"model_{name}", read_program(function, arguments, "cpu"))
    arrays = list(map(np.asarray, arguments))
    return (
        imported,
        arrays,
        evaluate(imported.module.entry, arrays, lambda call, x: bind(call, "cpu")(x)),
    )
