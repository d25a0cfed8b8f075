"""Finds the loops that count, so that a device's host need not ask it whether to go on."""

from __future__ import annotations

import numpy as np

from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.base import RewritePass


def _number(value: Instruction, computation: Computation, loop: Instruction) -> int | None:
    """What a scalar of the loop's condition or body is on every trip, if that is known."""
    if value in computation.parameters[len(loop.shape.tuple_shapes) :]:
        value = loop.operands[computation.parameters.index(value)]
    number = traits.splat_value(value)
    return None if number is None else int(number)


def trip_count(loop: Instruction) -> int | None:
    """How often a loop runs, if it counts up from a constant to a constant without wrapping."""
    condition, body = loop.computations
    (test,) = condition.results
    if condition.effects or test.opcode != "compare" or test.attributes.comparison_direction != "LT":
        return None
    counter, bound = test.operands
    is_plain_integer = counter.element_type.is_integer and counter.element_type.bits >= 8
    if not is_plain_integer or counter not in condition.parameters[: len(body.results)]:
        return None
    carry = condition.parameters.index(counter)
    following = body.results[carry]
    if following.opcode != "add" or following.operands[0] is not body.parameters[carry]:
        return None
    start, stop = traits.splat_value(loop.operands[carry]), _number(bound, condition, loop)
    step = _number(following.operands[1], body, loop)
    if start is None or stop is None or step is None or step <= 0:
        return None
    may_wrap = stop - 1 + step > np.iinfo(counter.element_type.dtype).max
    return None if may_wrap else max(0, (stop - int(start) + step - 1) // step)


class TripCounting(RewritePass):
    """Gives a counting loop its `trip_count`. No later pass may change what the loop starts from."""

    opcodes = ("while",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        count = trip_count(instruction) if instruction.attributes.trip_count is None else None
        return None if count is None else instruction.changed(trip_count=count)
