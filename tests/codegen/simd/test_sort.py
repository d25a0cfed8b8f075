"""The first elements of rows, for every way of finding them and every order of the keys."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs import Costs
from codegen.targets.costs.simd import SimdCosts
from tests.support.cpu import TARGETS, check


def awkward_rows(length, dtype):
    """Random, with many ties, ascending, descending, all equal, periodic, and at either end of the type."""
    random = np.random.default_rng(length)
    limits = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else jnp.finfo(dtype)
    ramp = np.linspace(0, 100, length)
    rows = [random.uniform(0, 100, length), random.integers(0, 3, length), ramp, ramp[::-1], 0 * ramp]
    rows += [random.uniform(0, 50, length) + 50 * (np.arange(length) % period == 0) for period in (8, 65)]
    ends = [
        np.full(length, limits.min, dtype),
        random.choice(np.array([limits.min, limits.max], dtype), length),
    ]
    return np.stack([*(row.astype(dtype) for row in rows), *ends])


@pytest.mark.parametrize(
    ("length", "k", "dtype", "target"),
    [
        (5, 1, np.float32, "host"),
        (45, 3, np.uint8, "narrow"),
        (100, 99, np.float32, "host"),
        (700, 65, np.int64, "host"),
        (1000, 600, np.int16, "small caches"),
        (2100, 1, np.int32, "scalar"),
        (2050, 20, np.float32, "host"),
        (3001, 130, jnp.bfloat16, "narrow"),
        (8192, 7, np.float64, "small caches"),
    ],
)
def test_top_k_is_stable_in_any_order(length, k, dtype, target):
    costs = Costs(simd=SimdCosts(selection_part=1024, shortest_part_per_selected=4))
    target = dataclasses.replace(TARGETS[target], costs=costs)
    with jax.enable_x64():
        check(lambda x: lax.top_k(x, k), awkward_rows(length, dtype), target=target)


def test_a_last_part_may_be_shorter_than_k():
    costs = Costs(simd=SimdCosts(selection_part=256, shortest_part_per_selected=2))
    target = dataclasses.replace(TARGETS["host"], costs=costs)
    check(lambda x: lax.top_k(x, 40), awkward_rows(515, np.float32), target=target)
