"""Scatters whose updates crowd onto few elements."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from tests.support.costs import retuned
from tests.support.fiber_device import device_with_tensor_cores
from tests.support.grid_cases import crowded_scatter
from tests.support.opencl_devices import check, execute, kernel_kinds
from tests.support.programs import module_of

_STRETCH = 4


@functools.cache
def _device():
    """It has atomics, and so short stretches that few updates take several levels."""

    def change(grid):
        costs = grid.costs.grid._replace(
            long_run=_STRETCH, most_last_stretches=60, fewest_updates_for_long_runs=99, most_joined_in_batch=3
        )
        costs = costs._replace(most_atomic_slots=16)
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
