"""Recognises how a scan reads and writes its stacks: arrays with one row for each trip."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xla_backend.hlo import ops, traits
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import inline_elementwise, substitute
from xla_backend.passes.trip_counting import trip_count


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


class Stack(NamedTuple):
    """A carry of which each trip writes another row, until all are written, and which no trip reads."""

    number: int
    value: Instruction
    slot: Instruction
    order: bytes
    """Equal for stacks whose rows are written in the same order."""


class Scan:
    """A loop of `trips` trips. A *direction* is 1 if they take a stack's rows in order, or -1 in reverse."""

    def __init__(self, loop: Instruction, trips: int) -> None:
        self.loop = loop
        self.trips = trips
        self.condition, self.body = loop.computations
        self.users = self.body.users()
        self._tests = self.condition.users()
        self._returned = collections.Counter(self.body.results)
        self.carries = self.body.parameters[: len(self.body.results)]
        self.operand_of = dict(zip(self.body.parameters, loop.operands, strict=True))
        (test,) = self.condition.results
        self.counter = self.body.parameters[self.condition.parameters.index(test.operands[0])]
        self._rows_at = functools.cache(self._compute_rows)

    def _number(self, value: Instruction) -> np.ndarray | None:
        """A scalar that is the same constant on every trip."""
        return None if value in self.carries else traits.splat_value(self.operand_of.get(value, value))

    def _on_each_trip(self, parameter: Instruction) -> np.ndarray | None:
        """The values of a parameter that is a constant integer, or that counts in constant steps."""
        start = traits.splat_value(self.operand_of[parameter])
        if start is None or parameter.rank or start.dtype.kind not in "iu":
            return None
        if parameter not in self.carries:
            return np.full(self.trips, start)
        following = self.body.results[self.carries.index(parameter)]
        counts = following.opcode == "add" and following.operands[0] is parameter
        step = self._number(following.operands[1]) if counts else None
        return None if step is None else start + step * np.arange(self.trips).astype(start.dtype)

    def _compute_rows(self, index: Instruction) -> np.ndarray | None:
        """An index on every trip, if it follows from counters alone."""
        leaves = [x for x in post_order([index]) if x.opcode == "parameter"]
        values = [ops.constant(x) for x in map(self._on_each_trip, leaves) if x is not None]
        if not leaves or len(values) < len(leaves):
            return None
        positions = inline_elementwise(Computation(leaves, [index]), values)
        return None if positions is None else evaluate_constant(positions[0])

    def direction_of(self, index: Instruction) -> int | None:
        rows = self._rows_at(index)
        if rows is None:
            return None
        return next((x for x in (1, -1) if np.array_equal(rows, np.arange(self.trips)[::x])), None)

    def _is_row(self, window: Instruction, stack: Instruction) -> bool:
        return stack.dimensions[:1] == (self.trips,) and window.dimensions == (1, *stack.dimensions[1:])

    def read_direction(self, value: Instruction) -> int | None:
        """The direction, if the value is this trip's row of an invariant."""
        if value.opcode != "dynamic_slice" or not self._is_row(value, stack := value.operands[0]):
            return None
        is_invariant = stack in self.operand_of and stack not in self.carries
        return self.direction_of(value.operands[1]) if is_invariant else None

    def is_private(self, number: int) -> bool:
        """Whether a carry serves only to make its next value, which serves nothing else."""
        carry, result = self.carries[number], self.body.results[number]
        if self._tests[self.condition.parameters[number]] or self._returned[carry]:
            return False
        reads = [x for user in self.users[carry] for x in user.operands if x is carry]
        return len(reads) == 1 and not self.users[result] and self._returned[result] == 1

    def stack(self, number: int) -> Stack | None:
        """A carry as a stack, if it is one."""
        update = self.body.results[number]
        if update.opcode != "dynamic_update_slice" or not self._is_row(update.operands[1], update):
            return None
        carry, value, index, *_ = update.operands
        rows = self._rows_at(index) if carry is self.carries[number] and self.is_private(number) else None
        if rows is None or not np.array_equal(np.sort(rows), np.arange(self.trips)):
            return None
        return Stack(number, value, index, rows.astype(np.int64).tobytes())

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


def stacks_of(loop: Instruction) -> Iterator[Stack]:
    if "dynamic_update_slice" in loop.computations[1].opcodes and (trips := trip_count(loop)):
        yield from filter(None, map(Scan(loop, trips).stack, range(len(loop.result_shapes))))
