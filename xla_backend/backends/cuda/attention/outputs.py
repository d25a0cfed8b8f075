"""Finds the value that cuDNN's output can stand for: a fold's totals, over their mass, rounded to 16 bits.

Whatever else read the totals would be less exact for that rounding. So it is with the gradient of a softmax,
which subtracts a sum of them from nearly equal numbers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from transfer.element_type import BF16, F16, F32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.arrays import Array, constant, map_body
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.pairwise.digits import (
    Digit,
    Layout,
    Unsuited,
    View,
    arranged,
    joined,
    layout_after,
    layout_before,
    runs_of,
)

PEAK, MASS, TOTALS = range(3)
"""The fold's results."""
Users = Mapping[Instruction, Sequence[Instruction | None]]
"""None stands for the computation's results."""

_MOVES = ("reshape", "transpose")
_TOLERANCE = 2.0**-13
"""It is far below the rounding of either narrow type."""
_SAMPLE = 1.5, 3.0
"""A peak and a mass."""


class Output(NamedTuple):
    """The value that a program makes of a fold's results."""

    views: Sequence[View]
    """The value, and then the transposes and reshapes that follow it."""
    digits: Layout
    """One for each dimension of the totals, but for the parts."""
    formula: Computation
    """An element from its peak, mass and total, without roundings. It is proportional to the total."""

    @property
    def order(self) -> list[int]:
        """The totals' axes, in the order in which the last view has them."""
        layout = joined(self.views[-1].layout)
        places = [min(map(layout.index, joined([digit])), default=0) for digit in self.digits]
        return sorted(range(len(places)), key=places.__getitem__)

    def as_totals(self) -> Array:
        """The value with the dimensions of the totals."""
        return arranged(self.views[-1], [(digit,) for digit in self.digits])

    def replaced_by(self, array: Instruction) -> dict[Instruction, Instruction]:
        """Each of the views, made of an array such as `as_totals` gives."""
        source = View(array, self.digits)
        return {x: arranged(source, runs_of(layout, x.dimensions)).instruction for x, layout in self.views}

    def is_normalised(self, peak: Array, mass: Array) -> Array:
        """Whether the formula divides the total by the mass."""
        (ratio,) = map_body(self.formula, peak, mass, mass)
        return abs(ratio - 1) <= _TOLERANCE


def _scales(user: Instruction, value: Instruction) -> bool:
    """Whether it is proportional to the value, if its other operands do not depend on that."""
    others = [x for x in user.operands if x is not value]
    if len(others) != len(user.operands) - 1:
        return False
    if user.opcode == "select":
        return bool(traits.splat_value(others[1]) == 0)
    if user.opcode == "convert":
        return user.element_type in (BF16, F16, F32)
    return user.opcode in (*_MOVES, "multiply") or (user.opcode == "divide" and user.operands[0] is value)


def _chain(view: View, users: Users) -> Iterator[View]:
    """The values that follow, for as long as each has one user and that scales or moves it."""
    while len(users[view.value]) == 1 and (user := users[view.value][0]) and _scales(user, view.value):
        view = View(user, layout_after(user, view.layout))
        yield view


class _Formulas:
    """States arrays that follow from a fold's results, a line at a time, as scalars."""

    def __init__(self, fold: Instruction, digits: Layout) -> None:
        self._fold = fold
        self._digits = digits
        self._parameters = [ops.parameter(Shape(F32)) for _ in fold.result_shapes]
        self._scalars: dict[View, Instruction] = {}

    def of(self, view: View) -> Computation:
        return Computation(self._parameters, [self._scalar(view)])

    def _scalar(self, view: View) -> Instruction:
        if view not in self._scalars:
            self._scalars[view] = self._build(*view)
        return self._scalars[view]

    def _build(self, value: Instruction, layout: Layout) -> Instruction:
        element_type = F32 if value.element_type in (BF16, F16) else value.element_type
        if (number := traits.splat_value(value)) is not None:
            return ops.convert(ops.constant(number), element_type)
        if value.opcode == "get_tuple_element" and value.operands[0] is self._fold:
            number = value.attributes.index
            if joined(layout) == joined(self._digits if number == TOTALS else self._digits[:-1]):
                return self._parameters[number]
        elif value.opcode in (*_MOVES, "broadcast_in_dim"):
            return self._scalar(View(value.operands[0], layout_before(value, layout)))
        elif value.opcode in opcodes.ELEMENTWISE and value.opcode != "bitcast_convert":
            operands = [self._scalar(View(x, layout)) for x in value.operands]
            if value.opcode == "convert":
                return ops.convert(operands[0], element_type)
            return value.changed(Shape(element_type), operands)
        raise Unsuited


def find_output(fold: Instruction, narrow: ElementType, users: Users) -> Output:
    """The first such value. It raises `Unsuited` if there is none."""
    totals = [x for x in users[fold] if x and x.attributes.index == TOTALS]
    if len(totals) != 1:
        raise Unsuited
    digits = tuple(map(Digit, totals[0].dimensions[1:]))
    formulas = _Formulas(fold, digits)
    sample = [constant(x, F32) for x in _SAMPLE]
    found = None
    for view in _chain(View(totals[0], digits), users):
        if found:
            if view.value.opcode not in _MOVES:
                break
            found = found._replace(views=[*found.views, view])
        elif view.value.element_type is narrow:
            output = Output([view], digits, formulas.of(view))
            found = output if evaluate_constant(output.is_normalised(*sample).instruction) else None
    if found is None:
        raise Unsuited
    return found
