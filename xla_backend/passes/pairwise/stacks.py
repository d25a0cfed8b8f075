"""Reads the stacks of loops that exist only as a formula.

Such a *lazy* stack is a `tiled_call` of the formula. Each of its leaves is a stack too, or serves all slots.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xla_backend.hlo import ops, traits
from xla_backend.hlo.arrays import Array, concatenate, window
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination
from xla_backend.passes.pairwise.recipes import Formula, maker_of, unshaped


def contents(value: Instruction) -> Hashable:
    """A key that only arrays with the same elements in the same order share."""
    value = unshaped(value)
    if value.opcode == "concatenate" and value.attributes.dimension == 0:
        return tuple(map(contents, value.operands))
    return value


class LazyStack(NamedTuple):
    formula: Formula
    slots: int

    def array(self, dimensions: Sequence[int]) -> Instruction:
        """All its elements. A single slot is computed in place."""
        computation, leaves = self.formula
        if self.slots == 1:
            pairs = zip(leaves, computation.parameters, strict=True)
            (array,) = inline(computation, [ops.reshape(x, parameter.dimensions) for x, parameter in pairs])
        else:
            (array,) = ops.unpack(ops.tiled_call(computation, self.slots, leaves, [1] * len(leaves)))
        return ops.reshape(array, dimensions)

    def is_shared(self, number: int) -> bool:
        """Whether one value of a leaf serves all slots."""
        computation, leaves = self.formula
        return leaves[number].shape.element_count == computation.parameters[number].shape.element_count

    def leaf(self, number: int) -> Array:
        """A leaf with a first dimension for the slots."""
        sizes = self.formula.computation.parameters[number].dimensions
        array = Array(self.formula.leaves[number]).reshape(
            1 if self.is_shared(number) else self.slots, *sizes
        )
        return array.broadcast_to([self.slots, *sizes])


def lazy_stack(value: Instruction) -> LazyStack | None:
    call = maker_of(unshaped(value))
    if call.opcode != "tiled_call":
        return None
    return LazyStack(Formula(call.computations[0], list(call.operands)), call.attributes.count)


def sliced(op: Instruction) -> Instruction | None:
    """A slice of whole slots of a lazy stack, by way of slices of its leaves."""
    whole = op.operands[0]
    stack = lazy_stack(whole)
    if stack is None or op.dimensions[1:] != whole.dimensions[1:] or stack.slots % whole.dimensions[0]:
        return None
    if not op.dimensions[0] or (op.opcode == "slice" and op.attributes.strides[0] != 1):
        return None
    start = op.attributes.start_indices[0] if op.opcode == "slice" else Array(op.operands[1])
    run = stack.slots // whole.dimensions[0]
    computation, leaves = stack.formula
    for number, parameter in enumerate(computation.parameters):
        if not stack.is_shared(number):
            runs = stack.leaf(number).reshape(whole.dimensions[0], run, *parameter.dimensions)
            leaves[number] = window(runs, 0, start, op.dimensions[0]).instruction
    return LazyStack(Formula(computation, leaves), run * op.dimensions[0]).array(op.dimensions)


def _flattened(stack: LazyStack) -> LazyStack:
    """A lazy stack of lazy stacks as one."""
    computation = stack.formula.computation
    inner = lazy_stack(computation.results[0])
    if inner is None or any(x.opcode != "parameter" for x in inner.formula.leaves):
        return stack
    leaves = []
    for place, number in enumerate(map(computation.parameters.index, inner.formula.leaves)):
        if stack.is_shared(number) and inner.is_shared(place):
            leaves.append(stack.formula.leaves[number])
            continue
        size = inner.formula.computation.parameters[place].shape.element_count
        runs = stack.leaf(number).reshape(stack.slots, 1 if inner.is_shared(place) else inner.slots, size)
        leaves.append(runs.broadcast_to([stack.slots, inner.slots, size]).instruction)
    return _flattened(LazyStack(Formula(inner.formula.computation, leaves), stack.slots * inner.slots))


def chained(stacks: Sequence[LazyStack]) -> LazyStack | None:
    """The slots of all the stacks, if they have one formula. An unrolled loop's trip writes several so."""
    stacks = list(map(_flattened, stacks))
    computations = [CommonSubexpressionElimination().run_on(x.formula.computation) for x in stacks]
    if len({traits.structure_key(Computation(x.parameters, x.results)) for x in computations}) > 1:
        return None
    leaves = list(stacks[0].formula.leaves)
    for number, first in enumerate(leaves):
        if not all(x.is_shared(number) and x.formula.leaves[number] is first for x in stacks):
            leaves[number] = concatenate([x.leaf(number) for x in stacks], 0).instruction
    return LazyStack(Formula(computations[0], leaves), sum(x.slots for x in stacks))
