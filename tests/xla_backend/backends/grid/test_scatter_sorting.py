import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.grid_cases import SMALL_MACHINE, random_scatters, scatter_slices
from tests.support.opencl_devices import check, device_with
from tests.support.opencl_devices import whole_numbers as numbers


def _sorts(executable):
    """How many sorts lie outside loops and inside, and how many scatters still sort by themselves."""
    entry = executable.module.entry
    inside = [y for x in entry.instructions if x.opcode == "while" for y in x.computations[1].walk()]
    in_loops = sum(x.opcode == "argsort" for x in inside)
    unsorted = sum(x.opcode == "scatter" and "is_sorted" not in x.attributes for x in entry.walk())
    return sum(x.opcode == "argsort" for x in entry.walk()) - in_loops, in_loops, unsorted


def _edges(count, targets):
    return np.random.default_rng(count).integers(-2, targets + 2, count, np.int32)


def test_indices_that_a_loop_keeps_are_sorted_before_it():
    def ranks(x, sources, targets):
        return lax.fori_loop(0, 3, lambda _, x: jnp.zeros_like(x).at[targets].add(x[sources] / 7), x)

    executable = check(
        device_with(**SMALL_MACHINE), ranks, numbers(300), _edges(5000, 300), _edges(5001, 300)[1:]
    )
    assert _sorts(executable) == (1, 0, 0)


def test_rows_of_updates_are_computed_as_they_are_scattered():
    def layers(x, sources, targets):
        for _ in range(2):
            x = jax.ops.segment_sum(jnp.maximum(x[sources], 0) / 7, targets, len(x))
        return x

    edges = _edges(5000, 300)
    like_a_gpu = device_with(**SMALL_MACHINE | {"parallel_items": 8192})
    executable = check(like_a_gpu, layers, numbers(300, 8), edges, edges[::-1])
    assert _sorts(executable) == (1, 0, 0)
    assert executable.workspace_bytes < 5000 * 8 * 4


def test_indices_that_a_loop_changes_stay():
    def walk(x, targets):
        return lax.fori_loop(0, 3, lambda step, x: x.at[targets + step].add(1.0), x)

    assert _sorts(check(device_with(**SMALL_MACHINE), walk, numbers(300), _edges(900, 300))) == (0, 0, 1)


def test_scatters_share_a_sort_only_if_they_skip_the_same_indices():
    def sums(targets, y):
        return [
            scatter_slices(lax.scatter_add, jnp.full(size, 0.1 * n), targets, y)
            for n, size in enumerate([90, 90, 50])
        ]

    assert _sorts(check(device_with(**SMALL_MACHINE), sums, _edges(900, 90), numbers(900) / 7)) == (1, 0, 1)


@pytest.mark.parametrize("seed", range(7))
def test_each_element_takes_its_updates_in_order(seed):
    with jax.enable_x64():
        executable = check(device_with(**SMALL_MACHINE), *random_scatters(seed))
    assert any("is_sorted" in x.attributes for x in executable.module.entry.walk())
