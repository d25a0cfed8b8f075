"""Turns sort and top_k into an argsort and gathers, on unsigned keys where the comparator allows."""

from __future__ import annotations

from collections.abc import Sequence

from transfer.element_type import ELEMENT_TYPES, F32, S8, U8, Kind
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline_elementwise
from xla_backend.hlo.traits import attribute_key
from xla_backend.passes.base import RewritePass
from xla_backend.support.errors import UnsupportedError


def _ordered_bits(key: Instruction) -> Instruction:
    """An unsigned integer in the same order as the key; floats are in total order."""
    kind = key.element_type.kind
    if key.element_type.bits < 16:
        key = ops.convert(key, F32 if kind is Kind.FLOAT else S8 if kind is Kind.SIGNED else U8)
    width = key.element_type.bits
    bits = ops.bitcast_convert(key, ELEMENT_TYPES[f"u{width}"])
    top = 1 << (width - 1)
    if kind is Kind.FLOAT:
        signs = ops.elementwise("shift_right_arithmetic", bits, width - 1)
        return ops.elementwise("xor", bits, ops.elementwise("or", signs, top))
    return ops.elementwise("xor", bits, top) if kind is Kind.SIGNED else bits


def _keys(comparator: Computation) -> list[tuple[Instruction, bool]] | None:
    """The functions of an element that it compares, lexicographically, and whether each descends."""
    # Mirror images, which do the same to the left and to the right element, share a number.
    numbers = {parameter: number // 2 for number, parameter in enumerate(comparator.parameters)}
    sides = {parameter: {number % 2} for number, parameter in enumerate(comparator.parameters)}
    known: dict[object, int] = {}
    for x in comparator.instructions[len(comparator.parameters) :]:
        form = x.opcode, x.shape, attribute_key(x), *[numbers[operand] for operand in x.operands]
        numbers[x] = known.setdefault(form, -len(known) - 1)
        sides[x] = set().union(*(sides[operand] for operand in x.operands))

    def compared(x: Instruction, directions: Sequence[str]) -> Instruction | None:
        """The left element's key, if `x` compares it with the right one's."""
        if x.opcode != "compare" or x.attributes.comparison_direction not in directions:
            return None
        left, right = x.operands
        is_ordered = x.attributes.total_order or not left.element_type.is_float
        is_left_first = sides[left] == {0} and sides[right] == {1}
        return left if is_ordered and is_left_first and numbers[left] == numbers[right] else None

    found = []
    rest = comparator.results[0]
    while True:
        first, tie = rest.operands if rest.opcode == "or" else (rest, None)
        key = compared(first, ("LT", "GT"))
        if key is None:
            return None
        found.append((key, first.attributes.comparison_direction == "GT"))
        if tie is None:
            return found
        if tie.opcode != "and" or compared(tie.operands[0], ("EQ",)) is not key:
            return None
        rest = tie.operands[1]


def _order(rows: Sequence[Instruction], comparator: Computation) -> Instruction:
    """The argsort of the last dimension: by unsigned keys if they can be found, else by the comparator."""
    length = rows[0].dimensions[-1]
    if found := _keys(comparator):
        function = Computation(comparator.parameters[::2], [key for key, _ in found])
        if keys := inline_elementwise(function, rows):
            pairs = zip(map(_ordered_bits, keys), found, strict=True)
            unsigned = [ops.elementwise("not", x) if descends else x for x, (_, descends) in pairs]
            return ops.argsort(unsigned, length)
    return ops.argsort(rows, length, comparator)


class SortRewriter(RewritePass):
    """Leaves `argsort` as the only op that sorts."""

    opcodes = ("sort", "top_k")

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        first = instruction.operands[0]
        dimension = instruction.attributes.dimension if instruction.opcode == "sort" else first.rank - 1
        if first.dimensions[dimension] >= 2**31:
            raise UnsupportedError(f"rows of 2^31 elements or more cannot be sorted: {instruction!r}")
        if instruction.opcode == "top_k":
            positions = ops.argsort([ops.elementwise("not", _ordered_bits(first))], instruction.attributes.k)
            return ops.make_tuple([ops.take(first, positions, first.rank - 1), positions])
        order = [*(axis for axis in range(first.rank) if axis != dimension), dimension]
        rows = [ops.transpose(operand, order) for operand in instruction.operands]
        positions = _order(rows, instruction.computations[0])
        back = [order.index(axis) for axis in range(first.rank)]
        return ops.make_tuple([ops.transpose(ops.take(x, positions, first.rank - 1), back) for x in rows])
