"""Moves the zero points of quantised operands out of integer products, so that the factors stay bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import S32, U32
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.hlo.widening import before_widening
from xla_backend.passes.base import RewritePass

_EXACT = ("add", "broadcast_in_dim", "convert", "reshape", "subtract", "transpose")


def _is_bytes(value: Instruction) -> bool:
    return before_widening(value).element_type.bits <= 8


def _split(value: Instruction, contracting: tuple[int, ...]) -> tuple[Instruction, Instruction] | None:
    """Widened bytes and an offset that is the same for all terms, if the value is their sum or difference."""
    if value.opcode not in ("add", "subtract"):
        return None
    for codes, offset in [value.operands, value.operands[::-1]][: 2 if value.opcode == "add" else 1]:
        if offset.opcode == "broadcast_in_dim" and _is_bytes(codes):
            sizes = zip(offset.attributes.broadcast_dimensions, offset.operands[0].dimensions, strict=True)
            if not any(size > 1 and axis in contracting for axis, size in sizes):
                return codes, offset
    return None


def _is_known(value: Instruction) -> bool:
    """Whether it is made of constants alone, in the ways that quantised weights are."""
    return all(x.opcode == "constant" or x.opcode in _EXACT for x in post_order([value], ()))


def _offset_product(dot: Instruction, number: int, offset: Instruction) -> Instruction:
    """The product with an operand replaced by an offset, from the sums of the other operand's terms."""
    sides = dot_sides(dot)
    other = dot.operands[1 - number]
    sums = ops.reduce_with("add", other, 0, sides[1 - number].contracting)
    if _is_known(other):
        sums = ops.constant(evaluate_constant(sums))
    limits = [1 if axis in sides[number].contracting else size for axis, size in enumerate(offset.dimensions)]
    first_term = ops.slice_(offset, [0] * offset.rank, limits)
    factors: list[Instruction] = []
    for side, values, operand in zip(
        sides, [first_term, sums] if number == 0 else [sums, first_term], dot.operands, strict=True
    ):
        start = len(side.batching) + (len(sides[0].free) if factors else 0)
        places = {axis: place for place, axis in enumerate(side.batching)}
        places |= {axis: place for place, axis in enumerate(side.free, start)}
        kept = sorted(places)
        matrix = ops.reshape(values, [operand.dimensions[axis] for axis in kept])
        factors.append(ops.broadcast(matrix, dot.dimensions, [places[axis] for axis in kept]))
    return ops.elementwise("multiply", *factors)


@dataclass(frozen=True)
class ZeroPointExtraction(RewritePass):
    """The sum of `(x - z) * w` is that of `x * w`, less `z` times that of `w`. Wrapping keeps this exact."""

    opcodes = ("dot_general",)

    costs: PassCosts

    def rewrite(self, dot: Instruction) -> Instruction | None:
        if dot.element_type not in (S32, U32) or any(
            x.element_type is not dot.element_type for x in dot.operands
        ):
            return None
        sides = dot_sides(dot)
        splits = [_split(x, side.contracting) for x, side in zip(dot.operands, sides, strict=True)]
        if not all(split or _is_bytes(x) for split, x in zip(splits, dot.operands, strict=True)):
            return None
        for number, split in enumerate(splits):
            value, other = dot.operands[number], dot.operands[1 - number]
            uses = math.prod(value.dimensions[axis] for axis in sides[number].free)
            if split and (uses >= self.costs.fewest_uses_of_term_sums or _is_known(other)):
                codes, offset = split
                operands = [codes, other] if number == 0 else [other, codes]
                return ops.elementwise(
                    value.opcode, dot.with_operands(operands), _offset_product(dot, number, offset)
                )
        return None
