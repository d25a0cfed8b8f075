"""Products with few rows, as in generating text: quantised weights, both layouts, caches and odd sizes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORKLOADS = {}
rng = np.random.default_rng(4)
bf16 = jnp.bfloat16


def workload(group):
    return lambda build: WORKLOADS.setdefault(build.__name__, (group, build))


def normal(*shape, scale=1.0, dtype=bf16):
    return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)


def codes(low, high, *shape, dtype=np.int8):
    return rng.integers(low, high, shape).astype(dtype)


def normalised(x):
    wide = x.astype(np.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


@workload("weights")
def packed_int4_with_zero_points(big):
    """Two weights to a byte, as [columns, terms], with a scale and a zero point for each 128 terms."""
    size = 8192 if big else 1664

    def decoded(packed, zero, scale):
        weights = jnp.stack([packed & 15, packed >> 4], -1).reshape(size, -1, 128)
        return ((weights.astype(bf16) - zero.astype(bf16)) * scale).reshape(size, size)

    def generate(layers, x):
        def step(x, _):
            for layer in layers:
                x = normalised(x @ decoded(*layer).T)
            return x, x

        return lax.scan(step, x, length=3)[1]

    def layer():
        groups = size, size // 128, 1
        packed = codes(0, 256, size, size // 2, dtype=np.uint8)
        return packed, codes(7, 9, *groups, dtype=np.uint8), normal(*groups, scale=0.01)

    return generate, ([layer() for _ in range(3)], normal(1, size))


@workload("weights")
def stacked_int4_layers_batch_7(big):
    """A scan over layers of `int4` weights, as [terms, columns], with a scale for each 32 terms."""
    size = 4096 if big else 1120

    def apply(weights, scales, x):
        def layer(x, parameters):
            w, scale = parameters
            return normalised(x + x @ (w.astype(bf16) * jnp.repeat(scale, 32, 0))), None

        return lax.scan(layer, x, (weights, scales))[0]

    weights = codes(-8, 8, 6, size, size, dtype=jnp.int4)
    return apply, (weights, normal(6, size // 32, size, scale=0.005), normal(7, size))


@workload("weights")
def int8_activations_batch_2(big):
    size = 8191 if big else 1801

    def apply(weights, x):
        for first, second in weights:
            for w in (first, second.T):
                x = jnp.clip(lax.dot(x, w, preferred_element_type=np.int32) >> 12, -127, 127).astype(np.int8)
        return x

    weights = [[codes(-127, 128, size, size) for _ in range(2)] for _ in range(2)]
    return apply, (weights, codes(-127, 128, 2, size))


@workload("weights")
def tied_f16_vocabulary_batch_13(big):
    words, size = (128_256, 4096) if big else (15_013, 576)

    def predict(table, tokens):
        return jax.nn.log_softmax((normalised(table[tokens]) @ table.T).astype(np.float32))

    return predict, (normal(words, size, scale=0.01, dtype=np.float16), codes(0, words, 13, dtype=np.int32))


@workload("caches")
def int8_cache_attention(big):
    """One query for each head of three sequences, against keys and values with a scale for each place."""
    length = 32_000 if big else 3001

    def attend(q, keys, key_scales, values, value_scales):
        scores = jnp.einsum("bhgd,bthd->bhgt", q, keys.astype(bf16) * key_scales)
        mix = jax.nn.softmax(scores.astype(np.float32) / 10).astype(bf16)
        return jnp.einsum("bhgt,bthd->bhgd", mix, values.astype(bf16) * value_scales)

    def cache():
        return codes(-127, 128, 3, length, 4, 96), normal(3, length, 4, 1, scale=0.01)

    return attend, (normal(3, 4, 3, 96), *cache(), *cache())


@workload("caches")
def sharp_attention_for_one_query(big):
    """Most of the probabilities are subnormal."""
    length = 65_536 if big else 4099
    scores = rng.uniform(-102, -89, (8, length)).astype(np.float32)
    scores[:, -1] = 0

    def attend(scores, values, payoffs):
        mix = jax.nn.softmax(scores)
        return jnp.einsum("ht,htd->hd", mix, values), mix @ payoffs

    return attend, (scores, normal(8, length, 80, dtype=np.float32), normal(length, dtype=np.float32))
