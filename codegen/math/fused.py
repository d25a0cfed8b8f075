"""The multiply-add that rounds once, also where the target has no instruction for it."""

from __future__ import annotations

import math

from codegen.ir import Value
from codegen.math.primitives import (
    by_width,
    clamp,
    from_bits,
    has_instruction,
    layout,
    multiply_add,
    power_of_two,
    replace_rare,
    same_lanes,
    select,
    to_bits,
)


def _two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded sum and its error, for operands in any order (Knuth)."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def _halves(x: Value) -> tuple[Value, Value]:
    """Two floats that sum to x, and are so short that the product of any two such is exact (Veltkamp)."""
    spread = x * (by_width(x, 2**12, 2**27) + 1)
    high = spread - (spread - x)
    return high, x - high


def _sum_rounded_to_odd(x: Value, y: Value) -> Value:
    """x + y, with its last bit set if it is inexact, so that a later, coarser rounding is the only one."""
    total, error = _two_sum(x, y)
    bits = to_bits(total)
    truncated = select((error < 0) ^ (total < 0), bits - 1, bits)
    return select(abs(error) > 0, from_bits(truncated | 1), total)


def _two_terms(a: Value, b: Value, c: Value) -> tuple[Value, Value]:
    """Two floats whose sum rounds as `a * b + c` does, far from overflow and underflow (Boldo, Melquiond)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    high, low = _two_sum(c, product)
    return high, _sum_rounded_to_odd(low, product_error)


def _scale(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, in two steps so that each factor is normal. For `x` near 1 only the last rounds."""
    bias = layout(x).bias
    exponent = clamp(exponent, 2 - 2 * bias, 2 * bias)
    first = exponent >> 1
    return x * power_of_two(first + bias) * power_of_two(exponent - first + bias)


def _normalize(x: Value) -> tuple[Value, Value]:
    """A mantissa of magnitude in [1, 2) and an integer exponent, for a finite number other than zero."""
    fields = layout(x)
    width = fields.mantissa_bits
    is_subnormal = abs(x) < fields.smallest_normal
    bits = to_bits(abs(select(is_subnormal, x * 2.0**width, x)))
    exponent = (bits >> width).convert(bits.type.with_kind("signed")) - fields.bias
    exponent = select(is_subnormal, exponent - width, exponent)
    return _scale(x, -exponent), exponent


def _any_magnitudes(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` for any operands, which are scaled so that the product is near 1."""
    fields = layout(a)
    (x, x_exponent), (y, y_exponent), (z, z_exponent) = map(_normalize, (a, b, c))
    exponent = x_exponent + y_exponent
    gap = z_exponent - exponent
    # Of two terms this many binary places apart, the smaller matters only through its sign.
    widest_gap = 2 * fields.mantissa_bits + 16
    addend = _scale(z, clamp(gap, -widest_gap, widest_gap))
    total, error = _two_sum(*_two_terms(x, y, addend))
    # A subnormal result rounds again. If that meets a tie, the first rounding's error breaks it.
    result = _scale(total, exponent)
    lost = total - _scale(result, -exponent)
    other = _scale(total + lost, exponent)
    is_tie = lost.ne(0) & _scale(other, -exponent).eq(total + lost)
    is_tie &= abs(result) < 2 * fields.smallest_normal
    result = select(is_tie & error.ne(0) & ~((error < 0) ^ (lost < 0)), other, result)
    has_ordinary_product = (abs(a) < math.inf) & (abs(b) < math.inf) & a.ne(0) & b.ne(0)
    is_only_c = ~(abs(c) < math.inf) | ((gap > widest_gap) & c.ne(0))
    return select(has_ordinary_product, select(is_only_c, c, result), a * b + c)


def _emulated_fma(a: Value, b: Value, c: Value) -> Value:
    limit = 2.0 ** by_width(a, 36, 450)
    is_moderate = abs(c) < limit * limit
    for factor in (a, b):
        is_moderate &= (abs(factor) < limit) & (abs(factor) > 1 / limit)
    high, low = _two_terms(a, b, c)
    return replace_rare(high + low, ~is_moderate, _any_magnitudes, a, b, c)


def fma(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once. It needs no wider type, which a device may lack."""
    if has_instruction("fma", a):
        return multiply_add(a, b, c)
    return a.builder.call_outlined(_emulated_fma, *same_lanes(a, b, c))


def narrow_fma(a: Value, b: Value, c: Value) -> Value:
    """For narrow floats held in f32: an f32 that rounds to their type as the exact `a * b + c` does."""
    product = a * b
    # Only a type with f32's range has inexact products. One that overflows leaves an exact or infinite
    # result, and one that underflows is too small to decide a tie.
    is_in_range = (abs(product) < math.inf) & product.ne(0)
    return select(is_in_range, _sum_rounded_to_odd(product, c), fma(a, b, c))
