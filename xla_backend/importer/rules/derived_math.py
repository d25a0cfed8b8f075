"""`exp2` and `log2`, from ops that every backend has."""

from __future__ import annotations

import math

from transfer.element_type import F32, F64, S32, S64, ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, where
from xla_backend.hlo.ir import Instruction

_BIAS, _MANTISSA_BITS = 1023, 52
_SQRT_HALF_BITS = 0x3F3504F3


def exp2(operand: Instruction) -> Instruction:
    return ops.elementwise("power", 2, operand)


def log2(operand: Instruction) -> Instruction:
    """The logarithm to base 2, which is exact for powers of two."""
    x = Array(operand)
    if x.type.is_complex:
        natural = apply("log", x)
        return apply("complex", natural.real / math.log(2), natural.imag / math.log(2)).instruction
    if x.type is not F64:
        return _log2_f32(x.astype(F32)).astype(x.type).instruction
    quotient = apply("log", x) / math.log(2)
    whole = apply("round_nearest_even", quotient)
    is_power_of_two = _scale(x, -whole.astype(S64)) == 1
    return where(is_power_of_two, whole, quotient).instruction


def _bitcast(x: Array, element_type: ElementType) -> Array:
    return Array(ops.bitcast_convert(x.instruction, element_type))


def _log2_f32(x: Array) -> Array:
    """The exponent, plus the logarithm of a mantissa around 1. It needs no f64, which a device may lack."""
    is_tiny = x < 2.0**-126
    is_regular = (x > 0) & apply("is_finite", x)
    bits = _bitcast(where(is_tiny, x * 2.0**23, x), S32)
    shift = apply("shift_right_arithmetic", bits - _SQRT_HALF_BITS, 23)
    mantissa = _bitcast(bits - (shift << 23), F32)
    exponent = where(is_tiny, shift - 23, shift).astype(F32)
    return exponent + apply("log", where(is_regular, mantissa, x)) / math.log(2)


def _scale(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, in two steps so that each factor is normal. For `x` near 1 only the last rounds."""
    exponent = apply("clamp", 2 - 2 * _BIAS, exponent, 2 * _BIAS)
    first = apply("shift_right_arithmetic", exponent, 1)
    for part in (first, exponent - first):
        x = x * _bitcast((part + _BIAS) << _MANTISSA_BITS, F64)
    return x
