"""The elementwise ops that change an element's type or precision. All take and give register form."""

from __future__ import annotations

import math

from codegen.emulation import vectors
from codegen.ir import BOOL, F32, I32, U16, Value
from codegen.math.narrow_floats import FloatFormat, round_off
from codegen.math.primitives import copy_sign, layout, select, to_bits
from transfer.element_type import BF16, ElementType, Kind
from xla_backend.hlo.widening import holds
from xla_backend.lowering.types import NARROW_FLOATS, compute_type, narrow, register_type, widen


def _saturate(x: Value, result: ElementType) -> Value:
    """A float as an integer: truncated, limited to the type's range, and 0 for NaN."""
    is_signed = result.kind is Kind.SIGNED
    limit = 1 << result.bits - is_signed
    lowest = -limit if is_signed else 0
    x = select(x > lowest, x, select(x.ne(x), x.builder.constant(0, x.type), lowest) if is_signed else 0)
    if result.bits <= layout(x).mantissa_bits:
        return select(x < limit - 1, x, limit - 1).convert(I32 if result.bits < 32 else compute_type(result))
    return select(x < limit, x.convert(compute_type(result)), limit - 1)


def convert(value: Value, source: ElementType, result: ElementType) -> Value:
    if source is result:
        return value
    x = widen(value, source)
    if result.is_integer and result.bits <= 32 and x.builder.target.integer_vector_bytes:
        x = vectors.low_word(x) if vectors.is_wide_vector(x) else x
    if result is BF16 and holds(result, source):
        return (to_bits(x.convert(F32)) >> 16).convert(U16)
    return narrow(_saturate(x, result) if source.is_float and result.is_integer else x, result)


def bitcast(value: Value, result: ElementType) -> Value:
    type = register_type(result)
    return value.convert(type) if BOOL in (type, value.type.scalar) else value.bitcast(type)


def _reduce_bits(bits: Value, source: FloatFormat, exponent_bits: int, mantissa_bits: int) -> Value:
    magnitude = original = bits & (source.sign_bit - 1)
    dropped = source.mantissa_bits - mantissa_bits
    if dropped > 0:
        magnitude = round_off(magnitude, dropped) & -(1 << dropped)
    if exponent_bits < source.exponent_bits:
        bias = (1 << exponent_bits - 1) - 1
        smallest, too_large = (source.bias + power << source.mantissa_bits for power in (1 - bias, bias + 1))
        magnitude = select(magnitude < smallest, 0, select(magnitude < too_large, magnitude, source.infinity))
    return select(original > source.infinity, bits, magnitude | (bits & source.sign_bit))


def _round_small_float(code: Value, type: ElementType, mantissa_bits: int) -> Value:
    """A float of up to 8 bits, rounded, as f32. Rounding its code keeps subnormals on the type's own grid."""
    format = NARROW_FLOATS[type]
    x = widen(code, type)
    dropped = format.mantissa_bits - mantissa_bits
    if dropped <= 0:
        return x
    magnitude = round_off(code & (format.sign_bit - 1), dropped) & -(1 << dropped)
    rounded = select(magnitude < format.sign_bit, widen(magnitude, type), math.inf)
    return select(x.ne(x), x, copy_sign(rounded, x))


def reduce_precision(value: Value, type: ElementType, exponent_bits: int, mantissa_bits: int) -> Value:
    """Rounds the mantissa; with fewer exponent bits, also overflows and flushes what would be subnormal."""
    if type.bits == 16:
        return _reduce_bits(value, NARROW_FLOATS[type], exponent_bits, mantissa_bits)
    x = _round_small_float(value, type, mantissa_bits) if type in NARROW_FLOATS else value
    fields = layout(x)
    source = FloatFormat(x.type.bits - 1 - fields.mantissa_bits, fields.mantissa_bits, fields.bias)
    if type in NARROW_FLOATS:
        mantissa_bits = source.mantissa_bits
        if exponent_bits >= NARROW_FLOATS[type].exponent_bits:
            exponent_bits = source.exponent_bits
    bits = _reduce_bits(to_bits(x), source, exponent_bits, mantissa_bits)
    return narrow(bits.bitcast(x.type), type)
