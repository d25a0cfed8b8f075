"""exp and the functions that saturate: expm1, logistic, tanh and erf."""

from __future__ import annotations

from codegen.ir import Value
from codegen.math import coefficients
from codegen.math.primitives import (
    LN2,
    at_most,
    by_width,
    clamp,
    copy_sign,
    exact_sum,
    horner,
    layout,
    multiply_add,
    nearest_multiple,
    piecewise,
    polynomial,
    power_of_two,
    scale,
    scale_offset,
    select,
    split_constant,
)

LOG2_E = float(1 / LN2)

LN2_PIECES = {32: split_constant(LN2, 16, 53), 64: split_constant(LN2, 42, 53)}
"""ln(2) in two parts, the first so short that its product with any exponent is exact."""


def _reduce(x: Value, offset: int) -> tuple[Value, Value, Value]:
    """r, n and the bits of n + offset, such that x = r + n ln(2) and |r| <= ln(2) / 2."""
    high, low = LN2_PIECES[x.type.bits]
    n, bits = nearest_multiple(x, LOG2_E, offset)
    return multiply_add(n, -low, multiply_add(n, -high, x)), n, bits


def clamp_exponent(x: Value) -> Value:
    """Limits an argument of exp to what `scale` takes."""
    return clamp(x, by_width(x, -170, -1400), by_width(x, 89, 710))


def exp(x: Value) -> Value:
    r, n, bits = _reduce(clamp_exponent(x), scale_offset(x))
    quotient = polynomial(r, (1, *coefficients.EXP[x.type.bits]))
    return scale(multiply_add(quotient, r, 1), n, bits)


def expm1(x: Value) -> Value:
    high, low = LN2_PIECES[x.type.bits]
    clamped = clamp(x, -40, by_width(x, 89, 710))
    n, bits = nearest_multiple(clamped, LOG2_E, layout(x).bias - 1)
    r_high, r_low = multiply_add(n, -high, clamped), n * -low
    r = r_high + r_low
    tail = multiply_add(r * r, polynomial(r, coefficients.EXPM1[x.type.bits]), r_low)
    # Half of the result comes first, because 2^n may overflow where the result does not.
    half_scale = power_of_two(bits)
    half = multiply_add(half_scale, tail, multiply_add(half_scale, r_high, half_scale - 0.5))
    return select(abs(x) < 2.0**-60, x, half + half)


def logistic(x: Value) -> Value:
    """2^n / (2^n + exp(-r)), with all terms times `unit` so that 2^n is never subnormal."""
    shift = 100
    unit = 2.0**shift
    r, _, bits = _reduce(clamp(x, by_width(x, -110, -760), by_width(x, 18, 38)), layout(x).bias + shift)
    numerator = power_of_two(bits)
    series = (1, *coefficients.EXP[x.type.bits])
    quotient = polynomial(r, [term * -unit * (-1) ** power for power, term in enumerate(series)])
    high, low = exact_sum(unit, numerator)
    return numerator / (high + multiply_add(quotient, r, low))


def _double_tanh(x: Value) -> Value:
    """tanh in f64. Both ranges share one series, for r coth(r) = 1 + r^2 R, and one division.

    Near zero, tanh(r) = r - r^3 R / (1 + r^2 R). Elsewhere tanh(x) = 1 - 2e / (1 + e), where
    e = exp(-2x) = 2^n v / (v + 2r) and v = r coth(r) - r.
    """
    magnitude = at_most(abs(x), 20)
    is_small = magnitude < 0.8
    n, bits = nearest_multiple(select(is_small, 0, magnitude), -2 * LOG2_E, layout(x).bias)
    r = multiply_add(n, float(LN2 / 2), magnitude)
    power = power_of_two(bits)
    square = r * r
    series = polynomial(square, coefficients.COTH_F64)
    v = multiply_add(multiply_add(r, series, -1), r, 1)
    numerator = select(is_small, square * r * series, power * v)
    denominator = multiply_add(multiply_add(power, 0.5, 0.5), v, r)
    return copy_sign(select(is_small, magnitude, 1) - numerator / denominator, x)


def tanh(x: Value) -> Value:
    if x.type.bits == 64:
        return _double_tanh(x)
    magnitude = abs(x)

    def near_zero() -> Value:
        square = x * x
        return multiply_add(square * magnitude, polynomial(square, coefficients.TANH_F32), magnitude)

    def from_exp() -> Value:
        # 1 - 2 / (exp(2x) + 1) damps the error of exp more as n grows, so one piece of ln(2) is enough.
        clamped = at_most(magnitude, 20)
        n, bits = nearest_multiple(clamped, 2 * LOG2_E, layout(x).bias - 1)
        r = multiply_add(n, float(-LN2 / 2), clamped)
        series = coefficients.TANH_EXP_F32
        reduced = multiply_add(polynomial(r, series[1:]), r, series[0])
        return 1 - 1 / multiply_add(reduced, power_of_two(bits), 0.5)

    return copy_sign(piecewise(x, 0.7, near_zero, from_exp), x)


def erf(x: Value) -> Value:
    def near_zero() -> Value:
        return multiply_add(x, horner(x * x, coefficients.ERF[x.type.bits]), x)

    def from_complement() -> Value:
        root = horner(at_most(abs(x), by_width(x, 4, 6)) - 1, coefficients.ERFC_ROOT[x.type.bits])
        square = root * root
        return copy_sign(multiply_add(-square, square, 1), x)

    return piecewise(x, 1, near_zero, from_complement)


# Logarithms
