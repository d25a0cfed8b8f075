"""The operands of products, which stay in their narrow formats until a schedule knows what it needs."""

from __future__ import annotations

import numpy as np

from codegen.ir import F32, I8, I16, U8, U16, U32, Type, Value
from codegen.ir.types import make_type
from codegen.math import narrow_floats
from codegen.targets.units import Format
from codegen.tensor.expression import Apply, Expression

_CODES: dict[Format, Type] = {"s8": I8, "u8": U8, "s16": I16, "bf16": U16, "f16": U16}
_FLOATS = {"bf16": narrow_floats.BFLOAT, "f16": narrow_floats.HALF}


def held_as(format: Format, sums: Type) -> Type:
    """The type in which kernels hold an operand of this format."""
    return _CODES.get(format, sums)


def sums_name(sums: Type) -> str:
    """The type of a product's sums as a `MatrixUnit` names it. Integers wrap alike whatever their sign."""
    return f"{'f' if sums.is_float else 'i'}{sums.bits}"


def widen(code: Value, format: Format, type: Type) -> Value:
    """The same number in a type that holds all of the format's."""
    return (narrow_floats.decode(code, _FLOATS[format]) if format in _FLOATS else code).convert(type)


def narrow(value: Value, format: Format) -> Value:
    """The code of a float of the format that is nearest to a sum, for a unit that flushes subnormals."""
    if format == "tf32":
        # The unit drops the lowest 13 bits. Adding half of what they can hold, as a float, keeps a NaN.
        power = (value.bitcast(U32) & 0xFF800000).bitcast(F32)
        return value.builder.multiply_add(power, value.builder.constant(2.0**-11, F32), value).bitcast(U32)
    if format == "bf16" and not value.builder.target.has_bfloat_rounding:
        return narrow_floats.encode_bfloat_factor(value)
    return narrow_floats.encode(value, _FLOATS[format]) if format in _FLOATS else value


def infinity_test(format: Format, sums: Type) -> tuple[Type, int, int]:
    """For a format of floats: an integer type for their bits, the mask of a magnitude, and infinity."""
    bits = held_as(format, sums).bits
    mantissa_bits = _FLOATS[format].mantissa_bits if format in _FLOATS else np.finfo(f"f{bits // 8}").nmant
    sign_bit = 1 << bits - 1
    return make_type("signed", bits), sign_bit - 1, sign_bit - (1 << mantissa_bits)


def widened(factor: Expression, format: Format, type: Type) -> Expression:
    """As `widen`, for an expression."""
    if factor.type is type:
        return factor
    return Apply(type, lambda _, values: widen(values[0], format, type), [factor])
