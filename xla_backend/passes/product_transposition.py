"""Makes a weight's gradient in the order in which it is wanted, by exchanging the product's operands.

JAX transposes such a product afterwards. Each kernel that needs it, such as an optimiser's, would then walk
all of its arrays in square tiles.
"""

from __future__ import annotations

from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import append_new, substitute
from xla_backend.passes.base import ComputationPass


def _chain(transpose: Instruction) -> list[Instruction]:
    """What a transpose is of, and what that is a conversion of, if it is one."""
    (operand,) = transpose.operands
    return [operand, *operand.operands] if operand.opcode == "convert" else [operand]


def _exchanged(transpose: Instruction) -> Instruction | None:
    """The transpose of a product as a product, if both operands have their terms first and so are alike."""
    dot = _chain(transpose)[-1]
    left, right = dot_sides(dot)
    batch, rows = len(left.batching), len(left.batching) + len(left.free)
    if transpose.attributes.permutation != (*range(batch), *range(rows, dot.rank), *range(batch, rows)):
        return None
    if any(min(side.free, default=0) <= max(side.contracting, default=0) for side in (left, right)):
        return None
    lhs, rhs = dot.operands
    contracting, batching = (right.contracting, left.contracting), (right.batching, left.batching)
    product = ops.dot_general(rhs, lhs, contracting, batching, dot.element_type, dot.attributes.precision)
    append_new(dict.fromkeys(dot.operands), [product], dot.location)
    return None if rhs.opcode == "constant" else ops.convert(product, transpose.element_type)


class ProductTransposition(ComputationPass):
    """It leaves a product that is also needed as it is."""

    def run_on(self, computation: Computation) -> Computation:
        transposes = (x for x in computation.instructions if x.opcode == "transpose")
        if not (candidates := [x for x in transposes if _chain(x)[-1].opcode == "dot_general"]):
            return computation
        users, results = computation.users(), set(computation.results)
        alone = (x for x in candidates if all(len(users[y]) == 1 and y not in results for y in _chain(x)))
        replaced = {x: product for x in alone if (product := _exchanged(x))}
        return substitute(computation, replaced) if replaced else computation
