"""Recognises how a scan reads and writes its stacks: arrays with one row for each trip."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from xla_backend.hlo import ops, traits
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import inline_elementwise, substitute


def rearranges(op: Instruction) -> bool:
    """Whether an op only converts or moves elements, and so is as well done on a whole stack."""
    if op.opcode == "broadcast_in_dim":
        places = list(op.attributes.broadcast_dimensions)
        return op.shape.element_count == op.operands[0].shape.element_count and places == sorted(places)
    return op.opcode in ("convert", "reshape", "transpose")


def base_of(value: Instruction) -> Instruction:
    """What the value is a rearrangement of."""
    while rearranges(value):
        value = value.operands[0]
    return value


def rearranged_like(value: Instruction, stack: Instruction) -> Instruction:
    """The stack of a value, from that of its base."""
    chain = []
    while rearranges(value):
        chain.append(value)
        value = value.operands[0]
    for step in reversed(chain):
        if step.opcode == "transpose":
            stack = ops.transpose(stack, [0, *(axis + 1 for axis in step.attributes.permutation)])
        else:
            stack = ops.convert(
                ops.reshape(stack, [stack.dimensions[0], *step.dimensions]), step.element_type
            )
    return stack


class Scan:
    """A loop of `trips` trips. A *direction* is 1 if they take a stack's rows in order, or -1 in reverse."""

    def __init__(self, loop: Instruction, trips: int) -> None:
        self.loop = loop
        self.trips = trips
        self.condition, self.body = loop.computations
        self.users = self.body.users()
        self.carries = self.body.parameters[: len(self.body.results)]
        self.operand_of = dict(zip(self.body.parameters, loop.operands, strict=True))
        (test,) = self.condition.results
        self.counter = self.body.parameters[self.condition.parameters.index(test.operands[0])]
        self.direction_of = functools.cache(self._direction_of)

    def _known(self, value: Instruction) -> Instruction | None:
        """An invariant scalar as a constant, if it is one."""
        number = None if value in self.carries else traits.splat_value(self.operand_of.get(value, value))
        return None if number is None else ops.constant(number, value.element_type)

    def _direction_of(self, index: Instruction) -> int | None:
        """That of the rows at an index, which is found by computing it for every trip."""
        following = self.body.results[self.carries.index(self.counter)]
        leaves = [
            x for x in post_order([index, following]) if x.opcode == "parameter" and x is not self.counter
        ]
        known = {x: constant for x in leaves if not x.rank and (constant := self._known(x))}
        if len(known) < len(leaves):
            return None
        step = int(traits.splat_value(known.get(following.operands[1], following.operands[1])))
        start = int(traits.splat_value(self.operand_of[self.counter]))
        counts = ops.constant(range(start, start + step * self.trips, step), self.counter.element_type)
        function = substitute(Computation([self.counter, *leaves], [index]), known, [self.counter])
        positions = inline_elementwise(function, [counts])
        rows = positions and evaluate_constant(positions[0])
        return next((x for x in (1, -1) if np.array_equal(rows, np.arange(self.trips)[::x])), None)

    def _direction(self, access: Instruction, window: Instruction) -> int | None:
        stack = access.operands[0]
        if stack.dimensions[:1] != (self.trips,) or window.dimensions != (1, *stack.dimensions[1:]):
            return None
        return self.direction_of(traits.start_operands(access)[0])

    def read_direction(self, value: Instruction) -> int | None:
        """The direction, if the value is this trip's row of an invariant."""
        stack = value.operands[0] if value.opcode == "dynamic_slice" else None
        return (
            self._direction(value, value) if stack in self.operand_of and stack not in self.carries else None
        )

    def is_private(self, number: int) -> bool:
        """Whether a carry serves only to make its next value, which serves nothing else."""
        carry, result = self.carries[number], self.body.results[number]
        tested = self.condition.parameters[number]
        if any(tested in x.operands for x in self.condition.instructions) or carry in self.body.results:
            return False
        return len(self.users[carry]) == 1 and not self.users[result] and self.body.results.count(result) == 1

    def write_direction(self, number: int) -> int | None:
        """The direction, if a carry is an output: each trip writes its row, and nothing reads it."""
        result = self.body.results[number]
        is_update = result.opcode == "dynamic_update_slice" and result.operands[0] is self.carries[number]
        return self._direction(result, result.operands[1]) if is_update and self.is_private(number) else None

    def before_loop(self, invariant: Instruction) -> Instruction:
        """An invariant value of the body, computed from the loop's operands."""
        outside = dict(self.operand_of)
        for x in post_order([invariant], self.operand_of):
            outside[x] = x.with_operands([outside[operand] for operand in x.operands])
        return outside[invariant]

    def stack_bytes(self) -> int:
        """What the loop's own inputs and outputs take."""
        return sum(x.shape.byte_size for x in self.body.parameters if x.dimensions[:1] == (self.trips,))

    def rebuilt(
        self,
        kept: Sequence[int],
        carries: Sequence[tuple[Instruction, Instruction, Instruction]] = (),
        invariants: Sequence[tuple[Instruction, Instruction]] = (),
        replaced: dict[Instruction, Instruction] | None = None,
    ) -> Instruction:
        """The loop with only some of its carries, and after those more carries and more invariants.

        Each new one is an operand and a parameter, and for a carry also its next value.
        """

        def arranged(old: Sequence[Instruction], new: Sequence[Instruction]) -> list[Instruction]:
            middle, last = new[: len(carries)], new[len(carries) :]
            return [*(old[number] for number in kept), *middle, *old[len(self.carries) :], *last]

        added = [*carries, *invariants]
        results = [*(self.body.results[number] for number in kept), *(x for *_, x in carries)]
        live = set(post_order(results))
        parameters = arranged(self.body.parameters, [x[1] for x in added])
        body = Computation(parameters, results, [x for x in self.body.instructions if x in live])
        tested = arranged(self.condition.parameters, [ops.parameter(x[1].shape) for x in added])
        condition = Computation(tested, self.condition.results)
        operands = arranged(self.loop.operands, [x[0] for x in added])
        return ops.while_(condition, substitute(body, replaced) if replaced else body, operands)
