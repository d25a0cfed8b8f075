"""The schedule of reductions: along rows or down columns, in blocks, and split by shape alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence

from codegen.ir import Value, Variable
from codegen.simd import vectorize
from codegen.simd.loops import AxisLoop, Blocking, Box, Point, block_loops, nest, share, walk
from codegen.simd.map import map_sweep
from codegen.simd.sweeps import SimdSchedule, TaskSweep, parts_for, tasks_for
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Buffer, read_as, scratch_for
from codegen.tensor.index import Axis, Index, flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import MOST_RUNNING_TERMS, Map, Reduce
from codegen.tensor.scope import Scope

_ORDERED_REGISTERS = 4
"""The registers that a trip of an ordered fold reads. Its last joins cost the same for any number."""
_STREAMED_ROWS = 8
"""The rows that a sweep across wide columns reads side by side; prefetchers follow that many streams."""
_SHORTEST_STREAMED_COLUMN = 64
_ENOUGH_TASKS = 16
"""With this many independent rows or groups of columns, no reduction is split."""
_FEWEST_PART_TRIPS = 32
"""The least that one accumulator takes in each part of a split reduction."""


class ReduceLoops:
    def __init__(self, problem: Reduce, target: Target) -> None:
        self.problem = problem
        self.target = target
        self.body = Body(problem.inner_stores, problem.inputs)
        self.epilogue = Body(problem.stores)
        self.whole = Body([*problem.inner_stores, *problem.stores], problem.inputs)
        indices = [*self.whole.indices({}), flatten(problem.axes)]
        (self.kept, self.reduced), self.at = simplify_axes([problem.axes, problem.reduced], indices)
        self.width = self.body.natural_lanes(target)
        self.vector, cost = self._choose_vector()
        self.work = cost * volume(self.kept) * volume(self.reduced)
        self.along_rows = self.vector is not None and self.vector.axis in self.reduced
        self.kept_loops = nest(self.kept, None if self.along_rows else self.vector)
        self.reduced_loops = nest(self.reduced, self.vector if self.along_rows else None)
        self.row_lanes = self.vector.lanes if self.vector and self.along_rows else 1
        self.folds_each_trip = self.along_rows and problem.is_ordered
        """Otherwise each lane along a row has a total of its own, which takes elements far apart."""
        self.rounds = any(total.type.is_float for total in problem.totals)

    def _choose_vector(self) -> tuple[AxisLoop | None, float]:
        body, at, width, length = self.body, self.at, self.width, volume(self.reduced)
        join = self.problem.join_cost
        finish = self.epilogue.cost(at)
        costs: dict[AxisLoop | None, float] = {None: body.cost(at) + join + finish / length}
        for loop in vectorize.candidates(self.kept, width, self.kept):
            costs[loop] = vectorize.element_cost(body, at, loop, width) + join / min(loop.lanes, width)
            costs[loop] += vectorize.element_cost(self.epilogue, at, loop, width) / length
        for loop in self._row_vectors():
            folded_points = loop.lanes if self.problem.is_ordered else length
            costs[loop] = vectorize.element_cost(body, at, loop, width) + join / min(loop.lanes, width)
            costs[loop] += (join + 1) * math.log2(loop.lanes) / folded_points + min(finish, 8) / length
        best = min(costs, key=costs.__getitem__)
        if best is None or (self.problem.is_ordered and best.axis in self.reduced):
            return best, costs[best]
        extra = join * (len(self.problem.totals) > 1 + self.problem.is_ordered)
        return vectorize.widened(best, body, at, self.target, extra), costs[best]

    def _row_vectors(self) -> Iterable[AxisLoop]:
        if not self.problem.is_ordered:
            return vectorize.candidates(
                self.reduced if self.problem.combine else (), self.width, self.reduced
            )
        if self.width == 1 or self.target.saves_code:
            return ()
        lanes = _ORDERED_REGISTERS * self.width
        return [AxisLoop(axis, min(axis.extent, lanes), is_vector=True) for axis in self.reduced[-1:]]

    # Code

    def _start(self, scope: Scope, point: Point) -> list[Variable]:
        lanes = 1 if self.folds_each_trip else max(point.lanes, self.row_lanes)
        initial = scope.evaluate(self.problem.initial, point.at)
        return [scope.builder.variable(scope.builder.splat(value, lanes)) for value in initial]

    def _fold_box(self, scope: Scope, point: Point, box: Box) -> list[Value]:
        totals = self._start(scope, point)
        for inner in walk(scope, self.reduced_loops, self.body, point.at, box):
            inputs = scope.perform(self.problem.inner_stores, inner.at, also=self.problem.inputs)
            lanes = max(point.lanes, inner.lanes)
            if self.folds_each_trip:
                inputs, lanes = [*lane_ops.fold_lanes_in_order(inputs, lanes, self.problem.accumulate)], 1
            before = [total.value for total in totals]
            after = self.problem.accumulate([lane_ops.resize(value, lanes) for value in before], inputs)
            for total, old, new in zip(totals, before, after, strict=True):
                total.set(lane_ops.overlay(scope.builder.splat(new, lanes), old))
        return [total.value for total in totals]

    def _fold(
        self, scope: Scope, point: Point, blocks: Blocking, span: tuple[Value, Value] | None
    ) -> Sequence[Value]:
        """The totals at a point over a span of blocks; without a span, over the only block."""
        combine = self.problem.combine
        if span is None or combine is None:
            values = self._fold_box(scope, point, {})
        else:
            totals = self._start(scope, point)
            with scope.builder.loop(*span) as block:
                partial = self._fold_box(scope, point, blocks.box(scope, block))
                for total, value in zip(totals, combine([x.value for x in totals], partial), strict=True):
                    total.set(value)
            values = [total.value for total in totals]
        return lane_ops.fold_lanes(values, combine) if combine and self.along_rows else values

    def _blocks(self, parts: int) -> Blocking:
        limit = ceil_divide(volume(self.reduced), parts)
        if self.problem.combine and self.rounds:
            limit = min(limit, MOST_RUNNING_TERMS * self.row_lanes)
        return block_loops(self.reduced_loops, limit)

    def _kept_blocks(self, parts: int) -> Blocking:
        tasks = ceil_divide(tasks_for(self.work, self.target), parts)
        return block_loops(self.kept_loops, ceil_divide(volume(self.kept), tasks))

    def one_sweep(self) -> SimdSchedule:
        blocks, kept_blocks = self._blocks(1), self._kept_blocks(1)

        def emit(scope: Scope, task: Value) -> None:
            span = (scope.builder.index(0), scope.builder.index(blocks.count)) if blocks.count > 1 else None
            box = kept_blocks.box(scope, task)
            for point in walk(scope, self.kept_loops, self.whole, self.at, box, unroll=False):
                totals = dict(zip(self.problem.totals, self._fold(scope, point, blocks, span), strict=True))
                scope.perform(self.problem.stores, point.at, totals)

        return SimdSchedule([TaskSweep(kept_blocks.count, emit, self.work)])

    def two_sweeps(self, parts: int, is_streamed: bool) -> SimdSchedule:
        """Write the totals of each part to scratch, then combine those and do the stores."""
        problem, size = self.problem, volume(self.kept)
        blocks = block_loops(self.reduced_loops, _STREAMED_ROWS) if is_streamed else self._blocks(parts)
        parts = min(parts, blocks.count)
        kept_blocks = self._kept_blocks(parts)
        partials = [scratch_for(total.type, parts * size) for total in problem.totals]

        def emit(scope: Scope, task: Value) -> None:
            part, kept_block = divmod(scope.bind(task, parts * kept_blocks.count), kept_blocks.count)
            box = kept_blocks.box(scope, scope.value(kept_block))
            span = share(scope, scope.value(part), parts, blocks.count)
            offset = part * size + flatten(problem.axes)
            if is_streamed:
                self._sweep(scope, box, blocks, span, partials, offset)
                return
            for point in walk(scope, self.kept_loops, self.body, self.at, box, unroll=False):
                totals = self._fold(scope, point, blocks, span if blocks.count > 1 else None)
                for buffer, value in zip(partials, totals, strict=True):
                    scope.write(buffer, offset.substitute(point.at), value)

        first = TaskSweep(parts * kept_blocks.count, emit)
        return SimdSchedule([first, combining_sweep(problem, partials, parts, self.target)], shared=partials)

    def _sweep(
        self,
        scope: Scope,
        box: Box,
        blocks: Blocking,
        span: tuple[Value, Value],
        partials: list[Buffer],
        offset: Index,
    ) -> None:
        """Cross all the columns a few rows at a time, with the totals in memory."""
        assert self.problem.combine
        builder = scope.builder
        earlier = [
            read_as(total.type, x, offset) for total, x in zip(self.problem.totals, partials, strict=True)
        ]
        with builder.loop(*span) as block:
            rows = blocks.box(scope, block)
            for point in walk(scope, self.kept_loops, self.body, self.at, box, unroll=False):
                totals = [builder.variable(value) for value in self._fold_box(scope, point, rows)]
                with builder.if_(block > span[0]):
                    joined = self.problem.combine(
                        scope.evaluate(earlier, point.at), [x.value for x in totals]
                    )
                    for total, value in zip(totals, joined, strict=True):
                        total.set(value)
                for buffer, total in zip(partials, totals, strict=True):
                    scope.write(buffer, offset.substitute(point.at), total.value)

    def kernel(self) -> SimdSchedule:
        length, vector = volume(self.reduced), self.vector
        if self.problem.combine is None:
            return self.one_sweep()
        columns = vector.axis.extent if vector and not self.along_rows else 0
        is_streamed = bool(vector and columns > 2 * vector.step and length >= _SHORTEST_STREAMED_COLUMN)
        is_streamed &= 4 * columns * length > 2 * self.target.l1_bytes
        independent = volume(self.kept) // (columns or 1)
        parts = min(parts_for(self.work), max(1, length // (_FEWEST_PART_TRIPS * self.row_lanes)))
        parts = ceil_divide(parts, independent) if independent < _ENOUGH_TASKS else 1
        if self.rounds:
            blocks = ceil_divide(length, _STREAMED_ROWS) if is_streamed else self._blocks(1).count
            parts = max(parts, ceil_divide(blocks, MOST_RUNNING_TERMS))
        # After a row's lanes are folded the stores would be scalar; a sweep of their own vectorises them.
        has_costly_stores = self.along_rows and volume(self.kept) >= 8 and self.epilogue.cost(self.at) > 16
        if parts > 1 or is_streamed or has_costly_stores:
            return self.two_sweeps(parts, is_streamed)
        return self.one_sweep()


def combining_sweep(problem: Reduce, partials: Sequence[Buffer], parts: int, target: Target) -> TaskSweep:
    """Combine partial totals, laid out as [part, *axes], and do the problem's stores."""
    assert problem.combine
    part = Axis(parts)
    offset = flatten([part, *problem.axes])
    inputs = [
        read_as(total.type, buffer, offset) for total, buffer in zip(problem.totals, partials, strict=True)
    ]
    if parts == 1:
        for total, value in zip(problem.totals, inputs, strict=True):
            total.define(value)
        return map_sweep(Map(axes=problem.axes, stores=problem.stores), target)
    rest = dataclasses.replace(
        problem, reduced=[part], inputs=inputs, accumulate=problem.combine, inner_stores=()
    )
    return ReduceLoops(rest, target).one_sweep().sweeps[0]


def schedule_reduce(problem: Reduce, target: Target) -> SimdSchedule:
    return ReduceLoops(problem, target).kernel()
