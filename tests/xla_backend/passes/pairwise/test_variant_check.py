"""The check of attention variants accepts right results, and rejects the errors of a faulty kernel."""

import dataclasses
import functools

import numpy as np
import pytest

from tests.support.attention_programs import program
from tests.support.attention_recipes import draw
from tests.support.attention_variants import check, run_unfused, variant


def _first_seed(is_wanted):
    return next(seed for seed in range(10_000) if is_wanted(draw(seed)[0]))


def _is_plain_causal(recipe):
    is_written_out = recipe.spelling in ("softmax", "stop_gradient", "divide last")
    return is_written_out and recipe.masks == ("causal",) and recipe.queries > 50 and recipe.gradients


@functools.cache
def _case(is_poisoned):
    poisoned = "q" if is_poisoned else ""
    drawn = variant(_first_seed(lambda x: _is_plain_causal(x) and x.poisoned == poisoned))
    return drawn, [np.asarray(result) for result in run_unfused(drawn)]


def _run_changed(drawn, **changes):
    function = program(dataclasses.replace(drawn.recipe, **changes), tuple(draw(drawn.seed)[1]))
    return run_unfused(dataclasses.replace(drawn, function=function))


def test_another_order_of_operations_is_accepted():
    drawn, unfused = _case(False)
    check(drawn, _run_changed(drawn, spelling="log_softmax"), unfused)


def test_a_mask_that_is_off_by_one_is_rejected():
    drawn, unfused = _case(False)
    wrong = _run_changed(drawn, offset=drawn.recipe.offset + 1)
    with pytest.raises(AssertionError, match="output errs by"):
        check(drawn, wrong, unfused)
    with pytest.raises(AssertionError, match="output is wrong even unfused"):
        check(drawn, wrong, wrong)


def test_a_lost_nan_is_rejected():
    drawn, unfused = _case(True)
    check(drawn, unfused, unfused)
    output = np.where(np.isnan(unfused[0]), np.zeros_like(unfused[0]), unfused[0])
    with pytest.raises(AssertionError, match=r"output is 0\.0 for nan"):
        check(drawn, [output, *unfused[1:]], unfused)


def test_the_unfused_result_stands_in_for_a_reference_that_is_nan():
    drawn, unfused = _case(False)
    expected = [dataclasses.replace(x, values=x.values * np.nan) for x in drawn.expected]
    drawn = dataclasses.replace(drawn, expected=expected)
    check(drawn, unfused, unfused)
    with pytest.raises(AssertionError, match="output errs by"):
        check(drawn, [-unfused[0], *unfused[1:]], unfused)
