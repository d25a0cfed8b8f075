"""Programs that touch little of a large array, or repeat work in a loop, for compare.py --workloads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORKLOADS = {}
rng = np.random.default_rng(6)


def workload(group):
    return lambda build: WORKLOADS.setdefault(build.__name__, (group, build))


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def tokens(limit, *shape):
    return rng.integers(0, limit, shape, np.int32)


@workload("updates")
def update_under_a_cond(big):
    def fill(rows, limit):
        def trip(i, rows):
            return lax.cond(i < limit, lambda: rows.at[i].set(rows[i - 1] + 1), lambda: rows)

        return lax.fori_loop(1, len(rows), trip, rows)

    return jax.vmap(fill), (normal(3, 1000, 32), np.int32([900, 5, 500]))


@workload("updates")
def gradient_of_a_mapped_cond(big):
    def total(rows, limit):
        def trip(i, rows):
            return lax.cond(i < limit, lambda: rows.at[i].add(jnp.sin(rows[i - 1])), lambda: rows)

        return lax.fori_loop(1, len(rows), trip, rows).sum()

    return jax.grad(lambda *x: jax.vmap(total)(*x).sum()), (normal(3, 400, 16), np.int32([300, 5, 200]))


@workload("updates")
def descent_on_word_vectors(big):
    def train(table, pairs):
        def loss(table, pair):
            return jax.nn.softplus(-(table[pair[0]] * table[pair[1]]).sum(-1)).sum()

        return lax.scan(lambda x, pair: (x - 0.03 * jax.grad(loss)(x, pair), None), table, pairs)[0]

    return train, (normal(10_000, 64) / 8, tokens(10_000, 40, 2, 128))


@workload("updates")
def bfloat16_embedding_in_a_scan(big):
    def total(table, steps):
        def step(h, t):
            return jnp.tanh(h + table.astype(jnp.bfloat16)[t]), None

        return lax.scan(step, jnp.zeros((16, 64)), steps)[0].sum()

    return jax.grad(total), (normal(10_000, 64), tokens(10_000, 50, 16))


@workload("updates")
def gradient_of_unrolled_reads(big):
    return jax.grad(lambda x: sum(jnp.vdot(x[i], x[i + 1]) for i in range(0, 200, 2))), (normal(4000, 128),)


@workload("updates")
def gram_schmidt(big):
    def orthogonalise(a):
        def column(j, q):
            v = a[:, j] - q @ (a[:, j] @ q)
            return q.at[:, j].set(v / jnp.linalg.norm(v))

        return lax.fori_loop(0, a.shape[1], column, jnp.zeros_like(a))

    return orthogonalise, (normal(5000, 30),)


@workload("invariants")
def invariant_in_a_condition(big):
    def halve(x, scale):
        return lax.while_loop(lambda y: y > 1e-4 * jnp.linalg.norm(x), lambda y: y * 0.99, scale)

    return halve, (normal(100_000), np.float32(1e6))


@workload("invariants")
def invariant_in_a_branch(big):
    def total(x, flags):
        return lax.scan(
            lambda t, flag: (lax.cond(flag > 0, lambda: t + x.std(), lambda: t), None), 0.0, flags
        )[0]

    return total, (normal(50_000), normal(500))


@workload("invariants")
def invariant_factorisation(big):
    def implicit_steps(a, x):
        return lax.fori_loop(0, 100, lambda _, x: jnp.linalg.solve(jnp.eye(len(a)) + a @ a.T / 9999, x), x)

    return implicit_steps, (normal(100, 100), normal(100))


@workload("invariants")
def kernel_matrix_in_a_loop(big):
    def smooth(places, x):
        return lax.fori_loop(0, 50, lambda _, x: jnp.exp(-((places[:, None] - places) ** 2)) @ x / 300, x)

    return smooth, (normal(500), normal(500))


@workload("invariants")
def table_of_iotas_in_a_loop(big):
    def drive(x):
        def trip(_, x):
            i, j = jnp.ogrid[: len(x), : len(x)]
            return 0.5 * x + jnp.sin(0.01 * i * j)

        return lax.fori_loop(0, 50, trip, x)

    return drive, (normal(300, 300),)


@workload("invariants")
def stacked_weights_transposed(big):
    def decode(ws, x):
        layers = functools.partial(lax.scan, lambda x, w: (jnp.tanh(x @ w.T.astype(x.dtype)), None))
        return lax.fori_loop(0, 4, lambda _, x: layers(x, ws)[0], x)

    return decode, ((normal(8, 768, 768) / 28).astype(jnp.bfloat16), normal(2, 768))


@workload("needless")
def trace_of_a_product(big):
    return lambda a, b: jnp.trace(a @ b), (normal(700, 300), normal(300, 700))


@workload("needless")
def diagonal_of_a_hessian(big):
    return lambda x: jnp.diag(jax.hessian(lambda x: jnp.log1p(x**2).sum())(x)), (normal(3000),)


@workload("needless")
def logits_of_the_last_token(big):
    return lambda h, e: jax.nn.log_softmax(h @ e.T)[:, -1], (normal(2, 64, 128), normal(4000, 128))


@workload("needless")
def nearest_by_sorting(big):
    return lambda q, x: jnp.argsort(q @ x.T)[:, :10], (normal(32, 16), normal(5000, 16))


@workload("needless")
def layer_on_a_repeated_context(big):
    return lambda c, w, x: x + jnp.tile(c, (len(x), 1)) @ w, (
        normal(256),
        normal(256, 256),
        normal(1000, 256),
    )


@workload("needless")
def scaling_by_a_diagonal_matrix(big):
    return lambda v, a: jnp.diag(v) @ a, (normal(600), normal(600, 600))


@workload("needless")
def forced_oscillator(big):
    def run(key):
        def step(x, i):
            noise = jax.random.normal(jax.random.fold_in(key, i))
            return 0.9 * x + jnp.sin(0.01 * i) + noise, x

        return lax.scan(step, 0.0, jnp.arange(20_000))[1]

    return run, (np.uint32([1, 2]),)
