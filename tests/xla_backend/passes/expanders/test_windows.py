"""select_and_scatter, prefix scans and approximate top-k."""

import numpy as np
import pytest
from jax import lax

from tests.support.expansion import (
    assert_near,
    expand,
    lowered,
    opcodes_of,
    random_array,
    run_expanded,
    run_jax,
    traced,
)
from transfer.element_type import F32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate


def pooling_gradient(x, window, strides, padding, direction="GE", combine="add"):
    counts = [ops.window_count(*row, 1, 1) for row in zip(x.shape, window, strides, padding, strict=True)]
    source = np.round(4 * random_array(counts, np.float32))

    def build(x, source):
        select = ops.trace(lambda a, b: ops.compare(a, direction, b), [Shape(F32)] * 2)
        bodies = select, ops.combiner(combine, F32)
        options = {"window_dimensions": window, "window_strides": strides, "padding": padding}
        return ops.select_and_scatter(x, source, ops.constant(1, F32), bodies, **options)

    return traced(build, x, source), [x, source]


@pytest.mark.parametrize("seed", range(60))
def test_select_and_scatter_matches_the_evaluator(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(0, 4)
    shape, window, strides = (
        rng.integers(low, high, rank).tolist() for low, high in ((2, 9), (1, 6), (1, 4))
    )
    padding = [tuple(pair) for pair in rng.integers(-1, 5, (rank, 2)).tolist()]
    x = np.asarray(np.round(random_array(shape, np.float32, seed)))
    bodies = rng.choice(["GE", "GT", "LE"]), rng.choice(["add", "maximum"])
    module, arrays = pooling_gradient(x, window, strides, padding, *map(str, bodies))
    np.testing.assert_array_equal(run_expanded(module, *arrays)[0], evaluate(module.entry, arrays)[0])


def test_a_large_window_is_reduced_and_scattered():
    x = np.round(random_array([9, 9], np.float32))
    module, arrays = pooling_gradient(x, (6, 7), (1, 1), ((6, 2), (1, 1)))
    assert {"reduce_window", "scatter"} <= set(opcodes_of(expand(module)))
    np.testing.assert_array_equal(run_expanded(module, *arrays)[0], evaluate(module.entry, arrays)[0])


def test_a_pooling_gradient_needs_no_scatter():
    module, _ = pooling_gradient(np.zeros((8, 8), np.float32), (3, 3), (2, 2), ((0, 1), (0, 1)))
    assert "scatter" not in opcodes_of(expand(module))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("scan", [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp])
def test_jax_scans_become_cumulative(scan, reverse):
    x = random_array([2, 9, 3], np.float32)
    module = lowered(lambda x: scan(x, 1, reverse), x, platform="generic")
    assert "cumulative" in opcodes_of(expand(module))
    assert "reduce_window" not in opcodes_of(expand(module))
    assert_near(run_expanded(module, x)[0], evaluate(module.entry, [x])[0], 4)


@pytest.mark.parametrize(
    ("opcode", "initial", "size", "is_scan"),
    [("maximum", 0.5, 6, True), ("add", 0, 8, True), ("add", 1, 6, False), ("add", 0, 5, False)],
)
def test_only_true_scans_are_rewritten(opcode, initial, size, is_scan):
    def build(x):
        steps = dict.fromkeys(["window_strides", "base_dilations", "window_dilations"], (1,))
        start, body = ops.constant(initial, F32), ops.combiner(opcode, F32)
        options = {"window_dimensions": [size], "padding": [(size - 1, 0)], **steps}
        return ops.unpack(ops.reduce_window([x], [start], body, **options))

    x = np.array([-1, 0, 3, -2, 5, 1], np.float32)
    module = traced(build, x)
    assert ("cumulative" in opcodes_of(expand(module))) == is_scan
    np.testing.assert_array_equal(run_expanded(module, x)[0], evaluate(module.entry, [x])[0])


@pytest.mark.parametrize(
    ("padding", "fill", "is_scan"), [((5, 0), 0, True), ((0, 5), 0, True), ((5, 0), 1, False)]
)
def test_a_pad_with_the_initial_value_counts_as_padding(padding, fill, is_scan):
    def function(x):
        return lax.reduce_window(lax.pad(x, fill, [(*padding, 0)]), 0, lax.add, (6,), (1,), "VALID")

    x = np.arange(3, 9)
    module = lowered(function, x)
    assert ("cumulative" in opcodes_of(expand(module))) == is_scan
    np.testing.assert_array_equal(run_expanded(module, x)[0], evaluate(module.entry, [x])[0])


@pytest.mark.parametrize(("function", "sign"), [(lax.approx_max_k, -1), (lax.approx_min_k, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_approximate_top_k_is_exact(function, sign, axis):
    x = random_array([20, 30], np.float32)
    values, indices = run_jax(lambda x: function(x, 4, axis), x, platform="generic")
    np.testing.assert_array_equal(indices, np.argsort(sign * x, axis).take(range(4), axis))
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices, axis))
