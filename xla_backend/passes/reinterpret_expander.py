"""Spells out the casts between element widths, for memory that may be big-endian or only aligned for the
narrower type."""

from __future__ import annotations

from transfer.element_type import ELEMENT_TYPES
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


class ReinterpretExpander(RewritePass):
    """Joins or parts elements by shifts, the first one lowest. A `reinterpret` of one width stays."""

    opcodes = ("reinterpret",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        (operand,) = instruction.operands
        source, result = operand.element_type.real_type, instruction.element_type.real_type
        if source.bits == result.bits:
            return None
        narrow, wide = (ELEMENT_TYPES[f"u{bits}"] for bits in sorted([source.bits, result.bits]))
        groups = (operand.shape.byte_size // wide.byte_size, wide.bits // narrow.bits)
        shifts = ops.elementwise("multiply", ops.iota(Shape(wide, groups), 1), narrow.bits)
        if source.bits < result.bits:
            pieces = ops.convert(ops.reinterpret(operand, Shape(narrow, groups)), wide)
            bits = ops.reduce_with("or", ops.elementwise("shift_left", pieces, shifts), 0, [1])
        else:
            wholes = ops.broadcast(ops.reinterpret(operand, Shape(wide, groups[:1])), groups, [0])
            bits = ops.convert(ops.elementwise("shift_right_logical", wholes, shifts), narrow)
        return ops.reinterpret(bits, instruction.shape)
