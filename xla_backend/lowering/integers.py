"""The integer ops whose corner cases processors trap on or leave open. All take and give compute form."""

from __future__ import annotations

from codegen.ir import F32, F64, I32, Value
from codegen.ir.arithmetic import known
from codegen.math.primitives import same_lanes, select
from xla_backend.lowering.types import low_bits


def _is_signed(x: Value) -> bool:
    return x.type.kind == "signed"


def _divides_as_floats(divisor: Value) -> bool:
    """Whether to divide as floats, as vectors must. With bits to spare, none rounds up to an integer."""
    has_float_vectors = not divisor.builder.target.integer_vector_bytes
    return has_float_vectors and divisor.type.lanes > 1 and divisor.type.bits <= 32 and known(divisor) is None


def _quotient(x: Value, divisor: Value) -> Value:
    if not _divides_as_floats(divisor):
        return x // divisor
    exact, whole = (F64, x.type) if x.type.bits == 32 else (F32, I32)
    return (x.convert(exact) / divisor.convert(exact)).convert(whole).convert(x.type)


def _safe_divisor(y: Value) -> Value:
    """1 in place of the divisors that can trap."""
    return select((y.eq(0) | y.eq(-1)) if _is_signed(y) else y.eq(0), 1, y)


def divide(x: Value, y: Value) -> Value:
    """The quotient. x / 0 has every bit set, and the lowest integer over -1 is itself."""
    quotient = _quotient(*same_lanes(x, _safe_divisor(y)))
    if _is_signed(x) and known(y) in (None, -1):
        quotient = select(y.eq(-1), -x, quotient)
    return select(y.eq(0), -1, quotient)


def remainder(x: Value, y: Value) -> Value:
    """The remainder. x % 0 is x."""
    x, divisor = same_lanes(x, _safe_divisor(y))
    rest = x - _quotient(x, divisor) * divisor if _divides_as_floats(divisor) else x % divisor
    return select(y.eq(0), x, rest)


def _constant_power(x: Value, exponent: int) -> Value:
    result = x.builder.constant(1, x.type)
    for bit in f"{exponent:b}":
        result = result * result * x if bit == "1" else result * result
    return result


def power(x: Value, y: Value) -> Value:
    """The power, which wraps. A negative exponent gives 0, unless the base is 1 or -1."""
    builder = x.builder
    x, y = same_lanes(x, y)
    if known(y) is not None and known(y) >= 0:
        return _constant_power(x, known(y))
    result, square = builder.variable(1, x.type), builder.variable(x)
    exponent = builder.variable(select(y < 0, y & 1, y))
    with builder.forever():
        remaining, factor = exponent.value, square.value
        builder.break_if(~builder.any(remaining.ne(0)))
        result.set(result.value * select((remaining & 1).eq(0), 1, factor))
        square.set(factor * factor)
        exponent.set(remaining >> 1)
    return select((y < 0) & abs(x).ne(1), 0, result.value)


def sign(x: Value) -> Value:
    return x.builder.minimum(x.builder.maximum(x, -1) if _is_signed(x) else x, 1)


# These ops see an element as a string of `width` bits, whatever its signedness.


def shift_left(width: int, x: Value, count: Value) -> Value:
    count = low_bits(count, width, "unsigned")
    return select(count < width, x.convert(count.type) << count, 0)


def shift_right_logical(width: int, x: Value, count: Value) -> Value:
    count = low_bits(count, width, "unsigned")
    return select(count < width, low_bits(x, width, "unsigned") >> count, 0)


def shift_right_arithmetic(width: int, x: Value, count: Value) -> Value:
    x = low_bits(x, width, "signed")
    return x >> x.builder.minimum(low_bits(count, width, "unsigned"), width - 1).convert(x.type)


def population_count(width: int, x: Value) -> Value:
    return x.builder.unary("population_count", low_bits(x, width, "unsigned"))


def count_leading_zeros(width: int, x: Value) -> Value:
    return x.builder.unary("count_leading_zeros", low_bits(x, width, "unsigned")) - (x.type.bits - width)
