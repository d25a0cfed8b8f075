"""The arithmetic of 64-bit integers, on pairs of u32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from codegen.ir import F32, I32, U32, Builder, Value, Variable


class Pair(NamedTuple):
    """A 64-bit integer as two u32."""

    low: Value
    high: Value

    @property
    def builder(self) -> Builder:
        return self.low.builder

    @property
    def is_negative(self) -> Value:
        return self.high.convert(I32) < 0


def constant(builder: Builder, number: int) -> Pair:
    return Pair(builder.constant(number, U32), builder.constant(number >> 32, U32))


def extend(value: Value) -> Pair:
    """Widen a narrower integer or a boolean."""
    if value.type.kind == "signed":
        return Pair(value.convert(U32), (value.convert(I32) >> 31).convert(U32))
    return Pair(value.convert(U32), value.builder.constant(0, U32))


def select(condition: Value, x: Pair, y: Pair) -> Pair:
    return Pair(x.builder.select(condition, x.low, y.low), x.builder.select(condition, x.high, y.high))


def _is_less(x: Pair, y: Pair, is_signed: bool) -> Value:
    type = I32 if is_signed else U32
    return (x.high.convert(type) < y.high.convert(type)) | (x.high.eq(y.high) & (x.low < y.low))


def compare(relation: str, x: Pair, y: Pair, is_signed: bool) -> Value:
    if relation in ("eq", "ne"):
        holds = x.low.eq(y.low) & x.high.eq(y.high)
    else:
        holds = _is_less(x, y, is_signed) if relation in ("lt", "ge") else _is_less(y, x, is_signed)
    return ~holds if relation in ("ne", "le", "ge") else holds


def add(x: Pair, y: Pair) -> Pair:
    low = x.low + y.low
    return Pair(low, x.high + y.high + (low < x.low).convert(U32))


def subtract(x: Pair, y: Pair) -> Pair:
    return Pair(x.low - y.low, x.high - y.high - (x.low < y.low).convert(U32))


def _negate_if(condition: Value, x: Pair) -> Pair:
    return select(condition, subtract(constant(x.builder, 0), x), x)


def _magnitude(x: Pair, is_signed: bool) -> Pair:
    return _negate_if(x.is_negative, x) if is_signed else x


def multiply(x: Pair, y: Pair) -> Pair:
    (x0, x1), (y0, y1) = ((word & 0xFFFF, word >> 16) for word in (x.low, y.low))
    first = x1 * y0 + (x0 * y0 >> 16)
    second = x0 * y1 + (first & 0xFFFF)
    carry = x1 * y1 + (first >> 16) + (second >> 16)
    return Pair(x.low * y.low, carry + x.low * y.high + x.high * y.low)


def shift_left(x: Pair, count: Value) -> Pair:
    """Shift by a u32, of which six bits matter."""
    part = count & 31
    low = x.low << part
    high = (x.high << part) | (x.low >> 1 >> (31 - part))
    return select((count & 32).eq(0), Pair(low, high), Pair(x.builder.constant(0, U32), low))


def shift_right(x: Pair, count: Value, is_signed: bool) -> Pair:
    part = count & 31
    top = x.high.convert(I32 if is_signed else U32)
    low = (x.low >> part) | (x.high << 1 << (31 - part))
    high = extend(top >> part.convert(top.type))
    return select((count & 32).eq(0), Pair(low, high.low), high)


def _pairs_in(words: list[Variable]) -> Iterator[Pair]:
    return (Pair(low.value, high.value) for low, high in (words[:2], words[2:]))


def divide(x: Pair, y: Pair, is_signed: bool) -> tuple[Pair, Pair]:
    """The quotient and the remainder. The dividend's bits move into the remainder one at a time."""
    builder = x.builder
    divisor = _magnitude(y, is_signed)
    one = builder.constant(1, U32)
    words = [builder.variable(word) for word in (*_magnitude(x, is_signed), *constant(builder, 0))]
    with builder.loop(0, 64):
        quotient, rest = _pairs_in(words)
        doubled = shift_left(rest, one)
        doubled = Pair(doubled.low | (quotient.high >> 31), doubled.high)
        fits = rest.is_negative | ~_is_less(doubled, divisor, is_signed=False)
        low, high = shift_left(quotient, one)
        following = low | fits.convert(U32), high, *select(fits, subtract(doubled, divisor), doubled)
        for word, value in zip(words, following, strict=True):
            word.set(value)
    quotient, rest = _pairs_in(words)
    if is_signed:
        return _negate_if(x.is_negative ^ y.is_negative, quotient), _negate_if(x.is_negative, rest)
    return quotient, rest


def _leading_zeros(x: Pair) -> Value:
    low, high = (x.builder.unary("count_leading_zeros", word) for word in x)
    return x.builder.select(x.high.eq(0), low + 32, high)


def to_float(x: Pair, is_signed: bool) -> Value:
    """The nearest f32: the leading 32 bits round alike once the last records whether any other is set."""
    magnitude = _magnitude(x, is_signed)
    zeros = _leading_zeros(magnitude) & 63
    low, high = shift_left(magnitude, zeros)
    scale = ((127 + 32 - zeros) << 23).bitcast(F32)
    result = (high | low.ne(0).convert(U32)).convert(F32) * scale
    return x.builder.select(x.is_negative, -result, result) if is_signed else result


def from_float(x: Value) -> Pair:
    """Truncates an f32 that is in range. Each step is exact."""
    high = (abs(x) * 2.0**-32).convert(U32)
    return _negate_if(x < 0, Pair((abs(x) - high.convert(F32) * 2.0**32).convert(U32), high))


def _bitwise(op: str) -> Callable[[Pair, Pair, bool], Pair]:
    return lambda x, y, _: Pair(x.builder.binary(op, x.low, y.low), x.builder.binary(op, x.high, y.high))


OPS: dict[str, Callable[..., Pair]] = {
    "abs": _magnitude,
    "add": lambda x, y, _: add(x, y),
    "and": _bitwise("and"),
    "count_leading_zeros": lambda x, _: extend(_leading_zeros(x)),
    "divide": lambda x, y, is_signed: divide(x, y, is_signed)[0],
    "maximum": lambda x, y, is_signed: select(_is_less(x, y, is_signed), y, x),
    "minimum": lambda x, y, is_signed: select(_is_less(x, y, is_signed), x, y),
    "multiply": lambda x, y, _: multiply(x, y),
    "or": _bitwise("or"),
    "population_count": lambda x, _: add(*(extend(x.builder.unary("population_count", word)) for word in x)),
    "remainder": lambda x, y, is_signed: divide(x, y, is_signed)[1],
    "select": lambda condition, x, y, _: select(condition, x, y),
    "shift_left": lambda x, count, _: shift_left(x, count.low),
    "shift_right": lambda x, count, is_signed: shift_right(x, count.low, is_signed),
    "subtract": lambda x, y, _: subtract(x, y),
    "xor": _bitwise("xor"),
}
"""The kernel IR's ops. Each takes its operands and then whether the result's type is signed."""
