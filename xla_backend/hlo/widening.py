"""Gives the body of a reduction or scan wider floats, so that its totals are not rounded at every step."""

from __future__ import annotations

import functools
from collections.abc import Collection

import ml_dtypes

from transfer.element_type import F32, S32, S64, ElementType, Kind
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


def largest_integers(type: ElementType) -> tuple[int, int]:
    """The ends of the range in which a real type has every integer."""
    if type.is_float:
        limit = min(2 << ml_dtypes.finfo(type.dtype).nmant, int(ml_dtypes.finfo(type.dtype).max))
        return -limit, limit
    if type.kind is Kind.SIGNED:
        return -(1 << type.bits - 1), (1 << type.bits - 1) - 1
    return 0, (1 << type.bits) - 1


def counting_to(count: int, type: ElementType) -> ElementType:
    """An integer type that holds the count and all the values of this one: itself, if it can."""
    if count <= largest_integers(type)[1]:
        return type
    return S32 if count <= largest_integers(S32)[1] else S64


@functools.cache
def holds(wide: ElementType, narrow: ElementType) -> bool:
    """Whether every value of `narrow` is one of `wide` too. Floats below 16 bits hold only their own."""
    if wide is narrow:
        return True
    if wide.is_complex or narrow.is_complex or wide.kind is Kind.BOOL or (wide.is_float and wide.bits < 16):
        return False
    if not narrow.is_float:
        (lowest, highest), (low, high) = map(largest_integers, (wide, narrow))
        return lowest <= low and high <= highest
    if not wide.is_float:
        return False
    outer, inner = (ml_dtypes.finfo(type.dtype) for type in (wide, narrow))
    has_range = float(outer.max) >= float(inner.max)
    is_as_fine = outer.nmant >= inner.nmant and outer.minexp - outer.nmant <= inner.minexp - inner.nmant
    return has_range and is_as_fine


def before_widening(value: Instruction) -> Instruction:
    """The same numbers as they were before any exact conversions, even if they were rearranged since."""
    if value.opcode not in ("convert", "reshape", "transpose"):
        return value
    (operand,) = value.operands
    if value.opcode == "convert":
        return before_widening(operand) if holds(value.element_type, operand.element_type) else value
    source = before_widening(operand)
    return (
        value if source is operand else value.changed(Shape(source.element_type, value.dimensions), [source])
    )
