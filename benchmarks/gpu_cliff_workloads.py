"""JAX programs that are awkward for a GPU: hot scatters, factorisations, eager ops, stiff solvers and sorts.

    python compare.py xb_cuda cuda --big --workloads gpu_cliff_workloads.py

The sizes are a GPU's, with or without `--big`. The group `stiff` needs diffrax.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

WORKLOADS = {}
rng = np.random.default_rng(1)


def workload(group, **variants):
    """Registers a builder under its name or, for each variant, under that name with those arguments."""

    def register(build):
        named = {f"{build.__name__}_{name}": arguments for name, arguments in variants.items()}
        for name, arguments in (named or {build.__name__: ()}).items():
            WORKLOADS[name] = group, lambda big, arguments=arguments: build(*arguments)

    return register


def normal(*shape, dtype=np.float32):
    if dtype == np.float64:
        jax.config.update("jax_enable_x64", True)
    return rng.standard_normal(shape).astype(dtype)


def integers(high, *shape):
    return rng.integers(0, high, shape, np.int32)


def zipf(high, count):
    """Numbers below `high`, of which 38% are the same."""
    return ((rng.zipf(1.5, count) - 1) % high).astype(np.int32)


# Scatters


@workload("scatter", hot=[zipf], even=[integers])
def pagerank(draw):
    nodes, edges = 100_000, 1_000_000

    def ranks(rank, senders, receivers):
        degrees = jnp.maximum(jnp.zeros(nodes).at[senders].add(1), 1)

        def step(_, rank):
            return 0.15 / nodes + 0.85 * jax.ops.segment_sum((rank / degrees)[senders], receivers, nodes)

        return lax.fori_loop(0, 20, step, rank)

    return ranks, (np.full(nodes, 1 / nodes, np.float32), integers(nodes, edges), draw(nodes, edges))


@workload("scatter")
def k_means():
    def cluster(points, centres):
        def step(_, centres):
            nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
            counts = jax.ops.segment_sum(jnp.ones(len(points)), nearest, len(centres))
            return jax.ops.segment_sum(points, nearest, len(centres)) / jnp.maximum(counts, 1)[:, None]

        return lax.fori_loop(0, 10, step, centres)

    centres = 3 * normal(64, 16)
    return cluster, (centres[integers(64, 200_000)] + normal(200_000, 16), centres)


@workload("scatter")
def histogram():
    return lambda x: jnp.histogram(x, 100, (-4, 4))[0], (normal(4_000_000),)


@workload("scatter", few=[256], many=[1_000_000])
def bincount(bins):
    return functools.partial(jnp.bincount, length=bins), (integers(bins, 4_000_000),)


@workload("scatter", hot=[zipf, 100_000], few=[integers, 1000], even=[integers, 1_000_000])
def segment_sum(draw, count):
    return lambda x, ids: jax.ops.segment_sum(x, ids, count), (normal(4_000_000), draw(count, 4_000_000))


@workload("scatter")
def segment_max_hot():
    def peaks(x, ids):
        return jnp.maximum(jax.ops.segment_max(x, ids, 100_000), -9)

    return peaks, (normal(4_000_000), zipf(100_000, 4_000_000))


@workload("scatter")
def embedding_gradient_hot():
    gradient = jax.grad(lambda table, tokens, weights: (table[tokens] * weights).sum())
    return gradient, (normal(32_000, 512), zipf(32_000, 65_536), normal(65_536, 512))


@workload("scatter")
def particles_to_grid():
    def deposit(positions, masses):
        cells = jnp.floor(128 + 10 * positions).astype(jnp.int32)
        return jnp.zeros((256, 256)).at[cells[:, 0], cells[:, 1]].add(masses)

    return deposit, (normal(1_000_000, 2), normal(1_000_000))


@workload("scatter")
def permutation():
    return lambda x, places: jnp.zeros_like(x).at[places].set(x), (
        normal(4_000_000),
        rng.permutation(4_000_000).astype(np.int32),
    )


@workload("scatter")
def sorted_segments():
    return lambda x, ids: jax.ops.segment_sum(x, ids, 100_000), (
        normal(4_000_000),
        np.sort(zipf(100_000, 4_000_000)),
    )


# Factorisations. Results are compared through what does not depend on the signs of vectors.


@workload(
    "solver",
    **{str(size): [(size, size)] for size in (64, 256, 1024, 2048)},
    f64=[(1024, 1024), np.float64],
    tall=[(16384, 256)],
    stack_3=[(10_000, 3, 3)],
    stack_32=[(512, 32, 32)],
    stack_128=[(32, 128, 128)],
)
def svd(shape, dtype=np.float32):
    def decompose(a):
        u, values, v_adjoint = jnp.linalg.svd(a, full_matrices=False)
        return values, (u * values[..., None, :]) @ v_adjoint

    return decompose, (normal(*shape, dtype=dtype),)


@workload("solver")
def singular_values():
    return functools.partial(jnp.linalg.svd, compute_uv=False), (normal(1024, 1024),)


@workload("solver", single=[1, 1024], stack_32=[512, 32], stack_64=[256, 64], stack_256=[16, 256])
def eigh(count, size):
    def decompose(a):
        values, vectors = jnp.linalg.eigh(a)
        return values, (vectors * values[:, None]) @ vectors.mT

    return decompose, (normal(count, size, size),)


@workload("solver", stack_64=[256, 64], stack_256=[16, 256])
def qr(count, size):
    return lambda a: abs(jnp.linalg.qr(a, mode="r")), (normal(count, size, size),)


# Eager ops


def eagerly(function):
    function.is_eager = True
    return function


@workload("eager", small=[1000], large=[4_000_000])
def eager_chain(size):
    @eagerly
    def chain(x, y):
        for _ in range(50):
            x = jnp.tanh(x * y + y) - x
        return x

    return chain, (normal(size), normal(size) / 9)


@workload("eager")
def eager_layers():
    @eagerly
    def layers(x, weights):
        for _ in range(20):
            x = jax.nn.relu(x @ weights) + 0.1
            x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x

    return layers, (normal(64, 256), normal(256, 256))


@workload("eager")
def eager_with_reads():
    @eagerly
    def halve(x):
        for _ in range(30):
            x = x / 2 if float(abs(x).max()) > 1 else x * 3
        return x

    return halve, (normal(1000),)


@workload("eager")
def eager_donating():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    return eagerly(lambda x: functools.reduce(lambda y, _: step(y), range(100), x + 1)), (normal(1000),)


@workload("eager")
def eager_kept_sorts():
    return eagerly(lambda x: [jnp.sort(x).cumsum() for _ in range(30)][-1]), (normal(100_000),)


# Stiff equations


@workload("stiff", **{str(count): [count] for count in (256, 2048, 8192)})
def robertson(count):
    jax.config.update("jax_enable_x64", True)
    import diffrax

    def field(t, y, _):
        slow, fast, back = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([back - slow, slow - back - fast, fast])

    def solve(start):
        term, controller = diffrax.ODETerm(field), diffrax.PIDController(rtol=1e-6, atol=1e-8)
        return diffrax.diffeqsolve(
            term, diffrax.Kvaerno5(), 0.0, 100.0, 2e-4, start, stepsize_controller=controller
        ).ys

    return jax.vmap(solve), (rng.uniform(0.5, 1, (count, 1)) * [1, 0, 0],)


# Sorts


@workload("sort")
def quantiles():
    return lambda x: jnp.quantile(x, jnp.linspace(0.05, 0.95, 19)), (normal(10_000_000),)


@workload("sort", long=[1, 4_000_000], rows_4096=[1024, 4096], rows_4097=[1024, 4097])
def argsort(rows, length):
    return jnp.argsort, (normal(rows, length),)


@workload(
    "sort",
    vocabulary=[64, 128_000, 50],
    experts=[65_536, 64, 4],
    neighbours=[4096, 8192, 16],
    long=[1, 10_000_000, 1000],
)
def top_k(rows, length, count):
    return lambda x: lax.top_k(x, count)[0], (normal(rows, length),)


# Arithmetic


@workload("math")
def special_functions():
    def functions(x):
        x = abs(x) + 0.5
        return (
            special.gammaln(x)
            + special.digamma(x)
            + special.erf(x)
            + special.i0e(x)
            + special.ndtri(1 / (1 + x))
        )

    return functions, (normal(16_000_000),)


@workload("math")
def incomplete_gamma():
    return lambda a, x: special.gammainc(abs(a) + 1, abs(x)), (normal(2_000_000), normal(2_000_000))


@workload("math")
def hessian_gradient():
    def network(layers, x):
        for weights in layers[:-1]:
            x = jnp.tanh(x @ weights)
        return (x @ layers[-1])[0]

    def loss(layers, points):
        laplacians = jax.vmap(lambda x: jnp.trace(jax.hessian(network, 1)(layers, x)))(points)
        return ((laplacians - jnp.sin(points).prod(1)) ** 2).mean()

    layers = [normal(*shape) / shape[0] ** 0.5 for shape in [(3, 64), (64, 64), (64, 64), (64, 1)]]
    return jax.grad(loss), (layers, normal(8192, 3))
