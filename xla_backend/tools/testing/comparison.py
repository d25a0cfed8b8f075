"""Whether a result is right: to the bit, or within the bound of an approximate op."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES, ROUNDS_OFTEN_ON_COMPLEX
from xla_backend.hlo.evaluator.numbers import bits_of, double, native
from xla_backend.hlo.ir import Instruction

_ULPS = 3
"""How far an approximate op may miss the correctly rounded result. Floats narrower than f32 get one."""
_COMPLEX_ULPS = 8
"""The same in ulps of the modulus, for operands and results that are far from overflow and underflow."""
_MODEST = 2.0**30
_F32_MANTISSA_BITS = 23
_MOST_DRIFT = 2.0**-15
"""The relative error of four running sums of 256 equal terms in f32, each of the totals of the one before."""


def is_approximate(instruction: Instruction) -> bool:
    """Whether an elementwise op has only a bound on its error, and no one right result."""
    element_type = instruction.operands[0].element_type
    if element_type.is_complex and instruction.opcode in ROUNDS_OFTEN_ON_COMPLEX:
        return True
    return instruction.opcode in APPROXIMATE_OPCODES and (element_type.is_float or element_type.is_complex)


def identical(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Where the bits are the same, or both are NaN."""
    if actual.dtype.kind == "c":
        return identical(actual.real, expected.real) & identical(actual.imag, expected.imag)
    same_bits = actual.view(f"u{actual.itemsize}") == bits_of(expected)
    return same_bits | (np.isnan(native(actual)) & np.isnan(native(expected)))


def _within_ulps(actual: np.ndarray, expected: np.ndarray, ulps: int | None) -> np.ndarray:
    info = ml_dtypes.finfo(expected.dtype)
    got, wanted = (np.clip(double(x), -float(info.max), float(info.max)) for x in (actual, expected))
    exponent = np.where(wanted == 0, info.minexp, np.maximum(np.frexp(wanted)[1] - 1, info.minexp))
    ulps = _ULPS if ulps is None else ulps
    if info.bits < 32:
        ulps = math.ceil(ulps / 2 ** (_F32_MANTISSA_BITS - info.nmant))
    bound = np.ldexp(float(ulps), exponent - info.nmant)
    return (np.abs(got - wanted) <= bound) & (np.signbit(got) == np.signbit(wanted))


def _near_in_modulus(
    actual: np.ndarray, expected: np.ndarray, operands: Sequence[np.ndarray], ulps: np.ndarray | int
) -> np.ndarray:
    moduli = np.abs([double(x) for x in (expected, *operands)])
    is_modest = np.all((moduli < _MODEST) & (moduli > 1 / _MODEST), axis=0)
    bound = ulps * float(np.finfo(expected.dtype).eps) * moduli[0]
    return ~is_modest | (np.abs(double(actual) - double(expected)) <= bound)


def where_right(
    actual: np.ndarray,
    expected: np.ndarray,
    approximate_operands: Sequence[np.ndarray] = (),
    ulps: int | None = None,
    complex_factors: np.ndarray | int = 1,
) -> np.ndarray:
    """Which elements are right. For an approximate op's result, give its operands and any bound it has."""
    with np.errstate(all="ignore"):
        is_right = identical(actual, expected)
        if not approximate_operands:
            return is_right
        if approximate_operands[0].dtype.kind == "c":
            bound = (_COMPLEX_ULPS + (ulps or 0)) * complex_factors
            return is_right | _near_in_modulus(actual, expected, approximate_operands, bound)
        return is_right | _within_ulps(actual, expected, ulps)


def describe(
    is_right: np.ndarray, actual: np.ndarray, expected: np.ndarray, operands: Sequence[np.ndarray] = ()
) -> str:
    """How many elements are wrong, and the first, with what an elementwise op made it from."""
    index = tuple(map(int, np.unravel_index(np.argmin(is_right), actual.shape)))
    with np.errstate(all="ignore"):
        got, wanted, *inputs = (native(np.asarray(x[index])).item() for x in (actual, expected, *operands))
    count = f"{np.sum(~is_right)} of {actual.size} elements differ"
    origin = f" from {inputs}" if inputs else ""
    return f"{count}; at {list(index)} got {got!r}, expected {wanted!r}{origin}"


def mismatch(
    actual: np.ndarray, expected: np.ndarray, approximate_operands: Sequence[np.ndarray] = ()
) -> str:
    """How the two differ, or nothing."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    is_right = where_right(actual, expected, approximate_operands)
    return "" if is_right.all() else describe(is_right, actual, expected, approximate_operands)


def drift(actual: np.ndarray, exact: np.ndarray) -> str:
    """How a fold of terms that do not cancel is further from `exact` than rounding explains, or nothing."""
    bound = (float(ml_dtypes.finfo(actual.dtype).eps) + _MOST_DRIFT) * np.abs(exact)
    is_right = np.abs(double(actual) - exact) <= bound
    return "" if is_right.all() else describe(is_right, actual, exact)
