"""Scatters whose updates crowd onto few elements."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from tests.support.c_compiler import needs_gcc
from tests.support.costs import retuned
from tests.support.fiber_device import device_with_tensor_cores
from tests.support.grid_cases import crowded_scatter
from tests.support.opencl_devices import check, execute, kernel_kinds
from tests.support.programs import module_of

pytestmark = needs_gcc

_STRETCH = 4


@functools.cache
def _device():
    """It has atomics, and so short stretches that few updates take several levels."""

    def change(grid):
        costs = grid.costs.grid._replace(
            long_run=_STRETCH, most_last_stretches=60, fewest_updates_for_long_runs=99, most_joined_in_batch=3
        )
        costs = costs._replace(most_atomic_slots=16, fewest_tallied_updates=6000)
        return dataclasses.replace(grid, costs=dataclasses.replace(grid.costs, grid=costs))

    return retuned(device_with_tensor_cores(max_group_size=32), change)


@pytest.mark.parametrize("seed", range(12))
def test_every_update_counts_once(seed):
    with jax.enable_x64():
        check(_device(), *crowded_scatter(seed, counts=[700, 2501]))


def test_integers_need_no_sort():
    numbers = np.arange(9000, dtype=np.int32) ** 2 % 777
    executable = check(_device(), lambda x: jnp.zeros(9000, np.int32).at[x].add(x), numbers)
    assert kernel_kinds(executable).count("scatter") == 1


@pytest.mark.parametrize(("method", "zero"), [("max", 0.0), ("min", -0.0)])
def test_atomic_extremes_tell_the_zeros_apart(method, zero):
    def extremes(x, ids, y):
        return getattr(x.at[ids], method)(y)

    y = np.full(5000, -zero, np.float32)
    y[777] = zero
    arguments = np.float32([zero, -zero, -zero]), np.arange(5000, dtype=np.int32) // 700 % 3, y
    executable = _device().compile(module_of(extremes, *arguments), xb.Options())
    (result,) = execute(_device(), executable, arguments)
    assert result.tobytes() == np.float32([zero, zero, -zero]).tobytes()


def test_an_element_s_sum_depends_only_on_its_own_updates():
    rng = np.random.default_rng(0)
    own = rng.standard_normal(1500, np.float32)
    module = module_of(lambda x, ids: jax.ops.segment_sum(x, ids, 9), *(np.ones(5000, x) for x in "fi"))
    executable = _device().compile(module, xb.Options())
    sums = set()
    for target in (0, 4, 8):
        values, ids = rng.standard_normal(5000, np.float32), (target + rng.integers(1, 9, 5000, np.int32)) % 9
        places = np.sort(rng.choice(5000, len(own), replace=False))
        values[places], ids[places] = own, target
        sums.add(execute(_device(), executable, [values, ids])[0][target])
    (total,) = sums
    assert total == pytest.approx(own.sum(dtype=np.float64), abs=1e-4)


def _fixed_point_sums(old, ids, updates):
    executable = _device().compile(module_of(lambda x, i, y: x.at[i].add(y), old, ids, updates), xb.Options())
    assert "atomicrmw add" in executable.text("kernel")
    return execute(_device(), executable, [old, ids, updates])[0]


def test_many_floats_are_rounded_once_at_any_magnitude():
    rng = np.random.default_rng(1)
    scales = (2.0 ** np.linspace(-147, 118, 200)).astype(np.float32)
    ids = (rng.zipf(1.1, 9000) % 200).astype(np.int32)
    old, updates = (rng.standard_normal(x.shape, np.float32) * x for x in (scales, scales[ids]))
    expected = [math.fsum([old[x], *updates[ids == x]]) for x in range(200)]
    np.testing.assert_array_equal(_fixed_point_sums(old, ids, updates), np.float32(expected))


def test_many_floats_keep_zeros_infinities_and_nans():
    largest = np.finfo(np.float32).max
    values = [0.0, -0.0, 1.0, -1.0, 1e-45, np.inf, -np.inf, np.nan, largest]
    old, *pairs = np.float32(list(itertools.product(values, repeat=3))).T
    ids, updates = np.full(6000, 999, np.int32), np.ones(6000, np.float32)
    ids[: 2 * len(old)], updates[: 2 * len(old)] = np.tile(np.arange(len(old)), 2), np.concatenate(pairs)
    with np.errstate(all="ignore"):
        expected = (old + (pairs[0].astype(np.float64) + pairs[1])).astype(np.float32)
    actual = _fixed_point_sums(old, ids, updates)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_of_many_replacements_the_last_stays(dtype):
    rng = np.random.default_rng(2)
    ids = (rng.zipf(1.2, (2, 2001)) % 505).astype(np.int32)
    old, updates = (rng.integers(0, 3, (2, size, 2)).astype(dtype) for size in (500, 2001))
    executable = check(_device(), jax.vmap(lambda x, i, y: x.at[i].set(y, mode="drop")), old, ids, updates)
    assert "atomicrmw max" in executable.text("kernel")
