"""The 6-bit floats and the 1-bit integers, from a user's program to each kind of device."""

import ml_dtypes
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.aot.host import call_object
from tests.support.cuda import absent_gpu
from tests.support.programs import module_of

each_float = pytest.mark.parametrize("dtype", [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn])
each_platform = pytest.mark.parametrize("platform", ["cpu", "interpreter", "opencl"])

REALS = np.float32([*np.arange(-1024, 1024) / 32, np.inf, -np.inf])
"""Every value and every tie of either type, and numbers beyond their range."""


def arithmetic(x, y, reals):
    constant = np.arange(64, dtype=np.uint8).view(x.dtype)
    return x * y, x + constant[None], x < y, x.astype(np.float32), lax.convert_element_type(reals, x.dtype)


def case(dtype):
    """Every pair of values, and what ml_dtypes makes of them."""
    x, y = (np.array(codes, np.uint8).view(dtype) for codes in np.indices((64, 64)))
    return (x, y, REALS), [x * y, x + y, x < y, x.astype(np.float32), REALS.astype(dtype)]


def assert_same_bytes(actual, expected):
    assert [(x.dtype, x.tobytes()) for x in actual] == [(x.dtype, x.tobytes()) for x in expected]


@each_float
@each_platform
def test_six_bit_floats_compute_and_are_saved(dtype, platform, tmp_path):
    arguments, expected = case(dtype)
    executable = xb.compile(arithmetic, *arguments, platform=platform)
    assert_same_bytes(executable(*arguments), expected)
    executable.save(tmp_path / "saved.xbx")
    assert_same_bytes(xb.load(tmp_path / "saved.xbx")(*arguments), expected)


@each_float
def test_six_bit_floats_ahead_of_time(dtype, tmp_path):
    arguments, expected = case(dtype)
    built = xb.compile_ahead_of_time(arithmetic, *arguments)
    assert_same_bytes(call_object(built, tmp_path, arguments, expected), expected)


def test_six_bit_floats_compile_for_a_gpu():
    arguments, _ = case(ml_dtypes.float6_e3m2fn)
    assert ".entry" in absent_gpu().compile(module_of(arithmetic, *arguments), xb.Options()).text("asm")


@each_platform
@pytest.mark.parametrize(("dtype", "spelling"), [(ml_dtypes.int1, "si1"), (ml_dtypes.uint1, "ui1")])
def test_one_bit_integers_pass_through_a_program(dtype, spelling, platform):
    """StableHLO has no op that takes them."""
    x, type = np.array([0, 1, 1], np.uint8).view(dtype), f"tensor<3x{spelling}>"
    executable = xb.compile(
        f"func.func @main(%x: {type}) -> {type} {{ return %x : {type} }}", platform=platform
    )
    assert_same_bytes([executable(x)], [x])
