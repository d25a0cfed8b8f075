"""Sorts by one digit of the key in each round, the least significant first.

A round counts the digits in each tile, sums the counts, and moves each tile's entries to their places. Every
item has counters of its own, so nothing is atomic. The number of the round is kept in memory, so that all
rounds use the same kernels.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from codegen.grid import teams
from codegen.grid.scan import schedule_scan
from codegen.grid.scope import GridScope, aligned
from codegen.grid.sort.request import SortRequest
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import I32, U32, U64, Value
from codegen.targets.grid import Grid
from codegen.tensor.expression import Apply, Buffer, Placeholder, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, flatten
from codegen.tensor.integers import ceil_divide, power_below
from codegen.tensor.problems import Scan, Store, add

_FEWEST_DIGIT_BITS = 2
_MOST_DIGIT_BITS = 5
"""An item sums as many counters as there are digits, which must lie between two gaps."""
_BANKS = 32
_GAP = 4
"""Unused counters after every `_BANKS`, with which neither counting nor summing has bank conflicts."""


def _spaced(counter: Index) -> Index:
    return counter + counter // _BANKS * _GAP


class _RadixScheduler:
    """The sweeps of a round, which moves entries between two copies. The greatest key pads rows to tiles."""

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


def schedule_radix(request: SortRequest, grid: Grid) -> GridSchedule | None:
    """A radix sort, or None where that does not apply or does not pay."""
    if request.problem.precedes is not None or len(request.problem.keys) > 1:
        return None
    radix = _RadixScheduler(request, grid)
    short = grid.costs.grid.short_sort_groups * grid.group_size
    if not radix.fits or request.length <= short or request.rows * request.length <= radix.rounds * short:
        return None
    summing = schedule_scan(radix.summing(), grid)
    counting = [GridSweep(radix.groups, radix.count), *summing.sweeps]
    move = GridSweep(radix.groups, functools.partial(radix.move, is_last=False))
    last_move = GridSweep(radix.groups, functools.partial(radix.move, is_last=True))
    early_rounds = [*counting, move] * (radix.rounds - 1)
    sweeps = [GridSweep(radix.groups, radix.fill), *early_rounds, *counting, last_move]
    scratch = [*radix.entries, radix.counts, radix.starts, radix.counting_round, radix.moving_round]
    return GridSchedule(sweeps, [*scratch, *summing.scratch])
