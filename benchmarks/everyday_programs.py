"""Random programs in the style that people write: loops over tables, gradients, vmap, masks and indexing.

A program is Python text, so that a slow one can be read and pasted. Its work grows in proportion to its size,
apart from the logarithm of a sort.
"""

import math
import random
import textwrap
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Loops. A trip has the counter `i` and a state `h` of one row, and does the work of a few rows.
# Where JAX's gradient would itself take a whole array on each trip, it is stopped.

READS = [
    "table[i]",
    "table[index[i]]",
    "table[i - 1] - table[i]",
    "vector[i] * h",
    "vector[index[i]] + table[i, 0] * h",
    "lax.dynamic_slice_in_dim(table, i, 4).mean(0)",
    "lax.dynamic_slice(vector, (i,), h.shape)",
    "table[lax.dynamic_slice(index, (i,), (5,))].sum(0)",
    "jnp.take(table, index[i], axis=0)",
    "table.T[:, i]",
    "table[::-1][i]",
    "table[1:][i]",
    "jnp.pad(table, ((2, 2), (0, 0)))[i + 1]",
    "jnp.concatenate([table, table])[2 * i]",
    "table.reshape(-1)[i * len(h) + jnp.arange(len(h))]",
    "table.astype(jnp.bfloat16)[i].astype(h.dtype)",
    "rows[i - 1]",
    "rows[index[i]] + table[i]",
    "log[i // 2] + table[i]",
    "(rows * 0.5)[i - 1] + table[i]",
    "jnp.tanh(lax.stop_gradient(rows))[i - 1] + table[i]",
    "jnp.roll(rows, 1, 0)[i] + table[i]",
    "jnp.where(vector[i] > 0, table[i], table[index[i]])",
    "lax.cond(vector[i] > 0, lambda: table[i], lambda: table[index[i]])",
    "lax.switch(i % 3, [lambda: table[i], lambda: h, lambda: vector[i] * h])",
]
INVARIANTS = [
    "table.mean(0)",
    "jnp.cumsum(vector)[i] / len(vector)",
    "jnp.sort(vector)[i]",
    "jax.nn.softmax(vector)[i]",
    "jnp.exp(-jnp.arange(len(vector)) / 99).mean()",
    "jnp.linspace(0, 1, len(vector))[i]",
    "(table @ w)[i]",
    "(table / jnp.linalg.norm(table, axis=1, keepdims=True))[index[i]]",
    "jnp.zeros(len(vector)).at[index].add(vector)[i]",
    "jnp.linalg.solve(w + 4 * jnp.eye(len(h)), h)",
    "jnp.searchsorted(jnp.sort(vector), h) / len(vector)",
    "jnp.eye(len(vector))[i, : len(h)]",
    "jax.nn.one_hot(index, len(h))[i]",
]
STEPS = [
    "0.9 * h + 0.1 * x",
    "jnp.tanh(h @ w + x)",
    "jnp.tanh(x @ w.T + h / 2)",
    "jax.nn.softmax(h + x)",
    "jnp.maximum(0.5 * h, x)",
    "jnp.sin(jnp.roll(h, 1) / 2 + x)",
    "jnp.where(x > 0, x, h / 2)",
    "jax.nn.logsumexp(h[:, None] / 2 + w, 0) / 2 + x",
    "(h / 2).at[i % len(h)].set(x[0])",
    "jnp.cumsum(x) / len(x) + h / 2",
    "jnp.concatenate([h[1:] / 2, x[:1]])",
    "lax.fori_loop(0, 3, lambda j, h: h.at[j].add(x[j + 1]) / 2, h)",
]
ROW_WRITES = [
    "rows",
    "rows.at[i].set(h)",
    "rows.at[index[i]].add(h / 8)",
    "rows.at[i, 1:].set(h[:-1])",
    "rows.at[i, i % len(h)].set(h[0])",
    "lax.dynamic_update_slice(rows, h[None], (i, 0))",
    "rows.at[i].set(rows[index[i]]).at[index[i]].set(rows[i])",
    "rows.at[lax.dynamic_slice(index, (i,), (3,))].add(h / 8)",
    "rows.at[i].set((rows[i] + h) / 2)",
    "rows + jnp.zeros_like(rows).at[i].set(h)",
    "rows.T.at[:, i].set(h).T",
    "rows.ravel().at[i].set(h[0]).reshape(rows.shape)",
]
LOG_WRITES = [
    "log",
    "log.at[i].set(h.mean())",
    "log.at[index[i]].add(h[0] / 8)",
    "lax.dynamic_update_slice(log, h[:2], (i,))",
    "log.at[0].add(h[0] / 8)",
]
GUARDS = [
    *["{new}"] * 3,
    "jnp.where(i < limit, {new}, {old})",
    "jnp.where(vector[i] > 0, {old}, {new})",
    "lax.cond(vector[i] > 0, lambda: {new}, lambda: {old})",
]
LOOPS = [
    "lax.fori_loop(0, len(table), lambda i, s: trip(i, *s), start)",
    "lax.scan(lambda s, i: (trip(i, *s), None), start, jnp.arange(len(table)))[0]",
    "lax.scan(lambda s, i: (trip(i, *s), None), start, jnp.arange(len(table)), reverse=True, unroll=2)[0]",
    "lax.fori_loop(0, len(table) // 8, lambda k, s: lax.fori_loop(0, 8, lambda j, s: trip(8 * k + j, *s), s),"
    " start)",
]
LOOPS_WITHOUT_GRADIENTS = [
    "lax.fori_loop(0, limit, lambda i, s: trip(i, *s), start)",
    "lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, *trip(*s)), (0, *start))[1:]",
]

# Whole arrays. A step keeps the shape of `x`, which has `n` rows and `m` columns.

ARRAY_STEPS = [
    "jnp.tanh(x) * vector[:, None]",
    "x - x.mean(0)",
    "x / (1 + jnp.linalg.norm(x + 3, axis=1, keepdims=True))",
    "jax.nn.softmax(x, 0)",
    "jax.nn.log_softmax(x, 1)",
    "jnp.where(x > x.mean(), x, 0)",
    "jnp.where(jnp.arange(m) < index[:, None] % m, x, -1)",
    "jnp.tril(x) + jnp.eye(n, m)",
    "x[index]",
    "x[:, jnp.arange(m) * 7 % m]",
    "x[::-1, ::-1]",
    "x.T.reshape(n, m)",
    "jnp.roll(x, 1, 0) + jnp.roll(x, -1, 1) - x",
    "jnp.roll(x, limit, 0)",
    "jnp.diff(x, axis=0, prepend=0.0)",
    "jnp.pad(x, 1, 'edge')[2:, :-2] - x",
    "jnp.pad(x, 1, 'wrap')[:-2, 2:] + x",
    "jnp.concatenate([x[:, m // 2 :], -x[:, : m // 2]], 1)",
    "jnp.repeat(x[::2], 2, 0)[:n]",
    "jnp.tile(x[:1], (n, 1)) + x",
    "x.at[::2].set(0)",
    "x.at[1:-1, 1:-1].add(x[2:, 1:-1] - x[:-2, 1:-1])",
    "x.at[:, 0].set(vector)",
    "x.at[index].add(x)",
    "x.at[jnp.arange(n), index % m].add(vector)",
    "x.at[jnp.diag_indices(min(n, m))].multiply(2.0, unique_indices=True)",
    "x - x[jnp.arange(n), index % m][:, None]",
    "x * jax.nn.one_hot(index % m, m)",
    "x - jnp.take_along_axis(x, table.argmax(1)[:, None], 1)",
    "jax.ops.segment_sum(x, index // 4, n)[index // 4] / 4",
    "x - jax.ops.segment_max(x, jnp.arange(n) // 4, n)[jnp.arange(n) // 4]",
    "jnp.cumsum(x, 0) / n",
    "jnp.cumsum(x[:, ::-1], 1) / m",
    "lax.cummax(x, 1)",
    "lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (jax.nn.sigmoid(x), x))[1]",
    "jnp.sort(x, 1)",
    "x[jnp.argsort(vector)]",
    "x - jnp.median(x, 0)",
    "x - lax.top_k(x, 2)[0][:, 1:]",
    "jnp.interp(x, jnp.linspace(-3, 3, 50), jnp.cos(jnp.arange(50.0)))",
    "x + jnp.bincount(index, length=n)[:, None]",
    "x[jnp.nonzero(vector > 0, size=n)[0]]",
    "lax.reduce_window(x, 0.0, lax.add, (9, 1), (1, 1), 'SAME') / 9",
    "lax.reduce_window(x, -jnp.inf, lax.max, (3, 3), (1, 1), 'SAME')",
    "jax.vmap(lambda row: jnp.convolve(row, vector[:3], 'same'))(x)",
    "jax.vmap(lambda row, j: jnp.roll(row, j))(x, index)",
    "jax.vmap(lambda row, j: lax.dynamic_update_slice(row, row[:2], (j,)))(x, index % m)",
    "jax.vmap(lambda row, v: lax.cond(v > 0, jnp.sin, jnp.negative, row))(x, vector)",
    "lax.map(lambda row: row - row.max(), x)",
    "lax.scan(lambda h, row: (0.5 * h + row,) * 2, x[0], x)[1]",
    "x[:, :3] @ x[:3] / 3",
    "jnp.outer(x @ x[0], x[1]) / m",
    "jnp.stack([x, x**2, jnp.cos(x)], -1) @ vector[:3]",
    "sum(jnp.roll(x, k, 1) * vector[k] for k in range(3))",
    "x * jax.random.bernoulli(jax.random.key(limit), 0.9, x.shape)",
    "jnp.piecewise(x, [x < -1, x > 1], [jnp.cos, jnp.sin, jnp.negative])",
    "jnp.fft.irfft(jnp.fft.rfft(x) / 2, m)",
]
ENDINGS = [
    *["x"] * 3,
    "x.sum(0)",
    "x.var(1)",
    "x[-1]",
    "x[:, 0]",
    "x[limit % n]",
    "x[index[:8]]",
    "x[::7, ::3]",
    "jnp.diagonal(x)",
    "jnp.trace(x)",
    "x[jnp.arange(n), index % m]",
]

# `f` takes a table, a vector and a limit.

SCALAR = "lambda t, v, k: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(t, v, k)))"
BATCH = "jnp.stack([table, -table]), jnp.stack([vector, -vector]), jnp.stack([limit, limit - 1])"
TRANSFORMS = [
    *["f(table, vector, limit)"] * 2,
    f"jax.vmap(f)({BATCH})",
    "jax.vmap(f, (None, None, 0))(table, vector, limit - jnp.arange(3))",
    "jax.jvp(lambda t: f(t, vector, limit), (table,), (table,))",
]
GRADIENTS = [
    *[f"jax.grad({SCALAR}, (0, 1))(table, vector, limit)"] * 2,
    f"jax.vmap(jax.grad({SCALAR}))({BATCH})",
    f"jax.grad(lambda *batch: jax.vmap({SCALAR})(*batch).sum())({BATCH})",
]


@dataclass(frozen=True)
class Program:
    text: str
    shapes: tuple[tuple[int, int], tuple[int, int]]
    """The table's small and large shape."""

    def function(self):
        names = {"jax": jax, "jnp": jnp, "lax": lax}
        exec(self.text, names)
        return names["program"]

    def arguments(self, shape):
        numbers = np.random.default_rng(0)
        rows, columns = shape
        width = min(columns, 64)
        sizes = shape, rows, (width, width)
        table, vector, w = (numbers.standard_normal(size, np.float32) for size in sizes)
        index = numbers.integers(0, rows, rows, np.int32)
        return table, vector, w / np.float32(2 * math.sqrt(width)), index, np.int32(rows - 1)


def _loop(dice, has_gradient):
    lines = [f"x = {dice.choice(READS)}"]
    if dice.random() < 0.4:
        lines.append(f"x += lax.stop_gradient({dice.choice(INVARIANTS)})")
    lines.append(f"h = {dice.choice(STEPS)}")
    for name, writes in ("rows", ROW_WRITES), ("log", LOG_WRITES):
        if (new := dice.choice(writes)) != name:
            lines.append(f"{name} = {dice.choice(GUARDS).format(new=new, old=name)}")
    loop = dice.choice(LOOPS if has_gradient else LOOPS + LOOPS_WITHOUT_GRADIENTS)
    trip = ["def trip(i, h, rows, log):", *(f"    {line}" for line in [*lines, "return h, rows, log"])]
    start = dice.choice(["table, vector", "jnp.zeros_like(table), jnp.zeros_like(vector)"])
    width = dice.choice([5, 32])
    return [*trip, f"start = table[0], {start}", f"return {loop}"], ((200, width), (1600, width))


def _arrays(dice, _):
    steps = [f"x = {step}" for step in dice.sample(ARRAY_STEPS, dice.randint(1, 4))]
    shapes = [((8000, 3), (128000, 3)), ((512, 64), (8192, 64)), ((12, 2000), (12, 32000))]
    shapes.append(((150, 150), (600, 600)))
    return ["x, (n, m) = table, table.shape", *steps, f"return {dice.choice(ENDINGS)}"], dice.choice(shapes)


FAMILIES = {"loops": _loop, "arrays": _arrays}


def generate(family, seed):
    dice = random.Random(f"{family} {seed}")
    transform = dice.choice(TRANSFORMS + GRADIENTS)
    lines, shapes = FAMILIES[family](dice, transform in GRADIENTS)
    body = "\n".join(["def f(table, vector, limit):", *(f"    {x}" for x in lines), f"return {transform}"])
    return Program("def program(table, vector, w, index, limit):\n" + textwrap.indent(body, "    "), shapes)
