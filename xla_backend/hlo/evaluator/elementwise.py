"""Elementwise ops. Each computes in a type that holds its operands, and rounds once to its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from transfer.element_type import F64, Kind
from xla_backend.hlo.evaluator.interpreter import RULES, Array, Rule, rule
from xla_backend.hlo.evaluator.numbers import bits_of, convert, double, native, precise, total_order_key
from xla_backend.hlo.ir import Instruction

COMPARISONS: dict[str, Any] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _complex(real: Array, imaginary: Array) -> Array:
    result = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imaginary
    return result


def _compare(direction: str, lhs: Array, rhs: Array) -> Array:
    test = COMPARISONS[direction]
    if lhs.dtype.kind == "c":
        return np.where(lhs.real == rhs.real, test(lhs.imag, rhs.imag), test(lhs.real, rhs.real))
    return test(lhs, rhs)


def _maximum(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype.kind == "c":
        return np.where(_compare("GE", lhs, rhs), lhs, rhs)
    if lhs.dtype.kind == "f":
        return np.where(lhs == rhs, np.where(np.signbit(lhs), rhs, lhs), np.maximum(lhs, rhs))
    return np.maximum(lhs, rhs)


def _minimum(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype.kind == "c":
        return np.where(_compare("LE", lhs, rhs), lhs, rhs)
    if lhs.dtype.kind == "f":
        return np.where(lhs == rhs, np.where(np.signbit(lhs), lhs, rhs), np.minimum(lhs, rhs))
    return np.minimum(lhs, rhs)


def _remainder(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype.kind == "f":
        return np.fmod(lhs, rhs)
    # The lowest integer over -1 overflows, and its remainder is that over 1.
    return np.where(rhs == 0, lhs, np.fmod(lhs, np.where((rhs == 0) | (rhs == -1), 1, rhs)))


def _divide(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype.kind in "fc":
        return lhs / rhs
    quotient = (lhs - _remainder(lhs, rhs)) // np.where((rhs == 0) | (rhs == -1), 1, rhs)
    return np.where(rhs == 0, ~np.zeros_like(lhs), np.where(rhs == -1, -lhs, quotient))


def _power(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype.kind in "fc":
        # Given one exponent for all, NumPy takes short cuts that get the signs of zeros wrong.
        base, exponent = (np.array(x, ndmin=1) for x in np.broadcast_arrays(lhs, rhs))
        return np.power(base, exponent).reshape(np.broadcast(lhs, rhs).shape)
    is_fraction = (rhs < 0) & (lhs != 1) & (lhs != -1)
    return np.where(is_fraction, 0, np.power(lhs, np.where(rhs < 0, rhs & 1, rhs)))


def _sign(x: Array) -> Array:
    if x.dtype.kind == "c":
        return np.where(x == 0, x, _complex(x.real / np.abs(x), x.imag / np.abs(x)))
    return np.where(x == 0, x, np.sign(x))


def _round_nearest_afz(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _log_plus_one(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.log1p(x)
    near_zero = _complex(np.log1p(x.real * (2 + x.real) + x.imag**2) / 2, np.arctan2(x.imag, 1 + x.real))
    return np.where(np.abs(x) < 0.5, near_zero, np.log(_complex(1 + x.real, x.imag)))


def _atan2(y: Array, x: Array) -> Array:
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _logistic(x: Array) -> Array:
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


_EXACT: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "complex": _complex,
    "divide": _divide,
    "floor": np.floor,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "real": np.real,
    "remainder": _remainder,
    "round_nearest_afz": _round_nearest_afz,
    "round_nearest_even": np.rint,
    "sign": _sign,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
"""The ops that have one right result on real numbers. f32 has so many more digits than any narrower float
that rounding twice does no harm."""

_APPROXIMATE: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x: np.power(x, 1 / x.real.dtype.type(3)) if x.dtype.kind == "c" else np.cbrt(x),
    "cosine": np.cos,
    "erf": np.vectorize(math.erf, [np.float64]),
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": _log_plus_one,
    "logistic": _logistic,
    "power": _power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sine": np.sin,
    "tan": np.tan,
    "tanh": np.tanh,
}
APPROXIMATE_OPCODES = frozenset(_APPROXIMATE)
"""The ops whose results on floats may differ by a few units in the last place between implementations."""

ROUNDS_OFTEN_ON_COMPLEX = frozenset({"abs", "divide", "multiply", "sign", "sqrt"})


def _arithmetic(opcode: str, function: Callable[..., Any]) -> Rule:
    precise_kinds: tuple[Kind, ...] = ()
    if opcode in _APPROXIMATE:
        precise_kinds = (Kind.FLOAT, Kind.COMPLEX)
    elif opcode in ROUNDS_OFTEN_ON_COMPLEX:
        precise_kinds = (Kind.COMPLEX,)

    def apply(instruction: Instruction, *operands: Array) -> Array:
        widen = precise if instruction.operands[0].element_type.kind in precise_kinds else native
        return convert(function(*map(widen, operands)), instruction.element_type)

    return apply


RULES.update({opcode: _arithmetic(opcode, function) for opcode, function in (_EXACT | _APPROXIMATE).items()})
RULES["bitcast_convert"] = lambda op, operand: bits_of(operand).view(op.element_type.dtype)
RULES["convert"] = lambda op, operand: convert(operand, op.element_type)
RULES["popcnt"] = lambda op, operand: convert(np.bitwise_count(bits_of(operand)), op.element_type)
RULES["select"] = lambda op, predicate, on_true, on_false: np.where(predicate, on_true, on_false)


def _rational_fma(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


@rule("fma")
def fma(instruction: Instruction, *operands: Array) -> Array:
    if instruction.element_type is F64:
        return np.vectorize(_rational_fma, [np.float64])(*operands)
    # The product is exact in f64. An inexact sum becomes its odd neighbour, which is never a tie.
    a, b, c = map(double, np.broadcast_arrays(*operands))
    larger, smaller = np.where(np.abs(a * b) > np.abs(c), [a * b, c], [c, a * b])
    total = np.asarray(larger + smaller)
    error = smaller - (total - larger)
    must_move = (np.abs(error) > 0) & (bits_of(total) % 2 == 0)
    odd = np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)
    return convert(odd, instruction.element_type)


@rule("shift_left", "shift_right_logical")
def shift(instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    width = instruction.element_type.bits
    amount = bits_of(rhs)
    move = np.left_shift if instruction.opcode == "shift_left" else np.right_shift
    return convert(np.where(amount < width, move(bits_of(lhs), amount % width), 0), instruction.element_type)


@rule("shift_right_arithmetic")
def shift_right_arithmetic(instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    width = instruction.element_type.bits
    at_top = np.asarray(bits_of(lhs).astype(np.uint64) << (64 - width)).view(np.int64)
    amount = np.minimum(bits_of(rhs), width - 1).astype(np.int64)
    return convert(at_top >> (64 - width + amount), instruction.element_type)


@rule("count_leading_zeros")
def count_leading_zeros(instruction: Instruction, operand: Array) -> Array:
    width = instruction.element_type.bits
    smeared = bits_of(operand)
    for step in range(width.bit_length() - 1):
        smeared = smeared | smeared >> 2**step
    return convert(width - np.bitwise_count(smeared), instruction.element_type)


@rule("compare")
def compare(instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    key = total_order_key if instruction.attributes.total_order else native
    return _compare(instruction.attributes.comparison_direction, key(lhs), key(rhs))


@rule("reduce_precision")
def reduce_precision(instruction: Instruction, operand: Array) -> Array:
    """Rounds to nearest even; then a narrower exponent overflows to infinity and has no subnormals."""
    exponent_bits, mantissa_bits = instruction.attributes.exponent_bits, instruction.attributes.mantissa_bits
    own = ml_dtypes.finfo(operand.dtype)
    result = double(operand)
    if mantissa_bits < own.nmant:
        exponent = np.maximum(np.frexp(result)[1] - 1, own.minexp)
        scaled = np.ldexp(result, mantissa_bits - exponent)
        rounded = np.rint(scaled)
        if not mantissa_bits:  # The last bit, which a tie makes even, is then the biased exponent's.
            rounds_down = (np.abs(scaled) == 1.5) & ((exponent - own.minexp) % 2 == 1)
            rounded = np.where(rounds_down, scaled / 1.5, rounded)
        result = np.ldexp(rounded, exponent - mantissa_bits)
    if exponent_bits < own.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        result = np.where(np.abs(result) >= 2.0 ** (bias + 1), np.copysign(np.inf, result), result)
        result = np.where(np.abs(result) < 2.0 ** (1 - bias), np.copysign(0.0, result), result)
    return convert(result, instruction.element_type)
