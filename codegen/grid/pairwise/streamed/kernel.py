"""The code of one item of a streamed fold.

A step starts all its loads at once. The workers show their parts of the products, the teams of the lines make
the terms and show those, and the workers mix them. Other groups keep memory busy meanwhile.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from codegen.grid.access import spread
from codegen.grid.fragments import Pair, Sums, as_word, longest_run
from codegen.grid.pairwise.streamed.plan import StreamPlan
from codegen.grid.pairwise.streamed.shares import Share
from codegen.grid.pairwise.streamed.walk import StreamWalk
from codegen.grid.pairwise.tile import PairTile, Rows, as_rows
from codegen.grid.pairwise.totals import LineTotals, accumulate, pair_work
from codegen.grid.products.matrices import Factor, FragmentReader
from codegen.grid.scope import GridScope, aligned
from codegen.grid.teams import fold
from codegen.ir import Value
from codegen.math import exponential
from codegen.tensor.analysis import Body, reads
from codegen.tensor.expression import Buffer, Expression
from codegen.tensor.factors import narrow
from codegen.tensor.index import ZERO, Axis, Index
from codegen.tensor.pairwise import Mix, PairProduct
from codegen.tensor.problems import add
from codegen.tensor.totals import Variables

Loaded = Sequence[FragmentReader]


class _Product:
    """It keeps its share of the kept factor in registers."""

    def __init__(self, plan: StreamPlan, tile: PairTile, product: PairProduct) -> None:
        scope, shares = tile.scope, plan.shares[product]
        self._tile = tile
        self._pitch = plan.pitch
        self._shown = scope.shared(plan.problem.type, plan.shown_size(product))
        self.share = share = Share(scope, shares, tile.at)
        factor = Factor(shares.held(product.kept), [plan.problem.kept], [product.depth], {}, scope.grid)
        block = shares.right
        line, (lines, deep) = block.origin(0, share.member, ZERO), block.counts
        self._kept = []
        for trip in range(shares.trips):
            reader = FragmentReader(scope, factor, block, tile.at, line, share.origin(block, 1, trip))
            self._kept.append([[reader.words((x, term)) for x in range(lines)] for term in range(deep)])

    def _row(self, line: Index, split: Index | int) -> Index:
        return (line * self.share.shares.workers[1] + split) * self._pitch

    def show(self, loaded: Loaded) -> None:
        scope, share, block = self._tile.scope, self.share, self.share.shares.sums
        sums = Sums(scope.builder, share.shares.use, self._tile.problem.type, block)
        for left, right in zip(loaded, self._kept, strict=True):
            share.multiply(sums, left, right)
        offsets = block.positions(0)
        length = longest_run(offsets)
        for line, values in share.by_line(sums.values()):
            start = self._row(line, share.worker[1]) + share.origin(block, 0)
            for offset, run in zip(offsets[::length], as_rows(values, length), strict=True):
                scope.write_run(self._shown, start + offset, run)

    def values(self) -> Rows:
        """Those of the item's pairs, from what all workers have shown."""
        tile, count = self._tile, self._tile.layout.item_columns
        rows = []
        for line in tile.valid_lines:
            starts = (self._row(line, x) + tile.member * count for x in range(self.share.shares.workers[1]))
            parts = [tile.scope.read_run(self._shown, start, count) for start in starts]
            while len(parts) > 1:
                parts = [list(add(*pair)) for pair in zip(parts[::2], parts[1::2], strict=True)]
            rows.append(parts[0])
        return rows


class _Mix:
    """Each step is summed apart, so that no sum runs over the whole folded side."""

    def __init__(self, plan: StreamPlan, tile: PairTile, mix: Mix) -> None:
        self._tile = tile
        self._mix = mix
        self._pitch = plan.pitch
        self._shown = tile.scope.shared(plan.problem.type, plan.shown_size(mix))
        self._shares = shares = plan.shares[mix]
        self.share = Share(tile.scope, shares, tile.at)
        self._zero = tile.scope.builder.constant(0, plan.problem.type)
        count = len(shares.sums.positions(0)) * len(shares.sums.positions(1))
        self._totals = [Variables([self._zero] * count) for _ in range(shares.trips)]

    def show(self, terms: Rows) -> None:
        tile = self._tile
        for line, row in zip(tile.valid_lines, terms, strict=True):
            tile.scope.write_run(self._shown, line * self._pitch + tile.member * len(row), row)

    def _shown_terms(self) -> dict[Pair, Value]:
        """The item's elements of the right operand, by their offsets."""
        scope, share, block = self._tile.scope, self.share, self._shares.right
        offsets = block.positions(1)
        length = longest_run(offsets)
        terms: dict[Pair, Value] = {}
        for line in block.positions(0):
            row = scope.clamp(block.origin(0, share.member, ZERO) + line, self._tile.problem.kept.extent)
            for offset in offsets[::length]:
                run = scope.read_run(self._shown, row * self._pitch + share.origin(block, 1) + offset, length)
                terms |= {(line, offset + number): x for number, x in enumerate(run)}
        return terms

    def _add(self, loaded: Loaded, terms: dict[Pair, Value], factors: Sequence[Value]) -> None:
        use, block = self._shares.use, self._shares.right

        def words(fragment: Pair) -> list[Value]:
            held = [narrow(terms[x], use.formats[1]) for x in block.offsets(fragment)]
            return list(map(as_word, as_rows(held, use.unit.group)))

        right = [[words((x, term)) for x in range(block.counts[0])] for term in range(block.counts[1])]
        for left, totals in zip(loaded, self._totals, strict=True):
            sums = Sums(self._zero.builder, use, self._zero.type, self._shares.sums)
            self.share.multiply(sums, left, right)
            accumulate(totals, "add", sums.values(), [*factors] * len(sums.block.positions(0)))

    def add(self, loaded: Loaded, shown_factors: Buffer | None) -> None:
        """Mix the terms that were shown. The factors, one for each line, first rescale the totals."""
        scope, block = self._tile.scope, self._shares.sums
        lines = (block.origin(1, self.share.member, ZERO) + x for x in block.positions(1))
        factors = []
        if shown_factors:
            factors = [scope.read(shown_factors, scope.clamp(x, shown_factors.size)) for x in lines]
        self._add(loaded, self._shown_terms(), factors)

    def add_hidden(self, loaded: Loaded) -> None:
        """Mix terms of zero, which changes nothing unless the matrix has a NaN or an infinity."""
        block = self._shares.right
        self._add(
            loaded, {x: self._zero for fragment in block.fragments for x in block.offsets(fragment)}, ()
        )

    def _joined(self, values: Sequence[Value]) -> list[Value]:
        """The sums of all workers that share these totals."""
        scope, grid = self._tile.scope, self._tile.scope.grid
        room = grid.shared_bytes // aligned(grid.group_size * self._zero.type.element_bytes)
        chunks = as_rows(values, min(room, grid.costs.grid.team_radix))
        return [x for chunk in chunks for x in fold(scope, self._shares.teams, chunk, add)]

    def store(self) -> None:
        scope, share, mix, kept = self._tile.scope, self.share, self._mix, self._tile.problem.kept
        offsets = self._shares.sums.positions(0)
        lane = Axis(math.gcd(longest_run(offsets), mix.width.extent))
        is_first = scope.is_below(scope.item, self._shares.busy_items) & scope.is_below(share.worker[1], 1)
        for trip, totals in enumerate(self._totals):
            origin = share.origin(self._shares.sums, 0, trip)
            lines, rows = zip(*share.by_line(totals.values), strict=True)
            joined = as_rows(self._joined([x for row in rows for x in row]), len(offsets))
            for line, row in zip(lines, joined, strict=True):
                for offset, run in zip(offsets[:: lane.extent], as_rows(row, lane.extent), strict=True):
                    number, count = (origin + offset) // lane.extent, mix.width.extent // lane.extent
                    is_inside = scope.is_below(line, kept.extent) & scope.is_below(number, count)
                    at = {
                        kept: scope.clamp(line, kept.extent),
                        mix.width: spread(scope.clamp(number, count), lane),
                    }
                    given = [{mix.total: x} for x in run]
                    scope.run_lanes(
                        Body(mix.stores), {**self._tile.at, **at}, lane, given, is_first & is_inside
                    )


class StreamKernel:
    """`split` is an axis of the batch, along which groups take turns with the steps of a part."""

    def __init__(self, plan: StreamPlan, split: Axis, scope: GridScope) -> None:
        self._plan = plan
        self._scope = scope
        self._tile = PairTile(scope, plan.problem, plan.layout)
        self._totals = LineTotals(self._tile, exponential.exp, has_unit=False)
        self._walk = StreamWalk(self._tile, split)

    def _multiply(
        self, products: Sequence[_Product], loaded: Sequence[Loaded], first: Index
    ) -> dict[Expression, Rows]:
        tile = self._tile
        # The terms will find their inputs loaded, rather than wait for memory after the barrier.
        tile.start_reads([read for read, _ in reads(pair_work(tile.problem))], first)
        for product, own in zip(products, loaded, strict=True):
            product.show(own)
        self._scope.builder.barrier()
        return {x.value: own.values() for x, own in zip(tile.problem.products, products, strict=True)}

    def _stream(self, products: Sequence[_Product], mixes: Sequence[_Mix]) -> None:
        scope, tile, problem = self._scope, self._tile, self._plan.problem
        shown_factors = scope.shared(problem.type, problem.kept.extent) if problem.softmax else None
        only_scores = dataclasses.replace(problem, folds=(), mixes=())
        probed = LineTotals(PairTile(scope, only_scores, tile.layout), exponential.exp, has_unit=False)

        def probe(first: Index) -> Value:
            probed.step(first, self._multiply(products, [x.share.load(first) for x in products], first))
            scope.builder.barrier()
            return probed.lowest_peak()

        with self._walk.steps(self._totals.lowest_peak, probe) as first:
            factors = [x.share.load(first) for x in products]
            matrices = [x.share.load(first) for x in mixes]
            terms, rescalings = self._totals.step(first, self._multiply(products, factors, first))
            for mix, own in zip(mixes, terms, strict=True):
                mix.show(own)
            if shown_factors:
                for line, rescaling in zip(tile.valid_lines, rescalings, strict=True):
                    scope.write(shown_factors, line, rescaling)
            scope.builder.barrier()
            for mix, loaded in zip(mixes, matrices, strict=True):
                mix.add(loaded, shown_factors)
        if mixes and problem.ceilings and not problem.ceilings.covers_matrices:
            with self._walk.skipped_steps() as first:
                for mix, loaded in zip(mixes, [x.share.load(first) for x in mixes], strict=True):
                    mix.add_hidden(loaded)

    def emit(self) -> None:
        plan, tile = self._plan, self._tile
        self._scope.builder.function.resident_groups = plan.resident_groups
        with self._scope.borrowing_shared():
            mixes = [_Mix(plan, tile, x) for x in plan.problem.mixes]
            self._stream([_Product(plan, tile, x) for x in plan.problem.products], mixes)
        self._totals.store()
        for mix in mixes:
            mix.store()
