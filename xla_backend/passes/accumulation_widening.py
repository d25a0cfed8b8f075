"""Makes narrow products, reductions and scans accumulate in 32 bits, and turns tiny products into sums."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from transfer.element_type import F32, F64, PRED, S32, S64, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.widening import accumulating_in_f32
from xla_backend.passes.base import RewritePass

_FEW_TERMS = 2
_FEW_TERMS_WHEN_SMALL = 8


def _accumulator(types: list[ElementType]) -> ElementType:
    """The result's type comes first. Integers wrap alike whatever their sign, so any of a width serves."""
    if any(element_type.is_float for element_type in types):
        return F64 if F64 in types else F32
    wide = S64 if any(element_type.bits == 64 for element_type in types) else S32
    return types[0] if types[0].bits == wide.bits else wide


def _widen_product(instruction: Instruction) -> Instruction | None:
    result_type, operands = instruction.element_type, instruction.operands
    if result_type.is_integer:
        # A float operand of an integer product is converted first, as XLA does.
        operands = tuple(ops.convert(x, result_type) if x.element_type.is_float else x for x in operands)
    wide = _accumulator([result_type, *(operand.element_type for operand in operands)])
    if all(value.element_type is wide for value in (instruction, *instruction.operands)):
        return None
    widened = [ops.convert(operand, wide) for operand in operands]
    product = Instruction(
        instruction.opcode, Shape(wide, instruction.dimensions), widened, instruction.attributes
    )
    return ops.compare(product, "NE", 0) if result_type is PRED else ops.convert(product, result_type)


def _widen_reduction(instruction: Instruction) -> Instruction | None:
    body = accumulating_in_f32(instruction.computations[0])
    if body is instruction.computations[0]:
        return None
    shapes = instruction.shape.tuple_shapes
    types = [result.element_type for result in body.results]
    operands = map(ops.convert, instruction.operands, itertools.cycle(types))
    wide_shape = Shape.tuple_of(Shape(type, shapes[0].dimensions) for type in types)
    wide = Instruction(instruction.opcode, wide_shape, operands, instruction.attributes, [body])
    return ops.make_tuple(
        [ops.convert(x, shape.element_type) for x, shape in zip(ops.unpack(wide), shapes, strict=True)]
    )


def _as_sum_of_products(dot: Instruction) -> Instruction | None:
    """A product with few terms fuses with its neighbours once it is a multiply and a short reduction."""
    attributes, (lhs, _) = dot.attributes, dot.operands
    terms = [lhs.dimensions[axis] for axis in attributes.lhs_contracting_dimensions]
    if math.prod(terms) > (_FEW_TERMS_WHEN_SMALL if traits.is_small(dot) else _FEW_TERMS):
        return None
    reduced = range(dot.rank, dot.rank + len(terms))
    free = iter(range(len(attributes.lhs_batching_dimensions), dot.rank))
    factors = []
    for side, operand in zip(("lhs", "rhs"), dot.operands, strict=True):
        places = {axis: place for place, axis in enumerate(attributes[f"{side}_batching_dimensions"])}
        places |= dict(zip(attributes[f"{side}_contracting_dimensions"], reduced, strict=True))
        mapping = [places[axis] if axis in places else next(free) for axis in range(operand.rank)]
        factors.append(ops.broadcast(operand, (*dot.dimensions, *terms), mapping))
    return ops.reduce_with("add", ops.elementwise("multiply", *factors), 0, reduced)


@dataclass(frozen=True)
class AccumulationWidening(RewritePass):
    opcodes = ("convolution", "cumulative", "dot_general", "reduce", "reduce_window")

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode in ("reduce", "reduce_window", "cumulative"):
            return _widen_reduction(instruction)
        if instruction.opcode == "dot_general":
            return _widen_product(instruction) or _as_sum_of_products(instruction)
        return _widen_product(instruction) if instruction.opcode == "convolution" else None
