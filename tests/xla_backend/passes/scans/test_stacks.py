"""A scan stacks only what no later loop can work out, in memory that nothing fills first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs.passes import PassCosts
from tests.support.cpu import execute, optimize, whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.scans import StackAllocation, StackRemaking
from xla_backend.passes.scans.rows import stacks_of
from xla_backend.passes.standard import simplification_passes

XS = whole_numbers(6, 20) / np.float32(3)


def transformed(hlo_pass, function):
    """The module before and after a pass, which must change no bit."""
    module = Pipeline([CallInliner(), *simplification_passes(PassCosts())]).run(module_of(function, XS))
    after = hlo_pass.run(module)
    for actual, expected in zip(run(after, XS), run(module, XS), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return module, after


def stack_count(module):
    return sum(len(list(stacks_of(x))) for x in module.entry.walk() if x.opcode == "while")


def two_loops(outputs, finish=lambda total, *_: total):
    def function(xs):
        stacks = lax.scan(lambda h, x: (jnp.tanh(h + x), outputs(jnp.sin(h + x), x)), xs[0], xs)[1]
        total = lax.scan(lambda t, rows: (t / 2 + sum(rows), None), xs[0], stacks, reverse=True)[0]
        return finish(total, *stacks)

    return function


@pytest.mark.parametrize(
    ("dropped", "function"),
    [
        (2, two_loops(lambda y, x: (y * (1 - y), y, -y))),
        (1, two_loops(lambda y, x: (y, z := x * x, jnp.where(z > 1, y, 2)))),
        (0, two_loops(lambda y, x: (y, y * x))),
        (0, two_loops(lambda y, x: (y, jnp.exp(y)))),
        (0, two_loops(lambda y, x: (y, y[::-1]))),
        (0, two_loops(lambda y, x: (y, -y), lambda total, _, negated: (total, negated))),
        (1, two_loops(lambda y, x: (y, -y, y + 1), lambda total, _, negated, __: total + negated.sum(0))),
    ],
)
def test_cheap_stacks_are_remade(dropped, function):
    before, after = transformed(StackRemaking(PassCosts()), function)
    assert stack_count(before) - stack_count(after) == dropped


def test_a_gradient_of_two_layers():
    def loss(xs):
        for _ in range(2):
            xs = lax.scan(lambda h, x: (y := jax.nn.sigmoid(h * x), y), xs[0], xs)[1]
        return (xs**2).sum()

    before, after = transformed(StackRemaking(PassCosts()), jax.grad(loss))
    assert stack_count(after) < stack_count(before)
    (gradient,) = execute(optimize(module_of(jax.grad(loss), XS)), [XS])
    np.testing.assert_allclose(gradient, run(before, XS)[0], rtol=1e-5, atol=1e-6)


def rows_written(trips, row, value=lambda i, xs, ys: xs[i]):
    def step(xs, i, ys):
        return lax.dynamic_update_index_in_dim(ys, value(i, xs, ys), row(i), 0)

    return lambda xs: lax.fori_loop(0, trips, lambda i, ys: step(xs, i, ys), jnp.full_like(xs, 7))


@pytest.mark.parametrize(
    ("is_allocated", "function"),
    [
        (True, rows_written(6, lambda i: 5 - i)),
        (True, rows_written(6, lambda i: (i + 2) % 6)),
        (False, rows_written(5, lambda i: i)),
        (False, rows_written(6, lambda i: i // 2)),
        (False, rows_written(6, lambda i: i, lambda i, xs, ys: xs[i] + ys[5])),
    ],
)
def test_only_what_is_written_whole_starts_unfilled(is_allocated, function):
    _, after = transformed(StackAllocation(), function)
    assert ("allocate" in after.entry.opcodes) == is_allocated
