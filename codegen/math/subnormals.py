"""Products, quotients and roots with the usual bits, for operands that are often subnormal or nearly so.

Intel's cores take some 50 ns over such an instruction. An f32 that small is a normal f64, conversions are
always quick, and f64 has so many more bits that rounding twice gives what rounding once does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from codegen.ir import F32, F64, I32, Value
from codegen.math.primitives import layout, same_lanes

_HIGHEST_INTEGER = 2**31 - 1
_TINY_EXPONENT = -96
"""Below this power of two, scaling by a modest factor such as a gradient may give a subnormal."""


def _is_tiny(x: Value) -> Value:
    """Zeros are not, because they are quick."""
    fields = layout(x)
    bits = x.bitcast(I32)
    limit = (fields.bias + _TINY_EXPONENT) << fields.mantissa_bits
    # Doubling drops the sign. The sum then wraps for all but zero, so that one comparison tests both ends.
    return bits + bits + _HIGHEST_INTEGER < 2 * limit + _HIGHEST_INTEGER


def apply_to_tiny(op: str, operands: Sequence[Value], suspects: Sequence[int]) -> Value:
    """`multiply`, `divide` or `sqrt` on f32, by way of f64 if a lane of an operand in `suspects` is tiny."""
    builder = operands[0].builder

    def compute(*values: Value) -> Value:
        return builder.unary(op, *values) if op == "sqrt" else builder.binary(op, *values)

    def in_doubles() -> Value:
        return compute(*(x.convert(F64) for x in operands)).convert(F32)

    if builder.block.is_loop and all(x.block.depth < builder.block.depth for x in operands):
        return in_doubles()  # Without a branch, it leaves the loop.
    is_tiny = functools.reduce(operator.or_, (_is_tiny(operands[number]) for number in suspects))
    result = builder.variable(same_lanes(*operands)[0])
    with builder.if_(builder.any(is_tiny)):
        result.set(in_doubles())
    with builder.else_():
        result.set(compute(*operands))
    return result.value
