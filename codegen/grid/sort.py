"""The schedules of stable sorts: by digits for long rows of integer keys, and otherwise by a network."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from codegen.grid import teams
from codegen.grid.scan import schedule_scan
from codegen.grid.scope import GridScope, aligned
from codegen.grid.sweeps import GridSchedule, GridSweep, for_each
from codegen.ir import I32, U32, U64, Value
from codegen.ir.grid import WIDEST_ACCESS
from codegen.targets.grid import Grid
from codegen.tensor.expression import Apply, Buffer, Placeholder, Position, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, Place, flatten, locate, volume
from codegen.tensor.integers import ceil_divide, power_above, power_below, round_up
from codegen.tensor.problems import Argsort, Scan, Store, add
from codegen.tensor.totals import lexicographically_less

_FEWEST_DIGIT_BITS = 2
_MOST_DIGIT_BITS = 5
"""An item sums as many counters as there are digits, which must lie between two gaps."""
_BANKS = 32
_GAP = 4
"""Unused counters after every `_BANKS`, with which neither counting nor summing has bank conflicts."""


@dataclass(frozen=True, kw_only=True)
class SortRequest:
    """An argsort, with the extras that scatters need. An entry is an element's keys and position."""

    problem: Argsort
    at: Place = field(default_factory=dict)
    """Any other axes that the keys use, in terms of the problem's."""
    key_bits: int | None = None
    """How many low bits of the only key can be set, if not all."""
    sorted_keys: Buffer | None = None
    """Where the only key goes, in the order of the problem's output."""

    @property
    def rows(self) -> int:
        return volume(self.problem.axes)

    @property
    def length(self) -> int:
        return self.problem.sorted.extent

    def entry(self, scope: GridScope, row: Index, column: Index) -> list[Value]:
        problem = self.problem
        at = locate(locate(self.at, [problem.sorted], column), problem.axes, row)
        return scope.evaluate([*problem.keys, Position(problem.sorted.index)], at)

    def deliver(self, scope: GridScope, row: Index, rank: Index, entry: Sequence[Value]) -> None:
        """Store an entry whose final place is known, if that is among the wanted ones."""
        count = self.problem.count
        with scope.within(rank, count) as rank:
            scope.write(self.problem.output, row * count + rank, entry[-1])
            if self.sorted_keys:
                scope.write(self.sorted_keys, row * count + rank, entry[0])


def _pair(number: Value, distance: Value | int, mask: Value | int) -> tuple[Value, Value]:
    """The entries of a comparator. `mask` is the distance, or all bits up to it for a mirrored step."""
    low = number + (number & -distance)
    return low, low ^ mask


class _BitonicScheduler:
    """Sorts by a bitonic network on keys and positions, in shared memory as far as that goes.

    Rows are cut into tiles, and a group takes `capacity` entries in whole tiles. Every comparator puts its
    lesser entry first, so a row may have any length: a missing entry is never moved. Positions break ties,
    which makes the sort stable, and the result is a permutation whatever the comparator.
    """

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

    def _tile_sweep(self, is_first: bool, is_last: bool) -> GridSweep:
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

    def _long_sweep(self, distance: int, is_mirrored: bool) -> GridSweep:
        """One step of the network, in global memory."""
        pairs = ceil_divide(self.length, 2 * distance) * distance

        def emit(scope: GridScope, position: Index) -> None:
            row, number = map(scope.value, divmod(position, pairs))
            low, high = _pair(number, distance, 2 * distance - 1 if is_mirrored else distance)
            with scope.builder.if_(high < self.length):
                self._order(scope, self.scratch, row * self.length + low, row * self.length + high)

        return for_each(self.rows * pairs, emit, self.grid)

    def schedule(self) -> GridSchedule:
        tile_sweep, long_sweep = functools.cache(self._tile_sweep), functools.cache(self._long_sweep)
        span = self.tile
        sweeps = [tile_sweep(True, span >= self.length)]
        while span < self.length:
            distances = [span >> shift for shift in range((span // self.tile).bit_length())]
            sweeps += [long_sweep(distance, distance == span) for distance in distances]
            span *= 2
            sweeps.append(tile_sweep(False, span >= self.length))
        return GridSchedule(sweeps, self.scratch)


def _spaced(counter: Index) -> Index:
    return counter + counter // _BANKS * _GAP


class _RadixScheduler:
    """Sorts by one digit of the key in each round, the least significant first.

    A round counts the digits in each tile, sums the counts, and moves each tile's entries to their places in
    the other of two copies. The greatest key pads rows to tiles. Every item has counters of its own, so
    nothing is atomic. The number of the round is kept in memory, so that all rounds use the same kernels.
    """

    def __init__(self, request: SortRequest, grid: Grid) -> None:
        self.request = request
        self.grid = grid
        key_bits = request.key_bits or request.problem.keys[0].type.bits
        self.key_type = U64 if request.problem.keys[0].type.bits > 32 else U32
        # The rest is for a value of each item, and one of each digit.
        room = grid.shared_bytes - 2 * aligned(4 * grid.group_size)
        most_digits = min(room * _BANKS // (4 * (_BANKS + _GAP) * grid.group_size), grid.group_size)
        self.fits = most_digits >= 1 << _FEWEST_DIGIT_BITS
        widest = min(max(power_below(most_digits).bit_length() - 1, _FEWEST_DIGIT_BITS), _MOST_DIGIT_BITS)
        self.rounds = ceil_divide(key_bits, widest)
        self.digit_bits = max(ceil_divide(key_bits, self.rounds), _FEWEST_DIGIT_BITS)
        self.digits = 1 << self.digit_bits
        entry_bytes = self.key_type.element_bytes + 4
        fitting = power_below(room // (entry_bytes * grid.group_size))
        self.per_item = min(fitting, grid.costs.grid.most_radix_entries)
        self.tile = self.per_item * grid.group_size
        self.tiles = ceil_divide(request.length, self.tile)
        self.groups = request.rows * self.tiles
        self.entries = [scratch_for(type, 2 * self.groups * self.tile) for type in (self.key_type, I32)]
        self.counts, self.starts = (scratch_for(I32, self.groups * self.digits) for _ in range(2))
        """For each row, digit and tile: how many entries it has, and where in the row the first goes."""
        self.counting_round, self.moving_round = (scratch_for(I32, 1) for _ in range(2))
        """The number of the round. Each of the two sweeps reads its own and writes the other's."""

    def _set_round(self, scope: GridScope, buffer: Buffer, number: Value) -> None:
        with scope.when(scope.is_below(scope.thread, 1)):
            scope.write(buffer, ZERO, number)

    def _copy_start(self, scope: GridScope, round: Value) -> Index:
        """Where the entries lie when the round begins."""
        return scope.bind(round & 1, 2) * (self.groups * self.tile)

    def _own(self, scope: GridScope, array: Buffer, round: Value) -> list[Value]:
        start = self._copy_start(scope, round) + scope.thread * self.per_item
        return scope.read_run(array, start, self.per_item)

    def _digit(self, scope: GridScope, key: Value, round: Value) -> Index:
        shifted = key >> (round * self.digit_bits).convert(key.type)
        return scope.bind(shifted.convert(I32) & (self.digits - 1), self.digits)

    def _bucket(self, scope: GridScope, digit: Index) -> Index:
        row, tile = divmod(scope.group, self.tiles)
        return (row * self.digits + digit) * self.tiles + tile

    def _counter(self, scope: GridScope, digit: Index) -> Index:
        return _spaced(digit * self.grid.group_size + scope.item)

    def _count(self, scope: GridScope, digits: Sequence[Index]) -> tuple[Buffer, list[Value]]:
        """Counters by digit and then item, and for each entry how many of the item's had its digit before."""
        counters = scope.shared(I32, _spaced(ZERO + (self.digits * self.grid.group_size)).constant)
        for digit in range(self.digits):
            scope.write(counters, self._counter(scope, ZERO + digit), scope.builder.constant(0, I32))
        earlier = []
        for counter in [self._counter(scope, digit) for digit in digits]:
            earlier.append(scope.read(counters, counter))
            scope.write(counters, counter, earlier[-1] + 1)
        scope.builder.barrier()
        return counters, earlier

    def _ranks(self, scope: GridScope, digits: Sequence[Index], shifts: Buffer) -> list[Index]:
        """The entries' places in the sorted tile. `shifts` gets, by digit, the way from there to the row."""
        with scope.borrowing_shared():
            counters, earlier = self._count(scope, digits)
            share = _spaced(scope.item * self.digits)
            *sums, total = itertools.accumulate(scope.read_run(counters, share, self.digits))
            before = teams.sum_before(scope, total)
            scope.write_run(counters, share, [before, *(before + x for x in sums)])
            scope.builder.barrier()
            with scope.within(scope.item, self.digits) as digit:
                first = scope.read(counters, _spaced(digit * self.grid.group_size))
                scope.write(shifts, digit, scope.read(self.starts, self._bucket(scope, digit)) - first)
            firsts = [scope.read(counters, self._counter(scope, digit)) for digit in digits]
            return [scope.bind(x + y, self.tile) for x, y in zip(firsts, earlier, strict=True)]

    def fill(self, scope: GridScope) -> None:
        """Put the keys and positions into the first copy."""
        request = self.request
        self._set_round(scope, self.counting_round, scope.builder.constant(0, I32))
        with scope.share(self.tile) as slot:
            place = scope.group * self.tile + slot
            row, column = divmod(place, self.tiles * self.tile)
            key, position = request.entry(scope, row, scope.clamp(column, request.length))
            is_real = scope.is_below(column, request.length)
            scope.write(self.entries[0], place, scope.builder.select(is_real, key.convert(self.key_type), -1))
            scope.write(self.entries[1], place, position)

    def count(self, scope: GridScope) -> None:
        """Count the digits of a tile."""
        round = scope.read(self.counting_round, ZERO)
        self._set_round(scope, self.moving_round, round)
        keys = self._own(scope, self.entries[0], round)
        counters, _ = self._count(scope, [self._digit(scope, key, round) for key in keys])
        share = scope.read_run(counters, _spaced(scope.item * self.digits), self.digits)
        by_digit = teams.Teams(self.digits, self.grid.group_size // self.digits)
        (total,) = teams.fold(scope, by_digit, [functools.reduce(operator.add, share)], add)
        digit, member = by_digit.split(scope.item)
        with scope.when(scope.is_below(member, 1)):
            scope.write(self.counts, self._bucket(scope, digit), total)

    def summing(self) -> Scan:
        """The scan that turns the counts into starts."""
        row, bucket = Axis(self.request.rows), Axis(self.digits * self.tiles)
        total = Placeholder(I32)
        offset = flatten([row, bucket])
        count = Read(self.counts, offset)
        start = Apply(I32, lambda _, values: values[0] - values[1], [total, count])
        stores = [Store(self.starts, offset, start)]
        return Scan(axes=[row], scanned=bucket, inputs=[count], combine=add, totals=[total], stores=stores)

    def move(self, scope: GridScope, is_last: bool) -> None:
        """Move a tile, sorted in shared memory first so that neighbouring items write side by side."""
        round = scope.read(self.moving_round, ZERO)
        self._set_round(scope, self.counting_round, round + 1)
        keys = self._own(scope, self.entries[0], round)
        shifts = scope.shared(I32, self.digits)
        ranks = self._ranks(scope, [self._digit(scope, key, round) for key in keys], shifts)
        staged = [scope.shared(array.type, self.tile) for array in self.entries]
        for array, values in zip(staged, [keys, self._own(scope, self.entries[1], round)], strict=True):
            for rank, value in zip(ranks, values, strict=True):
                scope.write(array, rank, value)
        scope.builder.barrier()
        row = scope.group // self.tiles
        padded_length = self.tiles * self.tile
        with scope.share(self.tile) as slot:
            entry = [scope.read(array, slot) for array in staged]
            shift = scope.builder.index(scope.read(shifts, self._digit(scope, entry[0], round)))
            place = scope.bind(scope.value(slot) + shift, padded_length)
            if is_last:
                self.request.deliver(scope, row, place, entry)
                return
            start = self._copy_start(scope, round + 1) + row * padded_length
            scope.write_each(self.entries, start + place, entry)

    def pays(self) -> bool:
        """Whether the counters fit, and the rows are long enough to beat the network."""
        short = self.grid.costs.grid.short_sort_groups * self.grid.group_size
        length = self.request.length
        return self.fits and length > short and self.request.rows * length > self.rounds * short

    def schedule(self) -> GridSchedule:
        summing = schedule_scan(self.summing(), self.grid)
        counting = [GridSweep(self.groups, self.count), *summing.sweeps]
        move = GridSweep(self.groups, functools.partial(self.move, is_last=False))
        last_move = GridSweep(self.groups, functools.partial(self.move, is_last=True))
        early_rounds = [*counting, move] * (self.rounds - 1)
        sweeps = [GridSweep(self.groups, self.fill), *early_rounds, *counting, last_move]
        scratch = [*self.entries, self.counts, self.starts, self.counting_round, self.moving_round]
        return GridSchedule(sweeps, [*scratch, *summing.scratch])


def schedule_sort(request: SortRequest, grid: Grid) -> GridSchedule:
    has_digits = request.problem.precedes is None and len(request.problem.keys) == 1
    if has_digits and (radix := _RadixScheduler(request, grid)).pays():
        return radix.schedule()
    return _BitonicScheduler(request, grid).schedule()


def schedule_argsort(problem: Argsort, grid: Grid) -> GridSchedule:
    return schedule_sort(SortRequest(problem=problem), grid)
