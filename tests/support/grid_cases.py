"""Programs that take each path of the grid schedules on a small machine, with the kernels that they get."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.opencl_devices import whole_numbers as numbers

SMALL_MACHINE = {"max_group_size": 64, "parallel_items": 1024, "shared_memory_bytes": 12 << 10}


def _indices(count, limit):
    return numbers(count, dtype=np.int32, limit=limit) + np.int32(limit - 2)


def _row_chain(x, scale):
    shifted = x - x.max(-1, keepdims=True)
    total = (shifted * scale).sum(-1, keepdims=True)
    return shifted * total + jnp.argmax(shifted, -1)[:, None], total + 1


def _convolution(x, w, groups=1):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, w, (2, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def _overlapping_scatter(x, starts, updates):
    dimensions = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    return lax.scatter(x, starts[:, None], updates, dimensions, mode="drop")


def _starts_from_a_row(x):
    peaks = x.max(1)
    return lax.reduce(x * peaks[:, None], peaks[0], lax.max, [1])


def _counts_and_sums(x, i, y):
    return x.at[i].subtract(y, mode="drop"), jnp.bincount(i, length=3), x.at[i].set(y, mode="drop")


CASES = {
    "wide stencil": (
        lambda x: (x[:-2, 4:] + x[2:, 1:-3] * x[1:-1, :3:-1], x[1:-1, 2:-2] > 0),
        [numbers(90, 68)],
        ["map"] * 2,
    ),
    "narrow gather": (
        lambda x, i: x[i] + 1,
        [numbers(50, 64, dtype=jnp.bfloat16), _indices(99, 27)],
        ["map"],
    ),
    "odd rows": (
        lambda x, y: x * y[:, None] + x[0],
        [numbers(72, 301, dtype=jnp.bfloat16), numbers(72)],
        ["map"],
    ),
    "transpose": (lambda x, y: x.transpose(0, 2, 1) * y, [numbers(3, 45, 70), numbers(3, 70, 45)], ["map"]),
    "row sums": (lambda x: (x.sum(1) * 2, x + 1), [numbers(75, 332)], ["reduce"]),
    "column argmax": (lambda x: x.argmax(0), [numbers(1001, 12, limit=300)], ["reduce"] * 2),
    "whole sum": (lambda x: x.sum(), [numbers(70001)], ["reduce"] * 2),
    "ordered fold": (
        lambda x: lax.reduce(x, np.int32(1), lambda a, b: jnp.where(b > 2, b, a), [0]),
        [numbers(70, 100, dtype=np.int32)],
        ["reduce"],
    ),
    "ragged row chain": (_row_chain, [numbers(37, 132), numbers(132)], ["rowchain"]),
    "reduction from a row's result": (_starts_from_a_row, [numbers(50, 100, limit=99)], ["reduce"] * 2),
    "narrow row chain": (
        lambda x: x - x.max(-1, keepdims=True),
        [numbers(19, 264, dtype=jnp.bfloat16, limit=99)],
        ["rowchain"],
    ),
    "batched product": (
        lambda x, y, bias: jnp.maximum(jnp.einsum("bik,bkj->bij", x, y) + bias, 0),
        [numbers(3, 70, 37), numbers(3, 37, 68), numbers(68)],
        ["product"],
    ),
    "deep product": (lambda x, y: x.T @ y.T, [numbers(1000, 12), numbers(9, 1000)], ["product"] * 2),
    "convolution": (_convolution, [numbers(2, 11, 9, 4), numbers(3, 3, 4, 20)], ["product"]),
    "depthwise convolution": (
        lambda x, w: _convolution(x, w, groups=16),
        [numbers(3, 11, 9, 16, dtype=jnp.bfloat16), numbers(3, 3, 1, 16, dtype=jnp.bfloat16)],
        ["product"],
    ),
    "sliding windows": (
        lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
        [numbers(2, 2, 30, 44), numbers(1, 2, 5, 7)],
        ["product"],
    ),
    "wide padding": (
        lambda x: jnp.pad(x, ((2, 1), (4, 8)), constant_values=7),
        [numbers(70, 64)],
        ["map"],
    ),
    "long scan": (lambda x: lax.cumsum(x, 1, reverse=True), [numbers(2, 9004)], ["scan"] * 3),
    "column scan": (lambda x: lax.cummax(x, 0), [numbers(23, 301, limit=99)], ["scan"]),
    "short sorts": (lambda x: lax.top_k(x, 5)[1], [numbers(70, 21)], ["argsort"]),
    "long sort": (lambda x: jnp.argsort(x), [numbers(2, 2500, limit=99)], ["argsort"] * 6 + ["map"]),
    "sort by digits": (lambda x: jnp.argsort(x), [numbers(2, 30001, limit=9999) / np.float32(7)], None),
    "greatest keys by digits": (
        lambda x: lax.top_k(x, 9000)[1],
        [numbers(9001, dtype=np.int8, limit=128)],
        None,
    ),
    "long runs of updates": (
        _counts_and_sums,
        [numbers(5), _indices(9003, 4), numbers(9003) * np.float32(0.1)],
        None,
    ),
    "sparse batched scatter": (
        jax.vmap(lambda x, i, y: x.at[i].add(y, mode="drop")),
        [numbers(2, 3000, 4), _indices(2200, 1600).reshape(2, -1), numbers(2, 1100, 4) * np.float32(0.1)],
        None,
    ),
    "sparse scatter with a crowded target": (
        lambda x, i, y: x.at[i].subtract(y * y, mode="drop"),
        [numbers(3000, 2), np.clip(_indices(2500, 1800), 300, 3001), numbers(2500, 2) * np.float32(0.1)],
        None,
    ),
    "colliding scatter": (
        lambda x, i, y: x.at[i].add(y, mode="drop"),
        [numbers(40, 24), _indices(300, 23), numbers(300, 24) * np.float32(0.1)],
        None,
    ),
    "overlapping scatter": (
        _overlapping_scatter,
        [numbers(50, 7), _indices(210, 26), numbers(210, 3, 7)],
        None,
    ),
}


def _size(rng, most):
    """Often a multiple of a vector's lanes, or next to one."""
    size, unit = int(most ** rng.uniform(0.2, 1)), int(rng.choice([1, 4, 8, 32]))
    return max(1, -(-size // unit) * unit + int(rng.choice([0, 0, 0, 1, -1])))


def random_case(seed, most_elements):
    """A program for one schedule, on arrays of random sizes, and capabilities to run it under."""
    rng = np.random.default_rng(seed)
    rows = _size(rng, most_elements**0.7)
    columns, depth = _size(rng, max(most_elements // rows, 2)), _size(rng, 100)
    dtype, axis = [np.float32, np.int32, np.float32, np.int8][rng.integers(4)], int(rng.integers(2))
    x, w = numbers(rows, columns, dtype=dtype, seed=seed), numbers(columns, depth, dtype=dtype)
    indices = rng.integers(-1, depth + 1, rows, np.int32)
    programs = [
        (lambda x: (x.T + 1, x[::-1, ::-1] * x), [x]),
        (lambda x: (x.sum(axis), x.argmin(axis), x.max()), [x]),
        (_row_chain, [x.astype(np.int32), x[0].astype(np.int32)]),
        (lambda x, w: ((x @ w).T + 1, x.T @ x[:, :depth]), [x, w]),
        (lambda x: (lax.cumsum(x, axis), lax.cummax(x, 1 - axis, reverse=True)), [x]),
        (lambda x: jnp.argsort(x, axis), [x]),
        (
            lambda w, i, x: (w.T.at[i].add(x, mode="drop"), w[0].at[i].set(x[:, 0], mode="drop")),
            [w, indices, x],
        ),
        (lambda x: lax.fori_loop(0, 3, lambda i, y: y[::-1] - y.max(axis, keepdims=True) // 2, x), [x]),
    ]
    capabilities = {
        "max_group_size": int(rng.choice([8, 64, 128, 256, 256, 256])),
        "parallel_items": int(rng.choice([256, 4096, 1 << 17])),
        "shared_memory_bytes": int(rng.choice([4, 32, 32])) << 10,
    }
    return *programs[seed % len(programs)], capabilities


def scatter_slices(kind, x, indices, updates, axis=0):
    """Unlike `x.at`, this passes negative indices on."""
    window = tuple(other for other in range(x.ndim) if other != axis)
    dimensions = lax.ScatterDimensionNumbers(window, (axis,), (axis,))
    return kind(x, indices[:, None], updates, dimensions, mode="drop")


def random_scatters(seed):
    """Scatters with the same indices, whose results depend on the order of their updates."""
    rng = np.random.default_rng(seed)
    targets = int(rng.choice([1, 2, 37, 300, 5000, 2**16 - 1, 2**16]))
    count, width, axis = (
        int(rng.choice([40, 700, 2048, 4099])),
        int(rng.choice([1, 3, 4])),
        int(rng.integers(2)),
    )
    dtype = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64][seed % 7]
    indices = rng.integers(-2, targets + 2, count).astype(dtype)
    extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, min(2**32, np.iinfo(dtype).max), 0], dtype)
    indices[rng.integers(0, count, 8)] = np.tile(extremes, 2)
    indices[rng.random(count) < rng.choice([0, 0.5])] = min(targets - 1, 100)

    def program(x, indices, y):
        def step(_, x):
            return scatter_slices(lax.scatter_sub, x, indices, y * x.max(), axis)

        return lax.fori_loop(0, 2, step, scatter_slices(lax.scatter, x, indices, y, axis))

    x, y = (np.moveaxis(numbers(size, width) / np.float32(7), 0, axis) for size in (targets, count))
    return program, x, indices, y


_CROWDED = [
    (np.float32, "add"),
    (np.int32, "add"),
    (np.float32, "max"),
    (np.float32, "set"),
    (np.float64, "min"),
    (np.uint32, "max"),
    (np.int64, "min"),
    (np.int8, "multiply"),
    (np.bool_, "max"),
    (np.complex64, "add"),
    (np.float32, "min"),
    (np.int64, "add"),
]


def crowded_scatter(seed, counts):
    """A batched scatter with runs of every length, whose result is exact however they are grouped."""
    rng = np.random.default_rng(seed)
    dtype, method = _CROWDED[seed % len(_CROWDED)]
    targets, count, rows = (int(rng.choice(x)) for x in ([3, 700, 30_000], counts, [1, 1, 2]))
    window = [(), (), (3,), (20,)][rng.integers(4)]
    indices = ((rng.zipf(1.5, (rows, count)) + rng.integers(targets)) % (targets + 1)).astype(np.int32)
    x, y = (rng.integers(-99, 99, (rows, size, *window)) for size in (targets, count))
    x, y = (array.astype(dtype) for array in (x, y | (method == "multiply")))
    if x.dtype.kind == "f" and method != "add":
        for array in (x, y):
            array.flat[rng.integers(0, array.size, 6)] = np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0
    return jax.vmap(lambda x, i, y: getattr(x.at[i], method)(y, mode="drop")), x, indices, y
