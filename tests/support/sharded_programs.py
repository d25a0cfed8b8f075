"""Programs for a 2x2 mesh, each with the shapes and shardings of its arguments and a plain equivalent."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental.custom_partitioning import custom_partitioning

BOTH = ("x", "y")
PROGRAMS = {}


@dataclass(frozen=True)
class Program:
    function: object
    arguments: tuple
    """Pairs of an array and its PartitionSpec."""
    reference: object
    """What one device computes from the whole arrays."""
    is_manual: bool = False


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def integers(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(0, limit, shape, np.int32)


def constrain(value, *spec):
    """On one device there is no mesh, and nothing to do."""
    return value if jax.sharding.get_abstract_mesh().empty else lax.with_sharding_constraint(value, P(*spec))


def automatic(name, function, *arguments):
    PROGRAMS[name] = Program(function, arguments, function)


def manual(name, body, out_specs, reference, *arguments, **options):
    in_specs = tuple(spec for _, spec in arguments)

    def function(*arrays):
        return jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, **options)(*arrays)

    PROGRAMS[name] = Program(function, arguments, reference, is_manual=True)


MATRIX = floats(8, 12)
ROWS, COLUMNS, TILES, FINE = ((MATRIX, spec) for spec in (P("x"), P(None, "y"), P("x", "y"), P(BOTH)))

# Training steps


def mlp_loss(first, second, x, y):
    return jnp.mean((jnp.tanh(x @ first) @ second - y) ** 2)


def step(loss, weight_count, *arrays):
    value, gradients = jax.value_and_grad(loss, range(weight_count))(*arrays)
    return value, [weight - 0.1 * gradient for weight, gradient in zip(arrays, gradients, strict=False)]


MLP = floats(12, 16), floats(16, 4), MATRIX, floats(8, 4)
mlp_step = functools.partial(step, mlp_loss, 2)
for name, specs in {
    "data parallel": (P(), P(), P(BOTH), P(BOTH)),
    "tensor parallel": (P(None, BOTH), P(BOTH), P(), P()),
    "fully sharded": (P(BOTH), P(BOTH), P(BOTH), P(BOTH)),
    "data and tensor parallel": (P(None, "y"), P("y"), P("x"), P("x")),
}.items():
    automatic(f"{name} step", mlp_step, *zip(MLP, specs, strict=True))


def language_loss(table, projection, tokens):
    x = table[tokens]
    x = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    query, key, value = jnp.einsum("btd,dchk->cbthk", x, projection / 4)
    mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape)
    logits = jax.nn.log_softmax(jax.nn.gelu(mixed, approximate=False) @ table.T)
    return -jnp.take_along_axis(logits, jnp.roll(tokens, -1, 1)[..., None], -1).mean()


automatic(
    "transformer step",
    functools.partial(step, language_loss, 2),
    (floats(10, 8), P("y")),
    (floats(8, 3, 2, 4), P(None, None, "y")),
    (integers(10, 4, 6), P("x")),
)


def depthwise(images, filters):
    return lax.conv_general_dilated(images, filters, (1,), "SAME", feature_group_count=images.shape[1])


def convolution_loss(filters, images):
    features = jax.nn.relu(lax.conv(images, filters, (1, 1), "SAME"))
    return lax.reduce_window(features, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").mean()


convolution_step = functools.partial(step, convolution_loss, 1)
automatic("convolution step", convolution_step, (floats(4, 2, 3, 3), P("y")), (floats(4, 2, 6, 6), P("x")))
automatic(
    "convolution split in space",
    lambda images, filters: lax.conv(images, filters, (2, 1), "SAME"),
    (floats(1, 2, 8, 8), P(None, "y", "x")),
    (floats(3, 2, 3, 3), P()),
)

automatic(
    "depthwise convolution step",
    functools.partial(step, lambda w, x: jnp.mean(depthwise(x, w) ** 2), 1),
    (floats(8, 1, 3), P("y")),
    (floats(2, 4, 6), P("x", "y")),
)

# One kind of op

automatic("elementwise", lambda a, b: jnp.where(a > 0, jnp.exp(a), b * 2), ROWS, COLUMNS)
automatic("split product", lambda a, b: a @ b.T, TILES, COLUMNS)
automatic("sums", lambda a: (a.sum(), a.sum(0), a.mean(1)), TILES)
automatic("extremes", lambda a: (a.max(), a.min(0), (a > 1).any(1), (a > -2).all()), TILES)
automatic("product of elements", lambda a: jnp.prod(a, 0), FINE)
automatic("sum from a start", lambda a: lax.reduce(a, np.float32(0), lambda x, y: x + y, (0,)) + 1, FINE)
automatic("argmax", lambda a: (a.argmax(), a.argmax(0), jnp.round(a).argmin(1)), TILES)
automatic(
    "top-k of all elements",
    lambda a: (lax.top_k(a, 12), lax.approx_max_k(a, 8, 0), lax.approx_min_k(a, 12)),
    TILES,
)
automatic(
    "iota beyond exact floats",
    lambda a: [
        a.astype(type) + lax.iota(type, a.size) for type in (jnp.bfloat16, jnp.float16, jnp.complex64)
    ],
    (np.zeros(4 * 1027, np.float32), P(BOTH)),
)
automatic(
    "ops on constants",
    lambda a: (a + 1 / lax.sign(np.float32(-0.0)), a + lax.clamp(False, False, True), a + lax.div(5, 0)),
    TILES,
)
automatic("softmax", lambda a: jax.nn.softmax(a, 0), TILES)
automatic("gather", lambda a, i: (a[i], a[:, i]), TILES, (integers(8, 6), P("x")))
automatic("scatter", lambda a, i: (a.at[i].add(1.0), a.at[:, i].max(0.5)), TILES, (integers(8, 6), P("y")))
automatic(
    "scatter to the first column",
    lambda a, i: lax.scatter_add(a, i, a[0, :6], lax.ScatterDimensionNumbers((), (0, 1), (0,))),
    TILES,
    (integers(8, 6, 1), P("y")),
)
automatic("empty slice", lambda a: constrain(a[:0], "x", "y") + 1, TILES)
automatic("slices", lambda a: (a[1:7], a[::3, 5:], a[::-1], a[3]), TILES)
automatic("dynamic slice", lambda a, i: lax.dynamic_slice(a, (i, i), (4, 2)), TILES, (np.int32(3), P()))
automatic(
    "dynamic update", lambda a, i: lax.dynamic_update_slice(a, -a[:4, :2], (i, i)), TILES, (np.int32(3), P())
)
automatic("pad and concatenate", lambda a, b: jnp.concatenate([jnp.pad(a, ((1, 2), (0, 0))), b]), TILES, ROWS)
automatic("reshapes", lambda a: (a.reshape(-1), a.reshape(2, 4, 3, 4), a.T.reshape(6, 16)), TILES)
automatic(
    "reshape across shards",
    lambda a: constrain(a.reshape(3, 8, 2), None, None, "y"),
    (floats(4, 12), P(BOTH)),
)
automatic("sort", lambda a: (jnp.sort(a, 0), jnp.argsort(a), lax.top_k(a, 3)), TILES)
automatic("prefix sums", lambda a: (jnp.cumsum(a, 0), lax.cummax(a, 1)), TILES)
automatic("iota", lambda a: jnp.tril(a) + jnp.arange(12), TILES)
automatic("random", lambda a: a + jax.random.uniform(jax.random.key(1), a.shape), TILES)
automatic("random bits", lambda a: a + jax.random.uniform(jax.random.key(1, impl="rbg"), a.shape), TILES)
automatic("fft", lambda a: jnp.fft.fft(a).sum(0), TILES)
automatic("linear algebra", lambda a: jnp.linalg.inv(a + 4 * jnp.eye(3)), (floats(4, 3, 3), P(BOTH)))
automatic("split matrix", lambda a: jnp.linalg.qr(a, "r") ** 2, (floats(48, 40) / 8, P("x", "y")))
automatic("narrow types", lambda a: (a.astype(jnp.int8).sum(0, jnp.int8), a.astype(jnp.bfloat16).T), TILES)
automatic(
    "narrow sums whose parts overflow",
    lambda a: (
        a.T @ abs(a),
        lax.reduce_sum(a * 200, (0,)),
        lax.conv(a.T[..., None], abs(a.T[..., None]), [1], "VALID"),
    ),
    (np.float16([[200, 200]] * 4 + [[-200, -200]] * 4), P("x")),
)
automatic("resharding", lambda a: constrain(constrain(a, "y", "x") + 1, None, BOTH), TILES)
automatic("callback", lambda a: jax.pure_callback(np.negative, a, a) * 2, TILES)

row_sums = custom_partitioning(lambda a: jnp.cumsum(a, 1))
row_sums.def_partition(partition=lambda *_: None, sharding_rule="i j -> i j", need_replication_factors=("j",))
automatic("custom partitioning", row_sums, TILES)

# Shards that do not divide their array

automatic("uneven sum", lambda a: constrain(a[:7, :5] + 1, "x", "y").sum(), TILES)
automatic("uneven maximum", lambda a: constrain(-jnp.abs(a[:5]), BOTH).max(0), COLUMNS)
automatic("uneven product", lambda a: (b := constrain(jnp.exp(a[:, :9]), None, BOTH)) @ b.T, ROWS)
automatic("uneven reshape", lambda a: constrain(a.reshape(6, 2, 8), None, "x"), TILES)
automatic("uneven result", lambda a: constrain(a[:3] * 2, "x"), TILES)

# Control flow

automatic(
    "scan",
    lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs),
    (floats(12, 12), P(None, "y")),
    (floats(3, 8, 12), P(None, "x")),
)
automatic("scan over shards", lambda a: lax.scan(lambda total, x: (total + x, total), a[0], a), TILES)
automatic("while", lambda a: lax.while_loop(lambda x: jnp.abs(x).sum() > 5, lambda x: x / 2, a), TILES)
automatic("cond", lambda a: lax.cond(a.sum() > 0, lambda: a.T @ a, lambda: -a.T @ a), TILES)
automatic("checkpoint", jax.grad(lambda a: jax.checkpoint(lambda x: jnp.sin(x @ x.T))(a).sum()), TILES)

# shard_map


def quarters(a):
    return a.reshape(4, -1, *a.shape[1:])


manual("psum", lambda a: lax.psum(a, "x"), P(None, "y"), lambda a: a[:4] + a[4:], TILES)
manual("long psum", lambda a: lax.psum(a, BOTH), P(), lambda a: quarters(a).sum(0), (floats(40028), P(BOTH)))
EXPERTS = floats(8, 12, 4)
SIZES = np.int32([1, 1, 0, 2, 2, 0, 1, 1])
automatic("ragged_dot", lax.ragged_dot, ROWS, (EXPERTS, P(None, None, "y")), (SIZES, P()))
manual(
    "ragged_dot with each device's own experts",
    lax.ragged_dot,
    P(BOTH),
    lax.ragged_dot,
    *((array, P(BOTH)) for array in (MATRIX, EXPERTS, SIZES)),
)
manual("pmax", lambda a: lax.pmax(a, BOTH), P(), lambda a: quarters(a).max(0), FINE)
manual(
    "psum of other types",
    lambda a: [
        lax.psum((a * 4).astype(int).astype(t), BOTH) for t in ("int8", "int32", "bfloat16", "complex64")
    ],
    P(),
    lambda a: [
        quarters((a * 4).astype(int)).sum(0).astype(t) for t in ("int8", "int32", "bfloat16", "complex64")
    ],
    FINE,
)
manual(
    "all_gather",
    lambda a: lax.all_gather(a, "y", axis=1, tiled=True),
    P("x", "y"),
    lambda a: jnp.tile(a, 2),
    TILES,
)
manual(
    "psum_scatter",
    lambda a: lax.psum_scatter(a, BOTH, scatter_dimension=1, tiled=True),
    P(None, BOTH),
    lambda a: quarters(a).sum(0),
    FINE,
)
manual("all_to_all", lambda a: lax.all_to_all(a, BOTH, 1, 0, tiled=True), P(None, BOTH), lambda a: a, FINE)
manual(
    "ppermute",
    lambda a: lax.ppermute(a, BOTH, [(0, 1), (1, 2), (2, 3)]),
    P(BOTH),
    lambda a: jnp.roll(a, 2, 0).at[:2].set(0),
    FINE,
)
manual(
    "pbroadcast", lambda a: lax.pbroadcast(a, "x", 1), P("x", "y"), lambda a: jnp.tile(a[4:], (2, 1)), TILES
)
manual(
    "axis_index",
    lambda a: a * 0 + lax.axis_index(("y", "x")),
    P(BOTH),
    lambda a: a * 0 + np.repeat([0, 2, 1, 3], 2)[:, None],
    FINE,
)
manual(
    "groups of an axis",
    lambda a: lax.all_gather(a, BOTH, axis_index_groups=[[3, 0], [1, 2]])[0],
    P(BOTH),
    lambda a: quarters(a)[np.array([3, 1, 1, 3])].reshape(a.shape),
    FINE,
    check_vma=False,
)
manual(
    "uneven groups",
    lambda a: [reduce(a, BOTH, axis_index_groups=[[2], [3, 0, 1]]) for reduce in (lax.psum, lax.pmin)],
    P(BOTH),
    lambda a: [
        jnp.tile(reduce(quarters(a)[np.array([3, 0, 1])], 0), (4, 1)).at[4:6].set(a[4:6])
        for reduce in (jnp.sum, jnp.min)
    ],
    FINE,
    check_vma=False,
)


def ring_sum(a):
    def trip(_, state):
        passed = lax.ppermute(state[0], BOTH, [(i, (i + 1) % 4) for i in range(4)])
        return passed, state[1] + passed

    return lax.fori_loop(0, 3, trip, (a, a))[1]


manual("ring in a loop", ring_sum, P(BOTH), lambda a: jnp.tile(quarters(a).sum(0), (4, 1)), FINE)
manual(
    "collective in one row's branch",
    lambda a: lax.cond(lax.axis_index("x") == 0, lambda: lax.psum(a, "y"), lambda: a),
    P("x", "y"),
    lambda a: a.at[:4].set(jnp.tile(a[:4, :6] + a[:4, 6:], 2)),
    TILES,
    check_vma=False,
)
manual(
    "manual data parallel step",
    functools.partial(step, lambda *arrays: lax.pmean(mlp_loss(*arrays), BOTH), 2),
    P(),
    mlp_step,
    *zip(MLP, (P(), P(), P(BOTH), P(BOTH)), strict=True),
)


def gathered_loss(first, second, x, y):
    whole = [lax.all_gather(weight, BOTH, tiled=True) for weight in (first, second)]
    return lax.pmean(mlp_loss(*whole, x, y), BOTH)


manual(
    "manual fully sharded step",
    functools.partial(step, gathered_loss, 2),
    (P(), P(BOTH)),
    mlp_step,
    *[(array, P(BOTH)) for array in MLP],
)

# Meshes that are partly manual


def over_rows(body, out_specs):
    return jax.shard_map(body, in_specs=P("x"), out_specs=out_specs, axis_names={"x"})


def over_columns(a):
    return jax.shard_map(lambda b: lax.psum(b, "y"), in_specs=P(None, "y"), out_specs=P(), axis_names={"y"})(
        a
    )


PROGRAMS["partly manual"] = Program(
    over_rows(lambda a: lax.psum(a.T @ constrain(jnp.tanh(a), None, "y"), "x"), P()),
    (TILES,),
    lambda a: a.T @ jnp.tanh(a),
)
PROGRAMS["partly manual index"] = Program(
    over_rows(lambda a: a.max(1) + lax.axis_index("x"), P("x")),
    (TILES,),
    lambda a: a.max(1) + np.repeat([0, 1], 4),
)
PROGRAMS["nested manual"] = Program(over_rows(over_columns, P("x")), (TILES,), lambda a: a[:, :6] + a[:, 6:])
PROGRAMS["gradient through manual"] = Program(
    jax.grad(lambda a: over_rows(lambda b: lax.psum(jnp.sin(b), "x"), P())(a * a).sum()),
    (TILES,),
    lambda a: 2 * a * jnp.cos(a * a),
)
