"""States products as problems, with their operands in the types that they have in the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from codegen.targets.units import Format, Formats
from codegen.tensor.expression import Expression
from codegen.tensor.index import Axis, Index
from codegen.tensor.problems import Groups
from transfer.element_type import BF16, F16, S8, S16, U8, ElementType
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering.elements import Elements, arranged, clamped, padded, scalar

ELEMENT_TYPES: dict[Format, ElementType] = {"s8": S8, "u8": U8, "s16": S16, "bf16": BF16, "f16": F16}
"""That of each narrow format."""
_FORMATS = {element_type: format for format, element_type in ELEMENT_TYPES.items()}


class Terms(NamedTuple):
    """What a product sums, and the point of its result that gets the sum."""

    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Sequence[Axis]
    reduced: Sequence[Axis]
    lhs: Expression
    rhs: Expression
    result: Sequence[Index]


def format_of(factor: Instruction) -> Format:
    return _FORMATS.get(factor.element_type, "wide")


def formats_of(product: Instruction) -> Formats:
    """The formats of the first two operands of a product or convolution whose accumulation is widened."""
    lhs, rhs = map(format_of, product.operands[:2])
    return lhs, rhs


def keeps_subnormals(product: Instruction) -> bool:
    """Whether a product or convolution asks for the precision at which no subnormal counts as zero."""
    attributes = product.attributes
    return (
        attributes.convolution if product.opcode == "convolution_call" else attributes
    ).precision == "HIGHEST"


def dot_terms(dot: Instruction, values: Elements) -> Terms:
    sides = dot_sides(dot)
    sizes = dot.operands[0].dimensions
    batch = [Axis(sizes[axis]) for axis in sides[0].batching]
    reduced = [Axis(sizes[axis]) for axis in sides[0].contracting]
    free, factors = [], []
    for side, operand in zip(sides, dot.operands, strict=True):
        free.append([Axis(operand.dimensions[axis]) for axis in side.free])
        point = [axis.index for axis in batch + reduced + free[-1]]
        factors.append(values.at(operand, arranged(point, side.batching + side.contracting + side.free)))
    rows, columns = free
    lhs, rhs = factors
    return Terms(batch, rows, columns, reduced, lhs, rhs, [axis.index for axis in batch + rows + columns])


def ragged_terms(dot: Instruction, values: Elements) -> tuple[Terms, Groups]:
    left, right, ends = dot.operands
    *batch, row, term = map(Axis, left.dimensions)
    column = Axis(right.dimensions[-1])
    group = Axis(ends.dimensions[-1])
    outer = [axis.index for axis in batch]
    lhs = values.at(left, [*outer, row.index, term.index])
    if dot.attributes.ragged == "rows":
        ragged = row
        rhs = values.at(right, [*outer, group.index, term.index, column.index])
    else:
        ragged = term
        rhs = values.at(right, [*outer, term.index, column.index])
        batch.insert(0, group)
    before = padded(ends, [*outer, group.index - 1], [1] * ends.rank, scalar(0, ends.element_type))
    start = clamped(values.run(before), ends.element_type, ragged.extent)
    stop = clamped(values.at(ends, [*outer, group.index]), ends.element_type, ragged.extent)
    result = [axis.index for axis in (*batch, row, column)]
    return Terms(batch, [row], [column], [term], lhs, rhs, result), Groups(group, ragged, start, stop)
