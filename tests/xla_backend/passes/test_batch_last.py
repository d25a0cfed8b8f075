import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs import CPU_COSTS
from tests.support.cpu import check, whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.batch_last import BatchLastLayout
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.expanders.expansion import Expansion
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.standard import simplification_passes

ALWAYS = CPU_COSTS.passes._replace(fewest_shuffling_ops=1, least_layout_gain=0, sparse_divisor=100)
WEIGHTS = whole_numbers(3, 3)
ORDER = np.int32([2, 0, 0, 7])

# Each takes a 4 by 3 array and an index of one problem.
STEPS = {
    "slices": lambda x, i: jnp.concatenate([x[2:], x[::-2]]) + jnp.pad(x[:, :2], ((0, 0), (1, 0))),
    "reshape": lambda x, i: x.T.reshape(4, 3) + jnp.arange(3),
    "sums": lambda x, i: x - x.max(0) + x.sum(1, keepdims=True) + x.argmax(),
    "scan": lambda x, i: jnp.cumsum(x, 0),
    "sort": lambda x, i: jnp.sort(x, 0),
    "shared weights": lambda x, i: x @ WEIGHTS + (WEIGHTS @ x.T).T,
    "own product": lambda x, i: x @ jnp.sign(x.T @ x),
    "shared indices": lambda x, i: x[ORDER].at[ORDER, 1].add(x[:, 0]),
    "own indices": lambda x, i: (x + x[i]).at[i + ORDER, i].set(x[:, 2]),
    "window": lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (i, 1), (2, 2)), (1, i)),
    "counted loop": lambda x, i: lax.fori_loop(0, 3, lambda j, y: y.at[j].add(y[j + 1] + x[:3, j]), x),
    "own loop": lambda x, i: lax.fori_loop(0, i, lambda j, y: y[::-1] + x, x),
    "stack": lambda x, i: lax.scan(lambda h, row: (h[::-1] + row, h), x[0], x)[1],
    "branch": lambda x, i: lax.fori_loop(
        0, 2, lambda j, y: lax.cond(j, lambda: y[::-1], lambda: jnp.ones_like(y) * y[0]), x
    ),
}


def carried_shapes(module):
    return {shape.dimensions for x in module.entry.walk() if x.opcode == "while" for shape in x.result_shapes}


@pytest.mark.parametrize("seed", range(2 * len(STEPS)))
def test_each_op_keeps_its_values_with_the_batch_last(seed):
    random = np.random.default_rng(seed)
    steps = list(STEPS.values())

    def problem(x, i):
        for step in (steps[seed // 2], *random.choice(steps, 2 * (seed % 2))):
            x = step(x, i)[:, ::-1] + x[0]
        return x

    # Two batches of one size leave a choice.
    function = jax.vmap(jax.vmap(problem)) if seed % 3 == 0 else jax.vmap(problem)
    batch = (8, 8) if seed % 3 == 0 else (9,)
    arguments = whole_numbers(*batch, 4, 3), random.integers(0, 5, batch, np.int32)
    passes = [CallInliner(), Expansion(ALWAYS), *simplification_passes(CPU_COSTS.passes)]
    before = Pipeline(passes).run(module_of(function, *arguments))
    after = BatchLastLayout(ALWAYS).run(before)
    assert after is not before
    np.testing.assert_array_equal(run(after, *arguments), run(before, *arguments), strict=True)


def test_a_mapped_loop_over_small_vectors_carries_the_batch_last():
    def turn(x):
        return lax.fori_loop(0, 9, lambda _, x: jnp.sign(jnp.cross(x, x[::-1]) + x.sum()), x)

    assert (3, 40) in carried_shapes(check(jax.vmap(turn), whole_numbers(40, 3)))


def test_a_fourier_transform_keeps_its_order():
    def shuffled(x):
        for _ in range(4):
            x = jnp.roll(x, 1) + x[::-1]
        return x

    def problem(x):
        return shuffled(jnp.fft.fft(shuffled(x)).real)

    # The results are sums of 4,096 terms of about 2.
    check(jax.vmap(problem), whole_numbers(64, 16), atol=1e-2)


def test_a_loop_over_the_rows_of_a_table_leaves_it_as_it_is():
    def fill(x):
        x = x[:, ::-1] + jnp.roll(x, 1, 1) + x.sum(1, keepdims=True)
        return lax.fori_loop(1, 40, lambda i, x: x.at[i].set(x[i - 1] + 1), x)

    assert (40, 3) in carried_shapes(check(fill, whole_numbers(40, 3)))


def test_larger_products_read_and_write_their_matrices_whole():
    def function(x):
        matrices = x.transpose(2, 0, 1)
        return (matrices @ matrices).transpose(1, 2, 0) + x

    kernels = (
        x for x in check(function, whole_numbers(24, 24, 8)).entry.instructions if x.opcode == "fusion"
    )
    assert not any({"dot_general", "transpose"} <= x.computations[0].opcodes for x in kernels)
