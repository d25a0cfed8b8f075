"""Meshes of three axes, and axes that are split. It runs with eight devices: see test_one_process.py."""

import jax
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh
from numpy.testing import assert_array_equal

from tests.support.fuzz_sharding import find_fault

WHOLE = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_matches_one_device(seed):
    assert find_fault(seed) is None


@pytest.mark.parametrize("names", ["mab", "amb", "abm"])
def test_resharding_stays_within_a_manual_axis(names):
    def body(shard):
        for spec in (P(None, "a"), P(None, "b"), P("a"), P(("b", "a")), P(("a", "b"))):
            shard = lax.with_sharding_constraint(shard + 1, spec)
        return shard

    with jax.set_mesh(Mesh(np.reshape(jax.devices("xb_interpreter"), (2, 2, 2)), tuple(names))):
        function = jax.jit(jax.shard_map(body, in_specs=P("m"), out_specs=P("m"), axis_names={"m"}))
        assert_array_equal(function(jax.device_put(WHOLE, P("m"))), WHOLE + 5)


def test_a_large_constant_may_be_split_unevenly():
    """JAX may pass it as a parameter, whose sharding is then ours to choose."""
    table = np.arange(600, dtype=np.float32).reshape(12, 50)
    with jax.set_mesh(Mesh(jax.devices("xb_interpreter"), "d")):
        function = jax.jit(lambda a: a + lax.with_sharding_constraint(table, P("d")).sum(1))
        assert_array_equal(function(jax.device_put(table[:, 0], P())), table[:, 0] + table.sum(1))


def test_collectives_follow_the_order_within_their_groups():
    groups = [[5, 0, 2, 7], [1, 6, 4, 3]]
    options = {"axis_name": "d", "axis_index_groups": groups, "tiled": True}

    def body(row):
        scattered = lax.psum_scatter(row, scatter_dimension=1, **options)
        return scattered, lax.all_to_all(row, split_axis=1, concat_axis=1, **options)

    with jax.set_mesh(Mesh(jax.devices("xb_cpu")[::-1], "d")):
        function = jax.jit(jax.shard_map(body, in_specs=P("d"), out_specs=P("d"), check_vma=False))
        sums, exchanged = map(np.asarray, function(jax.device_put(WHOLE, P("d"))))
    for group in groups:
        blocks = WHOLE[group].reshape(4, 4, 2)
        assert_array_equal(sums[group], blocks.sum(0))
        assert_array_equal(exchanged[group], blocks.swapaxes(0, 1).reshape(4, 8))
