"""Lays out temporaries in one arena, where those that are never in use at the same time share memory."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterable

from codegen.tensor.integers import round_up
from xla_backend.buffers.plan import Slot

_ALIGNMENT = 64


class _Holes:
    """The free ranges below the top of an arena."""

    def __init__(self) -> None:
        self.top = 0
        self._by_size: list[tuple[int, int]] = []
        """The size and start of each, in order."""
        self._stops: dict[int, int] = {}
        self._starts: dict[int, int] = {}
        """Each one's stop by its start, and the other way round."""

    def _remove(self, start: int) -> int:
        """Forget a hole, and return its stop."""
        stop = self._stops.pop(start)
        del self._starts[stop]
        del self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
        return stop

    def release(self, start: int, stop: int) -> None:
        """Add a hole, merged with its neighbours."""
        if start == stop:
            return
        if stop in self._stops:
            stop = self._remove(stop)
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        self._stops[start], self._starts[stop] = stop, start
        bisect.insort(self._by_size, (stop - start, start))

    def take(self, size: int) -> int:
        """The start of the tightest hole that holds so much. If none does, the arena grows."""
        position = bisect.bisect_left(self._by_size, (size, 0))
        if position < len(self._by_size):
            _, start = self._by_size[position]
            self.release(start + size, self._remove(start))
            return start
        start = self._starts.get(self.top, self.top)
        if start < self.top:
            self._remove(start)
        self.top = start + size
        return start


def lay_out(moments: Iterable[Iterable[Slot]]) -> int:
    """Give each slot its lifetime and each temporary its place, and return the bytes of the arena.

    `moments` has the slots that are in use together, in order. A slot lives from its first to its last.
    """
    starts: dict[Slot, int] = {}
    for time, slots in enumerate(moments):
        for slot in slots:
            slot.start = starts.setdefault(slot, time)
            slot.end = time
    holes = _Holes()
    in_use: list[tuple[int, int, int]] = []  # End of use, start and stop
    for slot in starts:
        if slot.kind == "temporary":
            while in_use and in_use[0][0] < slot.start:
                holes.release(*heapq.heappop(in_use)[1:])
            size = round_up(slot.shape.byte_size, _ALIGNMENT)
            slot.place = holes.take(size)
            heapq.heappush(in_use, (slot.end, slot.place, slot.place + size))
    return holes.top
