"""Collectives, as custom calls: no pass looks into one, and a backend that serves custom calls has them.

Every device runs the same program, and knows itself by a number below the count of devices. `groups`
lists those that act together, each in the order of its members. The kinds are those of
`stream_executor.Collective`, so a block is an index of the leading dimension.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transfer.element_type import U32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction

Groups = Sequence[Sequence[int]]
DEVICE_NUMBER = "device_number"


def _call(
    kind: str,
    operands: Sequence[Instruction],
    shape: Shape,
    groups: Groups,
    senders: Sequence[int | None] = (),
) -> Instruction:
    if not shape.byte_size:
        return ops.constant(np.empty(shape.dimensions, shape.element_type.dtype))
    # Under XLA's spelling, which is what people search a compiled program for.
    target = "collective-permute" if kind == "permute" else kind.replace("_", "-")
    description = kind, tuple(map(tuple, groups)), tuple(senders)
    return ops.get_tuple_element(ops.custom_call(target, operands, [shape], collective=description), 0)


def device_number() -> Instruction:
    return _call(DEVICE_NUMBER, [], Shape(U32), ())


def all_gather(operand: Instruction, groups: Groups) -> Instruction:
    """The members' operands, stacked."""
    shape = Shape(operand.element_type, (len(groups[0]), *operand.dimensions))
    return _call("all_gather", [operand], shape, groups)


def all_to_all(operand: Instruction, groups: Groups) -> Instruction:
    """Block `i` of the result is the block that member `i` holds for this device."""
    return _call("all_to_all", [operand], operand.shape, groups)


def all_reduce(operand: Instruction, groups: Groups) -> Instruction:
    return _call("all_reduce", [operand], operand.shape, groups)


def reduce_scatter(operand: Instruction, groups: Groups) -> Instruction:
    """This device's block of what `all_reduce` gives, without the leading dimension."""
    return _call("reduce_scatter", [operand], Shape(operand.element_type, operand.dimensions[1:]), groups)


def permute(operand: Instruction, pairs: Sequence[tuple[int, int]], device_count: int) -> Instruction:
    """Sends along (sender, receiver) pairs. Only devices that a chain of pairs joins wait for one another."""
    senders: list[int | None] = [None] * device_count
    joined = [frozenset([device]) for device in range(device_count)]
    for sender, receiver in pairs:
        senders[receiver] = sender
        group = joined[sender] | joined[receiver]
        for device in group:
            joined[device] = group
    return _call("permute", [operand], operand.shape, sorted(map(sorted, set(joined))), senders)
