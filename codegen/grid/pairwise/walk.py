"""A group's walk along the folded side, which skips the blocks that the ceilings allow it to.

The items test a batch of blocks at once, one each, and list those that remain in shared memory. So skipped
blocks cost next to nothing, all items take the same steps, and each step is known ahead of its turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from codegen.grid.pairwise.tile import PairTile
from codegen.grid.scope import aligned
from codegen.grid.teams import sum_before
from codegen.ir import I32, Value
from codegen.tensor.index import ZERO, Index
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import PLAINLY_HIDDEN, UNDERFLOW, Ceilings, PairwiseFold


class Steps(NamedTuple):
    """Some steps in a row, perhaps none."""

    length: Value
    place_of: Callable[[Value], Value]
    """For a number below `length`, which that step is among all those along the folded side."""
    first_at: Callable[[Value], Index]
    """The column where the step at a place starts."""

    def first_column(self, step: Value) -> Index:
        return self.first_at(self.place_of(step))


def list_bytes(problem: PairwiseFold, group_size: int) -> int:
    """The shared memory that a walk keeps to itself."""
    return aligned((group_size + 1) * I32.element_bytes) if problem.ceilings else 0


class Walk:
    """The steps of a tile's part."""

    def __init__(self, tile: PairTile) -> None:
        self._tile = tile
        self._scope = tile.scope
        self._problem = problem = tile.problem
        self._part = tile.at[problem.part]
        self._blocks = ceil_divide(problem.folded.extent, problem.block)
        self._block_steps = ceil_divide(min(problem.block, problem.folded.extent), tile.layout.columns)
        if problem.ceilings:
            self._list = tile.scope.shared(I32, tile.layout.group_size + 1)
            """The numbers of a batch's blocks, and in the last place how many they are."""

    def _steps(self, block_count: Value, block_at: Callable[[Value], Value]) -> Steps:
        each = self._block_steps

        def place_of(step: Value) -> Value:
            return block_at(step // each) * each + step % each if each > 1 else block_at(step)

        def first_at(place: Value) -> Index:
            return self._scope.bind(place, self._blocks * each) * self._tile.layout.columns

        return Steps(block_count * each, place_of, first_at)

    def _ceiling(self, ceilings: Ceilings, block: Index) -> Value:
        """The highest ceiling of a block of the folded side, among the tile's lines."""
        scope, tile, side = self._scope, self._tile, self._problem.block
        values = []
        for start in range(0, min(tile.layout.lines, self._problem.kept.extent), side):
            kept = scope.clamp((tile.first_line + start) // side, ceilings.kept_block.extent)
            at = {**tile.at, ceilings.kept_block: kept, ceilings.folded_block: block}
            values += scope.evaluate([ceilings.value], at)
        return functools.reduce(scope.builder.maximum, values)

    def _listed(self, block: Index, is_taken: Value) -> Steps:
        """The steps of the blocks that the items take, in the items' order."""
        scope, builder, size = self._scope, self._scope.builder, self._scope.grid.group_size
        blocks = self._list
        place = sum_before(scope, is_taken.convert(I32))
        with builder.if_(is_taken):
            scope.write(blocks, scope.bind(place, size), scope.value(block).convert(I32))
        with builder.if_(builder.item.eq(size - 1)):
            scope.write(blocks, ZERO + size, place + is_taken.convert(I32))
        builder.barrier()
        count = builder.index(scope.read(blocks, ZERO + size))
        return self._steps(count, lambda number: builder.index(scope.read(blocks, scope.bind(number, size))))

    @contextmanager
    def batches(self, lowest_peak: Callable[[], Value]) -> Iterator[Steps]:
        """A loop over batches of steps. `lowest_peak` gives that of the tile's lines so far.

        With a softmax, blocks whose ceiling is low wait for a second round, when the peaks have risen.
        """
        scope, problem, size = self._scope, self._problem, self._scope.grid.group_size
        parts, part = problem.part.extent, self._part
        if not problem.ceilings:
            count = scope.value((self._blocks + parts - 1 - part) // parts)
            yield self._steps(count, lambda number: number * parts + scope.value(part))
            return
        batch_count = ceil_divide(self._blocks, parts * size)
        with scope.loop(batch_count * (2 if problem.softmax else 1)) as trip:
            round, batch = divmod(trip, batch_count)
            block = (batch * size + scope.item) * parts + part
            ceiling = self._ceiling(problem.ceilings, scope.clamp(block, self._blocks)).convert(problem.type)
            is_hidden = ceiling - lowest_peak() < UNDERFLOW[problem.type.bits]
            is_taken = scope.is_below(block, self._blocks) & ~is_hidden
            if problem.softmax:
                is_low = ceiling < PLAINLY_HIDDEN
                is_taken &= is_low ^ scope.value(round).eq(0)
            yield self._listed(block, is_taken)
