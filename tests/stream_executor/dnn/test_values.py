"""What the CPU's library computes, against the evaluator and NumPy."""

import itertools
import random

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from stream_executor import dnn
from stream_executor.cpu.executor import HostExecutor
from stream_executor.dnn import cpu
from stream_executor.dnn.cpu import HostDnnSupport
from tests.support import programs
from tests.support.cpu import whole_numbers
from tests.support.dnn import describe, download, run, upload
from tests.support.matrix_units import target_with

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
ACTIVATIONS = {
    "identity": lambda x: x,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "clipped_relu": lambda x: np.clip(x, 0, 1.5),
    "elu": lambda x: np.where(x > 0, x, 1.5 * np.expm1(x)),
    "swish": lambda x: x / (1 + np.exp(-1.5 * x)),
}


def evaluated(convolution, x, w, dy):
    """y, dx and dw by name, for whole numbers."""

    def convolve(x, w):
        w = lax.rev(w, range(2, w.ndim)) if convolution.mode == "convolution" else w
        steps = convolution.strides, convolution.padding, None, convolution.dilations
        return lax.conv_general_dilated(x, w, *steps, feature_group_count=convolution.groups)

    def all_three(x, w, dy):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, *pull_back(dy)

    results = programs.run(programs.module_of(all_three, x, w, dy), x, w, dy)
    return {name: result.astype(np.float64) for name, result in zip("yxw", results, strict=True)}


def random_layout(dice, dimensions, dtype):
    if dice.random() < 0.7:
        return dnn.TensorDescriptor(dtype=dtype, dimensions=dimensions, layout=dice.choice(["NCHW", "NHWC"]))
    strides, step = [0] * len(dimensions), dice.choice([1, 2])
    for axis in dice.sample(range(len(dimensions)), len(dimensions)):
        strides[axis], step = step, step * dimensions[axis] + dice.randrange(3)
    return dnn.TensorDescriptor(dtype=dtype, dimensions=dimensions, strides=strides)


def handle_with(threads):
    executor, support = HostExecutor(0), HostDnnSupport(threads)
    executor.dnn_support = lambda: support
    return dnn.Handle(executor.stream_class(executor))


def check_random_descriptors(seed, handle):
    dice, dtype = random.Random(seed), FLOATS[seed % 4]
    is_plain = seed % 3 == 0
    rank = 2 if is_plain else dice.choice([1, 2, 3])
    taps, strides, dilations = (
        [dice.choice(choices[:1] if is_plain else choices) for _ in range(rank)]
        for choices in ([3, 1, 2], [1, 1, 2, 3], [1, 2])
    )
    convolution = dnn.ConvolutionDescriptor(
        padding=[(dice.randrange(3), dice.randrange(3)) for _ in range(rank)],
        strides=[1, 1, strides[2]] if rank == 3 else strides,
        dilations=dilations,
        groups=dice.choice([1, 1, 3]),
        mode=dice.choice(["cross_correlation", "convolution"]),
    )
    channels, features = dice.choice([1, 2, 17]), dice.choice([1, 6, 33])
    sizes = [(t - 1) * d + 1 + dice.randrange(9 - 2 * rank) for t, d in zip(taps, dilations, strict=True)]
    x = whole_numbers(dice.choice([1, 3]), convolution.groups * channels, *sizes)
    w = whole_numbers(convolution.groups * features, channels, *taps)
    y = whole_numbers(*convolution.output_dimensions(describe(x), describe(w)), seed=1)
    arrays, expected = {"x": x, "w": w, "y": y}, evaluated(convolution, x, w, y)
    tensors = {name: random_layout(dice, array.shape, dtype) for name, array in arrays.items()}
    for kind in ("forward", "backward_data", "backward_filter"):
        operation = dnn.Operation(kind=kind, convolution=convolution, **tensors)
        name, beta = operation.destination, dice.choice([0, -2])
        exact = 0.5 * expected[name] + beta * arrays[name]
        given = arrays if beta else {**arrays, name: np.nan}
        for entry in handle.rank_algorithms(operation):
            actual = run(handle, operation, given, alpha=0.5, beta=beta, algorithm=entry.algorithm)
            if entry.notes:
                error = {np.float32: 2e-5, np.float64: 1e-13}.get(dtype) or float(ml_dtypes.finfo(dtype).eps)
                assert_allclose(actual.astype(np.float64), exact, rtol=0, atol=error * np.abs(exact).max())
            else:
                assert_array_equal(actual.astype(np.float64), exact.astype(dtype).astype(np.float64))


@pytest.mark.parametrize("seed", range(12))
def test_random_descriptors(seed):
    check_random_descriptors(seed, dnn.Handle())


@pytest.mark.parametrize(("unit", "seed"), [("amx-bf16", 3), ("avx512-bf16", 15), ("bfmmla", 19)])
def test_random_descriptors_on_a_matrix_unit(unit, seed, monkeypatch):
    monkeypatch.setattr(cpu, "usable_target", lambda: target_with(unit))
    handle = handle_with(2)
    check_random_descriptors(seed, handle)
    arrays = {
        "x": whole_numbers(1, 32, 8, 8),
        "w": whole_numbers(32, 32, 3, 3),
        "y": whole_numbers(1, 32, 6, 6),
    }
    tensors = {name: describe(x.astype(ml_dtypes.bfloat16), "NHWC") for name, x in arrays.items()}
    forward = dnn.Operation(kind="forward", convolution=dnn.ConvolutionDescriptor(padding=[0, 0]), **tensors)
    assert handle.choose_algorithm(forward).algorithm == "padded_gemm"


def test_thread_count_changes_no_bit():
    shapes = {"x": (3, 24, 30, 30), "w": (40, 24, 3, 3), "y": (3, 40, 30, 30)}
    arrays = {name: np.random.default_rng(0).standard_normal(x, np.float32) for name, x in shapes.items()}
    tensors = {name: describe(array, "NHWC") for name, array in arrays.items()}
    convolution, handles = dnn.ConvolutionDescriptor(padding=[1, 1]), [handle_with(1), handle_with(3)]
    for kind in ("forward", "backward_filter"):
        operation = dnn.Operation(kind=kind, convolution=convolution, **tensors)
        for entry in handles[0].rank_algorithms(operation):
            assert_array_equal(*(run(x, operation, arrays, algorithm=entry.algorithm) for x in handles))


def fused_operation(arrays, activation):
    tensors = {name: describe(arrays[name], "NHWC") for name in ("x", "w", "bias", "y")}
    convolution = dnn.ConvolutionDescriptor(padding=[1, 1])
    return dnn.Operation(kind="fused_forward", convolution=convolution, activation=activation, **tensors)


@pytest.mark.parametrize(("mode", "has_side_input"), list(zip(ACTIVATIONS, itertools.cycle([True, False]))))
def test_fused_forward(mode, has_side_input):
    """Without a side input of its own, it is the output."""
    shapes = {"x": (2, 5, 4, 6), "w": (18, 5, 3, 3), "bias": (1, 18, 1, 1), "y": (2, 18, 4, 6)}
    arrays = {name: whole_numbers(*shape) for name, shape in shapes.items()}
    operation = fused_operation(arrays, dnn.ActivationDescriptor(mode=mode, coefficient=1.5))
    sums = evaluated(operation.convolution, arrays["x"], arrays["w"], arrays["y"])["y"]
    expected = ACTIVATIONS[mode](sums / 32 + 0.25 * arrays["y"] + arrays["bias"])
    if has_side_input:
        arrays |= {"side_input": arrays["y"], "y": np.nan}
    assert_allclose(run(dnn.Handle(), operation, arrays, alpha=1 / 32, beta=0.25), expected, rtol=1e-6)


@pytest.mark.parametrize("y_dtype", [np.int8, np.float32])
def test_int8_rounds_to_even_and_saturates(y_dtype):
    generator, handle = np.random.default_rng(0), dnn.Handle()
    x, w = (
        generator.integers(-128, 128, (1, 4, 6, 6), np.int8),
        whole_numbers(20, 4, 3, 3, dtype=np.int8) // 2,
    )
    arrays = {"x": x, "w": w, "bias": whole_numbers(1, 20, 1, 1) / 2, "y": np.zeros((1, 20, 6, 6), y_dtype)}
    operation = fused_operation(arrays, dnn.ActivationDescriptor(mode="identity"))
    sums = evaluated(operation.convolution, *(arrays[name].astype(np.float32) for name in "xwy"))["y"]
    exact = sums / 4 + arrays["bias"]
    assert (exact % 1 == 0.5).any() and exact.max() > 128 and exact.min() < -129
    expected = np.clip(np.rint(exact), -128, 127) if y_dtype is np.int8 else exact
    for entry in handle.rank_algorithms(operation):
        assert_array_equal(run(handle, operation, arrays, alpha=0.25, algorithm=entry.algorithm), expected)


@pytest.mark.parametrize("mode", ACTIVATIONS)
@pytest.mark.parametrize("propagates_nan", [True, False])
def test_activation_in_place(mode, propagates_nan):
    x, handle = np.append(np.linspace(-9, 9, 36), np.nan).reshape(1, 37, 1), dnn.Handle()
    activation = dnn.ActivationDescriptor(mode=mode, coefficient=1.5, propagates_nan=propagates_nan)
    memory = upload(handle, x)
    handle.run(
        dnn.Operation(kind="activation", activation=activation, x=describe(x), y=describe(x)),
        x=memory,
        y=memory,
    )
    expected = ACTIVATIONS[mode](x.ravel())
    expected[-1] = 0 if mode.endswith("relu") and not propagates_nan else np.nan
    assert_allclose(download(handle, memory, np.float64), expected, rtol=1e-14)


@pytest.mark.parametrize(("dtype", "layout"), list(zip(FLOATS, itertools.cycle(["NCHW", "NHWC"]))))
def test_add_and_backward_bias(dtype, layout):
    y, handle = whole_numbers(2, 19, 3, 5, dtype=dtype), dnn.Handle()
    for shape in [(2, 1, 3, 1), (1, 19, 1, 1)]:
        x = whole_numbers(*shape, dtype=dtype)
        add = dnn.Operation(kind="add", x=describe(x), y=describe(y, layout))
        assert_array_equal(run(handle, add, {"x": x, "y": y}, alpha=2, beta=3), 2 * x + 3 * y)
    backward = dnn.Operation(kind="backward_bias", y=describe(y, layout), bias=describe(x))
    expected = y.astype(np.float64).sum((0, 2, 3), keepdims=True) - x.astype(np.float64)
    assert_array_equal(run(handle, backward, {"y": y, "bias": x}, beta=-1).astype(np.float64), expected)
