"""The schedule of pairwise folds, on ops that are built by hand."""

import numpy as np
import pytest

from tests.support.c_compiler import needs_gcc
from tests.support.fiber_device import device_with_tensor_cores
from tests.support.grid_folds import bf16, check_fold, random_fold
from tests.support.opencl_devices import device_with


@needs_gcc
@pytest.mark.parametrize("seed", range(8))
def test_random_folds_on_any_grid(seed):
    device = device_with_tensor_cores(
        max_group_size=[256, 1, 64, 8][seed % 4],
        subgroup_size=[1, 8, 32][seed % 3],
        shared_memory_bytes=[48 << 10, 4 << 10, 1 << 10][seed // 3],
    )
    sums = np.float64 if seed % 5 == 1 else np.float32
    check_fold(device, random_fold(seed, [sums], sums, longest=80, widest=40))


@pytest.mark.parametrize("seed", range(8, 10))
def test_random_folds_on_opencl(seed):
    check_fold(device_with(), random_fold(seed, [bf16, np.float32], longest=80, widest=40))
