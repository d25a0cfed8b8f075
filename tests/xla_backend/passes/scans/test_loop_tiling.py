"""A loop over an independent batch runs in tiles, and no other does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs.passes import PassCosts
from tests.support.cpu import whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.scans import LoopTiling
from xla_backend.passes.standard import simplification_passes

EAGER = {
    "fewest_loop_tile_rows": 2,
    "fewest_loop_tile_elements": 1,
    "fewest_tiled_loop_work": 1,
    "most_repeated_share": 100,
    "tile_copy_work": 0,
    "most_unrolled_terms_when_small": 0,
}
XS, W, H = whole_numbers(3, 8, 5), whole_numbers(5, 5), whole_numbers(8, 5)


def tile_counts(function, *arguments, costs=PassCosts(**EAGER), cache_bytes=1 << 20):  # noqa: B008
    module = Pipeline([CallInliner(), *simplification_passes(costs)]).run(module_of(function, *arguments))
    tiled = LoopTiling(costs, cache_bytes).run(module)
    for actual, expected in zip(run(tiled, *arguments), run(module, *arguments), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return [x.attributes.count for x in tiled.entry.walk() if x.opcode == "tiled_call"]


def place(row):
    return abs(row[0]).astype(int) % 5


ROW_STEPS = [
    lambda w, h, x: h @ w % 5,
    lambda w, h, x: w @ h % 3 + x,
    lambda w, h, x: h - h.max() + x.sum(),
    lambda w, h, x: jnp.concatenate([h[2:], x[:2]])[::-1],
    lambda w, h, x: jnp.pad(h[1:], (0, 1)) + jnp.arange(5),
    lambda w, h, x: (h[:, None] * x).reshape(25)[::5] % 7,
    lambda w, h, x: h + x[place(h)],
    lambda w, h, x: h + w[place(x)],
    lambda w, h, x: h.at[place(x)].add(3),
    lambda w, h, x: h.at[place(w[0])].set(x[place(w[1])]),
    lambda w, h, x: lax.fori_loop(0, 2, lambda i, h: jnp.roll(h, 1) + x[i], h),
    lambda w, h, x: lax.cond(w[0, 0] > 0, lambda: h + x, lambda: h - x),
]
"""Steps on one row of a batch."""


def scanned(step):
    return lambda w, h, xs: lax.scan(lambda h, x: (step(w, h, x), h), h, xs)


@pytest.mark.parametrize("seed", range(len(ROW_STEPS)))
def test_mapped_steps(seed):
    others = np.random.default_rng(seed).choice(ROW_STEPS, 2)

    def step(w, h, x):
        for row_step in (ROW_STEPS[seed], *others):
            h = row_step(w, h, x)
        return h

    axis = seed % 2
    mapped = jax.vmap(scanned(step), (None, axis, 1 + axis), axis)
    assert tile_counts(mapped, W, np.moveaxis(H, 0, axis), np.moveaxis(XS, 1, 1 + axis)) == [4]


@pytest.mark.parametrize(
    "step",
    [
        lambda w, h, x: h - h.max(0),
        lambda w, h, x: h[::-1],
        lambda w, h, x: jnp.roll(h, 1, 0),
        lambda w, h, x: h + x[0],
        lambda w, h, x: (h @ x.T) @ x % 3,
        lambda w, h, x: h + jnp.arange(8)[:, None],
        lambda w, h, x: h.reshape(5, 8).T,
        lambda w, h, x: h[abs(x[:, 0]).astype(int)],
        lambda w, h, x: h.at[abs(x[:, 0]).astype(int)].add(x),
        lambda w, h, x: lax.while_loop(lambda h: h.sum() < 9, lambda h: h + 1, h),
    ],
)
def test_rows_that_meet_stay_together(step):
    assert tile_counts(scanned(lambda w, h, x: step(w, h, x) + x), W, H, XS) == []


def test_empty_arrays_stay_outside_the_tiles():
    def function(h, empty):
        return lax.scan(lambda state, _: ((state[0] ** 2 % 5, state[1] + 1), state[1]), (h, empty), length=3)

    assert tile_counts(function, H, H[:, :0]) == [4]


def test_small_loops_and_large_weights_stay_whole():
    recurrence = scanned(lambda w, h, x: (h @ w + x) % 3)
    assert tile_counts(recurrence, W, H, XS) == [4]
    assert tile_counts(recurrence, W, H, XS, cache_bytes=64) == []
    assert tile_counts(recurrence, W, H, XS, costs=PassCosts()) == []
