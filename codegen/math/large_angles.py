"""Payne and Hanek's reduction of any finite angle modulo pi/2, in integer arithmetic on 24-bit digits."""

from __future__ import annotations

import array

from codegen.ir import I32, U32, U64, Data, KernelModule, Value
from codegen.math.primitives import (
    HALF_PI,
    exact_product,
    exact_sum,
    high_and_low,
    layout,
    multiply_add,
    to_bits,
)

_DIGIT_BITS = 24
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1

_TWO_OVER_PI = (
    "A2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A424DD2E006492EEA09D1921CFE1D"
    "EB1CB129A73EE88235F52EBB4484E99C7026B45F7E413991D639835339F49C845F8BBDF9283B1FF897FFDE05980FEF2F118B"
    "5A0A6D1F6D367ECF27CB09B74F463F669E5FEA2D7527BAC7EBE5F17B3D0739F78A5292EA6BFB5FB11F8D5D0856033046FC7B"
)
"""The first 1,200 bits of the fraction, in hexadecimal."""

_LEADING_ZEROS = 3
"""Digits of zero before those, for angles whose last bit is worth less than 4."""

_WINDOW_DIGITS = {32: 4, 64: 8}
"""Digits enough for the mantissa, the cancellation near a multiple of pi/2 (30, 62 bits) and the result."""


def _table(module: KernelModule) -> Data:
    digits = [int(_TWO_OVER_PI[start : start + 6], 16) for start in range(0, len(_TWO_OVER_PI), 6)]
    return module.add_data(array.array("I", [0] * _LEADING_ZEROS + digits))


def _window(x: Value) -> list[Value]:
    """The digits of 2/pi, lowest first, from the highest bit that adds less than a whole turn to x."""
    builder = x.builder
    fields = layout(x)
    count = _WINDOW_DIGITS[x.type.bits]
    exponent = (to_bits(x) >> fields.mantissa_bits).convert(U32) - (fields.bias + fields.mantissa_bits)
    position = exponent + (_LEADING_ZEROS * _DIGIT_BITS - 2)
    first, shift = position // _DIGIT_BITS, position % _DIGIT_BITS
    start = builder.offset(builder.address_of(builder.module.once(_table)), first, U32)
    digits = [builder.load(U32, start, place) for place in range(count + 1)]
    return [
        (((digits[place] << shift) | (digits[place + 1] >> (_DIGIT_BITS - shift))) & _DIGIT_MASK).convert(U64)
        for place in reversed(range(count))
    ]


def _turns(x: Value) -> list[Value]:
    """The digits of the fraction of x / 2pi, highest first."""
    width = layout(x).mantissa_bits
    mantissa = ((to_bits(x) & ((1 << width) - 1)) | (1 << width)).convert(U64)
    factors = [(mantissa >> shift) & _DIGIT_MASK for shift in range(0, width + 1, _DIGIT_BITS)]
    window = _window(x)
    digits = []
    column = x.builder.constant(0, U64)
    for place in range(len(window)):
        for offset, factor in enumerate(factors[: place + 1]):
            column = column + factor * window[place - offset]
        digits.append((column & _DIGIT_MASK).convert(I32))
        column = column >> _DIGIT_BITS
    return digits[::-1]


def reduce_large_angle(x: Value) -> tuple[Value, Value, Value]:
    """For a positive scalar of at least 1: r as two floats, and n modulo 4, such that x = r + n pi/2."""
    leading, *others = _turns(x)
    fraction_bits = _DIGIT_BITS - 2
    quadrant = (leading + (1 << fraction_bits - 1)) >> fraction_bits
    weight = 2.0**-fraction_bits
    high = (leading - (quadrant << fraction_bits)).convert(x.type) * weight
    low = x.builder.constant(0, x.type)
    for digit in others:
        weight *= 2.0**-_DIGIT_BITS
        high, error = exact_sum(high, digit.convert(x.type) * weight)
        low = low + error
    half_pi, half_pi_low = high_and_low(HALF_PI, x.type)
    product, error = exact_product(high, half_pi)
    r, r_low = exact_sum(product, multiply_add(low, half_pi, multiply_add(high, half_pi_low, error)))
    return r, r_low, quadrant.convert(x.type.with_kind("unsigned"))
