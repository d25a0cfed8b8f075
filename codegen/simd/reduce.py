"""The schedule of reductions: along rows or down columns, in blocks, and split by shape alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from codegen.ir import Value
from codegen.simd import flushing
from codegen.simd.loops import AxisLoop, Blocking, Box, Point, block_loops, nest, share, walk
from codegen.simd.map import schedule_stores
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, parts_for, tasks_for
from codegen.simd.vectorize import Vectorizer
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Placeholder
from codegen.tensor.index import Axis, flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import MOST_RUNNING_TERMS, Product, Reduce, Store
from codegen.tensor.scope import Scope
from codegen.tensor.totals import Partials, Variables


class _ReduceScheduler:
    """Loops over the `kept` axes around loops over the `reduced` ones. Along rows, vectors walk those."""

    def __init__(self, problem: Reduce, target: Target, flushes: bool = False) -> None:
        self.problem = problem
        self.flushes = flushes
        """Whether threads flush subnormals while they fold."""
        self.target = target
        self.costs = target.costs.simd
        self.body = Body(problem.inner_stores, problem.inputs)
        self.epilogue = Body(problem.stores)
        self.whole = Body([*problem.inner_stores, *problem.stores], problem.inputs)
        indices = [*self.whole.indices({}), flatten(problem.axes)]
        (self.kept, self.reduced), self.at = simplify_axes([problem.axes, problem.reduced], indices)
        self.vector, cost = self._choose_vector()
        self.work = cost * volume(self.kept) * volume(self.reduced)
        self.along_rows = self.vector is not None and self.vector.axis in self.reduced
        self.kept_loops = nest(self.kept, None if self.along_rows else self.vector)
        self.reduced_loops = nest(self.reduced, self.vector if self.along_rows else None)
        self.row_lanes = self.vector.lanes if self.vector and self.along_rows else 1
        self.folds_each_trip = self.along_rows and problem.is_ordered
        """Whether each trip joins its lanes. Otherwise each has its own total, of elements far apart."""
        self.rounds = any(total.type.is_float for total in problem.totals)

    def _choose_vector(self) -> tuple[AxisLoop | None, float]:
        """The cheapest vector loop, if one beats scalar code, and its cost for each point."""
        problem = self.problem
        body = Vectorizer(self.body, self.at, self.target)
        epilogue = Vectorizer(self.epilogue, self.at, self.target, body.width)
        length = volume(self.reduced)
        join = problem.join_cost
        finish = self.epilogue.cost(self.at)
        costs: dict[AxisLoop | None, float] = {None: self.body.cost(self.at) + join + finish / length}
        for loop in (*body.candidates(self.kept), *self._row_vectors(body)):
            costs[loop] = body.element_cost(loop) + join / min(loop.lanes, body.width)
            if loop.axis in self.kept:
                costs[loop] += epilogue.element_cost(loop) / length
            else:
                folding = (join + 1) * math.log2(loop.lanes) / (loop.lanes if problem.is_ordered else length)
                costs[loop] += folding + min(finish, self.costs.row_epilogue_cost) / length
        best = min(costs, key=costs.__getitem__)
        if best is None or (problem.is_ordered and best.axis in self.reduced):
            return best, costs[best]
        has_several_totals = len(problem.totals) > (2 if problem.is_ordered else 1)
        return body.widened(best, join if has_several_totals else 0), costs[best]

    def _row_vectors(self, body: Vectorizer) -> Iterable[AxisLoop]:
        if not self.problem.is_ordered:
            return body.candidates(self.reduced) if self.problem.combine else ()
        if body.width == 1 or self.target.saves_code:
            return ()
        return [body.along(axis, self.costs.ordered_fold_registers) for axis in self.reduced[-1:]]

    def _start(self, scope: Scope, point: Point) -> Variables:
        lanes = 1 if self.folds_each_trip else max(point.lanes, self.row_lanes)
        initial = scope.evaluate(self.problem.initial, point.at)
        return Variables(scope.builder.splat(value, lanes) for value in initial)

    def _fold_box(self, scope: Scope, point: Point, box: Box) -> list[Value]:
        """The totals at a point over a box of the reduced axes. Lanes beyond a tail keep what they had."""
        totals = self._start(scope, point)
        for inner in walk(scope, self.reduced_loops, self.body, point.at, box):
            inputs = scope.perform(self.problem.inner_stores, inner.at, also=self.problem.inputs)
            lanes = max(point.lanes, inner.lanes)
            if self.folds_each_trip:
                inputs = list(lane_ops.fold_lanes_in_order(inputs, lanes, self.problem.accumulate))
                lanes = 1
            before = totals.values
            after = self.problem.accumulate([lane_ops.resize(value, lanes) for value in before], inputs)
            pairs = zip(before, after, strict=True)
            totals.set(lane_ops.overlay(scope.builder.splat(new, lanes), old) for old, new in pairs)
        return totals.values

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
                totals.set(combine(totals.values, partial))
            values = totals.values
        return lane_ops.fold_lanes(values, combine) if combine and self.along_rows else values

    def _blocks(self, parts: int) -> Blocking:
        """Blocks of the reduced axes, enough for so many parts, and short enough to bound rounding errors."""
        limit = ceil_divide(volume(self.reduced), parts)
        if self.problem.combine and self.rounds:
            limit = min(limit, MOST_RUNNING_TERMS * self.row_lanes)
        return block_loops(self.reduced_loops, limit)

    def _kept_blocks(self, parts: int) -> Blocking:
        tasks = ceil_divide(tasks_for(self.work, self.target), parts)
        return block_loops(self.kept_loops, ceil_divide(volume(self.kept), tasks))

    def _sweep(
        self, tasks: int, emit: Callable[[Scope, Value], None], work: float = math.inf
    ) -> SimdSchedule:
        def emit_in_mode(scope: Scope, task: Value) -> None:
            with scope.builder.flushing_subnormals(self.flushes):
                emit(scope, task)

        return SimdSchedule([TaskSweep(tasks, emit_in_mode, work)])

    def one_sweep(self) -> SimdSchedule:
        blocks, kept_blocks = self._blocks(1), self._kept_blocks(1)

        def emit(scope: Scope, task: Value) -> None:
            span = (scope.builder.index(0), scope.builder.index(blocks.count)) if blocks.count > 1 else None
            box = kept_blocks.box(scope, task)
            for point in walk(scope, self.kept_loops, self.whole, self.at, box, unroll=False):
                totals = dict(zip(self.problem.totals, self._fold(scope, point, blocks, span), strict=True))
                scope.perform(self.problem.stores, point.at, totals)

        return self._sweep(kept_blocks.count, emit, self.work)

    def _two_sweeps(self, parts: int, is_streamed: bool) -> SimdSchedule:
        """Write the totals of each part to scratch, then combine those and do the stores."""
        streamed = self.costs.streamed_rows
        blocks = block_loops(self.reduced_loops, streamed) if is_streamed else self._blocks(parts)
        parts = min(parts, blocks.count)
        kept_blocks = self._kept_blocks(parts)
        partials = Partials(self.problem, parts)

        def emit(scope: Scope, task: Value) -> None:
            builder = scope.builder
            part, kept_block = divmod(scope.bind(task, parts * kept_blocks.count), kept_blocks.count)
            box = kept_blocks.box(scope, scope.value(kept_block))
            span = share(scope, scope.value(part), parts, blocks.count)
            at = {**self.at, partials.part: part}
            if not is_streamed:
                for point in walk(scope, self.kept_loops, self.body, at, box, unroll=False):
                    totals = self._fold(scope, point, blocks, span if blocks.count > 1 else None)
                    scope.write_each(partials.buffers, partials.offset.substitute(point.at), totals)
                return
            # Cross all the columns a few rows at a time, with the totals in memory.
            assert self.problem.combine
            with builder.loop(*span) as block:
                rows = blocks.box(scope, block)
                for point in walk(scope, self.kept_loops, self.body, at, box, unroll=False):
                    latest = Variables(self._fold_box(scope, point, rows))
                    with builder.if_(block > span[0]):
                        earlier = scope.evaluate(partials.reads, point.at)
                        latest.set(self.problem.combine(earlier, latest.values))
                    offset = partials.offset.substitute(point.at)
                    scope.write_each(partials.buffers, offset, (x.value for x in latest.variables))

        first = self._sweep(parts * kept_blocks.count, emit)
        return in_sequence(first, _schedule_combination(partials, self.target))

    def _parts(self, independent: int) -> int:
        """How many parts to split each of so many sums into. That shapes them, so the threads have no say."""
        costs = self.costs
        most_parts = max(1, volume(self.reduced) // (costs.fewest_part_trips * self.row_lanes))
        parts = 1
        if independent < costs.enough_reduction_tasks:
            parts = ceil_divide(min(parts_for(self.work, self.target), most_parts), independent)
        # A long row's totals cost next to nothing to store, so it has enough parts for any machine.
        row_tasks = int(self.work / independent / costs.task_work)
        if self.along_rows and row_tasks >= costs.fewest_tasks:
            parts = max(parts, min(row_tasks, most_parts, costs.most_tasks // independent))
        return parts

    def schedule(self) -> SimdSchedule:
        if self.problem.combine is None:
            return self.one_sweep()
        costs, vector = self.costs, self.vector
        length = volume(self.reduced)
        columns = vector.axis.extent if vector and not self.along_rows else 0
        is_streamed = bool(vector and columns > 2 * vector.step and length >= costs.shortest_streamed_column)
        is_streamed &= 4 * columns * length > costs.streamed_l1_fills * self.target.l1_bytes
        independent = volume(self.kept) // (columns or 1)
        parts = self._parts(independent)
        if self.rounds:
            blocks = ceil_divide(length, costs.streamed_rows) if is_streamed else self._blocks(1).count
            parts = max(parts, ceil_divide(blocks, MOST_RUNNING_TERMS))
        # After a row's lanes are folded the stores would be scalar; a sweep of their own vectorises them.
        has_many_rows = self.along_rows and volume(self.kept) >= costs.costly_epilogue_rows
        has_costly_stores = has_many_rows and self.epilogue.cost(self.at) > costs.costly_epilogue
        has_exact_stores = self.flushes and flushing.computes_on_floats(self.epilogue, self.target)
        if parts > 1 or is_streamed or has_costly_stores or has_exact_stores:
            return self._two_sweeps(parts, is_streamed)
        return self.one_sweep()


def _schedule_combination(partials: Partials, target: Target) -> SimdSchedule:
    """The sweep that combines partial totals and does the stores, with the scratch that holds them."""
    problem = partials.problem
    if partials.part.extent > 1:
        combination = _ReduceScheduler(partials.combination(), target).one_sweep()
        return SimdSchedule(combination.sweeps, partials.buffers)
    for total, value in zip(problem.totals, partials.reads, strict=True):
        total.define(value)
    return schedule_stores(problem.axes, problem.stores, target, partials.buffers)


def split_product(problem: Product, count: int, target: Target) -> tuple[Product, Axis, SimdSchedule]:
    """Split a product's sums: the product that stores one part, the axis of the parts, and what follows."""
    if count == 1:
        return problem, Axis(1), SimdSchedule()
    partials = Partials(problem.as_reduction(), count)
    total = Placeholder(problem.total.type)
    store = Store(partials.buffers[0], partials.offset, total)
    first = dataclasses.replace(problem, total=total, stores=[store])
    return first, partials.part, _schedule_combination(partials, target)


def schedule_reduce(problem: Reduce, target: Target) -> SimdSchedule:
    costs = target.costs.simd
    length = volume(problem.reduced)
    is_brief = volume(problem.axes) * length < costs.fewest_flushed_terms
    if problem.keeps_subnormals or is_brief or not flushing.is_at_risk(problem.totals[0].type, target):
        return _ReduceScheduler(problem, target).schedule()
    # An epilogue with arithmetic needs a sweep of its own, outside the thread's flushing.
    affords_sweep = length >= costs.shortest_flushed_sum and not target.saves_memory
    inside = Body(() if affords_sweep else problem.stores, problem.inputs)
    if not flushing.computes_on_floats(inside, target):
        return _ReduceScheduler(problem, target, flushes=True).schedule()
    inputs = list(map(flushing.flushed, problem.inputs))
    return _ReduceScheduler(dataclasses.replace(problem, inputs=inputs), target).schedule()
