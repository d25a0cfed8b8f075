"""One item makes all the updates of an element, in order. That suits any body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from codegen.grid.access import spread
from codegen.grid.scatter.runs import Runs, Stretch
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSweep, for_each
from codegen.ir import Value, Variable
from codegen.tensor.analysis import Body, reads, total_cost
from codegen.tensor.expression import Buffer, Placeholder, specialize
from codegen.tensor.index import Axis, Index, Place, delinearize, volume
from codegen.tensor.problems import Store

_Held = Sequence[Mapping[Buffer, Variable]]
"""For each of an item's lanes, its element of each result."""


class Walk:
    """An item makes a run's updates in one column. Its elements stay in registers meanwhile."""

    def __init__(self, runs: Runs, lane: Axis) -> None:
        self.runs = runs
        self.scatter = runs.scatter
        self.lane = lane
        self.stores = runs.scatter.problem.stores
        self.width = volume(self.scatter.parallel) // lane.extent
        self.body = Body(values=[store.value for store in self.stores])
        written = {store.buffer for store in self.stores}
        self.old_reads = [node for node, _ in self.body.reads({}) if node.buffer in written]
        steps = specialize(self.body.values, {}, dict.fromkeys(self.old_reads))
        self.other_reads = [node for node, _ in reads(steps)]
        self.cost = total_cost(steps)

    def short_runs(self, limit: int) -> GridSweep:
        """The sweep for runs below the limit. Lean code lets the device hold many items at once."""
        scatter = self.scatter

        def emit(scope: GridScope, position: Index) -> None:
            row, run, column = delinearize(position, [scatter.rows, scatter.most_runs, self.width])
            start, stop = self.runs.ranks(scope, row, run)
            is_own = start < stop if self.runs.are_by_target else start.eq(scope.value(run)) & (start < stop)
            with scope.builder.if_(is_own & (stop - start < limit)):
                self._run(scope, row, column, start, stop, batch=1)

        return for_each(scatter.rows * scatter.most_runs * self.width, emit, scatter.grid)

    def long_runs(self) -> GridSweep:
        batch = self.scatter.batch_for(self.other_reads, self.cost)

        def emit(scope: GridScope, stretch: Stretch) -> None:
            self._run(scope, stretch.row, stretch.column, stretch.start, stretch.stop, batch)

        return self.runs.for_long_runs(emit)

    def _run(
        self, scope: GridScope, row: Index, column: Index, start: Value, stop: Value, batch: int
    ) -> None:
        def place(rank: Value) -> Place:
            update = self.runs.update_at(scope, row, rank)
            return self.scatter.place(row, spread(column, self.lane), update)

        first = place(start)
        held = self._load(scope, first)
        for length in dict.fromkeys([batch, 1]):
            with scope.builder.loop(start, stop - (length - 1), length) as rank:
                self._update(scope, [place(rank + number) for number in range(length)], held)
            start = stop - ((stop - start) & (length - 1))
        self._store(scope, first, held)

    def _load(self, scope: GridScope, at: Place) -> _Held:
        held = []
        for values in scope.run_lanes(Body(values=self.old_reads), at, self.lane):
            old = {node.buffer: value for node, value in zip(self.old_reads, values, strict=True)}
            buffers = [store.buffer for store in self.stores]
            held.append({x: scope.builder.variable(old.get(x, 0), x.type) for x in buffers})
        return held

    def _update(self, scope: GridScope, batch: Sequence[Place], held: _Held) -> None:
        """Make some updates. Loads come first, as drivers do not move them across a division's branches."""
        for at in batch:
            scope.run_lanes(Body(values=self.other_reads), at, self.lane)
        for at in batch:
            given = [{node: own[node.buffer].value for node in self.old_reads} for own in held]
            for own, values in zip(held, scope.run_lanes(self.body, at, self.lane, given), strict=True):
                for store, value in zip(self.stores, values, strict=True):
                    own[store.buffer].set(value.convert(store.buffer.type))

    def _store(self, scope: GridScope, at: Place, held: _Held) -> None:
        stores = [Store(store.buffer, store.offset, Placeholder(store.buffer.type)) for store in self.stores]
        given = [{store.value: own[store.buffer].value for store in stores} for own in held]
        scope.run_lanes(Body(stores), at, self.lane, given)
