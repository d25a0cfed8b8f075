"""Devices without 64-bit integers or f64."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.opencl_devices import check, device_with, execute
from tests.support.programs import module_of


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64():
        yield


@pytest.fixture
def narrow_device():
    return device_with(has_f64=False, has_64_bit_integers=False)


def _has_wide_types(executable):
    return re.search(r"\b(any_|as_)?(u?long|double)\d*\b", executable.text("kernel"))


def _pairs(dtype):
    edges = [
        0,
        1,
        7,
        31,
        32,
        33,
        63,
        64,
        2**24 + 1,
        2**31,
        2**32 - 1,
        2**32,
        2**55 + 2**31 + 1,
        2**63 - 1,
        2**63,
    ]
    rng = np.random.default_rng(0)
    random = rng.integers(0, 2**64, 34, np.uint64) >> rng.integers(0, 64, 34).astype(np.uint64)
    values = np.concatenate([np.uint64(edges), -np.uint64(edges), random]).view(dtype)
    return [np.array(x) for x in zip(*itertools.product(values, values), strict=True)]


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_emulated_integers(narrow_device, dtype):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.bitwise_xor, lax.shift_left]
    binary += [
        lax.shift_right_arithmetic,
        lax.shift_right_logical,
        lax.lt,
        lax.le,
        lax.gt,
        lax.ge,
        lax.eq,
        lax.ne,
    ]

    def program(x, y):
        narrowed = [x.astype(type) for type in (np.float32, jnp.bfloat16, np.int8, np.uint32, bool)]
        unary = [jnp.abs(x), lax.clz(x), lax.population_count(x), *(z.astype(dtype) for z in narrowed)]
        return [op(x, y) for op in binary], narrowed, unary, x.sum(), x[y.astype(dtype)]

    assert not _has_wide_types(check(narrow_device, program, *_pairs(dtype)))


def test_random_numbers_and_large_angles_need_no_wide_types(narrow_device):
    def program(seed):
        bits = lax.rng_bit_generator(jnp.stack([seed] * 4), (9,), np.uint32)[1]
        return jax.random.bits(jax.random.key(seed), (9,), np.uint32), bits, jnp.sin(bits.astype(np.float32))

    module, seed = module_of(program, np.uint32(5)), np.uint32(5)
    executable, usual = narrow_device.compile(module, xb.Options()), device_with()
    assert not _has_wide_types(executable)
    expected = execute(usual, usual.compile(module, xb.Options()), [seed])
    np.testing.assert_equal(execute(narrow_device, executable, [seed]), expected)


def test_f64_is_an_error_that_names_its_line(narrow_device):
    with pytest.raises(xb.UnsupportedError, match=r"no f64.*f64\[3\].*test_types.py:\d+.*DEMOTE_F64"):
        check(narrow_device, lambda x: x * 2, np.ones(3))


def test_demoted_f64_rounds_like_f32(narrow_device):
    def program(x, z):
        return (
            x,
            lax.fori_loop(0, 2, lambda _, y: y * 0.7, x),
            lax.bitcast_convert_type(x, np.uint64),
            z.conj(),
        )

    rng = np.random.default_rng(0)
    ties = np.ldexp(
        [1 + 2.0**-24, 1 + 3 * 2.0**-24, 1, 3, 1 + 2.0**-30, 2 - 2.0**-24], [0, 0, -150, -150, -150, 127]
    )
    spread = np.ldexp(rng.uniform(-2, 2, 2000), rng.integers(-160, 135, 2000))
    x = np.concatenate([[0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1e300], ties, spread])
    z = np.array([0.1 + 0.2j])
    executable = narrow_device.compile(module_of(program, x, z), xb.Options(demote_f64=True, verify=True))
    same, scaled, bits, conjugate = execute(narrow_device, executable, [x, z])
    with np.errstate(over="ignore"):
        single = x.astype(np.float32)
    assert not _has_wide_types(executable)
    np.testing.assert_array_equal(same.view(np.uint64), single.astype(np.float64).view(np.uint64))
    np.testing.assert_array_equal(bits, same.view(np.uint64))
    np.testing.assert_array_equal(scaled, single * np.float32(0.7) * np.float32(0.7))
    np.testing.assert_array_equal(conjugate, z.astype(np.complex64).conj())


@pytest.mark.parametrize(
    "fields",
    [
        {"subgroup_size": 3},
        {"max_kernel_arguments": 2},
        {"has_64_bit_integers": False},
        {"native_ops": "fft"},
        {"native_ops": [len]},
        {"native_ops": None},
        {"has_f64": "no"},
        {"max_group_size": "256"},
        {"shared_memory_bytes": 48e3},
    ],
)
def test_impossible_capabilities_are_refused(fields):
    with pytest.raises(xb.InvalidArgumentError):
        xb.Capabilities(**fields)
