"""Follows the integers that a kernel computes from iotas, constants and bounded counters, as indices.

A gather by such integers, as in `x[hop * arange(n)[:, None] + arange(size)]`, then reads as a slice does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from codegen.ir import I32, I64, Builder, Type, Value
from codegen.tensor.expression import Apply, Elementwise, Expression
from codegen.tensor.index import ZERO, Axis, Index
from transfer.element_type import ElementType
from xla_backend.hlo.integer_ranges import Range, decided, limits_of
from xla_backend.hlo.ir import Instruction


class Literal(Apply):
    """An integer constant."""

    __slots__ = ("value",)

    def __init__(
        self, type: Type, function: Callable[[Builder, Sequence[Value]], Value], number: int
    ) -> None:
        super().__init__(type, function, cost=0)
        self.value = ZERO + number


class _Known(Elementwise):
    """An op whose result equals the index `value`. A boolean counts as 0 or 1."""

    __slots__ = ("value",)
    value: Index


def _value(element: Expression) -> Index | None:
    return element.value if isinstance(element, Literal | _Known) else None


def within(element: Expression, highest: int) -> Index | None:
    """The index that the element equals, if that is known and lies in `0..highest`."""
    value = _value(element)
    return value if value is not None and value.low >= 0 and value.high <= highest else None


def equal_to(element: Elementwise, value: Index, element_type: ElementType) -> Elementwise:
    """The element, known to equal the index unless its type would round or wrap that."""
    limits = limits_of(element_type)
    if limits is None or value.low < limits.low or value.high > limits.high:
        return element
    known = _Known(element.opcode, element.type, element.function, element.operands, element.cost)
    known.value = value
    return known


def _compare(instruction: Instruction, left: Index, right: Index) -> Index | None:
    difference = left - right
    holds = decided(instruction.attributes.comparison_direction, Range(difference.low, difference.high))
    return None if holds is None else ZERO + int(holds)


def _multiply(_: Instruction, left: Index, right: Index) -> Index | None:
    if left.terms and right.terms:
        return None
    return left * right.constant if left.terms else right * left.constant


_RULES: dict[str, Callable[..., Index | None]] = {
    "add": lambda _, left, right: left + right,
    "compare": _compare,
    "convert": lambda _, value: value,
    "multiply": _multiply,
    "negate": lambda _, value: value * -1,
    "select": lambda _, holds, on_true, on_false: (
        None if holds.terms else on_true if holds.constant else on_false
    ),
    "subtract": lambda _, left, right: left - right,
}


def derived(element: Elementwise, instruction: Instruction) -> Elementwise:
    """The element of an elementwise op, with whatever follows from what is known of its operands."""
    if instruction.opcode == "convert" and (highest := instruction.attributes.highest) is not None:
        type = I32 if highest < 2**31 else I64
        source = Apply(type, lambda _, values: values[0].convert(type), [element], cost=0)
        return equal_to(element, Axis(highest + 1, source).index, instruction.element_type)
    if not isinstance(element.operands[0], Literal | _Known) or instruction.opcode not in _RULES:
        return element
    values = list(map(_value, element.operands))
    if any(value is None for value in values):
        return element
    value = _RULES[instruction.opcode](instruction, *values)
    return element if value is None else equal_to(element, value, instruction.element_type)
