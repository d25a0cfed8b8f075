"""The DNN library's tests of values, with handles on the GPU, and what only cuDNN has."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xla_backend as xb
from stream_executor import dnn
from tests.stream_executor.dnn.test_attention import (  # noqa: F401
    test_attention_and_its_gradients,
    test_attention_keeps_to_its_workspace_and_needs_no_statistics,
    test_hidden_blocks_are_skipped,
    test_peaks_and_masses,
    test_random_attention,
)
from tests.stream_executor.dnn.test_handle import (  # noqa: F401
    ARRAYS,
    FORWARD,
    test_a_run_needs_no_more_workspace_than_it_says,
)
from tests.stream_executor.dnn.test_values import (  # noqa: F401
    evaluated,
    fused_operation,
    test_activation_in_place,
    test_add_and_backward_bias,
    test_fused_forward,
    test_int8_rounds_to_even_and_saturates,
    test_random_descriptors,
)
from tests.support.cpu import whole_numbers
from tests.support.dnn import describe, run
from tests.support.dnn_attention import AttentionCase

Handle = dnn.Handle


@pytest.fixture(autouse=True)
def handles_on_the_gpu(cuda, monkeypatch):
    monkeypatch.setattr(dnn, "Handle", functools.partial(Handle, cuda.stream))


def test_engines_come_before_a_plain_fallback():
    handle = dnn.Handle()
    *engines, fallback = handle.rank_algorithms(FORWARD)
    assert engines and all(entry.algorithm.startswith("cudnn:") for entry in engines)
    assert fallback.is_deterministic and not fallback.notes
    assert all(entry.time for entry in handle.find_algorithms(FORWARD))
    assert handle.choose_algorithm(FORWARD, engines[-1].algorithm) == engines[-1]
    assert handle.choose_algorithm(FORWARD, "cudnn:99999:").algorithm.startswith("cudnn:")
    assert handle.version >= (9, 19, 0) and handle.newest_device.startswith("sm_")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["forward", "backward_data", "backward_filter"])
def test_every_engine_on_dense_tensors(kind, dtype):
    shapes = {"x": (2, 16, 7, 6), "w": (24, 16, 3, 3), "y": (2, 24, 7, 6)}
    arrays = {name: np.sign(whole_numbers(*shape)) for name, shape in shapes.items()}
    tensors = {name: describe(array.astype(dtype), "NHWC") for name, array in arrays.items()}
    operation = dnn.Operation(kind=kind, convolution=FORWARD.convolution, **tensors)
    name, handle = operation.destination, dnn.Handle()
    expected = evaluated(operation.convolution, *arrays.values())[name]
    ranked = handle.rank_algorithms(operation, excluded_notes=["fft", "winograd"])
    assert len(ranked) > 1
    for entry in ranked:
        actual = run(handle, operation, {**arrays, name: np.nan}, algorithm=entry.algorithm)
        assert_array_equal(actual.astype(np.float64), expected, entry.algorithm)
        actual = run(handle, operation, arrays, alpha=2, beta=-2, algorithm=entry.algorithm)
        assert_array_equal(actual.astype(np.float64), 2 * (expected - arrays[name]), entry.algorithm)


@pytest.mark.parametrize(
    ("kind", "x", "w", "fields"),
    [
        ("backward_filter", (1, 24, 5, 5), (18, 8, 3, 2), {"padding": [(2, 1), (0, 1)], "groups": 3}),
        (
            "backward_data",
            (1, 8, 6, 7),
            (32, 2, 1, 3),
            {"padding": [2, 0], "groups": 4, "mode": "convolution"},
        ),
        ("backward_data", (1, 8, 6, 7), (32, 2, 1, 3), {"padding": [2, 0], "groups": 4}),
        ("backward_data", (8, 32, 9, 4), (3, 32, 1, 32), {"padding": [0, 33], "strides": [2, 2]}),
        ("backward_data", (8, 16, 4, 4), (8, 16, 32, 32), {"padding": [30, 30], "strides": [2, 2]}),
    ],
)
def test_no_engine_is_offered_where_it_is_wrong(kind, x, w, fields):
    convolution, handle = dnn.ConvolutionDescriptor(**{"strides": [3, 2]} | fields), dnn.Handle()
    arrays = {"x": whole_numbers(*x), "w": whole_numbers(*w)}
    arrays["y"] = whole_numbers(*convolution.output_dimensions(*map(describe, arrays.values())))
    tensors = {name: describe(array, "NHWC") for name, array in arrays.items()}
    operation = dnn.Operation(kind=kind, convolution=convolution, **tensors)
    expected = evaluated(convolution, *arrays.values())[operation.destination]
    for entry in handle.rank_algorithms(operation, excluded_notes=["fft", "winograd"]):
        assert_array_equal(
            run(handle, operation, arrays, algorithm=entry.algorithm), expected, entry.algorithm
        )


@pytest.mark.parametrize("fault", ["none", "idle", "flipped", "one element"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_a_trial_finds_a_planted_fault(cuda, dtype, fault):
    from stream_executor.cuda.dnn.own_kernels import OwnRunner
    from stream_executor.cuda.dnn.trial import EngineTrial
    from stream_executor.cuda.driver import check, cu

    class Faulty(OwnRunner):
        def launch(self, stream, addresses, workspace):
            if fault != "idle":
                super().launch(stream, addresses, workspace)
            if fault == "one element":
                check(cu.cuMemsetD8Async(addresses["y"] + 800, 0x7B, np.dtype(dtype).itemsize, stream))

    def operation(mode):
        shapes = {"x": (2, 16, 7, 6), "w": (24, 16, 3, 3), "y": (2, 24, 7, 6)}
        tensors = {name: describe(np.empty(shape, dtype), "NHWC") for name, shape in shapes.items()}
        convolution = dnn.ConvolutionDescriptor(padding=[1, 1], mode=mode)
        return dnn.Operation(kind="forward", convolution=convolution, **tensors)

    done = operation("convolution" if fault == "flipped" else "cross_correlation")
    with cuda.executor.context:
        runner = Faulty(cuda.executor.context, done, 1, 0)
        assert EngineTrial(cuda.executor, operation("cross_correlation")).passes(runner) == (fault == "none")


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_fused_engines_keep_nan_and_ignore_an_unscaled_side_input(dtype):
    shapes = {"x": (2, 16, 7, 6), "w": (24, 16, 3, 3), "bias": (1, 24, 1, 1), "y": (2, 24, 7, 6)}
    arrays = {name: np.sign(whole_numbers(*shape)) for name, shape in shapes.items()}
    arrays["x"][0, 0, 0, 0] = np.nan
    narrowed = {name: array.astype(dtype) for name, array in arrays.items()}
    operation, handle = fused_operation(narrowed, dnn.ActivationDescriptor(mode="relu")), dnn.Handle()
    sums = evaluated(operation.convolution, arrays["x"], arrays["w"], arrays["y"])["y"]
    for entry in handle.rank_algorithms(operation, excluded_notes=["fft", "winograd"]):
        actual = run(handle, operation, {**arrays, "y": np.nan}, algorithm=entry.algorithm)
        assert_array_equal(actual.astype(np.float64), np.maximum(sums + arrays["bias"], 0), entry.algorithm)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_attention_of_a_usual_size_repeats_its_bits(dtype):
    case = AttentionCase(
        dtype=dtype, key_heads=2, members=4, queries=1024, keys=1024, depth=128, width=128, mask="causal"
    )
    handle, inputs = dnn.Handle(), case.inputs()
    case.check(handle)
    first, second = (case.results(handle, inputs) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


def test_threads_with_a_handle_and_a_stream_each(cuda):
    expected = run(Handle(), FORWARD, ARRAYS)

    def work(scale):
        with Handle(cuda.executor.stream_class(cuda.executor)) as handle:
            for _ in range(20):
                assert_array_equal(run(handle, FORWARD, ARRAYS, alpha=scale), scale * expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", ["forward", "backward_data", "backward_filter", "fused_forward"])
@pytest.mark.parametrize(("groups", "depth"), [(16, 4), (3, 8), (8, 2)])
def test_nans_and_infinities_stay_in_their_groups(groups, depth, kind, dtype):
    channels, handle = groups * depth, dnn.Handle()
    shapes = {"x": (2, channels, 7, 6), "w": (channels, depth, 3, 3), "y": (2, channels, 7, 6)}
    finite = {name: np.sign(whole_numbers(*shape)).astype(dtype) for name, shape in shapes.items()}
    convolution = dnn.ConvolutionDescriptor(padding=[1, 1], groups=groups)
    expected = evaluated(convolution, *(x.astype(np.float32) for x in finite.values()))
    fields = {}
    if kind == "fused_forward":
        finite["bias"] = np.zeros((1, channels, 1, 1), dtype)
        fields["activation"] = dnn.ActivationDescriptor(mode="identity")
    tensors = {name: describe(array, "NHWC") for name, array in finite.items()}
    operation = dnn.Operation(kind=kind, convolution=convolution, **tensors, **fields)
    name = operation.destination
    spoilt = {role: array.copy() for role, array in finite.items()}
    for role in {"x", "y"} - {name}:
        spoilt[role][0, 0, 3, 3] = np.nan
        spoilt[role][1, -1, 3, 3] = np.inf
    first, inner, last = (
        (part,) if name == "w" else (slice(None), part)
        for part in (slice(depth), slice(depth, -depth), slice(-depth, None))
    )
    ranked = handle.rank_algorithms(operation, excluded_notes=["fft", "winograd"])
    assert len(ranked) > 1
    for algorithm in [None, *(entry.algorithm for entry in ranked)]:
        actual = run(handle, operation, finite, algorithm=algorithm).astype(np.float32)
        assert_array_equal(actual, expected[name], algorithm)
        for beta in (0, 1):
            actual = run(handle, operation, spoilt, beta=beta, algorithm=algorithm).astype(np.float32)
            wanted = expected[name] + beta * finite[name].astype(np.float32)
            assert_array_equal(actual[inner], wanted[inner], algorithm)
            assert np.isnan(actual[first]).any() and np.isinf(actual[last]).any(), algorithm


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_compiled_convolution_and_its_gradients_keep_their_groups_apart(dtype):
    def layer(x, w, dy):
        y, pull_back = jax.vjp(
            lambda x, w: jax.lax.conv_general_dilated(
                x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=32
            ),
            x,
            w,
        )
        return y, *pull_back(dy)

    shapes = (8, 56, 56, 128), (3, 3, 4, 128), (8, 56, 56, 128)
    x, w, dy = (np.sign(whole_numbers(*shape)).astype(dtype) for shape in shapes)
    compiled = xb.compile(layer, x, w, dy, platform="cuda")
    assert len(compiled._executable.code.algorithms) == 3
    clean = compiled(x, w, dy)
    x[7, 50, 50, 0] = np.nan
    dy[7, 50, 50, 3] = np.inf
    for actual, expected in zip(compiled(x, w, dy), clean, strict=True):
        assert_array_equal(actual[..., 4:].astype(np.float32), expected[..., 4:].astype(np.float32))
        assert not np.isfinite(actual[..., :4].astype(np.float32)).all()
