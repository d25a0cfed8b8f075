"""Thin products leave a scan, and the results stay the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs.passes import PassCosts
from tests.support.cpu import whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.scans import ScanProductGathering

COSTS = PassCosts(fewest_gathered_trips=2, fewest_gathered_terms=1)
XS, W, H = whole_numbers(5, 3, 4), whole_numbers(4, 4), whole_numbers(3, 4)


def products_in_loops(function, *arguments, costs=COSTS):
    """How many stay, after a check of the results."""
    module = CallInliner().run(module_of(function, *arguments))
    gathered = ScanProductGathering(costs).run(module)
    for actual, expected in zip(run(gathered, *arguments), run(module, *arguments), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    loops = [x for x in gathered.entry.instructions if x.opcode == "while"]
    return sum(x.opcode == "dot_general" for loop in loops for x in loop.computations[1].walk())


STEPS = {
    "input": (0, lambda w, h, x: (abs(h - x @ w), h)),
    "input on the right": (0, lambda w, h, x: (abs(h - (w.T @ x.T).T), h)),
    "batched input": (0, lambda w, h, x: (abs(h - jnp.einsum("bi,bij->bj", x, jnp.stack([w, -w, w]))), h)),
    "output": (0, lambda w, h, x: (abs(h - x), (h @ w).T)),
    "sum": (0, lambda w, h, x: (h + x[:, :3].T @ abs(x), x)),
    "sum of two": (0, lambda w, h, x: (x[:, :3].T @ x + h + (x.T @ abs(x)[:, 1:]).T, x)),
    "sum of outer products": (0, lambda w, h, x: (h + x[:1, :3].T @ x[1:2], x)),
    "recurrence": (1, lambda w, h, x: ((h @ w + x) % 3, h)),
    "sum that is read": (1, lambda w, h, x: (h + x[:, :3].T @ x, h)),
    "sum that is put out": (1, lambda w, h, x: (y := h + x[:, :3].T @ x, y)),
    "sum with another term": (1, lambda w, h, x: (h + x[:, :3].T @ x + x, x)),
    "sum that doubles": (1, lambda w, h, x: (h + h + x[:, :3].T @ x, x)),
    "output that is carried": (1, lambda w, h, x: (y := (h % 2) @ w, y)),
}
"""How many products stay in the loop, and a step from the weights, the state and an input."""


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_steps(name, reverse):
    staying, step = STEPS[name]

    def scan(w, h, xs):
        return lax.scan(lambda h, x: step(w, h, x), h, xs, reverse=reverse)

    assert products_in_loops(scan, W, H, XS) == staying


def recurrent_loss(w, u, bias, xs):
    def step(h, x):
        h = jnp.clip(x @ w + h @ u + bias, -1.5, 2)
        return h, h

    return lax.scan(step, jnp.zeros((3, 4)), xs)[1].sum()


def test_a_gradient_keeps_only_its_recurrences():
    gradient = jax.grad(recurrent_loss, (0, 1, 2, 3))
    assert products_in_loops(gradient, W, W.T, W[0], XS) == 2
    no_room = COSTS._replace(stack_growth=0, negligible_stack_bytes=0)
    assert products_in_loops(gradient, W, W.T, W[0], XS, costs=no_room) == 6


@pytest.mark.parametrize(
    ("staying", "first", "second"),
    [
        (0, lambda i: i, lambda i: 4 - i),
        (0, lambda i: 4 - i, lambda i: 2 * i % 5),
        (0, lambda i: i // 2, abs),
    ],
)
def test_rows_in_any_order(staying, first, second):
    def loop(xs, ys):
        return lax.fori_loop(0, 5, lambda i, total: total + xs[first(i)].T @ ys[second(i)], jnp.ones((4, 4)))

    assert products_in_loops(loop, XS, XS[:, ::-1] + 1) == staying


def test_an_output_that_is_written_in_part_stays():
    def loop(xs, w):
        return lax.fori_loop(
            0, 4, lambda i, ys: lax.dynamic_update_index_in_dim(ys, abs(xs[i]) @ w, i, 0), xs
        )

    assert products_in_loops(loop, XS, W) == 1


def test_a_narrow_sum_rounds_on_every_trip():
    def scan(xs):
        return lax.scan(lambda total, x: (total + x.T @ x, None), jnp.zeros((4, 4), xs.dtype), xs)[0]

    assert products_in_loops(scan, (XS * 7).astype(jnp.bfloat16)) == 1
