"""Puts an array together again that the gradient of a choice has shared out among the alternatives.

Each share is the array with zeros where its alternative was not taken, so their sum is the array itself.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from transfer.element_type import S32
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.indexing.patches import Patch
from xla_backend.passes.indexing.windows import BatchAxis, Start, Windows


class _Share(NamedTuple):
    """An array, of which each slice along some axes is taken a number of times."""

    whole: Instruction
    counts: Instruction
    axes: tuple[int, ...]


class Shares:
    """Knows which values of a computation are shares, as far as it has been shown them."""

    def __init__(self) -> None:
        self._known: dict[Instruction, _Share] = {}

    def is_select(self, value: Instruction) -> bool:
        """Whether it is a single share, and no sum of several."""
        return value.opcode == "select" and value in self._known

    def learn(self, select: Instruction) -> None:
        """A select is a share if it keeps some slices of an array of floats, and has zeros for the others."""
        guard, *choices = select.operands
        kept = [choice for choice in choices if traits.splat_value(choice) is None]
        if len(kept) != 1 or not any(map(traits.is_zero, choices)) or not select.element_type.is_float:
            return
        if guard.opcode != "broadcast_in_dim" or guard.operands[0].rank == guard.rank:
            return
        flags, axes = guard.operands[0], guard.attributes.broadcast_dimensions
        counts = ops.select(flags, *(ops.constant(x in kept, select.element_type) for x in choices))
        earlier = self._known[kept[0]] if self.is_select(kept[0]) else None
        if earlier and earlier.axes == axes:
            self._known[select] = earlier._replace(counts=ops.elementwise("multiply", earlier.counts, counts))
        else:
            self._known[select] = _Share(kept[0], counts, axes)

    def joined(self, first: Instruction, second: Instruction) -> Instruction | None:
        """The sum of two shares of one array, in a form that touches no slice which is taken once."""
        if first.opcode == second.opcode == "select":
            for (guard, whole, zero), (same, *choices) in itertools.permutations(
                [first.operands, second.operands]
            ):
                if guard is same and choices[1] is whole and all(map(traits.is_zero, (zero, choices[0]))):
                    return whole
        left, right = self._known.get(first), self._known.get(second)
        if not left or not right or left.whole is not right.whole or left.axes != right.axes:
            return None
        total = left._replace(counts=ops.elementwise("add", left.counts, right.counts))
        value = _corrections(total).write(total.whole)
        self._known[value] = total
        return value


def _corrections(share: _Share) -> Patch:
    """What makes a share of its whole. Under `vmap`, only the data says that the alternatives cover it."""
    dimensions = share.whole.dimensions
    starts: list[Start] = [
        BatchAxis(share.axes.index(n)) if n in share.axes else 0 for n in range(len(dimensions))
    ]
    sizes = tuple(1 if axis in share.axes else size for axis, size in enumerate(dimensions))
    is_wrong = ops.compare(share.counts, "NE", 1)
    starts[starts.index(0)] = ops.select(is_wrong, ops.constant(0, S32), -1)
    windows = Windows(dimensions, tuple(starts), sizes, share.counts.dimensions)

    def taken(old: Instruction, count: Instruction) -> Instruction:
        return ops.select(ops.compare(count, "EQ", 0), count, ops.elementwise("multiply", old, count))

    body = ops.trace(taken, [Shape(share.whole.element_type)] * 2)
    return Patch(
        windows, ops.broadcast(share.counts, windows.shape, range(len(share.axes))), body, skips=True
    )
