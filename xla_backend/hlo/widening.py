"""Gives the body of a reduction or scan wider floats, so that its totals are not rounded at every step."""

from __future__ import annotations

from collections.abc import Collection

from transfer.element_type import F32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction, map_arrays
from xla_backend.hlo.rewrite import inline

_READ_BITS = frozenset({"bitcast_convert", "constant", "custom_call", "reinterpret"})
"""Ops whose meaning depends on the exact type. They keep it, between conversions."""


def with_wide_floats(body: Computation, narrow: Collection[ElementType], wide: ElementType) -> Computation:
    """The same computation with `wide` in place of each type in `narrow`."""

    def widen(shape: Shape) -> Shape:
        return Shape(wide, shape.dimensions) if shape.element_type in narrow else shape

    def copy(original: Instruction, operands: list[Instruction]) -> Instruction:
        if original.opcode in _READ_BITS:
            types = [operand.element_type for operand in original.operands]
            new = original.with_operands(map(ops.convert, operands, types))
        elif original.opcode == "get_tuple_element":
            new = ops.get_tuple_element(operands[0], original.attributes.index)
        else:
            nested = [with_wide_floats(x, narrow, wide) for x in original.computations]
            new = original.changed(map_arrays(original.shape, widen), operands, nested)
        return ops.convert(new, wide) if new.element_type in narrow else new

    parameters = [copy(parameter, []) for parameter in body.parameters]
    return Computation(parameters, inline(body, parameters, copy))


def accumulating_in_f32(body: Computation) -> Computation:
    """The body by which a reduction or scan accumulates: this one, unless it rounds narrow totals."""
    narrow = {x.element_type for x in body.results if x.element_type.is_float and x.element_type.bits < 32}
    return with_wide_floats(body, narrow, F32) if narrow and traits.rounds(body) else body
