"""Sorts by a bitonic network on keys and positions, in shared memory as far as that goes.

Every comparator puts its lesser entry first, so a row may have any length: a missing entry is never moved.
Positions break ties, which makes the sort stable, and the result is a permutation whatever the comparator.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from codegen.grid.scope import GridScope
from codegen.grid.sort.request import SortRequest
from codegen.grid.sweeps import GridSchedule, GridSweep, for_each
from codegen.ir import I32, Value
from codegen.ir.grid import WIDEST_ACCESS
from codegen.targets.grid import Grid
from codegen.tensor.expression import Buffer, scratch_for
from codegen.tensor.index import Index
from codegen.tensor.integers import ceil_divide, power_above, power_below, round_up
from codegen.tensor.totals import lexicographically_less


def _pair(number: Value, distance: Value | int, mask: Value | int) -> tuple[Value, Value]:
    """The entries of a comparator. `mask` is the distance, or all bits up to it for a mirrored step."""
    low = number + (number & -distance)
    return low, low ^ mask


class _BitonicScheduler:
    """Cuts rows into tiles that shared memory holds. A group takes `capacity` entries, in whole tiles."""

    def __init__(self, request: SortRequest, grid: Grid) -> None:
        self.request = request
        self.problem = request.problem
        self.grid = grid
        self.rows, self.length = request.rows, request.length
        self.types = [*(key.type for key in self.problem.keys), I32]
        spare_bytes = grid.shared_bytes - WIDEST_ACCESS * len(self.types)
        entry_bytes = sum(type.element_bytes for type in self.types)
        room = min(grid.costs.grid.longest_bitonic_tile, power_below(spare_bytes // entry_bytes))
        self.tile = max(2, min(room, power_above(self.length)))
        self.capacity = max(self.tile, min(room, 2 * grid.group_size))
        self.padded_length = round_up(self.length, self.tile)
        is_whole = self.length <= self.tile
        self.scratch = [] if is_whole else [scratch_for(x, self.rows * self.length) for x in self.types]

    def _precedes(self, left: Sequence[Value], right: Sequence[Value]) -> Value:
        if self.problem.precedes is None:
            return lexicographically_less(left, right)
        is_earlier = left[-1] < right[-1]
        is_less = self.problem.precedes(left[:-1], right[:-1])
        is_greater = self.problem.precedes(right[:-1], left[:-1])
        return is_less.builder.select(is_less ^ is_greater, is_less, is_earlier)

    def _order(self, scope: GridScope, arrays: Sequence[Buffer], low: Value, high: Value) -> None:
        """One comparator: exchange two entries if they are out of order."""
        first, second = (scope.bind(offset, arrays[0].size) for offset in (low, high))
        earlier, later = (scope.read_each(self.types, arrays, offset) for offset in (first, second))
        with scope.builder.if_(self._precedes(later, earlier)):
            scope.write_each(arrays, first, later)
            scope.write_each(arrays, second, earlier)

    @contextmanager
    def _element(self, scope: GridScope, slot: Index) -> Iterator[tuple[Index, Index]]:
        """The row and column that one of the group's slots holds, if it holds one."""
        row, column = divmod(scope.group * self.capacity + slot, self.padded_length)
        with scope.within(row, self.rows) as row, scope.within(column, self.length) as column:
            yield row, column

    def _network(self, scope: GridScope, arrays: Sequence[Buffer], is_first: bool) -> None:
        """Sort each tile, or finish a merge whose longer steps are done."""
        builder = scope.builder
        levels = self.tile.bit_length() - 1
        span = builder.variable(1 if is_first else self.tile)
        step = builder.variable(1 if is_first else self.tile // 2)
        with builder.loop(0, levels * (levels + 1) // 2 if is_first else levels):
            half, distance = span.value, step.value
            mask = builder.select(distance.eq(half), 2 * distance - 1, distance)
            with scope.share(self.capacity // 2) as number:
                low, high = _pair(scope.value(number), distance, mask)
                with self._element(scope, scope.bind(high, self.capacity)):
                    self._order(scope, arrays, low, high)
            builder.barrier()
            span.set(builder.select(distance.eq(1), 2 * half, half))
            step.set(builder.select(distance.eq(1), 2 * half, distance >> 1))

    def tile_sweep(self, is_first: bool, is_last: bool) -> GridSweep:
        """The steps of the network that stay within a tile, in shared memory."""

        def emit(scope: GridScope) -> None:
            arrays = [scope.shared(type, self.capacity) for type in self.types]
            with scope.share(self.capacity) as slot, self._element(scope, slot) as (row, column):
                if is_first:
                    entry = self.request.entry(scope, row, column)
                else:
                    entry = scope.read_each(self.types, self.scratch, row * self.length + column)
                scope.write_each(arrays, slot, entry)
            scope.builder.barrier()
            self._network(scope, arrays, is_first)
            with scope.share(self.capacity) as slot, self._element(scope, slot) as (row, column):
                entry = scope.read_each(self.types, arrays, slot)
                if is_last:
                    self.request.deliver(scope, row, column, entry)
                else:
                    scope.write_each(self.scratch, row * self.length + column, entry)

        return GridSweep(ceil_divide(self.rows * self.padded_length, self.capacity), emit)

    def long_sweep(self, distance: int, is_mirrored: bool) -> GridSweep:
        """One step of the network, in global memory."""
        pairs = ceil_divide(self.length, 2 * distance) * distance

        def emit(scope: GridScope, position: Index) -> None:
            row, number = map(scope.value, divmod(position, pairs))
            low, high = _pair(number, distance, 2 * distance - 1 if is_mirrored else distance)
            with scope.builder.if_(high < self.length):
                self._order(scope, self.scratch, row * self.length + low, row * self.length + high)

        return for_each(self.rows * pairs, emit, self.grid)


def schedule_bitonic(request: SortRequest, grid: Grid) -> GridSchedule:
    scheduler = _BitonicScheduler(request, grid)
    tile_sweep, long_sweep = functools.cache(scheduler.tile_sweep), functools.cache(scheduler.long_sweep)
    span = scheduler.tile
    sweeps = [tile_sweep(True, span >= scheduler.length)]
    while span < scheduler.length:
        distances = [span >> shift for shift in range((span // scheduler.tile).bit_length())]
        sweeps += [long_sweep(distance, distance == span) for distance in distances]
        span *= 2
        sweeps.append(tile_sweep(False, span >= scheduler.length))
    return GridSchedule(sweeps, scheduler.scratch)
