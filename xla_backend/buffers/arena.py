"""Lays out slots in one block of memory, so that those in use at the same time do not overlap."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterable

from codegen.tensor.integers import round_up
from xla_backend.buffers.plan import Slot

_ALIGNMENT = 64


def lay_out(slots: Iterable[Slot]) -> int:
    """Give each slot, in order of time, the tightest hole that holds it. Returns the arena's size."""
    holes: list[tuple[int, int]] = []  # Start and stop, in order
    in_use: list[tuple[int, int, int]] = []  # End of use, start and stop
    top = 0
    for slot in sorted(slots, key=lambda slot: slot.start):
        while in_use and in_use[0][0] < slot.start:
            _release(holes, *heapq.heappop(in_use)[1:])
        size = round_up(slot.shape.byte_size, _ALIGNMENT)
        fitting = [hole for hole in holes if hole[1] - hole[0] >= size]
        if fitting:
            hole = min(fitting, key=lambda hole: hole[1] - hole[0])
            holes.remove(hole)
            slot.place = hole[0]
            _release(holes, hole[0] + size, hole[1])
        else:
            slot.place = holes.pop()[0] if holes and holes[-1][1] == top else top
            top = slot.place + size
        heapq.heappush(in_use, (slot.end, slot.place, slot.place + size))
    return top


def _release(holes: list[tuple[int, int]], start: int, stop: int) -> None:
    """Add a hole, merged with its neighbours."""
    if start == stop:
        return
    position = bisect.bisect(holes, (start, stop))
    if position < len(holes) and holes[position][0] == stop:
        stop = holes.pop(position)[1]
    if position and holes[position - 1][1] == start:
        position -= 1
        start = holes.pop(position)[0]
    holes.insert(position, (start, stop))
