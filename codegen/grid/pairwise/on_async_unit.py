"""A pairwise fold on an asynchronous unit. A *crew* is the subgroups that drive the unit together.

A step has two halves. In the first, the unit does the mixes of the step before and the products of this one,
while the items start the copies of a later step. In the second, the items make the terms. Two crews take
turns: one runs half a step behind the other, so the unit serves one while the other makes its terms.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from codegen.grid.fragments import Block, Order, layouts_of, longest_run, own_count, subgroup_size
from codegen.grid.pairwise.on_unit import kept_fragments, term_words, unit_layout
from codegen.grid.pairwise.plan import Uses
from codegen.grid.pairwise.quick import exp_for
from codegen.grid.pairwise.rings import PANEL_WIDTH, Rings, StoredRows, ring_bytes, step_inputs, stored_rows
from codegen.grid.pairwise.tile import PairTile, Rows, as_rows
from codegen.grid.pairwise.totals import LineTotals, pair_work
from codegen.grid.pairwise.walk import Steps, Walk
from codegen.grid.scope import GridScope
from codegen.ir import BOOL, U32, VOID, Value
from codegen.targets.grid import Grid
from codegen.targets.units import AsyncUnit, Format, UnitUse
from codegen.tensor.analysis import total_cost
from codegen.tensor.expression import Expression
from codegen.tensor.index import ZERO
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold
from codegen.tensor.totals import Variables

_FEWEST_COLUMNS = 32
"""With fewer, some items would have nothing to copy."""
_AHEAD = 2
"""A step's copies start so many steps before it."""
_SPARE_BYTES = 8 << 10
"""Enough shared memory for the walk."""


class AsyncPlan:
    """A tile for a fold whose folded operands can all be copied as they are."""

    def __init__(
        self, problem: PairwiseFold, grid: Grid, operands: dict[Expression, StoredRows], columns: int
    ) -> None:
        assert grid.async_unit
        self.problem = problem
        self.unit = unit = grid.async_unit
        self.operands = operands
        """By the placeholder of their sums."""
        costs = grid.costs.grid
        self.crews = min(costs.async_crews, ceil_divide(problem.kept.extent, unit.subgroups * unit.unit.rows))
        self.layout = unit_layout(unit.unit, self.crews * unit.subgroups, 1, columns)
        self.vectors, self.inputs = step_inputs(problem)
        has_room = ring_bytes(operands.values(), self.vectors, columns) + _SPARE_BYTES <= unit.shared_bytes
        self.fits = has_room and self.registers <= costs.most_async_registers
        self.is_paired = self.registers <= costs.most_paired_async_registers

    @property
    def registers(self) -> int:
        """Those that an item needs for its sums and kept factors, and for its terms or else its inputs."""
        problem, layout = self.problem, self.layout
        pairs = layout.item_lines * layout.item_columns
        widths = (
            sum(x.width.extent for x in problem.mixes) + sum(x.depth.extent for x in problem.products) // 2
        )
        inputs = sum(pairs if problem.kept in x.offset.axes() else layout.item_columns for x in self.inputs)
        held = layout.item_lines * widths // layout.members + len(problem.products) * pairs
        return held + len(problem.mixes) * pairs // 2 + inputs + len(self.vectors) * layout.run


def async_plans(problem: PairwiseFold, grid: Grid, uses: Uses) -> list[AsyncPlan]:
    """Those that the problem allows, with the best first. They need not fit."""
    unit, costs = grid.async_unit, grid.costs.grid
    if not unit or not uses or any(x.formats not in dict(unit.unit.instructions) for x in uses.values()):
        return []
    found = {x.value: stored_rows(x.folded, x.depth) for x in problem.products}
    found |= {x.total: stored_rows(x.matrix, x.width) for x in problem.mixes}
    operands: dict[Expression, StoredRows] = {
        key: rows for key, rows in found.items() if rows and key in uses
    }
    is_half_full = 2 * problem.kept.extent > unit.subgroups * unit.unit.rows
    if len(operands) < len(found) or problem.block < _FEWEST_COLUMNS or not is_half_full:
        return []
    plans = [AsyncPlan(problem, grid, operands, _FEWEST_COLUMNS)]
    if min(power_above(problem.folded.extent), problem.block) > _FEWEST_COLUMNS:
        wide = AsyncPlan(problem, grid, operands, 2 * _FEWEST_COLUMNS)
        step_cost = wide.layout.item_lines * wide.layout.item_columns * total_cost(pair_work(problem))
        plans.insert(step_cost > costs.most_pair_step_cost, wide)
    return plans


class AsyncKernel:
    """The code of one item."""

    def __init__(self, plan: AsyncPlan, scope: GridScope) -> None:
        self._plan = plan
        self._problem = problem = plan.problem
        self._builder = builder = scope.builder
        self._unit: AsyncUnit = plan.unit
        self._shape = shape = plan.unit.unit
        self._tile = tile = PairTile(scope, problem, plan.layout)
        self._totals = LineTotals(tile, exp_for(problem, scope.grid), has_unit=True)
        self._member = scope.item % subgroup_size(shape)
        lhs, _, sums = layouts_of(shape)
        self._line_order = Order(lhs, 0, plan.layout.item_lines)
        self._column_order = Order(sums, 1, plan.layout.run)
        self._rings = Rings(tile, plan.unit, plan.operands.values(), plan.vectors, self._column_order)
        self._kept = [self._kept_words(x) for x in problem.products]
        zero = builder.constant(0, problem.type)
        each = own_count(sums, 0) * own_count(sums, 1)
        self._sums = [Variables([zero] * (x.width.extent // shape.columns * each)) for x in problem.mixes]
        """Those of each mix, fragment by fragment."""
        self._takes_turns = plan.crews == 2 and scope.grid.costs.grid.turns > plan.is_paired
        builder.function.resident_groups = 2 if plan.is_paired else 1

    def _do(self, text: str) -> None:
        self._builder.spelled(text, VOID)

    def _use(self, user: PairProduct | Mix) -> UnitUse:
        return UnitUse(self._shape, (user.format, user.format))

    def _kept_words(self, product: PairProduct) -> list[Sequence[Value]]:
        lhs = layouts_of(self._shape).lhs
        block = Block(lhs, (self._line_order, Order(lhs, 1, None)), (1, 1))
        count = ceil_divide(product.depth.extent, self._shape.terms)
        return [
            words for ((words,),) in kept_fragments(self._tile, product, self._use(product), block, count)
        ]

    def _sum_block(self, order: Order, columns: int) -> Block:
        sums = layouts_of(self._shape).sums
        return Block(sums, (self._line_order, order), (1, columns // self._shape.columns))

    def _multiply(
        self,
        format: Format,
        columns: int,
        lhs: Sequence[Value],
        place: Value,
        sums: Value | None,
        mixes: bool,
    ) -> Value:
        builder, layout = self._builder, self._plan.layout
        type = self._problem.type.with_lanes(layout.item_lines * columns // layout.members)
        operands = {"lhs": builder.pack(lhs), "tiles": self._rings.panels, "place": place}
        text = self._unit.multiply(format, columns, mixes, sums is not None)
        return builder.spelled(text, type, **operands, **({} if sums is None else {"sums": sums}))

    def _settled(self, sums: Value) -> list[Value]:
        count = sums.type.lanes
        result = self._builder.spelled(self._unit.settle(count), sums.type, sums=sums)
        return [self._builder.extract(result, number) for number in range(count)]

    def _start_mixes(self, step: Value, terms: Sequence[Variables]) -> list[list[Value]]:
        """Gives each mix's sums, panel by panel."""
        layout, started = self._plan.layout, []
        for mix, sums, words in zip(self._problem.mixes, self._sums, terms, strict=True):
            rows = self._plan.operands[mix.total]
            panels = list(map(self._builder.pack, as_rows(sums.values, PANEL_WIDTH // 2)))
            fragments = as_rows(words.values, len(words.values) * self._shape.terms // layout.columns)
            for (number, lhs), panel in itertools.product(enumerate(fragments), range(rows.panels)):
                place = self._rings.place(rows, step, number * self._shape.terms, panel * PANEL_WIDTH)
                width = min(rows.length - panel * PANEL_WIDTH, PANEL_WIDTH)
                panels[panel] = self._multiply(mix.format, width, lhs, place, panels[panel], mixes=True)
            started.append(panels)
        self._do(self._unit.commit)
        return started

    def _finish_mixes(self, started: Sequence[Sequence[Value]]) -> None:
        for sums, panels in zip(self._sums, started, strict=True):
            sums.set(itertools.chain(*map(self._settled, panels)))

    def _start_products(self, step: Value) -> list[Value]:
        started = []
        for product, kept in zip(self._problem.products, self._kept, strict=True):
            sums = None
            for number, lhs in enumerate(kept):
                place = self._rings.place(
                    self._plan.operands[product.value], step, 0, number * self._shape.terms
                )
                sums = self._multiply(
                    product.format, self._plan.layout.columns, lhs, place, sums, mixes=False
                )
            assert sums is not None
            started.append(sums)
        self._do(self._unit.commit)
        return started

    def _finish_product(self, sums: Value) -> Rows:
        layout = self._plan.layout
        block = self._sum_block(self._column_order, layout.columns)
        return as_rows(block.row_major(self._settled(sums)), layout.item_columns)

    def _fetch(self, steps: Steps, step: Value) -> None:
        first = steps.first_column(self._builder.minimum(step, steps.length - 1))
        self._rings.fetch(step, first, step < steps.length)

    def _meet(self, crew: int) -> None:
        """Show the copies of the step to come. Where crews take turns, only the given one does that here."""
        scope = self._tile.scope
        own = scope.item // (self._unit.subgroups * subgroup_size(self._shape)) if self._takes_turns else ZERO
        if crew <= own.high:
            with scope.when(scope.value(own).eq(crew)):
                self._rings.finish_copies()
                self._builder.barrier()

    def _step(self, steps: Steps, step: Value, terms: Sequence[Variables]) -> None:
        layout = self._plan.layout
        first = steps.first_column(step)
        self._meet(crew=1)
        self._do(self._unit.begin)
        products, mixes = self._start_products(step), self._start_mixes(step - 1, terms)
        self._meet(crew=0)
        self._fetch(steps, step + _AHEAD)
        self._tile.start_reads(self._plan.inputs, first)
        vectors = self._rings.vectors(step)
        self._do(self._unit.waits[1])
        given = {
            x.value: self._finish_product(y) for x, y in zip(self._problem.products, products, strict=True)
        }
        made, factors = self._totals.step(first, {**vectors, **given})
        self._do(self._unit.waits[0])
        self._finish_mixes(mixes)
        lhs = layouts_of(self._shape).lhs
        block = Block(
            lhs, (self._line_order, Order(lhs, 1, layout.run)), (1, layout.columns // self._shape.terms)
        )
        for mix, own, words, sums in zip(self._problem.mixes, made, terms, self._sums, strict=True):
            words.set(word for x in block.fragments for word in term_words(self._use(mix), block, own, x))
            if factors:
                lines = [line for line, _ in self._sum_block(self._column_order, 8).offsets((0, 0))]
                sums.set([x * factors[line] for x, line in zip(sums.values, itertools.cycle(lines))])

    def _take(self, steps: Steps) -> None:
        """The first step mixes terms and tiles of zeros."""
        builder, layout = self._builder, self._plan.layout
        count = layout.item_lines * layout.item_columns // 2
        terms = [Variables([builder.constant(0, U32)] * count) for _ in self._problem.mixes]
        for step in range(_AHEAD):
            self._fetch(steps, builder.index(step))
        self._rings.fetch(builder.index(-1), ZERO, builder.constant(False, BOOL))
        self._rings.finish_copies()
        builder.barrier()
        with builder.loop(0, steps.length, runs=True) as step:
            self._step(steps, step, terms)
        self._do(self._unit.begin)
        mixes = self._start_mixes(steps.length - 1, terms)
        self._rings.finish_copies()
        self._do(self._unit.waits[0])
        self._finish_mixes(mixes)

    def emit(self) -> None:
        tile, shape = self._tile, self._shape
        with Walk(tile).batches(self._totals.lowest_peak) as steps, self._builder.if_(steps.length > 0):
            self._take(steps)
        self._totals.store()
        for mix, sums in zip(self._problem.mixes, self._sums, strict=True):
            block = self._sum_block(Order(layouts_of(shape).sums, 1, None), mix.width.extent)
            own, origin = block.positions(1), block.origin(1, self._member, ZERO)
            tile.store_mix(
                mix, origin, own, longest_run(own), as_rows(block.row_major(sums.values), len(own))
            )
