"""A zero point leaves a convolution's operands narrow, and changes no bit."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import HOST
from tests.support.programs import module_of, run
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.convolutions.zero_points import ConvolutionZeroPoints
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.standard import simplification_passes

X = np.random.default_rng(0).integers(-128, 128, (2, 6, 7, 4), np.int8)
W = np.random.default_rng(1).integers(-128, 128, (3, 2, 4, 6), np.int8)
BIAS = np.arange(6, dtype=np.int32)
ZERO = np.int8(-128)


def wide(codes, type=np.int32):
    return jnp.asarray(codes).astype(type)


def convolve(x, w=None, padding=((2, 1), (-1, 3)), **options):
    w = wide(W, x.dtype) if w is None else w
    options |= {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "preferred_element_type": np.int32}
    return lax.conv_general_dilated(x, w, (2, 1), padding, **options)


def rewritten(function):
    module = module_of(function, X, W, ZERO)
    passes = [CallInliner(), *simplification_passes(HOST.costs.passes), ConvolutionZeroPoints()]
    result = Pipeline(passes, verify=True).run(module)
    np.testing.assert_array_equal(*run(result, X, W, ZERO), *run(module, X, W, ZERO), strict=True)
    return result.entry.instructions


CASES = {
    "constant": (lambda x, w, z: convolve(wide(x) - 3), "int8 int8"),
    "zero": (lambda x, w, z: convolve(wide(x) - 0), "int8 int8"),
    "added": (lambda x, w, z: convolve(128 + wide(x), wide(w), rhs_dilation=(2, 2)), "int8 int8"),
    "unsigned": (lambda x, w, z: convolve(wide(x.view(np.uint8), np.int16) - 255), "uint8 int8"),
    "argument": (lambda x, w, z: convolve(wide(x) - z), "int8 int8"),
    "padded first": (
        lambda x, w, z: convolve(jnp.pad(wide(x) - 3, [(0, 0), *[(1, 2)] * 2, (0, 0)])),
        "int8 int8",
    ),
    "groups": (lambda x, w, z: convolve(wide(x) - 3, wide(w[:, :, :2]), feature_group_count=2), "int8 int8"),
    "batch groups": (lambda x, w, z: convolve(wide(x) - 3, batch_group_count=2), "int8 int8"),
    "no code for zero": (lambda x, w, z: convolve(wide(x) - 128), "int16 int8"),
    "large, unpadded": (lambda x, w, z: convolve(wide(x) - wide(z) ** 3, padding="VALID"), "int8 int8"),
    "large, padded": (lambda x, w, z: convolve(wide(x) - 40000), "int32 int8"),
    "wrapping": (lambda x, w, z: convolve(wide(x, np.int16) - 32767), "int16 int8"),
    "transposed": (lambda x, w, z: convolve(wide(x) - 3, lhs_dilation=(2, 2)), "int16 int8"),
    "the filter's": (lambda x, w, z: convolve(wide(x) - 3, wide(w) - 5), "int8 int16"),
    "a sign flipped": (lambda x, w, z: convolve(wide(x), wide(w.view(np.uint8)) - 128), "int8 int8"),
}


@pytest.mark.parametrize("name", CASES)
def test_operands_are_as_narrow_as_is_exact(name):
    function, types = CASES[name]
    (convolution,) = [x for x in rewritten(function) if x.opcode == "convolution"]
    assert [x.element_type.dtype.name for x in convolution.operands] == types.split()


@pytest.mark.parametrize(
    ("finish", "additions"),
    [
        (lambda y: y + BIAS, 1),
        (lambda y: BIAS + y.reshape(-1, 6), 1),
        (lambda y: y.reshape(6, -1) + BIAS[:, None], 2),
    ],
)
def test_the_correction_joins_a_bias_along_the_same_dimension(finish, additions):
    instructions = rewritten(lambda x, w, z: finish(convolve(wide(x) - 3)))
    assert [x.opcode for x in instructions].count("add") == additions
