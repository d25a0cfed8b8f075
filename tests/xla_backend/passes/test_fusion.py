import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cpu import HOST, TARGETS, check, kernels_of, whole_numbers
from tests.support.cuda import optimized
from xla_backend.backends.native.program import emit_program
from xla_backend.hlo.traits import attribute_key

X, Y = whole_numbers(40, 40), whole_numbers(40, 40, seed=1)


@pytest.mark.parametrize(
    ("function", "kernel_count"),
    [
        (lambda x, y: jnp.tanh(x.T + y)[::2] * 2, 1),
        (lambda x, y: (x + y, x * y), 1),
        (lambda x, y: (x.sum(1), (x * y).sum(1)), 1),
        (lambda x, y: (x.sum(0), x.sum(1)), 2),
        (lambda x, y: jnp.maximum(x @ y.T + x, 0).T, 1),
        (lambda x, y: ((z := x @ y + 1), jnp.tanh(z)), 1),
        (lambda x, y: jax.nn.softmax(x), 3),
        (lambda x, y: jnp.exp(x[0])[None] * y, 2),
    ],
)
def test_kernel_counts(function, kernel_count):
    assert len(kernels_of(check(function, X, Y, rtol=1e-6).entry)) == kernel_count


def test_siblings_merge_ahead_of_what_needs_the_first():
    def function(x, y):
        shared = jnp.sort(x)
        return (shared + y) @ y, (shared * y) @ y

    assert len(kernels_of(check(function, X, Y).entry)) == 4  # The order, the maps and two products.


def test_a_gated_layer_stores_no_gate_for_its_gradient():
    def loss(gate, up, down):
        return ((jax.nn.silu(x @ gate) * (x @ up)) @ down).astype(np.float32).var()

    x, weights = np.eye(512, 256, dtype=jnp.bfloat16), np.ones((256, 768), jnp.bfloat16)
    kernels = kernels_of(optimized(jax.grad(loss, (0, 1, 2)), weights, weights, weights.T).entry)
    wide = [x for x in kernels if x.result_shapes[0].dimensions == (512, 768)]
    assert [len(x.result_shapes) for x in wide] == [1, 2]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_of_maps_between_other_kernels(seed):
    maps = [jnp.add, jnp.subtract, jnp.maximum, lambda x, y: x * y % 7, lambda x, y: x.T - y]
    others = [lambda x, _: jnp.sort(x), lambda x, y: (x % 3) @ (y % 3), lambda x, y: x.at[3].set(y[5])]

    def function(*values):
        dice = random.Random(seed)
        for _ in range(24):
            values += (dice.choice(2 * maps + others)(*dice.choices(values[-6:], k=2)),)
        return values[-1], *dice.sample(values, 4)

    check(function, X, Y)


def test_a_costly_factor_of_a_product_is_stored():
    assert len(kernels_of(check(lambda x, y: jnp.tanh(x) @ y, abs(X), abs(Y), rtol=1e-6).entry)) == 2


@pytest.mark.parametrize(
    ("function", "kernel_count"),
    [
        (lambda x: jnp.stack([x + 1, x * 2], -1), 1),
        (lambda x: jnp.stack([jnp.sin(x), jnp.cos(x)], 0), 1),
        (lambda x: jnp.stack([jnp.sin(x), jnp.cos(x), jnp.tanh(x)], -1), 2),
        (lambda x: jnp.zeros(9).at[x.astype(np.uint32)].add(x + 1), 2),
        (lambda x: jnp.zeros(9).at[x.astype(np.uint32)].add(jnp.tanh(x)), 3),
        (lambda x: jnp.zeros((9, 40)).at[x[0].astype(np.uint32)].add(jnp.tanh(x)), 2),
    ],
)
def test_costly_work_is_stored_where_it_could_not_fill_vectors(function, kernel_count):
    assert len(kernels_of(check(function, X, rtol=1e-5).entry)) == kernel_count


def test_shared_work_is_not_duplicated_without_bound():
    def smooth(x):
        for _ in range(20):
            x = jnp.maximum(x[1:], x[:-1]) - 1
        return x

    kernels = emit_program(check(smooth, X), HOST).kernels
    assert sum(function.size for function in kernels.functions) < 20 * 200


@pytest.mark.parametrize("move", [jnp.transpose, jnp.flipud])
def test_indices_of_a_chain_of_shuffles_do_not_grow_without_bound(move):
    def shuffle(x):
        for rows in (6, 10, 14, 15) * 10:
            x = move(x.reshape(rows, -1))
        return x

    assert 1 < len(kernels_of(check(shuffle, np.arange(2310, dtype=np.float32)).entry)) < 10


def test_a_long_chain_compiles_without_recursion():
    def chain(x):
        for step in range(1500):
            x = jnp.abs(x - step)
        return x

    assert 1 < len(kernels_of(check(chain, X[0]).entry)) < 10


def normalization_gradient(x, scale):
    def loss(x, scale):
        return (((x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True)) * scale) ** 3).sum()

    return jax.grad(loss, (0, 1))(x, scale)


def causal_attention(q, k):
    scores = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool), q @ k.mT, -1e9)
    return jax.nn.softmax(scores / 16) @ k


@pytest.mark.parametrize(
    ("function", "arguments", "atol"),
    [
        (jax.nn.softmax, [whole_numbers(1, 6, 35, 50)], 0),
        # Terms of up to 500 cancel, and these are a few of their roundings.
        (normalization_gradient, [whole_numbers(512, 16), whole_numbers(16)], 1e-4),
        (causal_attention, [whole_numbers(16, 192, 9), abs(whole_numbers(16, 12, 9))], 0),
    ],
)
def test_row_chains_run_tile_by_tile(function, arguments, atol):
    module = check(function, *arguments, target=TARGETS["small caches"], rtol=1e-5, atol=atol)
    outside = [x for x in module.entry.instructions if x.opcode in ("fusion", "tiled_call")]
    largest = max(outside, key=lambda x: len(list(x.computations[0].walk())))
    assert largest.opcode == "tiled_call"


def test_equal_tiles_of_unequal_operands_get_their_own_kernels():
    def function(*arrays):
        return [x + bias - (x + bias).max(-1, keepdims=True) for x, bias in (arrays[:2], arrays[2:])]

    shapes = (4, 8, 8, 32), (8, 8, 32), (2, 16, 8, 32), (16, 8, 32)
    module = check(function, *(whole_numbers(*shape) for shape in shapes), target=TARGETS["small caches"])
    first, second = (x for x in module.entry.instructions if x.opcode == "tiled_call")
    assert attribute_key(first) == attribute_key(second)


def test_columns_are_not_tiled():
    module = check(lambda x: x - x.max(0), np.float32(whole_numbers(20, 900)), target=TARGETS["small caches"])
    assert all(x.opcode != "tiled_call" for x in module.entry.instructions)


def requantized(x, y):
    sums = jnp.matmul(x, y, preferred_element_type=np.int32)
    return jnp.clip((sums >> 2) + (sums & 1) * (sums < 0), -128, 127).astype(np.int8)


def shared_widening(x, y):
    wide = jnp.tanh(x.astype(np.float32) * 100).astype(np.int8).astype(np.float32) * 3
    return wide.sum(0), wide.max(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (requantized(x, y).astype(np.int32) - 3).sum(0),
        lambda x, y: requantized(x, y).astype(np.float32)[::2, ::2] / 4,
        lambda x, y: requantized(x, y) + requantized(y, x),
        lambda x, y: ((wide := requantized(x, y).astype(np.int32) - 3).sum(0), wide.max(1)),
        shared_widening,
    ],
)
def test_the_narrowest_value_of_a_chain_is_the_one_that_is_stored(function):
    kernels = kernels_of(check(function, X.astype(np.int8), Y.astype(np.int8)).entry)
    assert max(shape.byte_size for kernel in kernels for shape in kernel.result_shapes) == X.size


def test_a_narrow_value_is_not_stored_if_its_consumer_can_be_the_epilogue():
    optimized = check(lambda x, y: requantized(x, y).astype(np.float32).T / 4, *np.int8([X, Y]))
    assert len(kernels_of(optimized.entry)) == 1
