"""A fold with one result does the elementwise work that follows it."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import cpu, opencl_devices
from tests.support.c_compiler import needs_gcc
from tests.support.costs import folding_all_pairs, retuned
from tests.support.fiber_device import device_with_warpgroups
from tests.support.fold_epilogues import assert_epilogue, mixed, operands

SIZES = [(75, 90, 16), (3, 100, 16)]


@pytest.mark.parametrize("sizes", [*SIZES, (131, 70, 5)])
def test_on_a_cpu(sizes):
    target = folding_all_pairs(cpu.HOST, fewest_part_blocks=64)
    assert_epilogue(cpu.check(mixed, *operands(*sizes, np.float32), target=target))


@needs_gcc
@pytest.mark.parametrize("sizes", SIZES)
def test_on_a_grid(sizes):
    streaming = {"fewest_grid_streamed_pairs": 1, "fewest_streamed_bytes": 0, "fewest_streamed_row_bytes": 0}
    device = retuned(
        device_with_warpgroups(), functools.partial(folding_all_pairs, fewest_part_blocks=64, **streaming)
    )
    assert_epilogue(opencl_devices.check(device, mixed, *operands(*sizes, jnp.bfloat16)).module)
