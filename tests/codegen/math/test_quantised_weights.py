"""The short cuts that small integers take to narrow floats give the usual numbers."""

import ml_dtypes
import numpy as np
import pytest

from codegen.ir import F32, I8, I32, U8, U16, Builder, KernelModule
from codegen.math.narrow_floats import BFLOAT, HALF, as_factor, decode, encode
from codegen.math.ranges import is_small_integer
from tests.support.lanewise import HOST, assert_same_bits, compile_map, run_map

BF16 = ml_dtypes.bfloat16


def rounded(x, format=BFLOAT):
    return decode(encode(x, format), format)


def scaled(weight, scale):
    return rounded(rounded(weight) * decode(scale, BFLOAT))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_every_byte_times_every_bfloat(dtype):
    function = compile_map(lambda *pair: as_factor(scaled(*pair)), [dtype, np.uint16], np.float32)
    scales = np.arange(1 << 16, dtype=np.uint16)
    for weight in np.arange(256).astype(dtype):
        with np.errstate(all="ignore"):
            expected = (weight * scales.view(BF16).astype(np.float32)).astype(BF16).astype(np.float32)
        np.testing.assert_array_equal(function(np.full(len(scales), weight), scales), expected)


@pytest.mark.parametrize(("type", "is_shortened"), [(I8, True), (U8, True), (I32, False)])
def test_only_small_integers_take_the_short_cut(type, is_shortened):
    value = scaled(*Builder(KernelModule(HOST), "scaled", [type, U16]).parameters)
    assert (as_factor(value) is not value) == (is_shortened and HOST.has_fma)


FIELDS = {
    "low nibble": (lambda x: x & 15, 15),
    "high byte": (lambda x: x >> 24, 128),
    "nine bits": (lambda x: x & 511, 511),
    "centred": (lambda x: (x & 255) - 200, 200),
    "sum": (lambda x: (x & 255) + (x >> 20), 2302),
    "negative mask": (lambda x: x & -16, 1 << 31),
    "wrapping sum": (lambda x: (x & 0x7FFFFFFF) + 3, 1 << 31),
}


@pytest.mark.parametrize("name", FIELDS)
def test_fields_of_words(name):
    field, limit = FIELDS[name]
    value = field(*Builder(KernelModule(HOST), "field", [I32]).parameters)
    assert is_small_integer(value, limit) and not is_small_integer(value, limit - 1)
    words = np.random.default_rng(0).integers(-(1 << 31), 1 << 31, 4096).astype(np.int32)
    words[:2] = -1, 0x7FFFFFFF
    for format, dtype in ((BFLOAT, BF16), (HALF, np.float16)):
        actual = run_map(lambda x, format=format: rounded(field(x), format), words, result_dtype=np.float32)
        with np.errstate(over="ignore"):
            assert_same_bits(actual, field(words).astype(np.float64).astype(dtype).astype(np.float32), words)


def test_a_fraction_is_no_integer():
    whole = Builder(KernelModule(HOST), "fraction", [I8]).parameters[0].convert(F32)
    assert is_small_integer(whole - 8, 136)
    assert not any(is_small_integer(whole - x, 1 << 20) for x in (0.5, np.inf, np.nan))
