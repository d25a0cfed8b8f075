"""Payne and Hanek's reduction of any finite angle modulo pi/2, in the angle's own type and for all lanes.

An angle is a modest number times a power of two. A table has 2/pi times each such power, without the leading
bits that could only add whole turns. Their product is then summed from exact parts.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from codegen.ir import Data, KernelModule, Type, Value
from codegen.math.primitives import (
    HALF_PI,
    FloatFields,
    exact_product,
    exact_sum,
    from_bits,
    has_instruction,
    high_and_low,
    layout,
    multiply_add,
    nearest_multiple,
    to_bits,
)
from codegen.math.rounding import round_nearest_even

_FRACTION_BITS = 1200
_TWO_OVER_PI = int(
    "A2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561B7246E3A424DD2E006492EEA09D1921CFE1D"
    "EB1CB129A73EE88235F52EBB4484E99C7026B45F7E413991D639835339F49C845F8BBDF9283B1FF897FFDE05980FEF2F118B"
    "5A0A6D1F6D367ECF27CB09B74F463F669E5FEA2D7527BAC7EBE5F17B3D0739F78A5292EA6BFB5FB11F8D5D0856033046FC7B",
    16,
)

_MODEST_BITS = 4
"""So many low bits of the exponent stay with the modest number, and the others pick a row of the table."""
_PIECES = 4
"""Enough for the modest number, the cancellation near a multiple of pi/2 (30, 62 bits) and the result."""


@functools.cache
def _columns(fields: FloatFields) -> list[list[float]]:
    """The pieces, largest first. Those of a column are multiples of one unit, which is 2 in the first."""
    width = fields.mantissa_bits + 2
    rows = []
    for exponent in range(0, fields.bias, 1 << _MODEST_BITS):
        scaled = (_TWO_OVER_PI << exponent + width * (_PIECES - 1)) >> _FRACTION_BITS + 1
        row = []
        for place in reversed(range(_PIECES)):
            digit = (scaled + (1 << width - 1)) % (1 << width) - (1 << width - 1)
            row.append(math.ldexp(digit, 1 - width * place))
            scaled = (scaled - digit) >> width
        rows.append(row[::-1])
    return [list(column) for column in zip(*rows, strict=True)]


def _table(module: KernelModule, type: Type, fields: FloatFields) -> Data:
    size = type.element_bytes
    return module.add_data(np.array(_columns(fields), f"f{size}").ravel().view(f"u{size}"))


def _look_up(x: Value, row: Value) -> list[Value]:
    builder = x.builder
    columns = _columns(layout(x))
    count, lanes = len(columns[0]), x.type.lanes
    width = builder.target.lanes(x.type.element_bytes)
    if x.type.bits in builder.target.permuted_bits and count <= width == lanes:
        tables = [builder.constant_vector(column * (width // count), x.type) for column in columns]
        return [builder.permute(table, row) for table in tables]
    table = builder.address_of(builder.module.once(_table, x.type.scalar, layout(x)))
    starts = [builder.offset(table, piece * count, x.type) for piece in range(_PIECES)]
    return [builder.gather(x.type, start, row.bitcast(row.type.with_kind("signed"))) for start in starts]


def _halves(x: Value) -> tuple[Value, Value]:
    """As `split_mantissa`, but rounded, so that every product of halves is exact."""
    dropped = (layout(x).mantissa_bits + 2) // 2
    high = from_bits((to_bits(x) + (1 << dropped - 1)) & -(1 << dropped))
    return high, x - high


def _whole_product(x: Value, y: Value) -> tuple[Value, Value]:
    """As `exact_product`, with an error that is exact to its last bit even without FMA."""
    if has_instruction("fma", x):
        return exact_product(x, y)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    return x * y, x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """x / (pi/2) as a fraction in two floats, and the low bits of the nearest integer."""
    fields = layout(x)
    row_shift = fields.mantissa_bits + _MODEST_BITS
    row_count = len(_columns(fields)[0])
    # An exponent that the table lacks wraps around, so that every lane computes with normal numbers.
    row = ((to_bits(x) - fields.one) >> row_shift) & (2 * row_count - 1)
    modest = from_bits(to_bits(x) - (row << row_shift))
    first, second, third, fourth = _look_up(x, row & (row_count - 1))
    whole, whole_low = _whole_product(modest, first)
    leading = multiply_add(round_nearest_even(whole * 0.25), -4, whole) + whole_low
    middle, middle_low = _whole_product(modest, second)
    small, small_low = _whole_product(modest, third)
    # Each sum's first operand is a multiple of the second's last bit, which makes its error exact.
    high, error = exact_sum(leading, middle)
    rest, rest_error = exact_sum(error, middle_low)
    n, quadrant = nearest_multiple(high, 1)
    high, low = exact_sum(high - n, rest)
    high, last_error = exact_sum(high, small)
    if x.type.bits == 32:
        # The later terms are large enough to carry the fraction well past a half.
        n, carry = nearest_multiple(high, 1)
        high, quadrant = high - n, quadrant + carry
    return high, (low + rest_error + last_error) + multiply_add(modest, fourth, small_low), quadrant


def reduce_large_angle(x: Value) -> tuple[Value, Value, Value]:
    """r as two floats, and the low bits of n, such that x = r + n pi/2, for |x| >= 1. Infinity gives NaN."""
    high, low, quadrant = _quarter_turns(x)
    half_pi, half_pi_low = high_and_low(HALF_PI, x.type)
    product, error = exact_product(high, half_pi)
    r, r_low = exact_sum(product, multiply_add(low, half_pi, multiply_add(high, half_pi_low, error)))
    return r + (x - x), r_low, quadrant
