"""Tells from the instructions that made a value whether it is a small integer, as quantised weights are."""

from __future__ import annotations

import struct

from codegen.ir import F32, Type, Value

Range = tuple[int, int]
"""The lowest and the highest value."""

_DEEPEST = 8
"""How many instructions back the search goes."""
_EXACT_IN_FLOATS = 1 << 24


def _of_type(type: Type) -> Range:
    lowest = -(1 << type.bits - 1) if type.kind == "signed" else 0
    return lowest, lowest + (1 << type.bits) - 1


def _of_constant(number: float) -> Range | None:
    return (int(number), int(number)) if number % 1 == 0 else None


def _of_instruction(x: Value, depth: int) -> Range | None:
    """The range that the last instruction would give if it neither wrapped nor rounded."""
    if x.op == "constant":
        return _of_constant(x.attribute)
    if x.op == "bitcast" and x.type.scalar is F32 and x.operands[0].op == "constant":
        bits = x.operands[0].attribute & 0xFFFFFFFF
        return _of_constant(*struct.unpack("f", struct.pack("I", bits)))
    if x.op not in ("add", "and", "convert", "select", "shift_right", "splat", "subtract") or not depth:
        return None
    ranges = []
    for operand in x.operands[x.op == "select" :]:
        if (known := _range(operand, depth - 1)) is None:
            return None
        ranges.append(known)
    (low, high), (other_low, other_high) = ranges[0], ranges[-1]
    if x.op == "add":
        return low + other_low, high + other_high
    if x.op == "subtract":
        return low - other_high, high - other_low
    if x.op == "and":
        return (0, other_high) if other_low >= 0 else None
    if x.op == "shift_right":
        return (low >> other_low, high >> other_low) if 0 <= other_low == other_high < x.type.bits else None
    return min(low, other_low), max(high, other_high)


def _range(x: Value, depth: int) -> Range | None:
    found = _of_instruction(x, depth)
    lowest, highest = (-_EXACT_IN_FLOATS, _EXACT_IN_FLOATS) if x.type.is_float else _of_type(x.type)
    if found is not None and lowest <= found[0] and found[1] <= highest:
        return found
    return None if x.type.is_float else (lowest, highest)


def is_small_integer(x: Value, limit: int) -> bool:
    """Whether every lane plainly holds a whole number of at most this magnitude. A zero may have a sign."""
    found = _range(x, _DEEPEST)
    return found is not None and -limit <= found[0] and found[1] <= limit
