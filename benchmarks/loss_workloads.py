"""Programs for compare.py whose cost easily depends on a threshold, on their data or on their spelling.

They are sized for a CPU. A group holds one kind of program and its neighbours.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

WORKLOADS = {}
MILLION = 1 << 20
rng = np.random.default_rng(0)


def add(group, name, function, *makers):
    """Each maker gives one argument. A program with an argument of 64 bits turns those types on."""

    def build(big):
        arguments = tuple(make() for make in makers)
        jax.config.update(
            "jax_enable_x64", any(x.dtype.itemsize == 8 and x.dtype.kind != "c" for x in arguments)
        )
        return function, arguments

    WORKLOADS[name] = group, build


def normal(*shape, scale=1, dtype=np.float32):
    return lambda: (scale * rng.standard_normal(shape)).astype(dtype)


def uniform(low, high, *shape, dtype=np.float32):
    return lambda: rng.uniform(low, high, shape).astype(dtype)


def signal(*shape):
    return lambda: normal(*shape)() + 1j * normal(*shape)()


# The largest elements


def top(k):
    return lambda x: lax.top_k(x, k)[0]


for k in (1, 64, 65, 1000, 100_000):
    add("top_k", f"top_{k}_of_a_million", top(k), normal(MILLION))
add("top_k", "top_128_ascending", top(128), lambda: np.arange(MILLION, dtype=np.float32))
add("top_k", "top_128_all_equal", top(128), lambda: np.ones(MILLION, np.float32))
add("top_k", "top_128_f64", top(128), normal(MILLION, dtype=np.float64))
add("top_k", "top_128_int8", top(128), normal(MILLION, scale=20, dtype=np.int8))
add("top_k", "top_50_of_vocabularies", top(50), normal(8, 50_257))
add("top_k", "top_100_of_rows", top(100), normal(512, 1000))
add("top_k", "top_2_of_16_experts", top(2), normal(16_384, 16))
add("top_k", "top_8_of_128_experts", top(8), normal(4096, 128))
add("top_k", "nearest_by_argsort", lambda x: jnp.argsort(x)[:, :10], normal(256, 2000))

# Math functions far from zero, and at their special values

add("math", "long_tone", jnp.sin, uniform(0, 1e6, MILLION))
add("math", "huge_cosines", jnp.cos, normal(MILLION, scale=1e30))
add("math", "large_tangents", jnp.tan, uniform(0, 1e9, MILLION))
add("math", "huge_sines_f64", jnp.sin, normal(MILLION // 4, scale=1e30, dtype=np.float64))
add(
    "math", "masked_softmax", lambda x: jax.nn.softmax(x, where=jnp.tri(1024, dtype=bool)), normal(1024, 1024)
)
add(
    "math",
    "powers_of_negatives",
    lambda x, n: x ** n.astype(x.dtype),
    normal(MILLION),
    lambda: np.full(MILLION, 5, np.int32),
)
add("math", "long_remainders", jnp.fmod, uniform(0, 1e12, MILLION), uniform(1, 7, MILLION))
add("math", "digamma", special.digamma, uniform(0.1, 20, MILLION))
add("math", "gammaln", special.gammaln, uniform(0.1, 20, MILLION))
add("math", "gammaln_f64", special.gammaln, uniform(0.1, 20, MILLION // 2, dtype=np.float64))
add("math", "polyval", jnp.polyval, normal(12), uniform(-1, 1, MILLION))
add("math", "long_polyval", jnp.polyval, normal(50), uniform(-1, 1, MILLION))

# Overlapping windows


def moving(body, initial, window, strides=None, padding="VALID"):
    return lambda x: lax.reduce_window(
        x, x.dtype.type(initial), body, window, strides or (1,) * x.ndim, padding
    )


def running_sum(x):
    return moving(lax.add, 0, x.shape)(jnp.pad(x, (len(x) - 1, 0)))


add("windows", "running_sum", running_sum, uniform(0, 9, 24_000, dtype=np.int32))
add("windows", "moving_sum_of_1000", moving(lax.add, 0, (1000,)), normal(100_000))
add("windows", "moving_max_of_101", moving(lax.max, -np.inf, (1, 101), padding="SAME"), normal(64, 4000))
add("windows", "strided_moving_min", moving(lax.min, np.inf, (500, 1), (3, 1)), normal(10_000, 16))
add("windows", "box_blur_of_31", moving(lax.add, 0, (31, 31), padding="SAME"), normal(384, 384))
add(
    "windows",
    "wide_max_pool",
    moving(lax.max, -np.inf, (1, 13, 13, 1), padding="SAME"),
    normal(4, 20, 20, 256),
)
add("windows", "moving_logsumexp", moving(jnp.logaddexp, -np.inf, (200,)), normal(20_000))

# Subnormals, which slow down Intel's cores most


def adam(p, m, v, g):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v


def filtered(x):
    return lax.scan(lambda y, x: (0.75 * y + x,) * 2, jnp.ones(x.shape[1]), x)[1]


for name, scale in ("adam", 1e-3), ("adam_with_decayed_momentum", 1e-44):
    state = normal(MILLION), normal(MILLION, scale=scale), uniform(0, 1e-6, MILLION)
    add("subnormals", name, adam, *state, normal(MILLION, scale=scale > 1e-9))
add("subnormals", "filter_of_silence", filtered, normal(20_000, 16, scale=0))
add(
    "subnormals",
    "sharp_softmax_product",
    lambda x, v: jax.nn.softmax(x) @ v,
    normal(1024, 1024, scale=30),
    normal(1024, 512),
)

# Reductions, gathers, scatters and transforms


def folding(body, initial, axis):
    return lambda x: lax.reduce(x, x.dtype.type(initial), body, (axis,))


def larger_magnitude(a, b):
    return jnp.where(abs(a) > abs(b), a, b)


def hamming(x, y):
    return lax.population_count(x[:, None] ^ y).sum(-1)


def frames(x):
    return x[160 * jnp.arange((len(x) - 400) // 160)[:, None] + jnp.arange(400)]


def segment_max(x, segments):
    return jax.ops.segment_max(x, segments, 1000)


integers = uniform(0, 1000, MILLION, dtype=np.int32)
words = uniform(0, 2**32, 1000, 8, dtype=np.uint32)
add("folds", "own_integer_fold", folding(lambda a, b: a + b + a * b, 0, 0), integers)
add("folds", "own_pick_of_floats", folding(larger_magnitude, 0, 0), normal(MILLION))
add("folds", "own_pick_along_rows", folding(larger_magnitude, 0, 1), normal(1024, 1024))
add("folds", "hamming_distances", hamming, words, words)
add("indexing", "overlapping_frames", frames, normal(MILLION))
add("indexing", "segment_max", segment_max, normal(MILLION), integers)
for length in (1000, 1009):
    add("fft", f"fft_of_{length}", jnp.fft.fft, signal(256, length))
    add("fft", f"one_fft_of_{length}", jnp.fft.fft, signal(length))
