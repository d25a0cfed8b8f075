"""Rounding to integers, and the exact remainder."""

from __future__ import annotations

import math

from codegen.ir import Value
from codegen.math.primitives import (
    by_width,
    copy_sign,
    has_instruction,
    layout,
    multiply_add,
    replace_rare,
    same_lanes,
    select,
    split_mantissa,
)


def round_nearest_even(x: Value) -> Value:
    if has_instruction("rounding", x):
        return x.builder.unary("round_even", x)
    all_integers = 2.0 ** layout(x).mantissa_bits
    return select(abs(x) < all_integers, copy_sign(abs(x) + all_integers - all_integers, x), x)


def floor(x: Value) -> Value:
    if has_instruction("rounding", x):
        return x.builder.unary("floor", x)
    nearest = round_nearest_even(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return x.builder.unary("ceil", x) if has_instruction("rounding", x) else -floor(-x)


def truncate(x: Value) -> Value:
    return x.builder.unary("truncate", x) if has_instruction("rounding", x) else copy_sign(floor(abs(x)), x)


def round_half_away(x: Value) -> Value:
    below_half = 0.5 - 2.0 ** -(layout(x).mantissa_bits + 2)
    return truncate(x + copy_sign(below_half, x))


def _largest_quotient(x: Value) -> float:
    """A power of two up to which `_short_remainder` is exact."""
    return 2.0 ** (by_width(x, 22, 51) if has_instruction("fma", x) else by_width(x, 11, 25))


def _has_subnormal_digits(x: Value) -> Value:
    """Whether the last digit of a positive x is worth less than the smallest normal number."""
    return x < 2.0 ** by_width(x, -103, -970)


def _short_remainder(dividend: Value, divisor: Value) -> Value:
    """The remainder of positive operands. The last step undoes a quotient that rounded up to an integer."""
    quotient = floor(dividend / divisor)
    if has_instruction("fma", dividend):
        rest = multiply_add(-quotient, divisor, dividend)
    else:
        high, low = split_mantissa(divisor)
        rest = dividend - quotient * high - quotient * low
    return select(dividend < divisor, dividend, select(rest < 0, rest + divisor, rest))


def _long_remainder(dividend: Value, divisor: Value) -> Value:
    """Long division: scales the divisor up to the dividend, then takes short remainders on the way down."""
    builder = dividend.builder
    radix = _largest_quotient(dividend)
    is_valid = (dividend < math.inf) & (divisor > 0)
    divisor = select(is_valid, divisor, 1)
    rest = builder.variable(select(is_valid, dividend, 0))
    scaled = builder.variable(divisor)
    with builder.forever():
        larger = scaled.value * radix
        fits = larger <= rest.value
        builder.break_if(~builder.any(fits))
        scaled.set(select(fits, larger, scaled.value))
    with builder.forever():
        # A device that flushes subnormals would lose a tiny negative rest, and with it the correction.
        lift = select(_has_subnormal_digits(scaled.value), 2.0**64, builder.constant(1, scaled.value.type))
        rest.set(_short_remainder(rest.value * lift, scaled.value * lift) / lift)
        is_scaled = scaled.value > divisor
        builder.break_if(~builder.any(is_scaled))
        scaled.set(select(is_scaled, scaled.value * (1 / radix), divisor))
    return select(is_valid, rest.value, math.nan)


def fmod(x: Value, y: Value) -> Value:
    """x - truncate(x / y) * y with no rounding."""
    dividend, divisor = same_lanes(abs(x), abs(y))
    is_long = ~(dividend / divisor < _largest_quotient(x)) | _has_subnormal_digits(divisor)
    rest = replace_rare(_short_remainder(dividend, divisor), is_long, _long_remainder, dividend, divisor)
    return copy_sign(rest, x)
