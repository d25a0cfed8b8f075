"""Sharded programs against one device. It runs in a process with four devices: see test_one_process.py."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from tests.support.sharded_programs import PROGRAMS
from xla_backend.importer.sharding import shardy

SAMPLE = ["fully sharded step", "argmax", "scan", "callback", "long psum", "all_to_all", "ring in a loop"]
CASES = [("xb_cpu", name) for name in PROGRAMS] + [("xb_interpreter", name) for name in SAMPLE]


def test_there_are_enough():
    assert len(PROGRAMS) >= 40


@pytest.mark.parametrize("platform, name", CASES)
def test_a_program_matches_one_device(platform, name, caplog):
    program, devices = PROGRAMS[name], jax.devices(platform)
    with jax.default_device(devices[0]):
        expected = jax.jit(program.reference)(*[array for array, _ in program.arguments])
    # The order is not that of the ids, which a program must not confuse with places in the mesh.
    with jax.set_mesh(Mesh(np.array(devices)[[[2, 0], [1, 3]]], ("x", "y"))):
        results = jax.jit(program.function)(*[jax.device_put(*pair) for pair in program.arguments])
    for result, wanted in zip(
        jax.tree.leaves(results), map(np.asarray, jax.tree.leaves(expected)), strict=True
    ):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert len(result.addressable_shards) == 4
        for shard in result.addressable_shards:
            given, part = (np.asarray(x, np.complex128) for x in (shard.data, wanted[shard.index]))
            np.testing.assert_allclose(given, part, rtol=1e-5, atol=1e-5)
    if shardy.IS_USABLE:
        assert not caplog.messages
