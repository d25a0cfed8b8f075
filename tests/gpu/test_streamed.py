"""Pairwise folds with a few lines, against the evaluator."""

import numpy as np
import pytest

from tests.support.fold_cases import attention, bf16, check_fold
from tests.support.opencl_devices import execute
from tests.support.streamed_cases import (
    check_growing_cache,
    check_hidden_values_are_only_searched,
    check_hidden_values_are_skipped,
    check_odd_lines,
    check_transposed,
    random_streamed_fold,
)

TYPES = [bf16, np.float16, np.float32]


@pytest.mark.parametrize("seed", range(40))
def test_random_folds(cuda, seed):
    sums = np.float64 if seed % 10 == 9 else np.float32
    check_fold(cuda, random_streamed_fold(seed, [TYPES[seed % 3], *TYPES], sums, longest=3000, widest=256))


@pytest.mark.parametrize(("head", "lines"), [(64, 1), (80, 7), (128, 4), (256, 8), (128, 16), (72, 27)])
def test_a_fold_that_fills_the_machine_gives_the_same_bits_each_time(cuda, head, lines):
    shape = {"batch": (8,), "kept": lines, "folded": 8200, "window": 3000, "hidden_score": -1e30}
    case = attention(bf16, head, **shape, has_ceilings=True, covers_matrices=False)
    executable = check_fold(cuda, case)
    assert "mma.sync" in executable.text("asm")
    first, second = (execute(cuda, executable, case.arguments()) for _ in range(2))
    assert all(map(np.array_equal, first, second))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "check", [check_hidden_values_are_skipped, check_hidden_values_are_only_searched, check_odd_lines]
)
def test_exact_properties(cuda, check, dtype):
    check(cuda, dtype)


def test_a_loop_over_a_growing_cache(cuda):
    assert "pairwisefold" in check_growing_cache(cuda, 262144, 128).text("asm")


@pytest.mark.parametrize("dtype", TYPES)
def test_operands_that_lie_along_the_folded_side(cuda, dtype):
    check_transposed(cuda, attention(dtype, 128, kept=3, folded=2000))
