"""sin, cos, tan and atan2."""

from __future__ import annotations

from collections.abc import Callable

from codegen.ir import Value
from codegen.ir.nodes import Block
from codegen.math import coefficients
from codegen.math.large_angles import reduce_large_angle
from codegen.math.primitives import (
    HALF_PI,
    by_width,
    copy_sign,
    exact_product,
    exact_sum,
    from_bits,
    has_instruction,
    has_sign_bit,
    high_and_low,
    horner,
    layout,
    multiply_add,
    nearest_multiple,
    piecewise,
    polynomial,
    product_residual,
    replace_rare,
    replace_where,
    same_lanes,
    select,
    split_constant,
    to_bits,
)

_PIECES_WITH_FMA = {32: split_constant(HALF_PI, 24, 24, 53), 64: split_constant(HALF_PI, 53, 53, 53)}
_PIECES_WITHOUT_FMA = {
    32: split_constant(HALF_PI, 12, 11, 12, 12, 53),
    64: split_constant(HALF_PI, 26, 26, 26, 26, 53),
}
"""pi/2 in parts so short that their products with the number of quadrants are exact, but for the last."""

_FIRST_QUADRANT = 0.78
"""Below this, reduction leaves an angle as it is."""

_LARGEST_MIDDLE_ANGLE = 2.0**22
"""Beyond this, neighbours in f32 lie half a radian apart, so that few programs have such angles."""

OfReducedAngle = Callable[[Value, Value, Value], Value]
"""A function of the angle r + r_low + n pi/2, given r, r_low and the low bits of n."""


def _largest_short_angle(x: Value) -> float:
    return 2.0 ** (by_width(x, 17, 40) if has_instruction("fma", x) else by_width(x, 12, 26))


def _has_middle_angles(x: Value) -> bool:
    """Whether angles up to `_LARGEST_MIDDLE_ANGLE` have a reduction of their own."""
    return x.type.bits == 32 and has_instruction("fma", x)


def _reduce(x: Value, needs_low: bool, is_middle: bool = False) -> tuple[Value, Value, Value]:
    """Cody and Waite's reduction. It only ever subtracts +0 from a zero, which so keeps its sign."""
    n, quadrant = nearest_multiple(x, float(1 / HALF_PI))
    if is_middle:
        # The rounding of 2/pi may have moved n by one.
        high, low = high_and_low(1 / HALF_PI, x.type)
        shifted = from_bits(quadrant) + multiply_add(x, low, multiply_add(x, high, -n))
        n, quadrant = shifted - layout(x).rounder, to_bits(shifted)
    zero = x.builder.constant(0, x.type)
    if has_instruction("fma", x):
        first, second, third = _PIECES_WITH_FMA[x.type.bits]
        exact = multiply_add(n, -first, x)
        if not needs_low and not is_middle:
            return multiply_add(n, -third, multiply_add(n, -second, exact)), zero, quadrant
        product, error = exact_product(n, second)
        r = exact - product
        excess = ((r - exact) + product) + multiply_add(n, third, error)
    else:
        first, second, *middle, last = _PIECES_WITHOUT_FMA[x.type.bits]
        r = x - n * first - n * second
        excess = n * last
        for piece in middle:
            before, r = r, r - n * piece
            excess = excess + ((r - before) + n * piece)
    rounded = r - excess
    return rounded, ((r - rounded) - excess if needs_low else zero), quadrant


def _sin_series(r: Value) -> Value:
    square = r * r
    # Adding +0 to the cube makes the last product -0, which leaves either zero as it is.
    return multiply_add(multiply_add(square, r, 0), polynomial(square, coefficients.SIN[r.type.bits]), r)


def _cos_series(r: Value) -> Value:
    square = r * r
    return multiply_add(square, polynomial(square, coefficients.COS[r.type.bits]), 1)


def _reduced_sin(r: Value, _: Value, quadrant: Value) -> Value:
    magnitude = select((quadrant & 1).eq(0), _sin_series(r), _cos_series(r))
    return from_bits(to_bits(magnitude) ^ ((quadrant << r.type.bits - 2) & (1 << r.type.bits - 1)))


def _reduced_cos(r: Value, r_low: Value, quadrant: Value) -> Value:
    return _reduced_sin(r, r_low, quadrant + 1)


def _reduced_tan(r: Value, r_low: Value, quadrant: Value) -> Value:
    square = r * r
    series = coefficients.TAN[r.type.bits]
    quotient = multiply_add(polynomial(square, series[1:]), square, series[0])
    high, low = exact_sum(r, multiply_add(square * r, quotient, multiply_add(r_low, square, r_low)))
    # Odd quadrants take -1 / (high + low), by one step of Newton's method.
    inverse = -1 / high
    error = multiply_add(inverse, low, product_residual(inverse, high, -1))
    return select((quadrant & 1).eq(0), copy_sign(high, r), multiply_add(inverse, error, inverse))


def _reduce_long(x: Value, needs_low: bool) -> list[Value]:
    """The reduction of any angle above the `_largest_short_angle`."""
    if not _has_middle_angles(x):
        return list(reduce_large_angle(x))
    is_large = abs(x) > _LARGEST_MIDDLE_ANGLE
    return replace_where(_reduce(x, needs_low, is_middle=True), is_large, lambda: reduce_large_angle(x))


def _for_large_angles(function: OfReducedAngle) -> Callable[[Value], Value]:
    def large_angles(x: Value) -> Value:
        return function(*_reduce_long(x, needs_low=function is _reduced_tan))

    return large_angles


_LARGE_ANGLES: dict[OfReducedAngle, Callable[[Value], Value]] = {
    function: _for_large_angles(function) for function in (_reduced_sin, _reduced_cos, _reduced_tan)
}


def _reduce_up_to_middle(x: Value) -> list[Value]:
    """r and the quadrant, for short and middle angles. The sine and the cosine of one value share them."""
    builder = x.builder
    earlier = builder.module.shared.get((_reduce_up_to_middle, x))
    block: Block | None = builder.block
    while earlier and block and block is not earlier[0].block:
        block = block.parent
    if not earlier or not block:
        is_middle = abs(x) > _largest_short_angle(x)
        parts = replace_where(
            _reduce(x, False)[::2], is_middle, lambda: _reduce(x, False, is_middle=True)[::2]
        )
        builder.module.shared[_reduce_up_to_middle, x] = parts
    return builder.module.shared[_reduce_up_to_middle, x]


def _periodic(x: Value, function: OfReducedAngle) -> Value:
    """Whole vectors of sines and cosines take middle angles in line. The bits are the same either way."""
    target = x.builder.target
    fills_vectors = target.vector_bytes and x.type.lanes % target.lanes(4) == 0
    if fills_vectors and _has_middle_angles(x) and function is not _reduced_tan:
        r, quadrant = _reduce_up_to_middle(x)
        usual, largest = function(r, x.builder.constant(0, x.type), quadrant), _LARGEST_MIDDLE_ANGLE
    else:
        usual, largest = function(*_reduce(x, needs_low=function is _reduced_tan)), _largest_short_angle(x)
    return replace_rare(usual, abs(x) > largest, _LARGE_ANGLES[function], x)


def _with_shortcut(x: Value, series: Callable[[Value], Value], function: OfReducedAngle) -> Value:
    """`_periodic`, except that scalar code skips the reduction where it would change nothing."""
    if x.type.lanes > 1:
        return _periodic(x, function)
    return piecewise(x, _FIRST_QUADRANT, lambda: series(x), lambda: _periodic(x, function))


def sin(x: Value) -> Value:
    return _with_shortcut(x, _sin_series, _reduced_sin)


def cos(x: Value) -> Value:
    return _with_shortcut(x, _cos_series, _reduced_cos)


def tan(x: Value) -> Value:
    return _periodic(x, _reduced_tan)


def atan2(y: Value, x: Value) -> Value:
    y, x = same_lanes(y, x)
    height, width = abs(y), abs(x)
    is_steep = height > width
    is_left = has_sign_bit(x)
    smaller, larger = select(is_steep, width, height), select(is_steep, height, width)
    # Two zeros have the ratio 0, and two infinities 1.
    ratio = select(height.eq(width), select(height.eq(0), height, 1), smaller / larger)

    # The angle is a multiple of pi/2, plus or minus atan(ratio).
    t = select(is_steep ^ is_left, -ratio, ratio)
    quarters = select(is_steep, 1, select(is_left, x.builder.constant(2, x.type), 0))
    half_pi, half_pi_low = high_and_low(HALF_PI, x.type)
    high, low = exact_sum(quarters * half_pi, t)
    square = t * t
    series = coefficients.ATAN[x.type.bits]
    quotient = horner(square, (*series[:3], polynomial(square, series[3:])))
    return copy_sign(high + multiply_add(square * t, quotient, multiply_add(quarters, half_pi_low, low)), y)
