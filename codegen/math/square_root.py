"""The correctly rounded square root, in integers where the target has no instruction for it."""

from __future__ import annotations

import math

from codegen.ir import Value
from codegen.math.primitives import from_bits, layout, select, to_bits

_SUBNORMAL_SHIFT = 32
"""Half the exponent of the power of two that makes every subnormal normal."""


def _digit_by_digit(x: Value) -> Value:
    """The root of a scalar, from one bit more than the mantissa has. No root lies halfway between floats."""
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
    builder = x.builder
    if builder.target.offers("sqrt", x.type.bits):
        return builder.unary("sqrt", x)
    lanes = [builder.extract(x, lane) for lane in range(x.type.lanes)]
    return builder.pack([builder.call_outlined(_digit_by_digit, lane) for lane in lanes])
