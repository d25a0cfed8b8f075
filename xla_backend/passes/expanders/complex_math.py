"""Elementwise functions of complex numbers, as formulas on their real and imaginary parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from transfer.element_type import F64
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, constant, copysign, is_infinite, is_nan, maximum, sqrt, where

Parts = tuple[Array, Array]
"""A complex array's real and imaginary parts."""


def select(condition: Array, on_true: Parts, on_false: tuple[Array | float, Array | float]) -> Parts:
    return where(condition, on_true[0], on_false[0]), where(condition, on_true[1], on_false[1])


def _is_zero(z: Parts) -> Array:
    return (z[0] == 0) & (z[1] == 0)


def _is_infinite(z: Parts) -> Array:
    return is_infinite(z[0]) | is_infinite(z[1])


def _is_finite(z: Parts) -> Array:
    return apply("is_finite", z[0]) & apply("is_finite", z[1])


# Magnitudes


class _Scale(NamedTuple):
    """An even power of two that brings a number to where its square is neither huge nor tiny.

    Exponents count in units of a 32nd of the type's largest: 4 for f32 and 32 for f64.
    """

    is_large: Array
    is_small: Array
    like: Array

    @staticmethod
    def of(*values: Array) -> _Scale:
        largest = functools.reduce(maximum, map(abs, values))
        unit = np.finfo(largest.type.dtype).maxexp // 32
        return _Scale(largest > 2.0 ** (15 * unit), largest < 2.0 ** (-10 * unit), largest)

    def map(self, function: Callable[[float], float]) -> Array:
        """A function of the factor, computed at compile time."""
        unit = np.finfo(self.like.type.dtype).maxexp // 32
        small = where(self.is_small, function(2.0 ** (23 * unit)), constant(function(1.0), self.like.type))
        return where(self.is_large, function(2.0 ** (-18 * unit)), small)

    @property
    def factor(self) -> Array:
        return self.map(float)


def _scaled_magnitude(z: Parts) -> tuple[Array, _Scale]:
    """|z| times a scale's factor, and that scale."""
    scale = _Scale.of(*z)
    factor = scale.factor
    x, y = z[0] * factor, z[1] * factor
    return where(_is_infinite(z), np.inf, sqrt(x * x + y * y)), scale


def magnitude(z: Parts) -> Array:
    scaled, scale = _scaled_magnitude(z)
    return scaled * scale.map(lambda factor: 1 / factor)


def _sign(z: Parts) -> Parts:
    scaled, scale = _scaled_magnitude(z)
    factor = scale.factor
    return select(scaled == 0, z, (z[0] * factor / scaled, z[1] * factor / scaled))


# Arithmetic


def multiply(z: Parts, w: Parts) -> Parts:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _headroom(z: Parts) -> Array:
    """A power of two after which the sum of the parts cannot overflow, and is not subnormal."""
    limits = np.finfo(z[0].type.dtype)
    largest = maximum(abs(z[0]), abs(z[1]))
    is_tiny = largest < float(limits.tiny / limits.eps)
    raised = where(is_tiny, float(limits.eps) ** -2, constant(1, largest.type))
    return where(largest > float(limits.max / 2), 0.5, raised)


def _divide(z: Parts, w: Parts) -> Parts:
    """Smith's method, with C's rules for zeros and infinities where that gives only NaNs."""
    z_factor, w_factor = _headroom(z), _headroom(w)
    a, b, c, d = z[0] * z_factor, z[1] * z_factor, w[0] * w_factor, w[1] * w_factor
    # Multiplying both by -i makes the divisor's real part the larger.
    turned = abs(c) < abs(d)
    a, b = select(turned, (b, -a), (a, b))
    c, d = select(turned, (d, -c), (c, d))
    ratio = d / c
    denominator = c + d * ratio
    factor = w_factor / z_factor
    quotient = (a + b * ratio) / denominator * factor, (b - a * ratio) / denominator * factor

    def direction(value: Parts) -> Parts:
        x, y = (where(is_infinite(part), apply("sign", part), part * 0) for part in value)
        return x, y

    infinity = constant(np.inf, a.type)
    overflows, vanishes = _is_infinite(z) & _is_finite(w), _is_finite(z) & _is_infinite(w)
    c, d = select(vanishes, direction(w), w)
    product = multiply(select(overflows, direction(z), z), (c, -d))
    limit = where(overflows, infinity, where(vanishes, 0, constant(np.nan, a.type)))
    pole = copysign(infinity, w[0])
    special = select(_is_zero(w), (pole * z[0], pole * z[1]), (limit * product[0], limit * product[1]))
    return select(is_nan(quotient[0]) & is_nan(quotient[1]), special, quotient)


def compare(z: Parts, direction: str, w: Parts, total_order: bool = False) -> Array:
    """Compares in lexicographic order."""

    def parts_are(index: int, relation: str) -> Array:
        return Array(ops.compare(z[index].instruction, relation, w[index].instruction, total_order))

    if direction == "EQ":
        return parts_are(0, "EQ") & parts_are(1, "EQ")
    if direction == "NE":
        return parts_are(0, "NE") | parts_are(1, "NE")
    return where(parts_are(0, "EQ"), parts_are(1, direction), parts_are(0, direction))


def _extreme(direction: str, z: Parts, w: Parts) -> Parts:
    """The maximum or minimum. As in XLA, the second operand wins where a NaN leaves the two unordered."""
    return select(compare(z, direction, w), z, w)


# Roots


def _sqrt(z: Parts) -> Parts:
    x, y = z
    scaled, scale = _scaled_magnitude(z)
    larger = sqrt((abs(x) * scale.factor + scaled) * 0.5) * scale.map(lambda factor: factor**-0.5)
    smaller = where(larger == 0, 0, abs(y) / (larger * 2))
    real, imag = select(x < 0, (smaller, larger), (larger, smaller))
    real, imag = select(~is_infinite(y), (real, imag), (np.inf, np.inf))
    return real, copysign(imag, y)


def _rsqrt(z: Parts) -> Parts:
    scaled, scale = _scaled_magnitude(z)
    root_factor = scale.map(math.sqrt)
    inverse = root_factor / scaled
    real, imag = (part * inverse * root_factor for part in _sqrt(z))
    real, imag = select(~_is_infinite(z), (real, imag), (0, copysign(constant(0, real.type), z[1])))
    return where(scaled == 0, np.inf, real), -imag


def _cbrt(z: Parts) -> Parts:
    scaled, scale = _scaled_magnitude(z)
    radius = apply("cbrt", scaled) * scale.map(lambda factor: float(np.cbrt(1 / factor)))
    angle = apply("atan2", z[1], z[0]) / 3
    return radius * apply("cosine", angle), _times(radius, apply("sine", angle))


# Exponentials


def _times(growth: Array, factor: Array) -> Array:
    """The product with a positive growth that may have overflowed: a factor of zero stays zero."""
    return where(factor == 0, factor, growth * factor)


def _nears_overflow(x: Array) -> Array:
    return x > math.log(np.finfo(x.type.dtype).max) - 1


def _exp(z: Parts) -> Parts:
    x, y = z
    # Where exp(x) alone would overflow, it is applied in two halves.
    halved = _nears_overflow(x)
    first = apply("exponential", where(halved, x * 0.5, x))
    second = where(halved, first, 1)
    return first * apply("cosine", y) * second, where(y == 0, y, first * apply("sine", y) * second)


def _expm1(z: Parts) -> Parts:
    x, y = z
    real, imag = _exp(z)
    half_sine = apply("sine", y * 0.5)
    near_zero = apply("exponential_minus_one", x) * apply("cosine", y) - half_sine * half_sine * 2
    return where(abs(x) < 1, near_zero, real - 1), imag


def _logistic(z: Parts) -> Parts:
    negative = z[0] < 0
    decay = _exp(select(negative, z, (-z[0], -z[1])))
    return _divide(select(negative, decay, (1, 0)), (decay[0] + 1, decay[1]))


def _hyperbolic_products(x: Array, of_cosh: Array, of_sinh: Array) -> Parts:
    """cosh(x) and sinh(x), each times a factor, overflowing only if the product does."""
    halved = _nears_overflow(abs(x))
    less_one = apply("exponential_minus_one", abs(x) * where(halved, constant(0.5, x.type), 1))
    growth = less_one + 1
    cosh = where(halved, growth, growth + 1 / growth) * 0.5
    sinh = where(halved, growth, less_one + less_one / growth) * 0.5
    second = where(halved, growth, 1)
    of_sinh = of_sinh * copysign(constant(1, x.type), x)
    return _times(second, _times(cosh, of_cosh)), _times(second, _times(sinh, of_sinh))


def _sin(z: Parts) -> Parts:
    return _hyperbolic_products(z[1], apply("sine", z[0]), apply("cosine", z[0]))


def _cos(z: Parts) -> Parts:
    return _hyperbolic_products(z[1], apply("cosine", z[0]), -apply("sine", z[0]))


def _tanh(z: Parts) -> Parts:
    """Kahan's formula, from "Branch Cuts for Complex Elementary Functions"."""
    x, y = z
    one = constant(1, x.type)
    tangent = apply("tan", y)
    secant_squared = tangent * tangent + 1
    cosh, sinh = _hyperbolic_products(x, one, one)
    denominator = secant_squared * sinh * sinh + 1
    near = secant_squared * cosh * sinh / denominator, tangent / denominator
    decay = apply("exponential", -abs(x))
    far_imag = where(is_infinite(x) & is_nan(tangent), 0, tangent / secant_squared * 4 * decay * decay)
    saturated = (abs(x) > 22) & (is_infinite(x) | ~is_nan(tangent))
    real, imag = select(saturated, (copysign(one, x), far_imag), near)
    return real, where(y == 0, y, imag)


def _tan(z: Parts) -> Parts:
    real, imag = _tanh((-z[1], z[0]))
    return imag, -real


# Logarithms


def _exact_square(x: Array) -> list[Array]:
    """Terms whose sum is exactly x squared, by Veltkamp's splitting."""
    spread = x * (2.0 ** (np.finfo(x.type.dtype).nmant // 2 + 1) + 1)
    high = spread - (spread - x)
    low = x - high
    return [low * low, high * low * 2, high * high]


def _accurate_sum(terms: list[Array]) -> Array:
    """The sum as if in thrice the precision: two sweeps move each rounding error into the earlier term."""
    terms = list(terms)
    for _ in range(2):
        for index in range(1, len(terms)):
            a, b = terms[index - 1], terms[index]
            total = a + b
            b_share = total - a
            terms[index - 1], terms[index] = (a - (total - b_share)) + (b - b_share), total
    return functools.reduce(Array.__add__, terms)


def _log_with(z: Parts, square_less_one: list[Array]) -> Parts:
    """The logarithm. Near the unit circle its real part comes from terms that sum to |z|^2 - 1."""
    scaled, scale = _scaled_magnitude(z)
    is_near = (scaled > 0.5) & (scaled < 4) & ~(scale.is_large | scale.is_small)
    near = apply("log_plus_one", _accurate_sum(square_less_one)) * 0.5
    return where(is_near, near, apply("log", scaled) - scale.map(math.log)), apply("atan2", z[1], z[0])


def _log(z: Parts) -> Parts:
    return _log_with(z, [*_exact_square(z[0]), *_exact_square(z[1]), constant(-1, z[0].type)])


def _log1p(z: Parts) -> Parts:
    x, y = z
    return _log_with((x + 1, y), [*_exact_square(x), *_exact_square(y), x * 2])


def _power(z: Parts, w: Parts) -> Parts:
    log_radius, angle = _log(z)
    # A real exponent must not meet the infinite logarithm of zero or infinity.
    phase = w[0] * angle + where(w[1] == 0, w[1], w[1] * log_radius)
    result = _exp((w[0] * log_radius - w[1] * angle, phase))
    result = select(~(_is_zero(z) & (w[0] > 0)), result, (0, 0))
    return select(~(_is_zero(w) | ((z[0] == 1) & (z[1] == 0))), result, (1, 0))


def _atan2(y: Parts, x: Parts) -> Parts:
    """-i log((x + iy) / sqrt(x^2 + y^2))."""
    factor = _Scale.of(*x, *y).factor
    x, y = (x[0] * factor, x[1] * factor), (y[0] * factor, y[1] * factor)
    x_squared, y_squared = multiply(x, x), multiply(y, y)
    radius = _sqrt((x_squared[0] + y_squared[0], x_squared[1] + y_squared[1]))
    real, imag = _log(_divide((x[0] - y[1], x[1] + y[0]), radius))
    return imag, -real


def _in_double(function: Callable[..., Parts]) -> Callable[..., Parts]:
    """The function in double precision, for formulas whose errors in single add up to over a few ulps."""

    def widened(*operands: Parts) -> Parts:
        real, imag = function(*((x.astype(F64), y.astype(F64)) for x, y in operands))
        return real.astype(operands[0][0].type), imag.astype(operands[0][0].type)

    return widened


FUNCTIONS: dict[str, Callable[..., Parts | Array]] = {
    "abs": magnitude,
    "add": lambda z, w: (z[0] + w[0], z[1] + w[1]),
    "atan2": _in_double(_atan2),
    "cbrt": _in_double(_cbrt),
    "clamp": lambda low, z, high: _extreme("LE", _extreme("GE", z, low), high),
    "cosine": _cos,
    "divide": _divide,
    "exponential": _exp,
    "exponential_minus_one": _in_double(_expm1),
    "is_finite": _is_finite,
    "log": _log,
    "log_plus_one": _log1p,
    "logistic": _in_double(_logistic),
    "maximum": functools.partial(_extreme, "GE"),
    "minimum": functools.partial(_extreme, "LE"),
    "multiply": multiply,
    "negate": lambda z: (-z[0], -z[1]),
    "power": _in_double(_power),
    "rsqrt": _rsqrt,
    "sign": _sign,
    "sine": _sin,
    "sqrt": _sqrt,
    "subtract": lambda z, w: (z[0] - w[0], z[1] - w[1]),
    "tan": _in_double(_tan),
    "tanh": _in_double(_tanh),
}
"""The formula of each opcode, which takes its operands' parts."""
