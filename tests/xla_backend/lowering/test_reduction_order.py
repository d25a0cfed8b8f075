"""Ties and NaNs pick the element that they would in order, however a reduction is split."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.cpu import TARGETS, execute, optimize, whole_numbers
from tests.support.programs import module_of
from xla_backend.hlo.evaluator.grouping import Grouping
from xla_backend.lowering.reduction_order import exact_grouping

SHAPES = [(21, 3), (5, 1003), (70, 300), (2, 100_003)]


def results_of(function, x, target):
    if target == "opencl":
        return xb.compile(function, x, platform=target)(x)
    return execute(optimize(module_of(function, x), TARGETS[target]), [x], TARGETS[target])


@pytest.mark.parametrize("target", ["host", "narrow", "opencl"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_first_nan_is_the_extreme(shape, target):
    def extremes(x):
        return x.argmax(0), x.argmax(1), x.argmin(), x.astype(np.float16).argmin(1)

    x = whole_numbers(*shape)
    x[np.random.default_rng(0).random(shape) < 0.2] = np.nan
    for actual, expected in zip(results_of(extremes, x, target), extremes(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_body_that_breaks_no_ties_keeps_the_first(shape, dtype):
    def keep_left(left, right):
        return tuple(jnp.where(left[0] >= right[0], *pair) for pair in zip(left, right, strict=True))

    def function(x):
        labels = -lax.broadcasted_iota(np.int32, shape, 1)
        return lax.reduce((x, labels), (dtype(-9), np.int32(0)), keep_left, [1])[1]

    x = whole_numbers(*shape, dtype=dtype)
    np.testing.assert_array_equal(results_of(function, x, "host")[0], -x.argmax(1))


@pytest.mark.parametrize(
    ("body", "dtype", "grouping"),
    [
        (lambda a, b: a + b + a * b, np.int32, Grouping.FREE),
        (lambda a, b: jnp.where(abs(a) > abs(b), a, b), np.float32, Grouping.FREE),
        (lambda a, b: jnp.where(b == 0, a, b), np.int8, Grouping.FREE),
        (lambda a, b: jnp.maximum(a, abs(b)), np.float32, Grouping.FROM_INITIAL),
        (lambda a, b: a + abs(b), np.int32, Grouping.FROM_INITIAL),
        (lambda a, b: 31 * a + b, np.int32, Grouping.NONE),
        (lambda a, b: a + b * b, np.int32, Grouping.NONE),
        (lambda a, b: jnp.clip(a + b, -20, 20), np.int32, Grouping.NONE),
        (lambda a, b: jnp.maximum(a + b, 0), np.int32, Grouping.NONE),
    ],
)
def test_an_exact_fold_is_regrouped_only_if_that_keeps_its_result(body, dtype, grouping):
    def function(x):
        return lax.reduce(x, dtype(0), body, (0,))

    x = whole_numbers(1003, dtype=dtype)
    optimized = optimize(module_of(function, x))
    (fold,) = (x for x in optimized.entry.walk() if x.opcode == "reduce")
    assert exact_grouping(fold.computations[0], fold.operands[1:]) is grouping
    in_order = module_of(lambda x: lax.scan(lambda a, b: (body(a, b), None), dtype(0), x)[0], x)
    np.testing.assert_array_equal(execute(optimized, [x])[0], execute(optimize(in_order), [x])[0])


def test_a_fold_that_starts_again_at_a_sentinel_keeps_its_order():
    def since_last_mark(x):
        return lax.reduce(x, np.int32(0), lambda total, y: jnp.where(y == 77777, 0, total + y), (0,))

    x = np.ones(5000, np.int32)
    x[1234] = 77777
    assert xb.compile(since_last_mark, x)(x) == 5000 - 1235
