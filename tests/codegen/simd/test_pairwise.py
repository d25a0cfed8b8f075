"""The schedules of pairwise folds, on ops that are built by hand. Units that are not here run on models."""

import dataclasses
import random

import numpy as np
import pytest

from tests.support.c_compiler import needs_gcc
from tests.support.cpu import HOST, TARGETS, optimize
from tests.support.fold_cases import (
    FoldCase,
    attention,
    bf16,
    check_fold,
    check_functions_of_products,
    check_non_finite,
    check_remade_scores,
    check_skipping,
    random_fold,
)
from tests.support.matrix_units import target_with
from xla_backend.backends.native.program import emit_program

LIKE_INTEL = dataclasses.replace(HOST, cpu="icelake-server", matrix_units=(), thread_count=1)
PLAIN_TARGETS = [*TARGETS.values(), LIKE_INTEL]
UNITS = ["amx-bf16", "avx512-bf16", "bfmmla"]


def random_case(seed, types, sums=np.float32):
    """As for a grid, but some have few lines, and some fold both sides."""
    case, dice = random_fold(seed, types, sums), random.Random(-seed)
    changes = {"covers_matrices": dice.random() < 0.7, "unused": case.unused if case.parts == 1 else ()}
    if dice.random() < 0.3:
        changes |= {"kept": dice.randint(1, 8)}
    elif not case.has_softmax:
        crosses = tuple((dice.randint(1, 70), dice.choice(types)) for _ in range(dice.randint(1, 2)))
        changes |= {"crosses": crosses, "parts": dice.randint(1, -(-case.kept // case.block))}
    return dataclasses.replace(case, **changes)


@pytest.mark.parametrize("seed", range(15))
def test_random_folds(seed):
    types, sums = (
        ([np.float64], np.float64) if seed % 4 == 3 else ([np.float32, bf16, np.float16], np.float32)
    )
    check_fold(PLAIN_TARGETS[seed % len(PLAIN_TARGETS)], random_case(seed, types, sums))


def test_a_folded_side_of_one():
    check_fold(HOST, attention(bf16, 1, kept=3, folded=1, folds=("add",)))


@needs_gcc
@pytest.mark.parametrize("unit", UNITS)
def test_on_each_unit(unit):
    target = target_with(unit)
    check_fold(target, attention(bf16, 37, kept=70, folded=131, window=50, has_ceilings=True))
    check_fold(target, attention(bf16, 37, kept=3, folded=131))
    check_fold(
        target, attention(bf16, 40, kept=133, folded=67, has_softmax=False, crosses=((21, bf16),), parts=2)
    )
    check_fold(target, attention(bf16, kept=70, folded=67, has_softmax=False, crosses=((32, bf16),), parts=2))
    check_remade_scores(target, bf16)


@pytest.mark.parametrize("has_softmax", [True, False])
def test_blocks_are_skipped(has_softmax):
    check_skipping(HOST, np.float32, -1e30, has_softmax)


@pytest.mark.parametrize("kept", [2, 20])
def test_a_part_that_sees_nothing_skips_everything(kept):
    case = attention(bf16, kept=kept, folded=640, window=9, hidden_score=-1e30, has_ceilings=True, parts=5)
    poisoned = case.arguments()
    poisoned[2][:576] = np.nan
    check_fold(HOST, case, poisoned=poisoned)


@pytest.mark.parametrize("target", [HOST, LIKE_INTEL], ids=["host", "slow subnormals"])
def test_numbers_that_are_not_finite(target):
    check_non_finite(target, bf16)
    check_functions_of_products(target)


@needs_gcc
def test_a_kernel_names_the_unit_that_needs_permission():
    case = FoldCase(kept=64, folded=64, products=((32, np.float32),), mixes=((32, bf16),))
    target = target_with("amx-bf16")
    assert emit_program(optimize(case.module(case.arguments()), target), target).unit.tiles
