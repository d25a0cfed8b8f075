"""The schedule of a pairwise fold with a few lines, such as one query against a long cache.

Its time goes into reading the folded side, so it reads that once, where it lies, and packs nothing. A task
takes all lines through one part. Products have their vectors along depths and widths, and the terms have
theirs along the folded side.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from codegen.ir import I32, Value
from codegen.math.exponential import exp
from codegen.math.primitives import select
from codegen.simd.loops import AxisLoop, walk
from codegen.simd.map import MapLoops
from codegen.simd.pairwise.walk import FoldedWalk, Stretch, fill, final_peak, higher, rescaling
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.products.thin.tile import ThinTile, cells_across, cells_along
from codegen.simd.sweeps import SimdSchedule, TaskSweep
from codegen.targets.target import Target
from codegen.targets.units import Format, uses_of
from codegen.tensor import factors
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Buffer, Choose, Expression, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, Place, compose, flatten, lane_axis, locate, volume
from codegen.tensor.integers import ceil_divide, power_below, round_up
from codegen.tensor.pairwise import IDENTITIES, Mix, PairProduct, PairwiseFold, nearest_finite
from codegen.tensor.problems import Store, joining
from codegen.tensor.scope import Scope


class _Way:
    """How factors of a format are multiplied: on a unit whose lanes are independent, or else widened."""

    def __init__(self, format: Format, problem: PairwiseFold, target: Target) -> None:
        formats = format, format
        uses = uses_of(
            target.matrix_units, factors.sums_name(problem.type), formats, problem.keeps_subnormals
        )
        self.use = next((x for x in uses if x.unit.is_lanewise), None)
        self.group = self.use.unit.group if self.use else 1
        self.format: Format = format if self.use else "wide"
        self.code = factors.held_as(self.format, problem.type)
        self._source = format

    def held(self, factor: Expression) -> Expression:
        return factors.widened(factor, self._source, self.code)


class StreamedFold:
    """The scratch and the sweep of one problem. Each buffer has a row for each line."""

    def __init__(self, problem: PairwiseFold, target: Target) -> None:
        self.problem = problem
        self.target = target
        self.steps = min(problem.block, target.costs.simd.pair_tile_steps)
        self.lanes = target.lanes(problem.type.element_bytes)
        self.breadth = (
            power_below(target.vector_registers // 2 // problem.kept.extent) if self.lanes > 1 else 1
        )
        """How many vectors of sums each line keeps in registers."""
        self._private: list[Buffer] = []
        self.kept_factors = {x: self._rows(x.depth.extent, x.format) for x in problem.products}
        self.values = {x: self._rows(self.steps) for x in problem.products}
        self.scores = self._rows(self.steps)
        self.peak, self.mass, self.scales = (self._rows(1) for _ in range(3))
        self.totals = {x: self._rows(1) for x in problem.folds if x.stores}
        self.terms = {x: self._rows(self.steps, x.format) for x in problem.mixes if x.stores}
        self.sums = {x: self._rows(x.width.extent) for x in self.terms}

    def way(self, format: Format) -> _Way:
        return _Way(format, self.problem, self.target)

    def _rows(self, length: int, format: Format = "wide") -> Buffer:
        self._private.append(scratch_for(self.way(format).code, self.problem.kept.extent * length))
        return self._private[-1]

    def schedule(self) -> SimdSchedule:
        axes = [self.problem.part, *self.problem.batch]

        def emit(scope: Scope, task: Value) -> None:
            _Task(self, scope, locate({}, axes, scope.bind(task, volume(axes)))).emit()

        return SimdSchedule([TaskSweep(volume(axes), emit)], private=self._private)


class _Task:
    """Emits the work on one part at one position of the batch."""

    def __init__(self, fold: StreamedFold, scope: Scope, at: Place) -> None:
        self.fold = fold
        self.problem = fold.problem
        self.scope = scope
        self.builder = scope.builder
        self.at = at
        self.lines = range(fold.problem.kept.extent)
        self.vector = fold.problem.type.with_lanes(fold.lanes)
        self._reach = Axis(round_up(fold.problem.folded.extent, fold.steps))
        """The folded side with its last stretch filled up."""

    def emit(self) -> None:
        fold, problem = self.fold, self.problem
        self._start()
        walk = FoldedWalk(self.scope, problem, self.at, ZERO, fold.steps)
        with self.builder.flushing_subnormals(problem.may_flush_terms):
            with walk.stretches(self._lowest_peak, self._clear_totals) as stretch:
                for product in problem.products:
                    self._multiply(product, stretch)
                with self.builder.loop(0, len(self.lines)) as line:
                    self._add_terms(self.scope.bind(line, len(self.lines)), stretch)
                for mix in fold.sums:
                    self._mix(mix, stretch)
        self._finish()

    def _number(self, number: float) -> Expression:
        type = self.problem.type
        return Apply(type, lambda builder, _: builder.constant(number, type), cost=0)

    def _map(self, axes: Sequence[Axis], stores: Sequence[Store]) -> None:
        if stores:
            MapLoops(axes, stores, self.fold.target).emit(self.scope, outer=self.at)

    def _start(self) -> None:
        fold, kept = self.fold, self.problem.kept
        for product, scratch in fold.kept_factors.items():
            factor = fold.way(product.format).held(product.kept)
            self._map([kept, product.depth], [Store(scratch, flatten([kept, product.depth]), factor)])
        fill(self.scope, fold.peak, -math.inf)
        self._clear_totals()

    def _clear_totals(self) -> None:
        for scratch in (self.fold.mass, *self.fold.sums.values()):
            fill(self.scope, scratch, 0)
        for x, scratch in self.fold.totals.items():
            fill(self.scope, scratch, IDENTITIES[x.kind])

    def _finish(self) -> None:
        fold, kept = self.fold, self.problem.kept
        stores = [store for x in fold.totals for store in x.stores]
        for x, scratch in fold.totals.items():
            x.total.define(Read(scratch, kept.index))
        if softmax := self.problem.softmax:
            peak, mass = (Read(x, kept.index) for x in (fold.peak, fold.mass))
            softmax.peak.define(Apply(peak.type, lambda _, values: final_peak(*values), [peak, mass]))
            softmax.mass.define(mass)
            stores += softmax.stores
        self._map([kept], stores)
        for mix, scratch in fold.sums.items():
            mix.total.define(Read(scratch, flatten([kept, mix.width])))
            self._map([kept, mix.width], mix.stores)

    def _lowest_peak(self) -> Value:
        peaks = (self.scope.read(self.fold.peak, ZERO + line) for line in self.lines)
        return functools.reduce(self.builder.minimum, peaks)

    def _position(self, stretch: Stretch, step: Value) -> Place:
        """A step's place, or that of the last step if it lies past the end."""
        folded = self.problem.folded
        position = stretch.first + step
        position = (
            self.builder.minimum(position, folded.high) if folded.extent % self.fold.steps else position
        )
        return {self.problem.folded: self.scope.bind(position, folded.extent)}

    def _runs(self, axis: Axis, length: int) -> Iterator[tuple[Place, int]]:
        """Yield, inside a loop, the place of a run of an axis and how long that is."""
        for point in walk(
            self.scope, [AxisLoop(axis, length, is_vector=True)], Body(), self.at, unroll=False
        ):
            yield point.at, point.lanes

    def _run(self, factor: Expression, at: Place, length: int) -> Value:
        return self.builder.splat(self.scope.evaluate([factor], at)[0], length)

    def _prefetch(self, factor: Expression, along: Axis, position: Value) -> None:
        """Ask for a row. The processor would not guess it, since blocks are skipped and heads interleaved."""
        scope, folded = self.scope, self.problem.folded
        row = scope.bind(self.builder.minimum(position, folded.high), folded.extent)
        for read, offset in Body(values=[factor]).reads({**self.at, folded: row}):
            if offset.stride(along) == 1 and not offset.sources():
                start = scope.value(offset.substitute({along: ZERO}))
                for line in range(0, along.extent, CACHE_LINE // read.type.element_bytes):
                    self.builder.prefetch(scope.pointers[read.buffer], start + line, read.type)

    def _multiply(self, product: PairProduct, stretch: Stretch) -> None:
        """Make a short product's values, while the matrices' rows are on their way."""
        fold, builder, depth = self.fold, self.builder, product.depth
        together = min(fold.breadth, fold.lanes)
        way = fold.way(product.format)
        folded = way.held(product.folded)
        rows = [Read(fold.kept_factors[product], depth.index + line * depth.extent) for line in self.lines]
        with builder.loop(0, stretch.size, together, runs=True) as step:
            places = [self._position(stretch, step + number) for number in range(together)]
            for number, mix in itertools.product(range(together), fold.sums):
                self._prefetch(mix.matrix, mix.width, stretch.first + step + number)
            tile = ThinTile(builder, self.vector, way.use, len(rows), together)
            for at, length in self._runs(depth, fold.lanes * way.group):
                runs = [
                    *(self._run(x, at, length) for x in rows),
                    *(self._run(folded, {**at, **x}, length) for x in places),
                ]
                cells = [cells_along(run, way.group, fold.lanes)[0] for run in runs]
                tile.add_products(cells[: len(rows)], cells[len(rows) :])
            for line, values in enumerate(tile.folded_runs(together)):
                builder.store(values, self.scope.pointers[fold.values[product]], step + line * fold.steps)

    def _mix(self, mix: Mix, stretch: Stretch) -> None:
        """Add a stretch to a mix's sums, while the factors of the part's next one are on their way."""
        fold, problem, scope, builder = self.fold, self.problem, self.scope, self.builder
        way = fold.way(mix.format)
        matrix = way.held(mix.matrix)
        cell = I32 if way.use else problem.type
        leap = fold.steps + (problem.part.extent - 1) * problem.block
        for at, length in self._runs(mix.width, fold.breadth * fold.lanes):
            is_first = scope.value(mix.width.index.substitute(compose(at, {lane_axis(length): ZERO}))).eq(0)
            tile = ThinTile(builder, self.vector, way.use, len(self.lines), ceil_divide(length, fold.lanes))
            with builder.loop(0, stretch.size, way.group, runs=True) as start:
                steps = [start + number for number in range(way.group)]
                with builder.if_(is_first):
                    for step, product in itertools.product(steps, problem.products):
                        self._prefetch(product.folded, product.depth, stretch.first + step + leap)
                rows = [self._run(matrix, {**at, **self._position(stretch, step)}, length) for step in steps]
                if problem.folded.extent % way.group:
                    rows = [
                        select(step < stretch.size, row, 0) for step, row in zip(steps, rows, strict=True)
                    ]
                terms = fold.terms[mix]
                addresses = (
                    builder.offset(scope.pointers[terms], start + x * fold.steps, terms.type)
                    for x in self.lines
                )
                tile.add_products(
                    (builder.load(cell, x) for x in addresses), cells_across(rows, way.group, fold.lanes)
                )
            for line, sums in enumerate(tile.runs(length)):
                offset = mix.width.index.substitute(at) + line * mix.width.extent
                earlier = scope.read(fold.sums[mix], offset)
                earlier = earlier * scope.read(fold.scales, ZERO + line) if problem.softmax else earlier
                scope.write(fold.sums[mix], offset, earlier + sums)

    def _steps(self, line: Index, stretch: Stretch) -> Iterator[tuple[Index, Place, dict[Expression, Value]]]:
        """Yield, inside a loop, a vector of steps: its offset in scratch, its place, and its products."""
        fold, problem = self.fold, self.problem
        with self.builder.loop(0, fold.steps // fold.lanes) as number:
            steps = (
                self.scope.bind(number, fold.steps // fold.lanes) * fold.lanes + lane_axis(fold.lanes).index
            )
            offset = line * fold.steps + steps
            position = stretch.number * fold.steps + steps
            at = {**self.at, problem.kept: line, problem.folded: position, self._reach: position}
            yield (
                offset,
                at,
                {x.value: self.scope.read(scratch, offset) for x, scratch in fold.values.items()},
            )

    def _inside(self, term: Expression, kind: str) -> Expression:
        """The term, or past the end of the folded side what changes no total."""
        return Choose([self.problem.folded.high - self._reach.index], term, self._number(IDENTITIES[kind]))

    def _raise_peak(self, score: Expression, line: Index, stretch: Stretch) -> Value:
        """Make the scores, and bring the totals to their new peak. Returns the nearest finite number."""
        fold, scope = self.fold, self.scope
        before = scope.read(fold.peak, line)
        peaks = self.builder.variable(before, self.vector)
        for offset, at, given in self._steps(line, stretch):
            (scores,) = scope.evaluate([self._inside(score, "maximum")], at, given)
            scope.write(fold.scores, offset, scores)
            peaks.set(higher(scores, peaks.value))
        (after,) = lane_ops.fold_lanes([peaks.value], lambda x, y: [higher(x[0], y[0])])
        factor = rescaling(before, after)
        scope.write_each([fold.peak, fold.scales], line, [after, factor])
        for scratch in (fold.mass, *fold.totals.values()):
            scope.write(scratch, line, scope.read(scratch, line) * factor)
        return nearest_finite(after)

    def _add_terms(self, line: Index, stretch: Stretch) -> None:
        """Add a line's terms to the folds' totals, and leave those of the mixes in scratch."""
        fold, scope, builder, softmax = self.fold, self.scope, self.builder, self.problem.softmax
        totals = [(scratch, x.kind, x.term) for x, scratch in fold.totals.items()]
        if softmax:
            shift = self._raise_peak(softmax.score, line, stretch)
            totals.append((fold.mass, "add", softmax.weight))
        roots = [
            *(self._inside(x.term, "add") for x in fold.terms),
            *(self._inside(x, kind) for _, kind, x in totals),
        ]
        partials = [builder.variable(IDENTITIES[kind], self.vector) for _, kind, _ in totals]
        for offset, at, given in self._steps(line, stretch):
            if softmax:
                given[softmax.weight] = exp(scope.read(fold.scores, offset) - shift)
            terms = scope.evaluate(roots, at, given)
            for (mix, scratch), term in zip(fold.terms.items(), terms, strict=False):
                scope.write(scratch, offset, factors.narrow(term, fold.way(mix.format).format))
            for partial, (_, kind, _), term in zip(partials, totals, terms[len(fold.terms) :], strict=True):
                partial.set(builder.binary(kind, partial.value, term))
        for partial, (scratch, kind, _) in zip(partials, totals, strict=True):
            (total,) = lane_ops.fold_lanes([partial.value], joining(kind))
            scope.write(scratch, line, builder.binary(kind, scope.read(scratch, line), total))
