"""Makes narrow products, reductions and scans accumulate in 32 bits, and turns tiny products into sums."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import BF16, F16, F32, F64, PRED, S8, S16, S32, S64, U8, U32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.opcodes import PRODUCTS
from xla_backend.hlo.widening import accumulating_in_f32, before_widening, holds
from xla_backend.passes.base import RewritePass

_NARROW_FACTORS = {F32: (BF16, F16), S32: (S8, U8, S16), U32: (S8, U8, S16)}
"""The types that a product's operands may keep, best first, by the type of its sums."""


def _accumulator(types: list[ElementType]) -> ElementType:
    """The type of a product's sums, from its result's and then its operands'."""
    if any(element_type.is_float for element_type in types):
        return F64 if F64 in types else F32
    wide = S64 if any(element_type.bits == 64 for element_type in types) else S32
    # Integers wrap alike whatever their sign, so any of a width serves.
    return types[0] if types[0].bits == wide.bits else wide


def _factors(operands: Sequence[Instruction], sums: ElementType) -> list[Instruction]:
    """The operands in the narrowest types that schedules take for such sums."""
    sources = list(map(before_widening, operands))
    narrow = _NARROW_FACTORS.get(sums, ())
    choices = [[type for type in narrow if holds(type, source.element_type)] for source in sources]
    shared = [type for type in choices[0] if type in choices[1]]
    factors = []
    for operand, source, types in zip(operands, sources, choices, strict=True):
        if source.element_type in types:
            factors.append(source)
        elif types and all(choices):
            factors.append(ops.convert(source, (shared or types)[0]))
        else:
            factors.append(ops.convert(operand, sums))
    return factors


def _widen_product(instruction: Instruction) -> Instruction | None:
    result_type = instruction.element_type
    operands = instruction.operands[:2]
    if result_type.is_integer:
        # A float operand of an integer product is converted first, as XLA does.
        operands = tuple(ops.convert(x, result_type) if x.element_type.is_float else x for x in operands)
    wide = _accumulator([result_type, *(operand.element_type for operand in operands)])
    factors = _factors(operands, wide)
    given, wanted = ([x.element_type for x in values] for values in (instruction.operands[:2], factors))
    if result_type is wide and given == wanted:
        return None
    product = instruction.changed(Shape(wide, instruction.dimensions), [*factors, *instruction.operands[2:]])
    return ops.compare(product, "NE", 0) if result_type is PRED else ops.convert(product, result_type)


def _widen_reduction(instruction: Instruction) -> Instruction | None:
    body = accumulating_in_f32(instruction.computations[0])
    if body is instruction.computations[0]:
        return None
    types = [result.element_type for result in body.results]
    operands = map(ops.convert, instruction.operands, itertools.cycle(types))
    shape = Shape.tuple_of(Shape(type, instruction.result_dimensions) for type in types)
    totals = ops.unpack(instruction.changed(shape, operands, [body]))
    return ops.make_tuple(list(map(ops.convert, totals, (x.element_type for x in instruction.result_shapes))))


def _as_sum_of_products(dot: Instruction, costs: PassCosts) -> Instruction | None:
    """A product with few terms as a multiplication and a short reduction, which fuse with its neighbours."""
    sides = dot_sides(dot)
    terms = [dot.operands[0].dimensions[axis] for axis in sides[0].contracting]
    most = costs.most_unrolled_terms_when_small if traits.is_small(dot) else costs.most_unrolled_terms
    if math.prod(terms) > most:
        return None
    reduced = range(dot.rank, dot.rank + len(terms))
    free = iter(range(len(sides[0].batching), dot.rank))
    factors = []
    for side, operand in zip(sides, dot.operands, strict=True):
        places = {axis: place for place, axis in enumerate(side.batching)}
        places |= dict(zip(side.contracting, reduced, strict=True))
        mapping = [places[axis] if axis in places else next(free) for axis in range(operand.rank)]
        factors.append(
            ops.broadcast(ops.convert(operand, dot.element_type), (*dot.dimensions, *terms), mapping)
        )
    return ops.reduce_with("add", ops.elementwise("multiply", *factors), 0, reduced)


@dataclass(frozen=True)
class AccumulationWidening(RewritePass):
    """Afterwards sums have at least 32 bits. A product's operands have that type, or a narrow one above."""

    opcodes = ("convolution", "cumulative", "dot_general", "ragged_dot", "reduce", "reduce_window")

    costs: PassCosts

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode == "dot_general":
            return _widen_product(instruction) or _as_sum_of_products(instruction, self.costs)
        return (_widen_product if instruction.opcode in PRODUCTS else _widen_reduction)(instruction)
