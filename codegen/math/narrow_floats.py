"""Floats of 16 bits and fewer, which kernels hold as unsigned integers and compute on as f32."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from codegen.ir import F32, F64, I32, U8, U16, U32, Type, Value
from codegen.math.primitives import from_bits, has_instruction, select, to_bits
from codegen.math.ranges import is_small_integer

_MANTISSA_BITS = 23
_BIAS = 127
_INFINITY = 0x7F800000
_QUIET_NAN = 0x7FC00000
_UPPER_HALF = 0xFFFF0000
_BFLOAT_INTEGERS = 1 << 8
_HALF_INTEGERS = 1 << 11
"""These formats hold every integer up to such a magnitude."""


class Specials(enum.Enum):
    """Which codes of a format are not numbers."""

    IEEE = enum.auto()
    """The highest exponent holds infinity and NaN."""
    HIGHEST_IS_NAN = enum.auto()
    """There is no infinity, and overflow gives NaN."""
    NEGATIVE_ZERO_IS_NAN = enum.auto()
    """There is no infinity, and overflow gives NaN."""
    NONE = enum.auto()
    """Overflow saturates, and NaN becomes a zero."""


@dataclass(frozen=True)
class FloatFormat:
    """The layout of a narrow float's bits, which are called its code."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE

    @property
    def magnitude_bits(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        return 1 << self.magnitude_bits

    @property
    def infinity(self) -> int:
        """The lowest code with the highest exponent."""
        return self.sign_bit - (1 << self.mantissa_bits)

    @property
    def storage_type(self) -> Type:
        return U16 if self.magnitude_bits > 8 else U8

    @property
    def has_signed_zero(self) -> bool:
        """Whether every code has a twin that differs only in the sign bit."""
        return self is not POWERS_OF_TWO and self.specials is not Specials.NEGATIVE_ZERO_IS_NAN


HALF = FloatFormat(5, 10, 15)
BFLOAT = FloatFormat(8, 7, 127)
POWERS_OF_TWO = FloatFormat(8, 0, 127, Specials.HIGHEST_IS_NAN)
"""E8M0, which has no sign, no zero and no subnormals."""


def round_off(bits: Value, count: int) -> Value:
    """Adds what rounds the integer to nearest, ties to even, when its lowest `count` bits are dropped."""
    return bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)


# bfloat16 is the upper half of an f32. A value that is narrowed and widened again never leaves 32 bits.


def _has_constant(value: Value, op: str, number: int) -> bool:
    return value.op == op and value.operands[1].op == "constant" and value.operands[1].attribute == number


def _decode_bfloat(code: Value) -> Value:
    if code.op == "convert":
        (wide,) = code.operands
        if wide.type.scalar is U32 and _has_constant(wide, "shift_right", 16):
            bits = wide.operands[0]
            return from_bits(bits if _has_no_lower_half(bits) else bits & _UPPER_HALF)
    return from_bits(code.convert(U32) << 16)


def bfloat_in(words: Value, half: int) -> Value:
    """The f32 of the bfloat in the lower half of each word, or with a `half` of 1 in the upper."""
    return from_bits(words & _UPPER_HALF if half else words << 16)


def _is_bfloat(x: Value) -> bool:
    """Whether the lower half of the f32 is plainly zero."""
    if x.op == "splat":
        return _is_bfloat(x.operands[0])
    return _has_no_lower_half(x.operands[0]) if x.op == "bitcast" else is_small_integer(x, _BFLOAT_INTEGERS)


def _has_no_lower_half(bits: Value) -> bool:
    if bits.op == "bitcast":
        return _is_bfloat(bits.operands[0])
    if bits.op == "constant":
        return bits.attribute & 0xFFFF == 0
    is_rounded = bits.op == "round_to_bfloat"
    return is_rounded or _has_constant(bits, "shift_left", 16) or _has_constant(bits, "and", _UPPER_HALF)


def encode_bfloat_result(x: Value) -> Value:
    """The code of a sum, product or quotient of bfloats, on x86-64 or AArch64.

    These processors make a NaN from an operand's payload or from none, so rounding cannot carry out of it.
    """
    return (round_off(to_bits(x), 16) >> 16).convert(U16)


def encode_bfloat_factor(x: Value) -> Value:
    """The code of a nearest bfloat, in fewer instructions: ties go away from zero, and subnormals towards it.

    It adds half a unit of the last place. A float addition does that to a NaN without harm.
    """
    leading_bit = from_bits(to_bits(x) & (1 << 31 | _INFINITY))
    return (to_bits(x.builder.multiply_add(leading_bit, 2.0**-8, x)) >> 16).convert(U16)


def _encode_bfloat(x: Value) -> Value:
    if x.builder.target.has_bfloat_rounding and not _is_bfloat(x):
        return (x.builder.pure("round_to_bfloat", U32, (x,)) >> 16).convert(U16)
    bits = to_bits(x)
    has_plain_nan = x.builder.target.architecture in ("x86_64", "aarch64", "arm64")
    of_bfloats = has_plain_nan and all(map(_is_bfloat, x.operands))
    if of_bfloats and x.op in ("add", "subtract", "multiply", "divide"):
        return encode_bfloat_result(x)
    if not (_is_bfloat(x) or (of_bfloats and x.op in ("minimum", "maximum"))):
        bits = select(x.ne(x), bits | _QUIET_NAN, round_off(bits, 16))
    return (bits >> 16).convert(U16)


def _before_rounding(x: Value) -> Value | None:
    """The multiplication that x is the nearest bfloat to, if it is such a one."""
    if x.op != "bitcast" or not _has_constant(x.operands[0], "and", _UPPER_HALF):
        return None
    source = x.operands[0]
    while not source.type.is_float and source.operands:
        source = source.operands[0]
    is_product = source.op == "multiply" and source.type is x.type
    # Equal values are shared, so rounding it again finds x.
    return source if is_product and _decode_bfloat(_encode_bfloat(source)) is x else None


def as_factor(x: Value) -> Value:
    """The same number but for the sign of a zero, in half the instructions if it is a scaled weight.

    A small integer times a bfloat has 16 bits at most. Added to itself 16 places down, it is rounded there
    to just the bits that a bfloat keeps, subnormal or not. The subtraction leaves that rounded part.
    """
    product = _before_rounding(x)
    if product is None or not has_instruction("fma", x):
        return x
    for weight, scale in (product.operands, product.operands[::-1]):
        if is_small_integer(weight, _BFLOAT_INTEGERS) and _is_bfloat(scale):
            finite_scale = select(abs(scale) < math.inf, -scale, 0)
            return x.builder.multiply_add(weight, finite_scale, weight * (scale * (1 + 2.0**-16))) * 2.0**16
    return x


# Other formats


def _decode_power_of_two(code: Value) -> Value:
    bits = code.builder.maximum(code << _MANTISSA_BITS, 1 << _MANTISSA_BITS - 1)
    return from_bits(select(code.eq(0xFF), _QUIET_NAN, bits))


def _encode_power_of_two(x: Value) -> Value:
    code = select(x < 1.5 * 2.0**-_BIAS, 0, (to_bits(x) + (1 << _MANTISSA_BITS - 1)) >> _MANTISSA_BITS)
    return select(x > 0, code, 0xFF)


def _decode_signed(code: Value, format: FloatFormat) -> Value:
    magnitude = code & (format.sign_bit - 1)
    aligned = magnitude << _MANTISSA_BITS - format.mantissa_bits
    normal = aligned + (_BIAS - format.bias << _MANTISSA_BITS)
    subnormal = magnitude.convert(I32).convert(F32) * 2.0 ** (1 - format.bias - format.mantissa_bits)
    bits = select(magnitude < 1 << format.mantissa_bits, to_bits(subnormal), normal)
    if format.specials is Specials.IEEE:
        bits = select(magnitude >= format.infinity, aligned | _INFINITY, bits)
    elif format.specials is Specials.HIGHEST_IS_NAN:
        bits = select(magnitude.eq(format.sign_bit - 1), _QUIET_NAN, bits)
    elif format.specials is Specials.NEGATIVE_ZERO_IS_NAN:
        bits = select(code.eq(format.sign_bit), _QUIET_NAN, bits)
    return from_bits(bits | ((code & format.sign_bit) << 31 - format.magnitude_bits))


def _encode_signed(x: Value, format: FloatFormat) -> Value:
    builder = x.builder
    magnitude = abs(x)
    dropped = _MANTISSA_BITS - format.mantissa_bits
    rounded = round_off(to_bits(magnitude), dropped) >> dropped
    normal = rounded - (_BIAS - format.bias << format.mantissa_bits)
    # The last bit of this float is worth one subnormal step, so adding it rounds to such steps.
    rounder = builder.constant(2.0 ** (1 - format.bias + dropped), x.type)
    subnormal = to_bits(magnitude + rounder) - to_bits(rounder)
    code = select(magnitude < 2.0 ** (1 - format.bias), subnormal, normal)
    sign = (to_bits(x) >> 31 - format.magnitude_bits) & format.sign_bit
    if format.specials is Specials.IEEE:
        quiet_nan = format.infinity | 1 << format.mantissa_bits - 1
        return select(x.ne(x), quiet_nan, builder.minimum(code, format.infinity)) | sign
    if format.specials is Specials.NEGATIVE_ZERO_IS_NAN:
        return select(code >= format.sign_bit, format.sign_bit, select(code.eq(0), code, code | sign))
    code = builder.minimum(code, format.sign_bit - 1) | sign
    return select(x.ne(x), sign ^ format.sign_bit, code) if format.specials is Specials.NONE else code


def decode(code: Value, format: FloatFormat) -> Value:
    """The f32 that a code stands for. Bits above the format's are ignored."""
    if format is BFLOAT:
        return _decode_bfloat(code)
    if format is HALF and code.builder.target.has_half_conversion:
        is_exact = code.op == "float_to_half" and is_small_integer(code.operands[0], _HALF_INTEGERS)
        return code.operands[0] if is_exact else code.builder.half_to_float(code)
    code = code.convert(U32)
    return _decode_power_of_two(code) if format is POWERS_OF_TWO else _decode_signed(code, format)


def encode(x: Value, format: FloatFormat) -> Value:
    """The code nearest to an f32, an f64 or an integer, rounded once."""
    if x.type.scalar is F64:
        x = _double_rounded_to_odd(x)
    elif x.type.is_integer and is_small_integer(x, 1 << _MANTISSA_BITS):
        x = x.convert(I32)  # More processors convert from this than from any other type.
    elif x.type.is_integer and format.exponent_bits == 8:
        # The other formats overflow before f32 runs out of bits.
        x = _integer_rounded_to_odd(x)
    x = x.convert(F32)
    if format is BFLOAT:
        return _encode_bfloat(x)
    if format is HALF and x.builder.target.has_half_conversion:
        return x.builder.float_to_half(x)
    code = _encode_power_of_two(x) if format is POWERS_OF_TWO else _encode_signed(x, format)
    return code.convert(format.storage_type)


# Rounding to odd sets the last bit kept if any dropped bit was set. A second, coarser rounding is then exact.


def _double_rounded_to_odd(x: Value) -> Value:
    nearest = x.convert(F32)
    back = nearest.convert(F64)
    toward_zero = to_bits(nearest) - (abs(back) > abs(x)).convert(U32)
    return from_bits(toward_zero | back.ne(x).convert(U32))


def _integer_rounded_to_odd(x: Value) -> Value:
    """An integer that f32 holds exactly, and that keeps at least 13 bits of x."""
    step = 11
    magnitude = abs(x).convert(x.type.with_kind("unsigned"))
    for stage in range(math.ceil((x.type.bits - _MANTISSA_BITS - 1) / step)):
        dropped = (1 << step * (stage + 1)) - 1
        is_long = magnitude >= 1 << _MANTISSA_BITS + 1 + step * stage
        x = select(is_long, (x | ((x & dropped) + dropped)) & ~dropped, x)
    return x
