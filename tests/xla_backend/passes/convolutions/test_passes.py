"""What the convolution passes make of a program. `check` also compares its values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.simd.schedule import schedule
from stream_executor import dnn
from tests.support.cpu import HOST, check, execute, kernels_of, optimize, whole_numbers
from tests.support.programs import module_of, run
from xla_backend.backends.native import algorithm_picker
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo.verifier import verify_instruction
from xla_backend.lowering.fusion import FusionLowering
from xla_backend.passes.base import OnlyWith
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.pipeline import Pipeline
from xla_backend.support.errors import InternalError

X, W, BIAS = whole_numbers(2, 6, 6, 16), whole_numbers(3, 3, 16, 16), whole_numbers(16)


def convolve(x, w, stride=1, padding="SAME", **options):
    options.setdefault("dimension_numbers", ("NHWC", "HWIO", "NHWC"))
    return lax.conv_general_dilated(x, w, (stride, stride), padding, **options)


def calls_in(module):
    return [x for x in module.entry.walk() if x.opcode == "convolution_call"]


def configs(module):
    return [call.attributes.convolution for call in calls_in(module)]


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (2, 4)])
def test_both_gradients_are_recognised(stride, groups):
    def loss(x, w):
        y = convolve(x, w, stride, feature_group_count=groups)
        return (y * y[::-1]).sum()

    module = check(jax.grad(loss, (0, 1)), X, W[:, :, : 16 // groups])
    targets = sorted(call.name for call in calls_in(module))
    assert targets == [calls.BACKWARD_FILTER, calls.BACKWARD_INPUT, calls.FORWARD]
    assert {(config.strides, config.groups) for config in configs(module)} == {((stride, stride), groups)}


@pytest.mark.parametrize(
    ("activation", "name", "coefficient"),
    [
        (jax.nn.relu, "relu", 0),
        (jax.nn.relu6, "clipped_relu", 6),
        (jax.nn.sigmoid, "sigmoid", 0),
        (jnp.tanh, "tanh", 0),
        (functools.partial(jax.nn.elu, alpha=0.5), "elu", 0.5),
        (jax.nn.silu, "swish", 1),
        (jax.nn.gelu, "identity", 0),
    ],
)
def test_the_fused_call_takes_all_that_it_can_and_its_kernel_the_rest(activation, name, coefficient):
    def layer(x, w, b):
        return activation(convolve(x, w) / 64 + b + 0.5 * x)

    # GELU's `1 + tanh` cancels, which leaves the rounding of 1, times inputs of up to 4.
    module = check(layer, X, W, BIAS, rtol=1e-6, atol=2.0**-22 if activation is jax.nn.gelu else 0)
    (config,) = configs(module)
    assert (config.result_scale, config.has_bias, config.side_input_scale) == (1 / 64, True, 0.5)
    assert (config.activation, config.coefficient) == (name, coefficient)
    assert len(kernels_of(module.entry)) == 1


def test_a_value_with_other_users_ends_the_fused_call():
    def function(x, w, b):
        y = convolve(x, w) + b
        return jax.nn.relu(y), y, convolve(x, -w) + convolve(-x, w)

    found = [(x.has_bias, x.activation, x.side_input_scale) for x in configs(check(function, X, W, BIAS))]
    assert sorted(found, key=str) == [
        (False, "identity", 1.0),
        (False, "identity", None),
        (True, "identity", None),
    ]


def test_a_channels_first_chain_transposes_only_at_its_ends():
    def chain(x, w, b):
        layer = functools.partial(convolve, dimension_numbers=("NCHW", "HWIO", "NCHW"))
        y = jax.nn.relu(layer(x, w) + b[:, None, None])
        y = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return layer(jnp.clip(layer(y, w) + y, -9, 9), w)

    module = check(chain, X.transpose(0, 3, 1, 2), W, BIAS)
    assert [x.opcode for x in module.entry.walk()].count("transpose") == 2
    assert len(kernels_of(module.entry)) == 4


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_constant_filter_is_read_where_it_is(is_transposed):
    w, options = whole_numbers(16, 16, 1, 1), {"dimension_numbers": ("NHWC", "OIHW", "NHWC")}
    options["lhs_dilation"] = (1 + is_transposed,) * 2
    module = check(lambda x: convolve(x, w, padding=[(0, 0)] * 2, **options), X)
    (fusion,) = kernels_of(module.entry)
    assert not schedule(FusionLowering(fusion, HOST.costs.passes).problem, HOST).shared


@pytest.mark.parametrize("padding", [[(0, 1), (2, 0)], [(-1, 2), (1, -1)], [(3, 4), (0, 0)]])
def test_the_padding_of_gradients_can_be_evened_out(padding):
    def gradients(x, w):
        return jax.grad(lambda x, w: (convolve(x, w, 2, padding) ** 2).sum(), (0, 1))(x, w)

    module = module_of(gradients, X, W)
    passes = [ConvolutionRewriter(HOST.costs.passes), ConvolutionPaddingLegalization(even_for_gradients=True)]
    even = Pipeline(passes, verify=True).run(module)
    backward = [x.attributes.convolution for x in calls_in(even) if calls.roles(x)[2] != "y"]
    assert len(backward) == 2
    assert all(low == high >= 0 for config in backward for low, high in config.padding)
    for actual, expected in zip(run(even, X, W), run(module, X, W), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_what_no_call_expresses_takes_the_general_lowering():
    assert not calls_in(check(lambda x, w: convolve(x, w, 2, [(1, 1)] * 2, lhs_dilation=(3, 2)), X, W))
    assert not calls_in(check(lambda x, w: lax.conv(x, w, (1,) * 4, "SAME"), *[whole_numbers(*[2] * 6)] * 2))


def test_a_backend_without_the_passes_needs_no_library():
    module = module_of(jax.grad(lambda x, w: (convolve(x, w, 2) ** 2).sum(), (0, 1)), X, W)
    plain = Pipeline([x for x in cpu_passes(HOST) if not isinstance(x, OnlyWith)]).run(module)
    assert not calls_in(plain)
    for actual, expected in zip(execute(plain, [X, W]), run(module, X, W), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_the_verifier_knows_the_calls():
    (call,) = calls_in(optimize(module_of(convolve, X, W)))
    for fields in ({"strides": (2, 1)}, {"groups": 2}, {"has_bias": True}, {"activation": "unknown"}):
        with pytest.raises(InternalError):
            verify_instruction(calls.changed(call, **fields))


def test_winograd_needs_the_option_and_the_default_precision():
    x, w = whole_numbers(1, 28, 28, 128), whole_numbers(3, 3, 128, 128)

    def text(winograd, precision):
        function = functools.partial(convolve, precision=precision)
        return xb.compile(function, x, w, options=xb.Options(winograd=winograd)).text()

    assert "algorithm=winograd" in text(True, "default")
    assert "algorithm=direct" in text(True, "highest") and "algorithm=direct" in text(False, "default")


def test_timed_choices_are_kept(tmp_path, monkeypatch):
    options = xb.Options(time_convolutions=True, cache_dir=tmp_path)
    expected = run(module_of(convolve, X, W), X, W)[0]
    np.testing.assert_array_equal(xb.compile(convolve, X, W, options=options)(X, W), expected)
    (stored,) = tmp_path.glob("user-*/convolution-*")
    monkeypatch.delattr(dnn.Handle, "find_algorithms")
    for scale, (content, algorithm) in enumerate([("implicit_gemm",) * 2, ("retired", "direct")], 2):
        stored.write_text(content)
        algorithm_picker._fastest.cache_clear()
        executable = xb.compile(lambda x, w, scale=scale: scale * convolve(x, w), X, W, options=options)
        assert f"algorithm={algorithm}" in executable.text()
