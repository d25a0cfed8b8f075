"""Long runs under an associative body: many items each join a stretch, and one joins their totals, in order.

Stretches count from the start of their run, so an element's result depends only on its own updates.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from codegen.grid.scatter.runs import Runs, Stretch
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule
from codegen.ir import Value
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Placeholder, read_as, scratch_for
from codegen.tensor.index import Index, Place, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Joining, Store
from codegen.tensor.totals import Total, choose


class Stretches:
    """Level 0 is the updates. Each further one has the totals of stretches that are `long_run` times longer.

    A stretch holds exactly one rank that is a multiple of its length, under which its total is kept.
    """

    def __init__(self, runs: Runs, joining: Joining) -> None:
        self.runs = runs
        self.scatter = scatter = runs.scatter
        self.joining = joining
        self.types = [update.type for update in joining.updates]
        costs = scatter.grid.costs.grid
        self.lengths = [1, costs.long_run]
        while scatter.updates // self.lengths[-1] > costs.most_last_stretches:
            self.lengths.append(self.lengths[-1] * max(costs.long_run, 2))
        self.totals = {
            length: [scratch_for(x, scatter.independent * self._marks(length)) for x in self.types]
            for length in self.lengths[1:]
        }
        self.reads = [node for node, _ in Body(values=joining.updates).reads({})]
        self.batch = min(scatter.batch_for(self.reads, scatter.body.cost({})), costs.most_joined_in_batch)

    def schedule(self) -> GridSchedule:
        sweeps = [
            self.runs.for_marks(self.lengths[level], functools.partial(self._make_total, level))
            for level in range(1, len(self.lengths))
        ]
        scratch = [buffer for buffers in self.totals.values() for buffer in buffers]
        return GridSchedule([*sweeps, self.runs.for_long_runs(self._finish)], scratch)

    def _marks(self, length: int) -> int:
        return ceil_divide(self.scatter.updates, length)

    def _offset(self, scope: GridScope, run: Stretch, start: Value, length: int) -> Index:
        """Where the total of the stretch from `start` on is kept."""
        marks = self._marks(length)
        mark = scope.bind((start + (length - 1)) // length, marks)
        return (run.row * marks + mark) * volume(self.scatter.parallel) + run.column

    def _place(self, scope: GridScope, run: Stretch, rank: Value) -> Place:
        return self.scatter.place(run.row, run.column, self.runs.update_at(scope, run.row, rank))

    def _load(
        self, scope: GridScope, run: Stretch, starts: Sequence[Value], length: int
    ) -> list[list[Value]]:
        """Some updates or totals. All loads come first, so that they are under way together."""
        if length > 1:
            offsets = [self._offset(scope, run, start, length) for start in starts]
            return [scope.read_each(self.types, self.totals[length], offset) for offset in offsets]
        places = [self._place(scope, run, start) for start in starts]
        for at in places:
            scope.evaluate(self.reads, at)
        return [scope.evaluate(self.joining.updates, at) for at in places]

    def _join(self, scope: GridScope, total: Total, stretch: Stretch, length: int) -> None:
        """Join the totals of a stretch's parts, which have this length, onto `total`."""
        builder = scope.builder
        with builder.loop(stretch.start, stretch.stop, self.batch * length) as first:
            starts = [first + number * length for number in range(self.batch)]
            inside = [builder.minimum(start, stretch.stop - length) for start in starts]
            values, *others = self._load(scope, stretch, inside, length)
            values = total.followed_by(values)
            for start, later in zip(starts[1:], others, strict=True):
                values = choose(start < stretch.stop, self.joining.combine(values, later), values)
            total.set(values)

    def _make_total(self, level: int, scope: GridScope, run: Stretch, mark: Value) -> None:
        """Make the total of the stretch that holds the mark, if the run has all of it."""
        length = self.lengths[level]
        start = mark - (mark - run.start) % length
        with scope.builder.if_(start + length <= run.stop):
            total = Total(scope.builder, self.types, self.joining.combine)
            self._join(scope, total, run._replace(start=start, stop=start + length), self.lengths[level - 1])
            scope.write_each(self.totals[length], self._offset(scope, run, start, length), total.values)

    def _finish(self, scope: GridScope, run: Stretch) -> None:
        """Cover the run with the longest stretches that fit, and join those onto the old element."""
        stores = self.scatter.problem.stores
        at = self._place(scope, run, run.start)
        total = Total(scope.builder, self.types, self.joining.combine)
        old = [read_as(type, x.buffer, x.offset) for type, x in zip(self.types, stores, strict=True)]
        total.set(scope.evaluate(old, at))
        start = run.start
        for length in reversed(self.lengths):
            stop = run.stop - (run.stop - start) % length
            self._join(scope, total, run._replace(start=start, stop=stop), length)
            start = stop
        new = [
            Store(x.buffer, x.offset, Placeholder(type)) for type, x in zip(self.types, stores, strict=True)
        ]
        scope.perform(new, at, {x.value: value for x, value in zip(new, total.values, strict=True)})
