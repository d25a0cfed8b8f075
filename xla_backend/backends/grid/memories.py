"""Gives a plan's slots whole allocations, since a device's memory is opaque and cannot be cut up."""

from __future__ import annotations

import bisect
import collections
import heapq
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from codegen.targets.costs.steps import StepCosts
from xla_backend.buffers.plan import BufferPlan, Slot, Step, While, all_steps


def slots_of(steps: Sequence[Step]) -> Iterator[Slot]:
    """Each mention of a slot, in nested steps too."""
    for step in all_steps(steps):
        yield from step.slots
        if isinstance(step, While):
            yield step.predicate
            yield from (slot for pair in step.swaps for slot in pair)


def is_temporary(slot: Slot) -> bool:
    return slot.kind in ("temporary", "local")


def _share_allocations(slots: Iterable[Slot], costs: StepCosts) -> dict[Slot, int]:
    """Number allocations so that slots in use at the same time differ.

    Each slot takes the tightest free one that holds it, or else grows the largest.
    """
    numbers: dict[Slot, int] = {}
    free: list[tuple[int, int]] = []  # Size and number
    in_use: list[tuple[int, int, int]] = []  # End of use, size and number
    for slot in sorted(slots, key=lambda slot: slot.start):
        while in_use and in_use[0][0] < slot.start:
            bisect.insort(free, heapq.heappop(in_use)[1:])
        needed = slot.shape.byte_size
        position = min(bisect.bisect(free, (needed, -1)), len(free) - 1)
        # A small slot that held on to a large allocation would make the next large slot need another.
        if free and free[position][0] <= max(costs.most_oversize * needed, costs.oversize_bytes):
            size, numbers[slot] = free.pop(position)
        else:
            size, numbers[slot] = 0, len(free) + len(in_use)
        heapq.heappush(in_use, (slot.end, max(size, needed), numbers[slot]))
    return numbers


class Memories:
    """Numbers the allocations in the table of one call. Only what `use` has seen is allocated."""

    def __init__(self, plan: BufferPlan, costs: StepCosts) -> None:
        self.mentions = collections.Counter(slots_of(plan.steps))
        self._numbers = {slot: number for number, slot in enumerate([*plan.arguments, *plan.results])}
        self.scratch = len(plan.arguments) + len(plan.results)
        """Memory that any one step may use as it likes. It also stands in for every empty array."""
        temporaries = [slot for slot in self.mentions if is_temporary(slot) and slot.shape.byte_size]
        allocations = _share_allocations(temporaries, costs)
        self._numbers |= {slot: self.scratch + 1 + number for slot, number in allocations.items()}
        self._first_constant = self.scratch + 2 + max(allocations.values(), default=-1)
        self.constants: dict[int, np.ndarray] = {}
        self.temporaries: dict[int, int] = {}
        self._constant_numbers: dict[int, int] = {}

    def number(self, slot: Slot) -> int:
        if not slot.shape.byte_size:
            return self.scratch
        if slot.kind != "constant":
            return self._numbers[slot]
        known = self._constant_numbers
        return known.setdefault(id(slot.place), self._first_constant + len(known))

    def use(self, slot: Slot) -> int:
        """The slot's number, whose allocation will now exist and be large enough."""
        number = self.number(slot)
        if is_temporary(slot) or number == self.scratch:
            self._reserve(number, slot.shape.byte_size)
        elif slot.kind == "constant":
            self.constants[number] = slot.place
        return number

    def use_scratch(self, byte_count: int) -> int:
        self._reserve(self.scratch, byte_count)
        return self.scratch

    def _reserve(self, number: int, byte_count: int) -> None:
        self.temporaries[number] = max(self.temporaries.get(number, 1), byte_count)
