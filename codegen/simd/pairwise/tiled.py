"""The schedule of a pairwise fold with many lines. A task takes tiles of them along the folded side.

Lines lie in the lanes of vectors, so that every fold works lane by lane. For each tile of pairs, the task
makes the short products, computes the terms, and adds them to the totals, all within the first cache.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from codegen.ir import Value
from codegen.math.exponential import exp
from codegen.math.primitives import select
from codegen.simd.loops import MovingView
from codegen.simd.map import MapLoops
from codegen.simd.pairwise.tile_products import (
    CrossTiles,
    MixTiles,
    ShortProductTiles,
    TileProduct,
    TileSizes,
    axes_of,
)
from codegen.simd.pairwise.walk import FoldedWalk, Stretch, fill, final_peak, higher, rescaling
from codegen.simd.products.register_tiles import unit_ready
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Expression, Placeholder, Read, scratch_for
from codegen.tensor.index import Axis, Index, Place, flatten, lane_axis, locate, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import IDENTITIES, PairwiseFold, nearest_finite
from codegen.tensor.problems import Store
from codegen.tensor.scope import Scope


class _Staged:
    """Part of an array in scratch that has a row of a tile's lines for each point of the axes `across`."""

    loops: MapLoops

    def __init__(self, sizes: TileSizes, scratch: Buffer, across: Sequence[Axis]) -> None:
        self.sizes = sizes
        self.scratch = scratch
        self.across = across
        self._view = MovingView(scratch)
        self._offset = flatten(across) * sizes.lines + sizes.problem.kept.index
        self._granules = {sizes.problem.kept: sizes.lines, sizes.problem.folded: sizes.steps}

    def filled_from(self, read: Read) -> _Staged:
        axes, stores = [*self.across, self.sizes.problem.kept], [Store(self._view, self._offset, read)]
        self.loops = MapLoops(axes, stores, self.sizes.target, granules=self._granules, is_packing=True)
        return self

    def emptied_into(self, total: Placeholder, stores: Sequence[Store]) -> _Staged:
        total.define(Read(self._view, self._offset))
        axes = [self.sizes.problem.kept, *self.across]
        self.loops = MapLoops(axes, stores, self.sizes.target, granules=self._granules)
        return self

    def copy(self, scope: Scope, at: Place, first_line: Value, first_step: Value | None = None) -> None:
        problem, sizes = self.sizes.problem, self.sizes
        box = {problem.kept: (first_line, first_line + sizes.lines)}
        if first_step is not None:
            box[problem.folded] = first_step, first_step + sizes.steps
        self._view.move(scope, first_line if first_step is None else first_line + first_step * sizes.lines)
        self.loops.emit(scope, box, at)


class TiledFold:
    """The scratch and the sweeps of one problem."""

    def __init__(self, problem: PairwiseFold, target: Target) -> None:
        self.problem = problem
        self.sizes = sizes = TileSizes(problem, target)
        self.peak, self.mass, self.scales = (scratch_for(problem.type, sizes.lines) for _ in range(3))
        self.scores = scratch_for(problem.type, sizes.steps * sizes.lines if problem.softmax else 0)
        self.products = [ShortProductTiles(sizes, x) for x in problem.products]
        self.mixes = [
            MixTiles(sizes, x, self.scales if problem.softmax else None) for x in problem.mixes if x.stores
        ]
        self.crosses = [CrossTiles(sizes, x) for x in problem.crosses if x.stores]
        self.multiplied: list[TileProduct] = [*self.products, *self.mixes]
        units = [x.use.unit for x in self.multiplied] + [x.use.unit for x in self.crosses]
        self.unit = max(units, key=lambda unit: unit.speed, default=None)
        """The fastest that it uses. No other needs to be set up, or to be asked for."""
        self.totals = {x: scratch_for(problem.type, sizes.lines) for x in problem.folds if x.stores}
        self.terms = [*(x.term for x in self.totals), *(x.mix.term for x in self.mixes)]
        self.terms += [x.mix.term for x in self.crosses]
        self.unroll = max([target.costs.simd.unrolled_pair_steps, *(x.use.unit.group for x in self.mixes)])
        self.inputs = dict(self._inputs())
        self.outputs = list(self._outputs())
        self._tile = Axis(sizes.count)
        self._task_axes = [
            problem.part,
            *problem.batch,
            *([] if sizes.packs_in_task or problem.crosses else [self._tile]),
        ]

    def _inputs(self) -> Iterator[tuple[Read, _Staged]]:
        """What varies along the kept side goes through scratch, which has whole vectors in any layout."""
        problem, sizes = self.problem, self.sizes
        roots = [*self.terms, *([problem.softmax.score] if problem.softmax else [])]
        for read, _ in Body(values=roots).reads({}):
            if problem.kept in axes_of(read):
                across = [problem.folded] if problem.folded in axes_of(read) else []
                scratch = scratch_for(read.type, sizes.lines * (sizes.steps if across else 1))
                yield read, _Staged(sizes, scratch, across).filled_from(read)

    def _outputs(self) -> Iterator[_Staged]:
        softmax = self.problem.softmax
        for total, scratch in {softmax.peak: self.peak, softmax.mass: self.mass}.items() if softmax else ():
            if softmax and (stores := [x for x in softmax.stores if x.value is total]):
                yield _Staged(self.sizes, scratch, []).emptied_into(total, stores)
        for fold, scratch in self.totals.items():
            yield _Staged(self.sizes, scratch, []).emptied_into(fold.total, fold.stores)
        for x in self.mixes:
            yield _Staged(self.sizes, x.sums, [x.mix.width]).emptied_into(x.mix.total, x.mix.stores)

    def schedule(self) -> SimdSchedule:
        private = [self.peak, self.mass, self.scales, self.scores, *self.totals.values()]
        private += [buffer for x in self.multiplied for buffer in x.scratch]
        private += [buffer for x in self.crosses for buffer in x.scratch]
        private += [x.scratch for x in self.inputs.values()]
        folding = SimdSchedule(
            [TaskSweep(volume(self._task_axes), self._emit)], private=private, unit=self.unit
        )
        return in_sequence(*(x.packed.preparation() for x in self.multiplied), folding)

    def _tiles(self, scope: Scope, at: Place) -> Iterator[Index]:
        """Yield once, inside a loop over a task's tiles of lines."""
        builder, count = scope.builder, self.sizes.count
        if self._tile in at:
            yield at[self._tile]
            return
        together = ceil_divide(self.problem.block, self.sizes.lines)
        first = scope.value(at[self.problem.part] * together)
        with builder.loop(first, count, self.problem.part.extent * together) as start:
            with builder.loop(start, builder.minimum(start + together, count)) as number:
                yield scope.bind(number, count)

    def _emit(self, scope: Scope, task: Value) -> None:
        at = locate({}, self._task_axes, scope.bind(task, volume(self._task_axes)))
        for x in self.multiplied:
            x.packed.start_task(scope, at)
        for cross in self.crosses:
            cross.start_task(scope, at)
        with unit_ready(scope.builder, self.unit) if self.unit else contextlib.nullcontext():
            for number in self._tiles(scope, at):
                _TileOfLines(self, scope, at, number).emit()
        for cross in self.crosses:
            cross.finish_task(scope, at)


class _TileOfLines:
    """Emits all work on one tile of lines."""

    def __init__(self, fold: TiledFold, scope: Scope, at: Place, number: Index) -> None:
        self.fold = fold
        self.problem = fold.problem
        self.sizes = sizes = fold.sizes
        self.scope = scope
        self.builder = scope.builder
        self.at = at
        self.number = number
        self.first_line = number * sizes.lines
        self.lines = sizes.lines_of(scope, number)
        self.vector = fold.problem.type.with_lanes(sizes.lanes)

    def vectors(self) -> Iterator[_Vector]:
        """Yield once, inside a loop over the tile's vectors."""
        with self.builder.loop(0, self.lines, self.sizes.lanes, runs=True) as line:
            yield _Vector(self, line)

    def emit(self) -> None:
        fold, scope, at = self.fold, self.scope, self.at
        first_line = scope.value(self.first_line)
        self._start(first_line)
        walk = FoldedWalk(scope, self.problem, at, self.first_line, self.sizes.steps)
        with self.builder.flushing_subnormals(self.problem.may_flush_terms):
            with walk.stretches(self._lowest_peak, self._clear_totals) as stretch:
                for product in fold.products:
                    product.make(scope, at, self.lines, stretch)
                for staged in (x for x in fold.inputs.values() if x.across):
                    staged.copy(scope, at, first_line, stretch.first)
                for vector in self.vectors():
                    vector.add_terms(stretch)
                for mix in fold.mixes:
                    mix.add(scope, at, self.lines, stretch)
                for cross in fold.crosses:
                    cross.add(scope, self.lines, stretch)
        for vector in self.vectors() if self.problem.softmax else ():
            vector.store(final_peak(vector.load(fold.peak), vector.load(fold.mass)), fold.peak)
        for staged in fold.outputs:
            staged.copy(scope, at, first_line)

    def _start(self, first_line: Value) -> None:
        fold, scope = self.fold, self.scope
        for product in fold.products:
            product.start_tile(scope, self.at, first_line)
        for staged in (x for x in fold.inputs.values() if not x.across):
            staged.copy(scope, self.at, first_line)
        for cross in fold.crosses:
            cross.start_tile(scope, self.at, self.number)
            fill(scope, cross.terms, 0)  # A unit may take more terms than the last tile has lines.
        fill(scope, fold.peak, -math.inf)
        self._clear_totals()

    def _clear_totals(self) -> None:
        for scratch in (self.fold.mass, *(x.sums for x in self.fold.mixes)):
            fill(self.scope, scratch, 0)
        for x, scratch in self.fold.totals.items():
            fill(self.scope, scratch, IDENTITIES[x.kind])

    def _lowest_peak(self) -> Value:
        lowest = self.builder.variable(math.inf, self.vector)
        for vector in self.vectors():
            peak = vector.load(self.fold.peak)
            lowest.set(select(vector.is_line & (peak < lowest.value), peak, lowest.value))
        return lane_ops.fold_lanes([lowest.value], lambda x, y: [select(x[0] < y[0], x[0], y[0])])[0]


class _Vector:
    """Emits the elementwise work on one vector of a tile's lines."""

    def __init__(self, tile: _TileOfLines, line: Value) -> None:
        self.tile = tile
        self.fold = tile.fold
        self.sizes = sizes = tile.sizes
        self.scope = tile.scope
        self.builder = tile.builder
        self.line = line
        self.lines = tile.first_line + tile.scope.bind(line, sizes.lines) + lane_axis(sizes.lanes).index
        self.is_line = tile.scope.value(self.lines) < tile.problem.kept.extent
        self.has_tail = tile.problem.folded.extent % tile.fold.unroll != 0
        self._steady: dict[Expression, Value] = {}

    def _address(self, scratch: Buffer, step: Value | int) -> Value:
        start = self.builder.offset(self.scope.pointers[scratch], self.line, scratch.type)
        return self.builder.offset(start, step * self.sizes.lines, scratch.type)

    def load(self, scratch: Buffer, step: Value | int = 0) -> Value:
        return self.builder.load(scratch.type.with_lanes(self.sizes.lanes), self._address(scratch, step))

    def store(self, value: Value, scratch: Buffer, step: Value | int = 0) -> None:
        self.builder.store(value, self._address(scratch, step))

    def _steps(self, start: Value, stretch: Stretch) -> list[Value]:
        """Those of one trip. Past the end of the stretch, its last one is repeated."""
        steps = [start + number for number in range(self.fold.unroll)]
        return [self.builder.minimum(x, stretch.size - 1) for x in steps] if self.has_tail else steps

    def _evaluate(
        self, roots: Sequence[Expression], stretch: Stretch, step: Value, given: dict[Expression, Value]
    ) -> list[Value]:
        fold, problem = self.fold, self.fold.problem
        tiles: dict[Expression, Buffer] = {x.value: x.sums for x in fold.products}
        tiles |= {read: x.scratch for read, x in fold.inputs.items() if x.across}
        loaded = {
            node: self.load(tiles[node], step) for node, _, _ in Body(values=roots).steps({}) if node in tiles
        }
        position = self.scope.bind(stretch.first + step, problem.folded.extent)
        at = {**self.tile.at, problem.kept: self.lines, problem.folded: position}
        values = self.scope.evaluate(roots, at, given | self._steady | loaded)
        return [self.builder.splat(x, self.sizes.lanes) for x in values]

    def _raise_peak(self, score: Expression, stretch: Stretch) -> Value:
        """Make the scores, and bring the totals to their new peak. Returns the nearest finite number."""
        fold, builder = self.fold, self.builder
        before = self.load(fold.peak)
        peaks = [builder.variable(before) for _ in range(fold.unroll)]
        with builder.loop(0, stretch.size, fold.unroll, runs=True) as start:
            for step, peak in zip(self._steps(start, stretch), peaks, strict=True):
                (value,) = self._evaluate([score], stretch, step, {})
                self.store(value, fold.scores, step)
                peak.set(higher(value, peak.value))
        after = functools.reduce(higher, (x.value for x in peaks))
        factor = rescaling(before, after)
        self.store(after, fold.peak)
        self.store(factor, fold.scales)
        for scratch in (fold.mass, *fold.totals.values()):
            self.store(self.load(scratch) * factor, scratch)
        return nearest_finite(after)

    def add_terms(self, stretch: Stretch) -> None:
        """Add a stretch's terms to the folds' totals, and leave those of the mixes in their panels."""
        fold, builder, softmax = self.fold, self.builder, self.fold.problem.softmax
        self._steady = {read: self.load(x.scratch) for read, x in fold.inputs.items() if not x.across}
        totals = {scratch: x.kind for x, scratch in fold.totals.items()}
        roots = fold.terms
        if softmax:
            shift = self._raise_peak(softmax.score, stretch)
            totals = {fold.mass: "add", **totals}
            roots = [softmax.weight, *roots]
        partials = [builder.variable(IDENTITIES[kind], self.tile.vector) for kind in totals.values()]
        kinds = [*totals.values(), *["add"] * (len(fold.mixes) + len(fold.crosses))]
        with builder.loop(0, stretch.size, fold.unroll, runs=True) as start:
            columns: list[list[Value]] = [[] for _ in roots]
            for number, step in enumerate(self._steps(start, stretch)):
                given: dict[Expression, Value] = (
                    {softmax.weight: exp(self.load(fold.scores, step) - shift)} if softmax else {}
                )
                for column, term, kind in zip(
                    columns, self._evaluate(roots, stretch, step, given), kinds, strict=True
                ):
                    may_repeat = self.has_tail and number > 0
                    column.append(
                        select(start + number < stretch.size, term, IDENTITIES[kind]) if may_repeat else term
                    )
            for partial, kind, terms in zip(partials, kinds, columns, strict=False):
                join = functools.partial(builder.binary, kind)
                partial.set(join(partial.value, functools.reduce(join, terms)))
            for mix, terms in zip(fold.mixes, columns[len(totals) :], strict=False):
                mix.write_terms(self.scope, start, self.line, terms)
            for cross, terms in zip(fold.crosses, columns[len(totals) + len(fold.mixes) :], strict=True):
                is_ragged = fold.problem.kept.extent % self.sizes.lanes
                terms = [select(self.is_line, x, 0) for x in terms] if is_ragged else terms
                cross.write_terms(self.scope, start, self.line, terms)
        for partial, (scratch, kind) in zip(partials, totals.items(), strict=True):
            self.store(builder.binary(kind, self.load(scratch), partial.value), scratch)
