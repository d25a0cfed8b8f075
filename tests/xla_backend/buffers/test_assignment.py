import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import check, optimize, whole_numbers
from tests.support.programs import module_of
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Copy, While, all_steps
from xla_backend.buffers.verifier import verify_plan
from xla_backend.support.errors import InternalError

X = whole_numbers(30, 40)


def large_copies_in_loops(module):
    loops = [step for step in all_steps(assign_buffers(module).steps) if isinstance(step, While)]
    steps = [step for loop in loops for step in all_steps(loop.body)]
    return [step for step in steps if isinstance(step, Copy) and step.source.shape.byte_size >= X.nbytes]


def swap_rows(i, x):
    return x.at[i].set(x[i + 1]).at[i + 1].set(x[i])


@pytest.mark.parametrize(
    "body",
    [
        lambda i, x: x * 2 - 1,
        lambda i, x: x[::-1] + 1,
        lambda i, x: x.at[i, i].set(x[i - 1, i] + x[i, i - 1]),
        lambda i, x: x.at[i].add(x[i - 1]),
        lambda i, x: x.at[1:-1, 1:-1].add(x[2:, 2:] - x[:-2, :-2]),
        lambda i, x: lax.cond(i % 2 == 0, lambda x: x.at[i].set(9), lambda x: x, x),
        lambda i, x: lax.fori_loop(0, i, lambda j, x: x.at[i, j].add(1), x),
        swap_rows,
    ],
)
def test_loops_do_not_copy_their_carries(body):
    assert not large_copies_in_loops(check(lambda x: lax.fori_loop(0, 5, body, x), X))


@pytest.mark.parametrize("trips", [0, 1, 2, 3])
def test_carries_that_trade_places(trips):
    def function(a, b, c, n):
        return lax.fori_loop(0, n, lambda _, s: (s[1], s[2][::-1], s[0]), (a, b, c))

    check(function, X, X + 1, X * 2, np.int32(trips), aliases={0: 0, 1: 2})


def test_a_long_chain_of_branches_on_many_arrays():
    def branch(depth, choice, arrays):
        if depth == 12:
            return arrays
        return lax.cond(
            choice == depth,
            lambda arrays: [x + depth for x in arrays],
            lambda arrays: branch(depth + 1, choice, arrays),
            arrays,
        )

    check(lambda choice, *arrays: branch(0, choice, list(arrays)), np.int32(9), *X[:8])


def test_a_donated_training_step_holds_one_copy_of_its_state():
    def step(weights, x):
        def loss(weights):
            return (jnp.tanh(jnp.tanh(x @ weights[0]) @ weights[1]) ** 2).sum()

        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights))

    weights = [np.zeros((256, 256), np.float32)] * 2
    module = module_of(step, weights, np.zeros((16, 256), np.float32))
    module = optimize(dataclasses.replace(module, aliases={0: 0, 1: 1}))
    assert assign_buffers(module).arena_bytes < weights[0].nbytes / 2


def test_checkpoints_cut_a_gradients_memory_as_they_do_on_xla():
    def gradient(wrap):
        def loss(weights, x):
            for up, down in weights:
                x = wrap(lambda x, up, down: x + jax.nn.gelu(x @ up) @ down)(x, up, down)
            return (x**2).sum()

        return jax.grad(loss)

    arguments = (
        [(np.zeros((32, 128), np.float32), np.zeros((128, 32), np.float32))] * 24,
        np.zeros((512, 32), np.float32),
    )
    plain, remat = (
        assign_buffers(optimize(module_of(gradient(x), *arguments))).arena_bytes
        for x in (jax.jit, jax.checkpoint)
    )
    reference = (
        jax.jit(gradient(jax.checkpoint)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    )
    assert remat < plain / 4
    assert remat <= reference


def test_the_verifier_finds_overlapping_slots():
    module = optimize(module_of(lambda x: (x.T @ x) @ (x.T @ (x + 1)), X))
    plan = assign_buffers(module)
    verify_plan(module.entry, plan)
    for step in plan.steps:
        for slot in step.results:
            slot.place = 0 if slot.kind == "temporary" else slot.place
    with pytest.raises(InternalError, match="buffer plan"):
        verify_plan(module.entry, plan)


def test_the_verifier_finds_a_missing_copy():
    module = optimize(module_of(lambda x, i: x.at[i].set(1), X, np.int32(3)))
    plan = assign_buffers(module)
    with pytest.raises(InternalError, match="loses the value"):
        verify_plan(
            module.entry, dataclasses.replace(plan, steps=[x for x in plan.steps if not isinstance(x, Copy)])
        )
