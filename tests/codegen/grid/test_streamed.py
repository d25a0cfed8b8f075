"""The schedule of pairwise folds with a few lines. NVIDIA's unit runs on a model."""

import numpy as np
import pytest

from codegen.targets.costs import TENSOR_CORE_COSTS
from tests.support.c_compiler import needs_gcc
from tests.support.fiber_device import device_with_tensor_cores
from tests.support.fold_cases import FoldCase, attention, bf16, check_fold
from tests.support.opencl_devices import device_with, kernel_kinds
from tests.support.streamed_cases import (
    check_hidden_values_are_only_searched,
    check_hidden_values_are_skipped,
    check_odd_lines,
    check_transposed,
    random_streamed_fold,
)


@needs_gcc
@pytest.mark.parametrize("seed", range(4))
def test_random_folds_on_any_grid(seed):
    device = device_with_tensor_cores(
        max_group_size=[256, 1, 64, 8][seed % 4],
        subgroup_size=[1, 8, 32][seed % 3],
        shared_memory_bytes=[48 << 10, 1 << 10][seed // 2 % 2],
    )
    sums = np.float64 if seed % 4 == 2 else np.float32
    check_fold(device, random_streamed_fold(seed, [sums], sums))


@needs_gcc
@pytest.mark.parametrize("seed", range(10, 13))
def test_random_folds_on_the_unit(seed):
    check_fold(
        device_with_tensor_cores(), random_streamed_fold(seed, [[bf16, np.float16][seed % 2], np.float32])
    )


@needs_gcc
def test_more_lines_than_a_block_or_the_unit_has(monkeypatch):
    monkeypatch.setattr("xla_backend.backends.grid.compiler.GPU_COSTS", TENSOR_CORE_COSTS)
    case = attention(bf16, 40, kept=27, folded=300, window=100, block=16, has_ceilings=True)
    assert kernel_kinds(check_fold(device_with_tensor_cores(), case)).count("pairwisefold") == 2


def test_a_split_fold_on_opencl():
    case = attention(np.float32, 5, kept=2, folded=150, window=40, block=16, has_ceilings=True)
    assert kernel_kinds(check_fold(device_with(), case)).count("pairwisefold") == 2


@needs_gcc
def test_parts_without_a_softmax_keep_their_own_totals():
    shape = {"kept": 2, "folded": 700, "block": 32, "parts": 3, "folds": ("maximum", "add")}
    case = FoldCase(**shape, mixes=((3, np.float32),), has_softmax=False, window=300, has_ceilings=True)
    assert kernel_kinds(check_fold(device_with_tensor_cores(), case)).count("pairwisefold") == 2


@needs_gcc
@pytest.mark.parametrize(
    ("check", "dtype"),
    [
        (check_hidden_values_are_skipped, np.float32),
        (check_hidden_values_are_only_searched, bf16),
        (check_odd_lines, bf16),
    ],
)
def test_exact_properties(check, dtype):
    check(device_with_tensor_cores(), dtype)


@needs_gcc
@pytest.mark.parametrize("dtype", [bf16, np.float32])
def test_operands_that_lie_along_the_folded_side(dtype):
    check_transposed(device_with_tensor_cores(), attention(dtype, 24, kept=3, folded=200))
