"""A group's walk along the folded side. The groups that split a part take its steps in turn.

Blocks whose ceiling is low wait until the peaks are known. They are all hidden as a rule, and the others are
mostly neighbours. So one survey of the ceilings spares the walk from looking at most of them again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from codegen.grid.pairwise.tile import PairTile
from codegen.grid.teams import Teams, fold
from codegen.ir import I32, Value
from codegen.tensor.index import ZERO, Axis, Index
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import PLAINLY_HIDDEN, UNDERFLOW
from codegen.tensor.totals import Variables


def _joined_surveys(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
    builder = earlier[0].builder
    return list(map(builder.binary, ("minimum", "maximum", "maximum"), earlier, later))


class StreamWalk:
    """Each of its loops yields the first column of a step."""

    def __init__(self, tile: PairTile, split: Axis) -> None:
        self._tile = tile
        self._scope = tile.scope
        self._builder = builder = tile.scope.builder
        self._problem = problem = tile.problem
        self._split = split
        self._columns = tile.layout.columns
        self._step_count = ceil_divide(problem.folded.extent, self._columns)
        self._block_count = ceil_divide(problem.folded.extent, problem.block)
        self._block_steps = min(problem.block // self._columns, self._step_count)
        if problem.ceilings:
            self._floor = builder.variable(-math.inf if problem.softmax else 0, problem.type)
            """No line's peak is lower."""

    def _ceiling(self, block: Index) -> Value:
        """The highest of a block of the folded side, among all lines."""
        ceilings = self._problem.ceilings
        assert ceilings
        at = {**self._tile.at, ceilings.folded_block: self._scope.clamp(block, self._block_count)}
        places = ({**at, ceilings.kept_block: ZERO + x} for x in range(ceilings.kept_block.extent))
        values = (self._scope.evaluate([ceilings.value], place)[0] for place in places)
        return functools.reduce(self._builder.maximum, values).convert(self._problem.type)

    def _is_low(self, ceiling: Value) -> Value:
        return ceiling < PLAINLY_HIDDEN if self._problem.softmax else self._is_hidden(ceiling)

    def _is_hidden(self, ceiling: Value) -> Value:
        return ceiling - self._floor.value < UNDERFLOW[self._problem.type.bits]

    def _survey(self) -> tuple[Value, Value, Value]:
        """Where the blocks that are not low start and stop, and the highest ceiling of those that are."""
        scope, builder, size = self._scope, self._builder, self._scope.grid.group_size
        nothing = [builder.constant(x, I32) for x in (self._block_count, 0)]
        found = Variables([*nothing, builder.constant(-math.inf, self._problem.type)])
        with scope.loop(ceil_divide(self._block_count, size)) as trip:
            block = scope.clamp(trip * size + scope.item, self._block_count)
            ceiling, number = self._ceiling(block), scope.value(block).convert(I32)
            is_low, earlier = self._is_low(ceiling), found.values
            start, stop, highest = _joined_surveys(earlier, [number, number + 1, ceiling])
            arms = (earlier[0], start), (earlier[1], stop), (highest, earlier[2])
            found.set(builder.select(is_low, *pair) for pair in arms)
        start, stop, highest = fold(scope, Teams(1, size), found.values, _joined_surveys)
        return builder.index(start), builder.index(stop), highest

    @contextmanager
    def _own_steps(
        self, start: Value | int, stop: Value | int, takes: Callable[[Value], Value] | None = None
    ) -> Iterator[Index]:
        """Those in a range of blocks and a few around it, if `takes` holds for their ceilings."""
        scope, builder, at = self._scope, self._builder, self._tile.at
        part, splits, each = self._problem.part, self._split.extent, self._block_steps
        first = builder.index(start) // part.extent * each // splits * splits
        end = (builder.index(stop) + part.high) // part.extent * each
        part_steps = ceil_divide(self._block_count, part.extent) * each
        with builder.loop(first + scope.value(at.get(self._split, ZERO)), end, splits) as counter:
            number, inner = divmod(scope.bind(counter, part_steps), each)
            block = number * part.extent + at[part]
            step = block * each + inner
            is_taken = scope.is_below(step, self._step_count)
            with scope.when(is_taken & takes(self._ceiling(block)) if takes else is_taken):
                yield scope.bind(scope.value(step), self._step_count) * self._columns

    def _borrow_peaks(self, block: Value, highest: Value, probe: Callable[[Index], Value]) -> None:
        """A group that has met no visible pair could skip nothing. So it looks at a block that has some."""
        scope = self._scope
        with scope.loop(self._block_steps) as inner, self._builder.if_(~self._is_hidden(highest)):
            step = scope.bind(block, self._block_count + 1) * self._block_steps + inner
            self._floor.set(probe(scope.clamp(step, self._step_count) * self._columns))

    @contextmanager
    def _rounds(self, lowest_peak: Callable[[], Value], probe: Callable[[Index], Value]) -> Iterator[Index]:
        builder = self._builder
        start, stop, highest = self._survey()
        with builder.loop(0, 2 if self._problem.softmax else 1) as round:
            is_late = round.eq(1)
            if self._problem.softmax:
                with builder.if_(is_late):
                    self._floor.set(lowest_peak())
                    if self._problem.part.extent * self._split.extent > 1:
                        self._borrow_peaks(start, highest, probe)
            late_stop = builder.select(self._is_hidden(highest), builder.index(0), self._block_count)

            def is_due(ceiling: Value) -> Value:
                is_low = self._is_low(ceiling)
                return builder.select(is_late, is_low & ~self._is_hidden(ceiling), ~is_low)

            blocks = builder.select(is_late, 0, start), builder.select(is_late, late_stop, stop)
            with self._own_steps(*blocks, is_due) as first:
                yield first

    def steps(
        self, lowest_peak: Callable[[], Value], probe: Callable[[Index], Value]
    ) -> AbstractContextManager[Index]:
        """The steps that count. `lowest_peak` gives that of the lines so far.

        `probe` makes the scores of any step, and gives the lowest peak of all that it has made.
        """
        if self._problem.ceilings:
            return self._rounds(lowest_peak, probe)
        return self._own_steps(0, self._block_count)

    def skipped_steps(self) -> AbstractContextManager[Index]:
        """Those that `steps` has left out."""
        return self._own_steps(0, self._block_count, lambda x: self._is_low(x) & self._is_hidden(x))
