"""Turns `ragged_dot` into a masked `dot_general`, as JAX does, for backends that do not know the op."""

from __future__ import annotations

from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.widening import counting_to
from xla_backend.passes.base import RewritePass


def group_starts(ends: Instruction) -> Instruction:
    """Zero, and then all the ends but the last."""
    group = ends.rank - 1
    padded = ops.pad(ends, 0, [*[0] * group, 1], [0] * ends.rank)
    return ops.slice_in_dimension(padded, group, 0, ends.dimensions[group])


def _for_each_group(operand: Instruction, ends: Instruction, ragged: int) -> Instruction:
    """[..., groups, rows, columns], in which the matrix's axis `ragged` is zero outside each group."""
    group = ends.rank - 1
    dimensions = (*ends.dimensions, *operand.dimensions[-2:])
    ends = ops.convert(ends, counting_to(dimensions[ragged], ends.element_type))
    starts = group_starts(ends)
    start, stop = (ops.broadcast(bound, dimensions, range(ends.rank)) for bound in (starts, ends))
    position = ops.iota(Shape(ends.element_type, dimensions), len(dimensions) + ragged)
    is_inside = ops.elementwise("and", ops.compare(start, "LE", position), ops.compare(position, "LT", stop))
    copies = ops.broadcast(operand, dimensions, [*range(group), group + 1, group + 2])
    return ops.select(is_inside, copies, 0)


class RaggedDotExpander(RewritePass):
    """The product then does every group's work on every row, so a NaN in one group's matrix reaches all."""

    opcodes = ("ragged_dot",)

    def rewrite(self, instruction: Instruction) -> Instruction:
        lhs, rhs, ends = instruction.operands
        if not ends.shape.element_count:
            return ops.full(instruction.shape, 0)
        group = ends.rank - 1
        if instruction.attributes.ragged == "rows":
            lhs = _for_each_group(lhs, ends, -2)
            contracting = [group, group + 2], [group, group + 1]
            batch = [*range(group)]
        else:
            lhs = _for_each_group(lhs, ends, -1)
            rhs = _for_each_group(rhs, ends, -2)
            contracting = [group + 2], [group + 1]
            batch = [group, *range(group)]
        precision = instruction.attributes.precision
        return ops.dot_general(lhs, rhs, contracting, (batch, batch), instruction.element_type, precision)
