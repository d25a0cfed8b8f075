"""Ranges of integers, and how they pass through the ops that compute indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from transfer.element_type import PRED, ElementType, Kind
from xla_backend.hlo.ir import Instruction


class Range(NamedTuple):
    """The lowest and the highest value that any element may have. A boolean counts as 0 or 1."""

    low: int
    high: int


def limits_of(element_type: ElementType) -> Range | None:
    """All that an integer or boolean type holds."""
    if element_type is PRED:
        return Range(0, 1)
    if not element_type.is_integer:
        return None
    low = -(1 << element_type.bits - 1) if element_type.kind is Kind.SIGNED else 0
    return Range(low, low + (1 << element_type.bits) - 1)


def decided(direction: str, difference: Range) -> bool | None:
    """The outcome of a comparison, if the range of its left operand minus its right one settles that."""
    low, high = difference
    signs = {"L": low < 0, "E": low <= 0 <= high, "G": high > 0}
    accepted = {"LT": "L", "LE": "LE", "EQ": "E", "NE": "LG", "GE": "GE", "GT": "G"}[direction]
    outcomes = {sign in accepted for sign, is_possible in signs.items() if is_possible}
    return outcomes.pop() if len(outcomes) == 1 else None


def _span(numbers: Sequence[int]) -> Range:
    return Range(min(numbers), max(numbers))


def _union(*ranges: Range) -> Range:
    return _span([bound for each in ranges for bound in each])


def _subtract(left: Range, right: Range) -> Range:
    return Range(left.low - right.high, left.high - right.low)


_RULES: dict[str, Callable[..., Range]] = {
    **dict.fromkeys(("broadcast_in_dim", "concatenate", "convert", "reshape"), _union),
    "add": lambda left, right: Range(left.low + right.low, left.high + right.high),
    "maximum": lambda left, right: Range(*map(max, left, right)),
    "minimum": lambda left, right: Range(*map(min, left, right)),
    "multiply": lambda left, right: _span([x * y for x in left for y in right]),
    "select": lambda holds, on_true, on_false: _union(*[on_false, on_true][holds.low : holds.high + 1]),
    "subtract": _subtract,
}


def range_of(instruction: Instruction, operands: Sequence[Range]) -> Range | None:
    """The range of an op's result, given those of all its operands. None if it is unknown or may wrap."""
    opcode = instruction.opcode
    if opcode == "compare":
        holds = decided(instruction.attributes.comparison_direction, _subtract(*operands))
        return None if holds is None else Range(int(holds), int(holds))
    if (opcode != "constant" and opcode not in _RULES) or (
        limits := limits_of(instruction.element_type)
    ) is None:
        return None
    if opcode != "constant":
        result = _RULES[opcode](*operands)
        return result if limits.low <= result.low and result.high <= limits.high else None
    value = instruction.attributes.value
    return _span([int(value.ravel()[0])]) if value.size == 1 else None
