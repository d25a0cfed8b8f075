"""Computes what is needed of a vector of 64-bit integers in 32-bit lanes, for units that have no wider ones.

Fixed-point code widens, multiplies, rounds and narrows again. The narrowing asks for the words of its
operand, which are worked out from the ops that made it. Those ops are then dead.
"""

from __future__ import annotations

from codegen.emulation import pairs
from codegen.emulation.pairs import Pair
from codegen.ir import I32, U32, Value
from codegen.ir.arithmetic import known

_DEEPEST = 100
"""Ops further back stay as they are."""


def is_wide_vector(value: Value) -> bool:
    return value.type.is_integer and value.type.bits == 64 and value.type.lanes > 1


def _is_signed_word(value: Value) -> bool:
    """Whether a wide value is known to fit 32 bits with its sign."""
    if value.op == "constant":
        return -(1 << 31) <= value.attribute < 1 << 31
    if value.op == "splat":
        return _is_signed_word(value.operands[0])
    source = value.operands[0].type if value.op == "convert" else value.type
    return not source.is_float and source.bits + (source.kind != "signed") <= 32


def _divided(x: Pair, bits: int, is_signed: bool) -> Pair:
    """The truncated quotient by 2 to the power of `bits`."""
    builder = x.builder
    if is_signed:
        rounding = pairs.constant(builder, (1 << bits) - 1)
        x = pairs.add(x, pairs.select(x.is_negative, rounding, pairs.constant(builder, 0)))
    return pairs.shift_right(x, builder.constant(bits, U32), is_signed)


class _Words:
    """Gives values again, the wide ones as pairs."""

    def __init__(self) -> None:
        self._pairs: dict[Value, Pair] = {}

    def condition(self, value: Value, depth: int) -> Value:
        if value.op == "compare" and is_wide_vector(value.operands[0]):
            left, right = (self.pair(x, depth + 1) for x in value.operands)
            return pairs.compare(value.attribute, left, right, value.operands[0].type.kind == "signed")
        return value

    def pair(self, value: Value, depth: int = 0) -> Pair:
        if value not in self._pairs:
            is_traced = depth < _DEEPEST and is_wide_vector(value)
            words = self._from_operands(value, depth + 1) if is_traced else None
            words = words or Pair(value.convert(U32), (value >> 32).convert(U32))
            self._pairs[value] = Pair(*(value.builder.splat(word, value.type.lanes) for word in words))
        return self._pairs[value]

    def _from_operands(self, value: Value, depth: int) -> Pair | None:
        op, operands = value.op, value.operands
        is_signed = value.type.kind == "signed"
        if op == "constant":
            return pairs.constant(value.builder, value.attribute)
        if op == "splat" or (op == "convert" and is_wide_vector(operands[0])):
            return self.pair(operands[0], depth)
        if op == "convert" and not operands[0].type.is_float and operands[0].type.bits <= 32:
            return pairs.extend(operands[0])
        if op == "select":
            arms = (self.pair(x, depth) for x in operands[1:])
            return pairs.select(self.condition(operands[0], depth), *arms)
        if op == "multiply" and all(map(_is_signed_word, operands)):
            left, right = (self.pair(x, depth).low.convert(I32) for x in operands)
            return Pair((left * right).convert(U32), value.builder.multiply_high(left, right).convert(U32))
        if op in ("divide", "remainder"):
            divisor = known(operands[1]) or 0
            if op == "divide" and divisor > 0 and divisor.bit_count() == 1:
                return _divided(self.pair(operands[0], depth), divisor.bit_length() - 1, is_signed)
        elif op in pairs.OPS:
            return pairs.OPS[op](*(self.pair(x, depth) for x in operands), is_signed)
        return None


def low_word(value: Value) -> Value:
    """The low 32 bits of each lane of a wide vector, as u32."""
    return _Words().pair(value).low
