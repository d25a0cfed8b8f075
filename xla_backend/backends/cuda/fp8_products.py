"""Finds the FP8 arrays behind a product's operands, which the program has widened and perhaps scaled."""

from __future__ import annotations

from typing import NamedTuple

from transfer import Shape
from transfer.element_type import F8E4M3FN, F8E5M2, F32, F64
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.widening import holds

FP8_PAIRS = {(F8E4M3FN, F8E4M3FN), (F8E4M3FN, F8E5M2), (F8E5M2, F8E4M3FN)}
"""The types of both operands that cuBLASLt takes."""


class _Scale(NamedTuple):
    """An array, and for each of its dimensions the one of the operand that it lies along."""

    value: Instruction
    axes: tuple[int, ...]


def _scale_of(broadcast: Instruction) -> _Scale:
    (source,) = broadcast.operands
    pairs = zip(source.dimensions, broadcast.attributes.broadcast_dimensions, strict=True)
    long = [(size, axis) for size, axis in pairs if size > 1]
    return _Scale(ops.reshape(source, [size for size, _ in long]), tuple(axis for _, axis in long))


def _unscaled(value: Instruction) -> tuple[Instruction, list[_Scale]]:
    """The value before it was widened and multiplied by broadcasts, and those."""
    if value.opcode == "convert" and holds(value.element_type, value.operands[0].element_type):
        return _unscaled(value.operands[0])
    if value.opcode == "transpose":
        order = value.attributes.permutation
        source, scales = _unscaled(value.operands[0])
        return ops.transpose(source, order), [_Scale(x, tuple(map(order.index, axes))) for x, axes in scales]
    if value.opcode == "multiply" and value.element_type.bits >= 16:
        for operand, factor in value.operands, value.operands[::-1]:
            if factor.opcode == "broadcast_in_dim" and operand.opcode in ("convert", "transpose"):
                source, scales = _unscaled(operand)
                return source, [*scales, _scale_of(factor)]
    return value, []


def as_fp8_product(dot: Instruction) -> tuple[Instruction, Instruction] | None:
    """A product of FP8 arrays, and the dot's value from it. Scales follow it, so none may vary by term."""
    sources, scales = zip(*map(_unscaled, dot.operands), strict=True)
    is_narrow_float = dot.element_type.is_float and dot.element_type is not F64
    if tuple(x.element_type for x in sources) not in FP8_PAIRS or not is_narrow_float:
        return None
    value = product = dot.changed(Shape(F32, dot.dimensions), sources)
    first_free = len(dot.attributes.lhs_batching_dimensions)
    for side, own in zip(dot_sides(dot), scales, strict=True):
        places = {axis: place for place, axis in enumerate(side.batching)}
        places |= {axis: place for place, axis in enumerate(side.free, first_free)}
        first_free += len(side.free)
        for scale, axes in own:
            if not places.keys() >= set(axes):
                return None
            factor = ops.broadcast(ops.convert(scale, F32), dot.dimensions, [places[axis] for axis in axes])
            value = ops.elementwise("multiply", value, factor)
    return product, ops.convert(value, dot.element_type)
