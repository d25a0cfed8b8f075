"""Powers and roots."""

from __future__ import annotations

import math
from fractions import Fraction

from codegen.ir import Value
from codegen.math import coefficients, simple_powers
from codegen.math.exponential import LN2_PIECES, LOG2_E, clamp_exponent
from codegen.math.primitives import (
    by_width,
    copy_sign,
    exact_product,
    exact_sum,
    from_bits,
    has_sign_bit,
    high_and_low,
    horner,
    layout,
    multiply_add,
    nearest_multiple,
    polynomial,
    power_of_two,
    product_residual,
    replace_rare,
    same_lanes,
    scale,
    scale_offset,
    select,
    split_exponent,
    to_bits,
)
from codegen.math.rounding import round_nearest_even

_SUBNORMAL_SHIFT = 32
"""Half the exponent of the power of two that makes every subnormal normal."""


def _extended_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two floats, with about ten bits more than one holds."""
    mantissa, exponent = split_exponent(x)
    if x.type.bits == 64:
        # The exponents of f64 magnify errors eight times as much, so s must be as small as it can be.
        is_high = mantissa > math.sqrt(2)
        mantissa = select(is_high, mantissa * 0.5, mantissa)
        exponent = select(is_high, exponent + 1, exponent)
    # log(m) = 2/3 s (3 + s^2 + s^4 P(s^2)), where s = f / (2 + f) and f = m - 1.
    f = mantissa - 1
    inverse = 1 / (mantissa + 1)
    s = f * inverse
    excess = product_residual(s, f, multiply_add(s, -2, f)) * inverse
    square, square_low = exact_product(s, s)
    series, series_low = exact_sum(3, square)
    tail = polynomial(square, coefficients.ATANH_TAIL[x.type.bits])
    series_low = multiply_add(square * square, tail, series_low + square_low)
    product, product_low = exact_product(s, series)
    slope = horner(square, (3, 3, 3))
    product_low = multiply_add(s, series_low, multiply_add(-excess, slope, product_low))

    ratio, ratio_low = high_and_low(Fraction(2, 3), x.type)
    near_one, low = exact_product(product, ratio)
    low = multiply_add(product_low, ratio, multiply_add(product, ratio_low, low))
    ln2, ln2_low = LN2_PIECES[x.type.bits]
    high, sum_low = exact_sum(exponent * ln2, near_one)
    return exact_sum(high, multiply_add(exponent, ln2_low, low + sum_low))


def _extended_exp(high: Value, low: Value) -> Value:
    """exp(high + low), so near to correctly rounded that a representable power comes out exact."""
    ln2, ln2_low = LN2_PIECES[high.type.bits]
    n, bits = nearest_multiple(high, LOG2_E, scale_offset(high))
    r_high, r_low = multiply_add(n, -ln2, high), multiply_add(n, -ln2_low, low)
    r = r_high + r_low
    leading, leading_low = exact_sum(1, r_high)
    tail = multiply_add(r * r, polynomial(r, coefficients.EXP[high.type.bits]), r_low + leading_low)
    return scale(leading + tail, n, bits)


def _special_power(x: Value, y: Value, logarithm: Value, usual: Value) -> Value:
    """The cases of C's pow: `logarithm` is y log|x|, and `usual` is |x|^y if that is not far out of range."""
    base = abs(x)
    overflows = (base > 1) ^ (y < 0)
    extreme = select(overflows, x.builder.constant(math.inf, x.type), 0)
    magnitude = select(clamp_exponent(logarithm).eq(logarithm), usual, extreme)
    magnitude = select(base.eq(1), 1, magnitude)
    is_integer = round_nearest_even(y).eq(y)
    is_odd = is_integer & round_nearest_even(y * 0.5).ne(y * 0.5)
    result = select(is_odd & has_sign_bit(x), -magnitude, magnitude)
    is_invalid = x.ne(x) | y.ne(y) | ((x < 0) & (x > -math.inf) & ~is_integer)
    return select(x.eq(1) | y.eq(0), 1, select(is_invalid, math.nan, result))


def _general_power(x: Value, y: Value) -> Value:
    log_high, log_low = _extended_log(abs(x))
    log_high, y, x = same_lanes(log_high, y, x)
    high, low = exact_product(y, log_high)
    usual = _extended_exp(high, multiply_add(y, log_low, low))
    is_rare = ~(abs(high) < by_width(x, 89, 710)) | (x < 0)
    return replace_rare(usual, is_rare, _special_power, x, y, high, usual)


def _simple_power_or(x: Value, y: Value, general: Value) -> Value:
    result = x.builder.variable(general)
    for exponent, formula in simple_powers.formulas(sqrt).items():
        with x.builder.if_(x.builder.any(y.eq(exponent))):
            simple, is_right = formula(x)
            result.set(select(y.eq(exponent) & is_right, simple, result.value))
    return result.value


def power(x: Value, y: Value) -> Value:
    """A simple exponent gives the same bits whether it is a constant or not."""
    target = x.builder.target
    formulas = (
        {} if target.saves_code or not target.offers("sqrt", x.type.bits) else simple_powers.formulas(sqrt)
    )
    if y.op == "constant" and y.attribute in formulas:
        simple, is_right = formulas[y.attribute](x)
        return simple if is_right.op == "constant" else replace_rare(simple, ~is_right, _general_power, x, y)
    general = _general_power(x, y)
    if y.op == "constant" or not formulas:
        return general
    may_be_simple = (abs(y) <= max(formulas)) & round_nearest_even(y * 2).eq(y * 2)
    return replace_rare(general, may_be_simple, _simple_power_or, x, y, general, is_cold=False)


def _digit_by_digit(x: Value) -> Value:
    """A scalar's square root, from one bit more than the mantissa has. None lies halfway between floats."""
    builder = x.builder
    fields = layout(x)
    width = fields.mantissa_bits
    is_subnormal = x < fields.smallest_normal
    bits = to_bits(select(is_subnormal, x * 4.0**_SUBNORMAL_SHIFT, x))
    twice_biased = (bits >> width) + fields.bias
    mantissa = (bits & ((1 << width) - 1)) | (1 << width)
    rest = builder.variable(select((twice_biased & 1).ne(0), mantissa << 2, mantissa << 1))
    root = builder.variable(0, bits.type)
    digit = builder.variable(2 << width, bits.type)
    with builder.loop(0, width + 2):
        step = (root.value << 1) + digit.value
        fits = step <= rest.value
        rest.set(select(fits, rest.value - step, rest.value) << 1)
        root.set(select(fits, root.value + digit.value, root.value))
        digit.set(digit.value >> 1)
    result = from_bits(((root.value + 1) >> 1) + (((twice_biased >> 1) - 1) << width))
    result = select(is_subnormal, result * 2.0**-_SUBNORMAL_SHIFT, result)
    return select((x > 0) & (x < math.inf), result, select(x < 0, math.nan, x))


def sqrt(x: Value) -> Value:
    """The correctly rounded root, in integers where the target has no instruction for it."""
    builder = x.builder
    if builder.target.offers("sqrt", x.type.bits):
        return builder.unary("sqrt", x)
    lanes = [builder.extract(x, lane) for lane in range(x.type.lanes)]
    return builder.pack([builder.call_outlined(_digit_by_digit, lane) for lane in lanes])


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def cbrt(x: Value) -> Value:
    mantissa, exponent = split_exponent(abs(x))
    # |x| = reduced * 8^n, where reduced = mantissa * 2^rest and the rest is -1, 0 or 1.
    n, bits = nearest_multiple(exponent, 1 / 3, layout(x).bias)
    rest = multiply_add(n, -3, exponent)
    reduced = mantissa * _small_power(2, rest)
    inverse = polynomial(mantissa, coefficients.INVERSE_CBRT[x.type.bits]) * _small_power(2 ** (-1 / 3), rest)
    if x.type.bits == 64:
        inverse = inverse * multiply_add(inverse * inverse * inverse, reduced * (-1 / 3), 4 / 3)
    inverse_square = inverse * inverse
    root = reduced * inverse_square
    root = multiply_add(multiply_add(root * root, -root, reduced), inverse_square * (1 / 3), root)
    return select(abs(exponent) < math.inf, copy_sign(root * power_of_two(bits), x), x)


def _small_power(base: float, exponent: Value) -> Value:
    """base^exponent for -1, 0 and 1: the parabola through the three."""
    return horner(exponent, (1, (base - 1 / base) / 2, (base + 1 / base) / 2 - 1))
