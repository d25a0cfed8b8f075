"""Finds the *stacks* that a loop fills slot by slot, and reads stacks that exist only as a formula.

Such a *lazy* stack is a `tiled_call` of the formula. Each of its leaves is a stack too, or serves all slots.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xla_backend.hlo import ops, traits
from xla_backend.hlo.arrays import Array, concatenate, window
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline, inline_elementwise
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination
from xla_backend.passes.pairwise.recipes import Formula, maker_of, unshaped
from xla_backend.passes.trip_counting import TripCounting


class Stack(NamedTuple):
    """A carry of which each trip writes another slot, until all are written, and which no trip reads."""

    number: int
    value: Instruction
    slot: Instruction
    order: bytes
    """Equal for stacks whose slots are written in the same order."""


def _slots(loop: Instruction, index: Instruction, trips: int) -> np.ndarray | None:
    """The values that a scalar takes in a counting loop, if they follow from the counter alone."""
    condition, body = loop.computations
    number = condition.parameters.index(condition.results[0].operands[0])
    step = traits.splat_value(body.results[number].operands[1])
    if step is None:
        return None
    start = traits.splat_value(loop.operands[number])
    function = Computation([body.parameters[number]], [index])
    if any(x.opcode == "parameter" for x in function.instructions[1:]):
        return None
    counts = ops.constant(start + step * np.arange(trips, dtype=start.dtype))
    results = inline_elementwise(function, [counts])
    return None if results is None else evaluate_constant(results[0])


def stacks_of(loop: Instruction) -> Iterator[Stack]:
    condition, body = loop.computations
    trips = (TripCounting().rewrite(loop) or loop).attributes.trip_count
    users = body.users() | condition.users()
    for number, update in enumerate(body.results if trips else ()):
        if update.opcode != "dynamic_update_slice" or not update.rank:
            continue
        carry, value, index, *_ = update.operands
        is_slot = update.dimensions[0] == trips and value.dimensions == (1, *update.dimensions[1:])
        if not is_slot or carry is not body.parameters[number] or users[carry] != [update]:
            continue
        if users[update] or users[condition.parameters[number]]:
            continue
        if carry in body.results or body.results.count(update) > 1:
            continue
        slots = _slots(loop, index, update.dimensions[0])
        if slots is not None and np.array_equal(np.sort(slots), np.arange(update.dimensions[0])):
            yield Stack(number, value, index, slots.astype(np.int64).tobytes())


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
