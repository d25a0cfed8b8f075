"""The schedule of a pairwise fold. A task takes a tile of lines through the blocks of the folded side.

Lines lie in the lanes of vectors, so that every fold works lane by lane. For each tile of pairs, the task
makes the short products, computes the terms, and adds them to the totals, all within the first cache.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from codegen.ir import Value
from codegen.math.exponential import exp
from codegen.math.primitives import clamp, select
from codegen.simd.loops import MovingView
from codegen.simd.map import MapLoops
from codegen.simd.pairwise.products import Mixes, ShortProducts, TileSizes, axes_of
from codegen.simd.products.register_tiles import unit_ready
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Expression, Placeholder, Read, scratch_for
from codegen.tensor.index import Axis, Index, Place, delinearize, flatten, lane_axis
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import PLAINLY_HIDDEN, UNDERFLOW, PairwiseFold
from codegen.tensor.problems import Store
from codegen.tensor.scope import Scope

_IDENTITIES = {"add": 0.0, "maximum": -math.inf}


class _Transfer:
    """Moves part of an array to or from scratch that has a row of `lines` for each point of `across`."""

    def __init__(self, sizes: TileSizes, scratch: Buffer, across: Sequence[Axis]) -> None:
        self.sizes = sizes
        self.across = across
        self.view = MovingView(scratch)
        self.offset = flatten(across) * sizes.lines + sizes.problem.kept.index

    def plan(self, stores: Sequence[Store]) -> _Transfer:
        problem, sizes = self.sizes.problem, self.sizes
        granules = {problem.kept: sizes.lines, problem.folded: sizes.steps}
        is_packing = stores[0].buffer is self.view
        axes = [*self.across, problem.kept] if is_packing else [problem.kept, *self.across]
        self.loops = MapLoops(axes, stores, sizes.target, granules=granules, is_packing=is_packing)
        return self

    def run(
        self, scope: Scope, at: Place, first_line: Index, steps: tuple[Value, Value] | None = None
    ) -> None:
        """`steps` are the start and stop along the folded side, if the array has that."""
        problem, lines = self.sizes.problem, self.sizes.lines
        start = scope.value(first_line)
        box = {problem.kept: (start, start + lines)} | ({problem.folded: steps} if steps else {})
        self.view.move(scope, start + (steps[0] * lines if steps else 0))
        self.loops.emit(scope, box, at)


class PairwiseScheduler:
    """Builds the sweeps of one problem."""

    def __init__(self, problem: PairwiseFold, target: Target) -> None:
        self.problem = problem
        self.sizes = sizes = TileSizes(problem, target)
        self.vector = problem.type.with_lanes(sizes.lanes)
        self.largest = float(np.finfo(f"f{problem.type.element_bytes}").max)
        self.products = [ShortProducts(sizes, x) for x in problem.products]
        self.mixes = [Mixes(sizes, x) for x in problem.mixes if x.stores]
        self.folds = [x for x in problem.folds if x.stores]
        self.terms = [*(x.term for x in self.folds), *(x.mix.term for x in self.mixes)]
        self.totals = [scratch_for(problem.type, sizes.lines) for _ in self.folds]
        self.peak, self.mass = (scratch_for(problem.type, sizes.lines) for _ in range(2))
        self.scores = scratch_for(problem.type, sizes.steps * sizes.lines if problem.softmax else 0)
        self.unroll = max([target.costs.simd.unrolled_pair_steps, *(x.use.unit.group for x in self.mixes)])
        self.inputs = self._staged_inputs()
        self.outputs = list(self._outputs())
        self.extents = [
            problem.part.extent,
            *(x.extent for x in problem.batch),
            ceil_divide(problem.kept.extent, sizes.lines),
        ]

    def _staged_inputs(self) -> dict[Read, _Transfer]:
        """What varies along the kept side goes through scratch, which has whole vectors in any layout."""
        problem, sizes = self.problem, self.sizes
        roots = [*self.terms, *([problem.softmax.score] if problem.softmax else [])]
        staged = {}
        for read, _ in Body(values=roots).reads({}):
            if problem.kept in axes_of(read):
                across = [problem.folded] if problem.folded in axes_of(read) else []
                transfer = _Transfer(
                    sizes, scratch_for(read.type, sizes.lines * (sizes.steps if across else 1)), across
                )
                staged[read] = transfer.plan([Store(transfer.view, transfer.offset, read)])
        return staged

    def _outputs(self) -> Iterator[_Transfer]:
        def output(
            stores: Sequence[Store], across: Sequence[Axis], held: dict[Placeholder, Buffer]
        ) -> Iterator[_Transfer]:
            for total, scratch in held.items():
                transfer = _Transfer(self.sizes, scratch, across)
                if own := [x for x in stores if x.value is total]:
                    total.define(Read(transfer.view, transfer.offset))
                    yield transfer.plan(own)

        if softmax := self.problem.softmax:
            yield from output(softmax.stores, [], {softmax.peak: self.peak, softmax.mass: self.mass})
        for fold, scratch in zip(self.folds, self.totals, strict=True):
            yield from output(fold.stores, [], {fold.total: scratch})
        for x in self.mixes:
            yield from output(x.mix.stores, [x.mix.width], {x.mix.total: x.sums})

    def schedule(self) -> SimdSchedule:
        multiplied = [*self.products, *self.mixes]
        private = [self.peak, self.mass, self.scores, *self.totals]
        private += [buffer for x in multiplied for buffer in (x.panel, x.sums)]
        private += [x.view.scratch for x in self.inputs.values()]
        unit = multiplied[0].use.unit if multiplied else None
        folding = SimdSchedule([TaskSweep(math.prod(self.extents), self._emit)], private=private, unit=unit)
        return in_sequence(*(packing for x in multiplied for packing in x.packings), folding)

    # A task

    def _emit(self, scope: Scope, task: Value) -> None:
        problem, builder = self.problem, scope.builder
        *outer, tile = delinearize(scope.bind(task, math.prod(self.extents)), self.extents)
        at = dict(zip([problem.part, *problem.batch], outer, strict=True))
        first_line = tile * self.sizes.lines
        self._start(scope, at, first_line)
        units = [x.use.unit for x in (*self.products, *self.mixes) if x.use.unit.tiles]
        with unit_ready(builder, units[0]) if units else contextlib.nullcontext():
            with builder.flushing_subnormals(not problem.keeps_subnormals):
                with self._each_block(scope, at, first_line) as block:
                    self._fold_block(scope, at, first_line, block)
        if problem.softmax:
            with self._each_vector(scope) as line:
                mass = self._load(scope, self.mass, line)
                builder.store(
                    select(mass.ne(mass), mass, self._load(scope, self.peak, line)),
                    scope.pointers[self.peak],
                    line,
                )
        for transfer in self.outputs:
            transfer.run(scope, at, first_line)

    def _start(self, scope: Scope, at: Place, first_line: Index) -> None:
        builder = scope.builder
        for product in self.products:
            product.start(scope, at, first_line)
        for transfer in self.inputs.values():
            if not transfer.across:
                transfer.run(scope, at, first_line)
        initial = {x.sums: 0.0 for x in self.mixes} | {self.mass: 0.0, self.peak: -math.inf}
        initial |= {x: _IDENTITIES[fold.kind] for x, fold in zip(self.totals, self.folds, strict=True)}
        for buffer, number in initial.items():
            with builder.loop(0, buffer.size, self.sizes.lanes) as offset:
                builder.store(builder.constant(number, self.vector), scope.pointers[buffer], offset)

    def _each_vector(self, scope: Scope) -> contextlib.AbstractContextManager[Value]:
        return scope.builder.loop(0, self.sizes.lines, self.sizes.lanes)

    def _load(self, scope: Scope, buffer: Buffer, offset: Value) -> Value:
        return scope.builder.load(buffer.type.with_lanes(self.sizes.lanes), scope.pointers[buffer], offset)

    def _finite(self, peak: Value) -> Value:
        return clamp(peak, -self.largest, self.largest)

    # Skipping blocks

    @contextlib.contextmanager
    def _each_block(self, scope: Scope, at: Place, first_line: Index) -> Iterator[Index]:
        """A loop over the part's blocks that count. Those that a mask seems to hide come last."""
        problem, builder = self.problem, scope.builder
        count = ceil_divide(problem.folded.extent, problem.block)
        blocks = scope.value(at[problem.part]), count, problem.part.extent
        if problem.ceilings is None:
            with builder.loop(*blocks) as number:
                yield scope.bind(number, count)
            return
        floor = builder.variable(-self.largest if problem.softmax else 0, problem.type)
        with builder.loop(0, 2 if problem.softmax else 1) as round, builder.loop(*blocks) as number:
            block = scope.bind(number, count)
            place = {
                problem.ceilings.kept_block: first_line // problem.block,
                problem.ceilings.folded_block: block,
            }
            (ceiling,) = scope.evaluate([problem.ceilings.value], {**at, **place})
            is_due = (ceiling < PLAINLY_HIDDEN) ^ round.eq(0)
            with builder.if_(is_due & ~(ceiling - floor.value < UNDERFLOW[problem.type.bits])):
                yield block
                if problem.softmax:
                    floor.set(self._lowest_peak(scope, first_line))

    def _lowest_peak(self, scope: Scope, first_line: Index) -> Value:
        builder, sizes = scope.builder, self.sizes
        lowest = builder.variable(math.inf, self.vector)
        with self._each_vector(scope) as line:
            position = first_line + scope.bind(line, sizes.lines) + lane_axis(sizes.lanes).index
            peak = self._load(scope, self.peak, line)
            is_lower = (scope.value(position) < self.problem.kept.extent) & (peak < lowest.value)
            lowest.set(select(is_lower, peak, lowest.value))
        (peak,) = lane_ops.fold_lanes([lowest.value], lambda x, y: [select(x[0] < y[0], x[0], y[0])])
        return self._finite(peak)

    # A tile of pairs

    def _fold_block(self, scope: Scope, at: Place, first_line: Index, block: Index) -> None:
        problem, builder, steps = self.problem, scope.builder, self.sizes.steps
        length = problem.folded.extent
        tiles, together = ceil_divide(length, steps), problem.block // steps
        start = scope.value(block * together)
        with builder.loop(
            start, start + together if tiles % together == 0 else builder.minimum(start + together, tiles)
        ) as number:
            tile = scope.bind(number, tiles)
            first = scope.value(tile * steps)
            count = builder.minimum(length - first, steps) if length % steps else builder.index(steps)
            for product in self.products:
                product.make(scope, at, tile * steps, count)
            for transfer in self.inputs.values():
                if transfer.across:
                    transfer.run(scope, at, first_line, (first, first + steps))
            whole = (count + (self.unroll - 1)) // self.unroll * self.unroll
            with self._each_vector(scope) as line:
                lines = first_line + scope.bind(line, self.sizes.lines) + lane_axis(self.sizes.lanes).index
                _Column(self, scope, {**at, problem.kept: lines}, line, first, count).fold()
            for mixes in self.mixes:
                mixes.add(scope, at, tile, whole)


class _Column:
    """Emits the elementwise work on one vector of lines, down `count` steps of a tile from `first` on."""

    def __init__(
        self, owner: PairwiseScheduler, scope: Scope, at: Place, line: Value, first: Value, count: Value
    ) -> None:
        self.owner = owner
        self.scope = scope
        self.builder = scope.builder
        self.at = at
        self.line = line
        self.first = first
        self.count = count
        self.steady: dict[Expression, Value] = {
            read: self._load(x.view.scratch) for read, x in owner.inputs.items() if not x.across
        }
        self.has_tail = owner.problem.folded.extent % owner.unroll != 0

    def _load(self, buffer: Buffer, step: Value | int = 0) -> Value:
        return self.owner._load(self.scope, buffer, self.line + step * self.owner.sizes.lines)

    def _store(self, value: Value, buffer: Buffer, step: Value | int = 0) -> None:
        vector = self.builder.splat(value, self.owner.sizes.lanes)
        self.builder.store(vector, self.scope.pointers[buffer], self.line + step * self.owner.sizes.lines)

    def _steps(self, start: Value) -> list[Value]:
        """Those of one trip. Past the end of the tile, the last one is repeated."""
        steps = [start + number for number in range(self.owner.unroll)]
        return [self.builder.minimum(x, self.count - 1) for x in steps] if self.has_tail else steps

    def _evaluate(
        self, roots: Sequence[Expression], step: Value, given: dict[Expression, Value]
    ) -> list[Value]:
        owner, folded = self.owner, self.owner.problem.folded
        tiles: dict[Expression, Buffer] = {x.value: x.sums for x in owner.products}
        tiles |= {read: x.view.scratch for read, x in owner.inputs.items() if x.across}
        needed = [node for node, _, _ in Body(values=roots).steps({}) if node in tiles]
        given = {**given, **self.steady, **{node: self._load(tiles[node], step) for node in needed}}
        at = {**self.at, folded: self.scope.bind(self.first + step, folded.extent)}
        return [self.builder.splat(x, owner.sizes.lanes) for x in self.scope.evaluate(roots, at, given)]

    def _raise_peak(self, score: Expression) -> Value:
        """Make the scores, and bring the totals to their new peak. Returns the nearest finite number."""
        owner, builder = self.owner, self.builder
        before = self._load(owner.peak)
        peaks = [builder.variable(before) for _ in range(owner.unroll)]
        with builder.loop(0, self.count, owner.unroll, runs=True) as start:
            for step, peak in zip(self._steps(start), peaks, strict=True):
                (value,) = self._evaluate([score], step, {})
                self._store(value, owner.scores, step)
                peak.set(_higher(value, peak.value))
        after = functools.reduce(_higher, (x.value for x in peaks))
        shift = owner._finite(after)
        with builder.if_(builder.any(after > before)):
            self._store(after, owner.peak)
            factor = exp(owner._finite(before) - shift)
            for buffer in (owner.mass, *owner.totals, *(x.sums for x in owner.mixes)):
                with builder.loop(0, buffer.size // owner.sizes.lines) as row:
                    self._store(self._load(buffer, row) * factor, buffer, row)
        return shift

    def fold(self) -> None:
        owner, builder, softmax = self.owner, self.builder, self.owner.problem.softmax
        folds = [(x.kind, total) for x, total in zip(owner.folds, owner.totals, strict=True)]
        roots = owner.terms
        if softmax:
            shift = self._raise_peak(softmax.score)
            folds, roots = [("add", owner.mass), *folds], [softmax.weight, *roots]
        partials = [builder.variable(_IDENTITIES[kind], owner.vector) for kind, _ in folds]
        kinds = [*(kind for kind, _ in folds), *["add"] * len(owner.mixes)]
        with builder.loop(0, self.count, owner.unroll, runs=True) as start:
            rows = []
            for number, step in enumerate(self._steps(start)):
                given: dict[Expression, Value] = {}
                if softmax:
                    given[softmax.weight] = exp(self._load(owner.scores, step) - shift)
                terms = self._evaluate(roots, step, given)
                if self.has_tail and number:
                    pairs = zip(terms, kinds, strict=True)
                    terms = [select(start + number < self.count, x, _IDENTITIES[kind]) for x, kind in pairs]
                rows.append(terms)
            columns = [list(column) for column in zip(*rows, strict=True)]
            for partial, kind, terms in zip(partials, kinds, columns, strict=False):
                join = functools.partial(builder.binary, kind)
                partial.set(join(partial.value, functools.reduce(join, terms)))
            for mixes, terms in zip(owner.mixes, columns[len(folds) :], strict=True):
                mixes.write_terms(self.scope, start, self.line, terms)
        for partial, (kind, total) in zip(partials, folds, strict=True):
            self._store(builder.binary(kind, self._load(total), partial.value), total)


def _higher(value: Value, peak: Value) -> Value:
    """One instruction, which passes over a NaN. That shows in the mass instead."""
    return select(value > peak, value, peak)


def schedule_pairwise_fold(problem: PairwiseFold, target: Target) -> SimdSchedule:
    return PairwiseScheduler(problem, target).schedule()
