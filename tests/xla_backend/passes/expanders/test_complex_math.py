import itertools

import mpmath
import numpy as np
import pytest

from tests.support.expansion import random_array, run_expanded, traced
from xla_backend.hlo import ops
from xla_backend.support.errors import UnsupportedError

TYPES = [np.complex64, np.complex128]
EXACT = {
    "abs": abs,
    "cbrt": mpmath.cbrt,
    "cosine": mpmath.cos,
    "exponential": mpmath.exp,
    "exponential_minus_one": mpmath.expm1,
    "log": mpmath.log,
    "log_plus_one": mpmath.log1p,
    "logistic": lambda z: 1 / (1 + mpmath.exp(-z)),
    "rsqrt": lambda z: 1 / mpmath.sqrt(z),
    "sign": mpmath.sign,
    "sine": mpmath.sin,
    "sqrt": mpmath.sqrt,
    "tan": mpmath.tan,
    "tanh": mpmath.tanh,
}
WHOLE_RANGE = {"abs", "cbrt", "log", "log_plus_one", "rsqrt", "sign", "sqrt"}


def apply(opcode, *arrays):
    return run_expanded(traced(lambda *xs: ops.elementwise(opcode, *xs), *arrays), *arrays)[0]


def plane(values, dtype):
    signed = [sign * value for value in values for sign in (1, -1)]
    return np.array([complex(x, y) for x, y in itertools.product(signed, signed)], dtype)


def exact(function, *arrays):
    with mpmath.workprec(300):
        values = [function(*map(mpmath.mpc, map(complex, point))) for point in zip(*arrays, strict=True)]
    with np.errstate(over="ignore"):
        return np.array([complex(value) for value in values]).astype(arrays[0].dtype)


def assert_within(actual, expected, ulps):
    """Infinite parts agree, and the others are within so many ulps of the larger finite part."""
    limits = np.finfo(expected.dtype)
    got, wanted = (np.stack([z.real, z.imag]) for z in (actual, expected))
    is_finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite])
    got, wanted = np.where(is_finite, got, 0), np.where(is_finite, wanted, 0)
    unit = np.maximum(abs(wanted).max(0) * limits.eps, limits.smallest_subnormal)
    assert (abs(got - wanted) / unit).max() <= ulps


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("opcode", EXACT)
def test_functions_are_accurate_from_tiny_to_huge(opcode, dtype):
    limits = np.finfo(dtype)
    values = [float(limits.tiny) * 3, 1e-20, 1e-4, 0.6, 1.3, 30, np.log(float(limits.max)) + 0.2]
    if opcode in WHOLE_RANGE:
        values += [float(limits.smallest_subnormal) * 5, 1e25, float(limits.max) * 0.9]
    z = np.concatenate([plane(values, dtype), random_array([100], dtype)])
    assert_within(apply(opcode, z), exact(EXACT[opcode], z), 4)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("opcode", "centre"), [("log", 0), ("log_plus_one", -1)])
def test_logarithms_do_not_cancel_on_the_unit_circle(opcode, centre, dtype):
    z = (centre + np.exp(1j * np.geomspace(1e-6, 3, 200))).astype(dtype)
    np.testing.assert_array_max_ulp(apply(opcode, z).real, exact(EXACT[opcode], z).real, 3)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("opcode", "reference", "values"),
    [
        ("abs", np.abs, [0.0, 2.0, np.inf, np.nan]),
        ("sqrt", np.sqrt, [0.0, 2.0, np.inf]),
        ("log", np.log, [0.0, 2.0, np.inf]),
        ("exponential", np.exp, [0.0, 2.0, 1e30]),
        ("sine", np.sin, [0.0, 2.0, 1e30]),
        ("cosine", np.cos, [0.0, 2.0, 1e30]),
        ("tanh", np.tanh, [0.0, 2.0, 1e30]),
        ("tan", np.tan, [0.0, 2.0, 1e30]),
    ],
)
def test_branch_cuts_zeros_and_infinities_follow_c(opcode, reference, values, dtype):
    z = plane(values, dtype)
    with np.errstate(all="ignore"):
        actual, expected = (x.view(z.real.dtype) for x in (apply(opcode, z), reference(z)))
    np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", TYPES)
def test_division_neither_overflows_nor_underflows(dtype):
    limits = np.finfo(dtype)
    base = random_array([40], np.complex128) / 4
    for scale in (1, float(limits.max) * 0.99, float(limits.tiny) / 64):
        z, w = (base * scale).astype(dtype), (base[::-1] * scale).astype(dtype)
        assert_within(apply("divide", z, w), exact(lambda z, w: z / w, z, w), 3)


def test_division_by_zero_and_infinity():
    z = np.array([1 + 2j, 1 + 2j, complex(np.inf, np.inf), 0], np.complex64)
    w = np.array([0, complex(np.inf, np.inf), 2, 0], np.complex64)
    expected = [complex(np.inf, np.inf), 0, complex(np.inf, np.inf), complex(np.nan, np.nan)]
    np.testing.assert_array_equal(apply("divide", z, w), np.array(expected, np.complex64))


@pytest.mark.parametrize("dtype", TYPES)
def test_binary_functions(dtype):
    z, w = random_array([100], dtype), random_array([100], dtype, seed=1)
    assert_within(apply("power", z, w), exact(mpmath.power, z, w), 8)
    expected = exact(lambda y, x: -1j * mpmath.log((x + 1j * y) / mpmath.sqrt(x * x + y * y)), z, w)
    assert_within(apply("atan2", z, w), expected, 16)
    z.real[:50] = w.real[:50]
    np.testing.assert_array_equal(apply("maximum", z, w), np.maximum(z, w))
    np.testing.assert_array_equal(apply("minimum", z, w), np.minimum(z, w))


def test_extremes_treat_nans_as_xla_does():
    z = np.array([complex(np.nan, 1), 1 + 1j, complex(2, np.nan), 2 + 1j], np.complex64)
    w = np.array([1 + 1j, complex(np.nan, 1), 1 + 1j, complex(1, np.nan)], np.complex64)
    np.testing.assert_array_equal(apply("maximum", z, w), np.concatenate([w[:2], z[2:]]))
    np.testing.assert_array_equal(apply("minimum", z, w), w)


def test_powers_of_zero_and_one():
    z, w = np.array([[0, 0, 0, 1, np.nan, np.inf], [0, 2, 1 + 1j, np.nan, 0, -1]], np.complex64)
    np.testing.assert_array_equal(apply("power", z, w), [1, 0, 0, 1, 1, 0])


def test_an_undefined_function_is_named():
    z = np.ones(2, np.complex64)
    with pytest.raises(UnsupportedError, match=r"remainder\(c64\[2\]"):
        apply("remainder", z, z)
