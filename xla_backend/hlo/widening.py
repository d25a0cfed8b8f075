"""Gives the body of a reduction or scan wider floats, so that its totals are not rounded at every step."""

from __future__ import annotations

from collections.abc import Collection

from transfer.element_type import F32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction

_READ_BITS = frozenset({"bitcast_convert", "constant", "custom_call", "reinterpret"})
"""Ops whose meaning depends on the exact type. They keep it, between conversions."""


def with_wide_floats(body: Computation, narrow: Collection[ElementType], wide: ElementType) -> Computation:
    """The same computation with `wide` in place of each type in `narrow`."""

    def widen(shape: Shape) -> Shape:
        if shape.is_tuple:
            return Shape.tuple_of(map(widen, shape.tuple_shapes))
        return Shape(wide, shape.dimensions) if shape.element_type in narrow else shape

    copies: dict[Instruction, Instruction] = {}
    for original in body.instructions:
        operands = [copies[operand] for operand in original.operands]
        if original.opcode in _READ_BITS:
            types = [operand.element_type for operand in original.operands]
            copy = original.with_operands(map(ops.convert, operands, types))
        elif original.opcode == "get_tuple_element":
            copy = ops.get_tuple_element(operands[0], original.attributes.index)
        else:
            nested = [with_wide_floats(x, narrow, wide) for x in original.computations]
            shape = widen(original.shape)
            copy = Instruction(
                original.opcode, shape, operands, original.attributes, nested, original.location
            )
        copies[original] = ops.convert(copy, wide) if copy.element_type in narrow else copy
    return Computation([copies[x] for x in body.parameters], [copies[x] for x in body.results])


def accumulating_in_f32(body: Computation) -> Computation:
    """The body by which a reduction or scan accumulates: this one, unless it rounds narrow totals."""
    narrow = {x.element_type for x in body.results if x.element_type.is_float and x.element_type.bits < 32}
    return with_wide_floats(body, narrow, F32) if narrow and traits.rounds(body) else body
