"""log and log1p."""

from __future__ import annotations

from codegen.ir import Value
from codegen.math import coefficients
from codegen.math.exponential import LN2_PIECES
from codegen.math.primitives import (
    LN2,
    copy_sign,
    from_bits,
    has_instruction,
    horner,
    layout,
    multiply_add,
    polynomial,
    select,
    split_exponent,
    to_bits,
)


def _assemble_log(f: Value, exponent: Value) -> Value:
    """log(1 + f) + exponent * ln(2), for -1/4 <= f <= 1/2."""
    if f.type.bits == 32:
        near_one = multiply_add(f * f, horner(f, coefficients.LOG_F32), f)
    else:
        # log(1 + f) = 2 atanh(s), and 2s = f - sf. The division saves a dozen terms.
        s = f / (f + 2)
        square = s * s
        near_one = multiply_add(s, multiply_add(square, polynomial(square, coefficients.ATANH_F64), -f), f)
    if has_instruction("fma", f):
        return multiply_add(exponent, float(LN2), near_one)
    high, low = LN2_PIECES[f.type.bits]
    return exponent * high + (exponent * low + near_one)


def log(x: Value) -> Value:
    mantissa, exponent = split_exponent(x)
    return _assemble_log(mantissa - 1, exponent)


def log1p(x: Value) -> Value:
    rounded = x + 1
    mantissa, exponent = split_exponent(rounded)
    # The rounding of 1 + x matters only for small exponents, where f = (1 + x) / 2^e - 1 comes from x itself.
    inverse_scale = from_bits(to_bits(mantissa) - to_bits(rounded) + layout(x).one)
    from_x = multiply_add(x, inverse_scale, inverse_scale - 1)
    has_small_exponent = abs(x - 8) < 8.5  # From -0.5 to 16.5, in one comparison.
    f = select(has_small_exponent, from_x, mantissa - 1)
    return copy_sign(_assemble_log(f, exponent), x)
