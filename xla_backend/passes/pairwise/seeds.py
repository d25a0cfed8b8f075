"""Tells the ops that may start a plane: those that make many pairs from little data."""

from __future__ import annotations

import math

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.attributes import FoldKind
from xla_backend.hlo.ir import Computation, Instruction

VIEWS = frozenset({"broadcast_in_dim", "reshape", "transpose"})
BOUNDARIES = frozenset({"case", "optimization_barrier", "while"})
"""Ops across which no plane reaches."""
_FOLD_KINDS: dict[str, FoldKind] = {"add": "add", "maximum": "maximum"}


def is_pointwise(op: Instruction) -> bool:
    """Whether each element comes from one element of each operand, and none is repeated."""
    if op.opcode in VIEWS:
        return op.shape.element_count == op.operands[0].shape.element_count
    return op.opcode in opcodes.ELEMENTWISE


def fold_kind(reduce: Instruction) -> FoldKind | None:
    """That of a reduction of one array of floats."""
    monoids = traits.monoids(reduce.computations[0])
    is_plain = monoids and len(monoids) == 1 and monoids[0].element_type.is_float
    return _FOLD_KINDS.get(monoids[0].opcode) if monoids and is_plain else None


def is_short_product(op: Instruction, costs: PassCosts) -> bool:
    if op.opcode != "dot_general" or not all(x.element_type.is_float for x in (op, *op.operands)):
        return False
    depth = math.prod(op.operands[0].dimensions[axis] for axis in op.attributes.lhs_contracting_dimensions)
    return 0 < depth <= costs.deepest_pair_product


def is_short_sum(op: Instruction, costs: PassCosts) -> bool:
    """Whether it sums a few elementwise values, as a distance over coordinates does."""
    if op.opcode != "get_tuple_element" or (reduce := op.operands[0]).opcode != "reduce":
        return False
    is_short = 0 < traits.reduced_count(reduce) <= costs.longest_pair_sum
    return is_short and fold_kind(reduce) == "add" and reduce.operands[0].opcode in opcodes.ELEMENTWISE


def _is_outer_op(op: Instruction) -> bool:
    """Whether it combines two arrays of floats that are broadcast in different ways."""
    if op.opcode not in opcodes.BINARY or not op.element_type.is_float:
        return False
    if any(x.opcode != "broadcast_in_dim" or traits.splat_value(x) is not None for x in op.operands):
        return False
    return not any(map(is_pointwise, op.operands))


def seeds_of(computation: Computation, costs: PassCosts) -> list[Instruction]:
    """The ops that may start a plane, the most telling kind first, and of those the largest."""
    large = [x for x in computation.instructions if x.shape.element_count >= costs.fewest_pairs]
    large.sort(key=lambda x: -x.shape.element_count)
    return [
        *(x for x in large if is_short_product(x, costs)),
        *(x for x in large if is_short_sum(x, costs)),
        *filter(_is_outer_op, large),
    ]
