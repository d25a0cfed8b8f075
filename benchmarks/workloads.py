"""Ordinary JAX programs for compare.py.

Each workload takes `big` (GPU sizes, bfloat16 for the dense models) and returns a function and
its NumPy arguments. Its group says what bounds it: arithmetic, memory, or the cost of a small step.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORKLOADS = {}
rng = np.random.default_rng(0)


def workload(group):
    return lambda build: WORKLOADS.setdefault(build.__name__, (group, build))


def normal(*shape, scale=1.0, half=False):
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16 if half else np.float32)


def weight(*shape, half=False):
    return normal(*shape, scale=float(np.prod(shape[:-1])) ** -0.5, half=half)


def layer_norm(x):
    y = x.astype(jnp.float32)
    return ((y - y.mean(-1, keepdims=True)) * lax.rsqrt(y.var(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype(jnp.float32)), labels[..., None], -1).mean()


def conv(x, w, stride=1, groups=1):
    return lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", feature_group_count=groups, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def transformer_weights(layers, d, half):
    return [
        [
            weight(d, 3 * d, half=half),
            weight(d, d, half=half),
            weight(d, 4 * d, half=half),
            weight(4 * d, d, half=half),
        ]
        for _ in range(layers)
    ]


@workload("dense")
def matmul(big):
    n = 8192 if big else 1024
    return jnp.matmul, (normal(n, n, half=big), weight(n, n, half=big))


@workload("dense")
def mlp_train(big):
    batch, width = (8192, 4096) if big else (128, 1024)
    params = [
        (weight(i, o, half=big), normal(o, scale=0.1, half=big))
        for i, o in [(784, width), (width, width), (width, 10)]
    ]

    def loss(params, x, y):
        for w, b in params[:-1]:
            x = jax.nn.gelu(x @ w + b)
        return cross_entropy(x @ params[-1][0] + params[-1][1], y)

    def step(params, x, y):
        grads = jax.grad(loss)(params, x, y)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), grads

    return step, (params, normal(batch, 784, half=big), rng.integers(0, 10, batch, np.int32))


@workload("dense")
def gpt_train(big):
    layers, d, batch, length, vocabulary = (12, 768, 8, 1024, 32768) if big else (4, 256, 4, 128, 2048)

    def loss(params, tokens):
        table, blocks = params
        x = table[tokens]
        for qkv, out, up, down in blocks:
            q, k, v = jnp.moveaxis((layer_norm(x) @ qkv).reshape(-1, length, 3, d // 64, 64), 2, 0)
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e4)
            x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape) @ out
            x += jax.nn.gelu(layer_norm(x) @ up) @ down
        return cross_entropy(layer_norm(x) @ table.T, jnp.roll(tokens, -1, 1))

    params = normal(vocabulary, d, scale=0.05, half=big), transformer_weights(layers, d, big)
    return jax.value_and_grad(loss), (params, rng.integers(0, vocabulary, (batch, length), np.int32))


@workload("dense")
def gpt_decode(big):
    layers, d, steps = (12, 2048, 128) if big else (4, 512, 32)

    def decode(blocks, inputs):
        steps, d = inputs.shape

        def step(caches, item):
            (t, x), updated = item, []
            for (qkv, out, up, down), cache in zip(blocks, caches, strict=True):
                q, k, v = (layer_norm(x) @ qkv).reshape(3, d // 64, 64)
                cache = cache.at[:, t].set(jnp.stack([k, v]))
                scores = jnp.where(jnp.arange(256) <= t, jnp.einsum("hd,khd->hk", q, cache[0]) / 8, -1e4)
                x += jnp.einsum("hk,khd->hd", jax.nn.softmax(scores), cache[1]).ravel() @ out
                x += jax.nn.gelu(layer_norm(x) @ up) @ down
                updated.append(cache)
            return updated, x

        empty = [jnp.zeros((2, 256, d // 64, 64), inputs.dtype)] * len(blocks)
        return lax.scan(step, empty, (jnp.arange(steps), inputs))[1]

    return decode, (transformer_weights(layers, d, big), normal(steps, d, half=big))


@workload("dense")
def resnet18(big):
    def unit(k, i, o):
        return weight(k, k, i, o, half=big), normal(o, scale=0.1, half=big)

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [
        [unit(3, i, o), unit(3, o, o), unit(1, i, o) if i != o else None]
        for i, o in itertools.pairwise(widths)
    ]

    def forward(stem, blocks, head, x):
        x = jax.nn.relu(conv(x, stem[0], 2) + stem[1])
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for first, second, skip in blocks:
            y = jax.nn.relu(conv(x, first[0], 2 if skip else 1) + first[1])
            x = jax.nn.relu(conv(y, second[0]) + second[1] + (conv(x, skip[0], 2) + skip[1] if skip else x))
        return x.mean((1, 2)) @ head

    return forward, (
        unit(7, 3, 64),
        blocks,
        weight(512, 1000, half=big),
        normal(128 if big else 1, 224, 224, 3, half=big),
    )


@workload("dense")
def cnn_train(big):
    batch, c = (1024, 64) if big else (32, 32)

    def loss(params, x, y):
        for w in params[:-1]:
            x = jax.nn.silu(conv(x, w))
            x = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        return cross_entropy(x.reshape(batch, -1) @ params[-1], y)

    params = [
        weight(*s, half=big) for s in [(3, 3, 3, c), (3, 3, c, 2 * c), (3, 3, 2 * c, 4 * c), (64 * c, 10)]
    ]
    return jax.value_and_grad(loss), (
        params,
        normal(batch, 32, 32, 3, half=big),
        rng.integers(0, 10, batch, np.int32),
    )


@workload("dense")
def depthwise_block(big):
    def block(x, expand, depthwise, project):
        y = jax.nn.relu6(conv(x, expand))
        return x + conv(jax.nn.relu6(conv(y, depthwise, groups=192)), project)

    shapes = [(1, 1, 32, 192), (3, 3, 1, 192), (1, 1, 192, 32)]
    return block, (normal(256 if big else 4, 56, 56, 32, half=big), *(weight(*s, half=big) for s in shapes))


@workload("memory")
def elementwise(big):
    n = 1 << (27 if big else 22)
    return lambda x, y: jax.nn.gelu(x) * jax.nn.sigmoid(y) + jnp.log1p(x * x), (normal(n), normal(n))


@workload("memory")
def softmax(big):
    return jax.nn.softmax, (normal(65536 if big else 2048, 2048),)


@workload("memory")
def layer_norm_grad(big):
    rows = 65536 if big else 4096
    grad = jax.grad(lambda x, g, b, dy: ((layer_norm(x) * g + b) * dy).sum(), (0, 1, 2))
    return grad, (normal(rows, 1024), normal(1024), normal(1024), normal(rows, 1024))


@workload("memory")
def transpose_add(big):
    n = 8192 if big else 2048
    return lambda x: x + x.T, (normal(n, n),)


@workload("memory")
def heat_stencil(big):
    def step(_, u):
        inner = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].add(0.2 * inner)

    n = 4096 if big else 512
    return lambda u: lax.fori_loop(0, 50, step, u), (normal(n, n),)


@workload("memory")
def nbody(big):
    def forces(x):
        delta = x[:, None] - x[None]
        return (delta * ((delta**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)

    return forces, (normal(16384 if big else 2048, 3),)


@workload("memory")
def embedding_grad(big):
    n = 1 << (20 if big else 15)
    grad = jax.grad(lambda table, index, y: (jnp.tanh(table[index]) * y).sum())
    return grad, (normal(50000, 128), rng.integers(0, 50000, n, np.int32), normal(n, 128))


@workload("memory")
def sort_and_top_k(big):
    return lambda x: (jnp.argsort(x), lax.top_k(x, 16)), (normal(4096 if big else 64, 4096),)


@workload("memory")
def random_walk(big):
    shape = (65536 if big else 2048, 1024)
    return lambda seed: jnp.cumsum(jax.random.normal(jax.random.key(seed), shape), 1), (np.int32(0),)


@workload("loops")
def pendulum_rk4(big):
    def slope(s):
        return jnp.stack([s[1], -jnp.sin(s[0]) - 0.05 * s[1]])

    def step(s, _, h=1e-3):
        a = slope(s)
        b = slope(s + h / 2 * a)
        c = slope(s + h / 2 * b)
        s += h / 6 * (a + 2 * b + 2 * c + slope(s + h * c))
        return s, s

    return lambda s: lax.scan(step, s, length=10000)[1], (np.float32([1, 0]),)


@workload("loops")
def lstm_grad(big):
    def loss(w, xs):
        def step(state, x):
            h, c = state
            i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return (lax.scan(step, (jnp.zeros((4, 32)),) * 2, xs)[1] ** 2).sum()

    return jax.grad(loss), (weight(48, 128), normal(500, 4, 16))


@workload("loops")
def kalman_filter(big):
    def run(a, h, observations):
        def step(state, z):
            x, p = a @ state[0], a @ state[1] @ a.T + 0.1 * jnp.eye(6)
            gain = jnp.linalg.solve(h @ p @ h.T + jnp.eye(3), h @ p).T
            x += gain @ (z - h @ x)
            return (x, p - gain @ h @ p), x

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), observations)[1]

    return run, (0.5 * weight(6, 6), weight(3, 6), normal(2000, 3))


@workload("loops")
def langevin_sampler(big):
    def run(x, y, seed):
        score = jax.grad(lambda w: jax.nn.log_sigmoid(y * (x @ w)).sum() - w @ w / 2)

        def step(w, key):
            w += 1e-3 * score(w) + 0.045 * jax.random.normal(key, w.shape)
            return w, w

        return lax.scan(step, jnp.zeros(8), jax.random.split(jax.random.key(seed), 2000))[1]

    return run, (normal(100, 8), np.sign(normal(100)), np.int32(0))


@workload("loops")
def edit_distance(big):
    def distance(a, b):
        def row(i, table):
            def cell(j, table):
                best = jnp.minimum(table[i - 1, j], table[i, j - 1]) + 1
                return table.at[i, j].set(jnp.minimum(best, table[i - 1, j - 1] + (a[i - 1] != b[j - 1])))

            return lax.fori_loop(1, len(b) + 1, cell, table)

        return lax.fori_loop(1, len(a) + 1, row, jnp.arange(len(a) + 1)[:, None] + jnp.arange(len(b) + 1))

    n = 100 if big else 300
    return distance, (rng.integers(0, 4, n, np.int32), rng.integers(0, 4, n, np.int32))


@workload("dispatch")
def tiny_call(big):
    return lambda x, y: x * y + 1, (normal(8), normal(8))


@workload("dispatch")
def many_arguments(big):
    return lambda xs: [2 * x for x in xs], ([normal(8) for _ in range(100)],)
