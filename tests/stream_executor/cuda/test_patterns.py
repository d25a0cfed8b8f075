"""The operands with which engines are tried, against the evaluator."""

import functools
import random

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stream_executor import dnn
from tests.stream_executor.dnn.test_values import evaluated
from tests.support.dnn_attention import AttentionCase

pytest.importorskip("cuda.bindings")

from stream_executor.cuda.dnn.attention_patterns import draw_attention
from stream_executor.cuda.dnn.patterns import draw_pattern, spoil_groups

KINDS = "forward", "backward_data", "backward_filter"


def _operation(kind, x, w, **fields):
    convolution = dnn.ConvolutionDescriptor(**fields)
    x, w = (dnn.TensorDescriptor(dtype=np.float32, dimensions=sizes) for sizes in (x, w))
    y = dnn.TensorDescriptor(dtype=np.float32, dimensions=convolution.output_dimensions(x, w))
    return dnn.Operation(kind=kind, convolution=convolution, x=x, w=w, y=y)


def _tensors(operation):
    pattern = draw_pattern(operation)
    return {name: functools.reduce(np.multiply.outer, vectors) for name, vectors in pattern.items()}


@pytest.mark.parametrize("seed", range(18))
def test_the_destination_is_the_convolution_of_the_others(seed):
    dice = random.Random(seed)
    rank, groups, depth, features, images = (dice.randint(1, 3) for _ in range(5))
    taps, strides, dilations = ([dice.randint(1, 3) for _ in range(rank)] for _ in range(3))
    operation = _operation(
        KINDS[seed % 3],
        [images, groups * depth, *(dice.randint(7, 10) for _ in range(rank))],
        [groups * features, depth, *taps],
        padding=[(dice.randrange(4), dice.randrange(4)) for _ in range(rank)],
        strides=strides,
        dilations=dilations,
        groups=groups,
        mode=dice.choice(["convolution", "cross_correlation"]),
    )
    tensors, name = _tensors(operation), operation.destination
    expected = evaluated(operation.convolution, *(tensors[x].astype(np.float32) for x in "xwy"))[name]
    assert_array_equal(tensors.pop(name), expected)
    assert 0 < np.abs(expected).max() <= 1024
    for tensor in tensors.values():
        for dtype in (np.float16, ml_dtypes.bfloat16):
            assert_array_equal(tensor.astype(dtype).astype(np.float64), tensor)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("first", "value"), [(0, np.nan), (1, np.inf)])
def test_spoilt_groups_leave_the_others_as_they_were(kind, first, value):
    operation = _operation(kind, [2, 6, 5], [9, 2, 3], padding=[1], groups=3)
    pattern = spoil_groups(operation, draw_pattern(operation), first, value)
    with np.errstate(invalid="ignore"):
        tensors = {name: functools.reduce(np.multiply.outer, vectors) for name, vectors in pattern.items()}
        results = evaluated(operation.convolution, *(tensors[x].astype(np.float32) for x in "xwy"))
    expected, actual = tensors[operation.destination], results[operation.destination]
    is_checked = np.isfinite(expected)
    assert is_checked.mean() == (1 + first) / 3
    assert_array_equal(np.isfinite(actual), is_checked)
    assert_array_equal(actual[is_checked], expected[is_checked])


def test_a_long_filter():
    x, w, y = _tensors(_operation("forward", [1, 1, 40000], [1, 1, 2000], padding=[0])).values()
    assert_array_equal(y.ravel(), np.correlate(x.ravel(), w.ravel()))


@pytest.mark.parametrize(
    "fields",
    [
        {"keys": 230, "bias": (False, True, False, True)},
        {"mask": "causal", "queries": 90, "bias": (True, False, True, True)},
        {"mask": "causal", "window": 9, "keys": 80, "bias": (True, True, True, False)},
        {"mask": "causal_bottom_right", "window": 30, "queries": 20},
    ],
)
def test_the_results_of_attention_are_those_of_its_operands(fields):
    case = AttentionCase(batch=2, key_heads=2, members=3, width=16, **fields)
    pattern = draw_attention(case.operations()[1])
    tensors = {name: functools.reduce(np.multiply.outer, vectors) for name, vectors in pattern.items()}
    for name, expected in case.expected(tensors).items():
        assert np.abs(expected).max() > 0.01
        assert_allclose(tensors.pop(name), expected, atol=1e-10, err_msg=name)
    for tensor in tensors.values():
        for dtype in (np.float16, ml_dtypes.bfloat16):
            assert_array_equal(tensor.astype(dtype).astype(np.float64), tensor)
