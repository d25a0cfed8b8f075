"""The schedule of products with few columns, which are bound by reading their left operand.

Each element of that is loaded once, by the item that multiplies it, and never passes through shared memory.
The subgroups of a group share out the terms, and add their sums at the end.
"""

from __future__ import annotations

from collections.abc import Sequence

from codegen.grid.fragments import Block, Order, Sums, layouts_of, own_count, subgroup_size
from codegen.grid.products.matrices import FragmentReader, Matrices, position_among
from codegen.grid.reduce import bounded_parts
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSweep
from codegen.ir import Value
from codegen.targets.units import WIDE, FragmentLayout, FragmentLayouts, MatrixUnit, UnitUse
from codegen.tensor.analysis import Body
from codegen.tensor.index import ZERO, Axis, Index, Place, delinearize, locate, volume
from codegen.tensor.integers import ceil_divide, power_above, power_below
from codegen.tensor.problems import MOST_RUNNING_TERMS, Store

_EIGHT_ROWS = FragmentLayout(((1, 0), (2, 0), (4, 0)))
MULTIPLY_ADD = UnitUse(
    MatrixUnit(
        name="multiply_add",
        sums="f32",
        instructions=((WIDE, ""),),
        rows=8,
        columns=1,
        terms=1,
        group=1,
        cycles=1,
        fragments=FragmentLayouts(_EIGHT_ROWS, FragmentLayout(((0, 0),) * 3), _EIGHT_ROWS),
    ),
    WIDE,
)
"""The unit that every grid has, for sums of any type: eight items, each with a row of its own."""


def _sum_in_pairs(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _sum_in_pairs(values[:half]) + _sum_in_pairs(values[half:]) if half else values[0]


class ThinScheduler:
    """Each group makes some rows of the result, over one of the `parts` of the terms."""

    def __init__(self, matrices: Matrices, use: UnitUse) -> None:
        self.matrices = matrices
        self.use = use
        self.grid = grid = matrices.grid
        self.costs = grid.costs.grid
        self.layouts = layouts_of(use.unit)
        self.width = subgroup_size(use.unit)
        self.columns = power_above(ceil_divide(matrices.rhs.extent, use.unit.columns))
        """The fragments of a subgroup's sums along the columns."""
        room = grid.shared_bytes // (grid.group_size * matrices.type.element_bytes)
        most_rows = power_below(room) // (self.columns << len(self.layouts.sums.elements))
        self.fits = most_rows > 0 and self.width <= grid.group_size
        if self.fits:
            self._choose_rows(most_rows)
            self.parts = self._choose_parts()

    def _take_rows(self, rows: int) -> None:
        """Give a subgroup so many fragments of rows, and as many terms at once as keep memory busy."""
        unit, costs, lhs = self.use.unit, self.costs, self.matrices.lhs
        self.rows = rows
        elements = min(costs.thin_item_bytes // lhs.accesses.element_bytes, costs.most_thin_loads * self._run)
        elements = min(elements, costs.most_thin_cost // max(lhs.body.cost(self.matrices.at), 1))
        if not self.use.instruction:
            elements = min(elements, costs.most_thin_products // self.columns)
        deep = power_below(elements) // (rows << len(self.layouts.lhs.elements))
        subgroups = self.grid.group_size // self.width
        self.depth = max(min(deep, power_above(ceil_divide(lhs.terms, unit.terms))), 1) * unit.terms
        """The terms that a subgroup takes in one step."""
        self.steps = ceil_divide(lhs.terms, self.depth)
        self.splits = min(subgroups, power_above(self.steps))
        """How many subgroups share the same rows."""
        self.tile = subgroups // self.splits * rows * unit.rows
        self.tile_count = ceil_divide(lhs.extent, self.tile)

    @property
    def _run(self) -> int:
        """The elements in one of an item's loads."""
        lhs = self.matrices.lhs
        return lhs.run if lhs.along_terms else min(lhs.run, self.rows * own_count(self.layouts.lhs, 0))

    @property
    def _shortfall(self) -> float:
        """How many times as many groups would keep memory busy."""
        wanted = self.grid.parallel_items // (self.costs.thin_item_weight * self.grid.group_size)
        return wanted / (volume(self.matrices.batch) * self.tile_count)

    @property
    def _is_brief(self) -> bool:
        return self.matrices.lhs_bytes <= self.costs.largest_brief_operand

    def _choose_rows(self, most: int) -> None:
        """Too few groups take fewer rows each, for as long as those fill a piece of memory."""
        unit, costs, lhs = self.use.unit, self.costs, self.matrices.lhs
        item_rows = costs.thin_item_rows if lhs.along_terms else min(lhs.run, costs.longest_thin_run)
        wanted = power_below(item_rows // own_count(self.layouts.lhs, 0))
        self._take_rows(min(wanted, most, power_above(ceil_divide(lhs.extent, unit.rows))))
        piece = costs.shortest_thin_piece // (2 if self._is_brief else 1)
        fewest = 1 if lhs.along_terms else ceil_divide(piece, unit.rows * lhs.accesses.element_bytes)
        while self.rows > fewest and self._shortfall > 1:
            self._take_rows(self.rows // 2)

    def _choose_parts(self) -> int:
        """Groups that are still too few share out the terms, if that repays another sweep."""
        costs, trips = self.costs, ceil_divide(self.steps, self.splits)
        parts = min(int(self._shortfall), trips)
        is_short = self._is_brief and trips <= costs.most_brief_trips
        if is_short or (parts <= 2 and trips <= costs.most_unsplit_trips):
            parts = 1
        parts = max(parts, ceil_divide(trips * self.depth // self.use.unit.terms, MOST_RUNNING_TERMS))
        return bounded_parts(parts, volume(self.matrices.problem.axes))

    def _blocks(self) -> tuple[Block, Block, Block]:
        """What a subgroup holds of both operands in one step, and of the sums."""
        layouts, lhs, rhs = self.layouts, self.matrices.lhs, self.matrices.rhs
        deep = self.depth // self.use.unit.terms
        term_run = next((factor.run for factor in (lhs, rhs) if factor.along_terms), 1)
        terms = Order(layouts.lhs, 1, min(term_run, deep * own_count(layouts.lhs, 1)))
        rows = Order(layouts.lhs, 0, 1 if lhs.along_terms else self._run)
        columns = Order(layouts.rhs, 0, 1 if rhs.along_terms else self.columns * own_count(layouts.rhs, 0))
        return (
            Block(layouts.lhs, (rows, terms), (self.rows, deep)),
            Block(layouts.rhs, (columns, terms), (self.columns, deep)),
            Block(layouts.sums, (rows, columns), (self.rows, self.columns)),
        )

    def _finish(self, scope: GridScope, body: Body, at: Place, row: Index, sums: Sums) -> None:
        """Add the sums of the subgroups that share rows, each of which then stores some of them."""
        size, values = self.grid.group_size, sums.values()
        subgroup, member = divmod(scope.item, self.width)
        block, split = divmod(subgroup, self.splits)
        origin = [start + sums.block.origin(n, member, ZERO) for n, start in enumerate((row, ZERO))]
        positions = [sums.block.positions(n) for n in (0, 1)]
        with scope.borrowing_shared():
            shared = scope.shared(self.matrices.type, len(values) * size)
            for number, value in enumerate(values):
                scope.write(shared, scope.item + number * size, value)
            scope.builder.barrier()
            with scope.loop(ceil_divide(len(values), self.splits)) as trip:
                with scope.within(trip * self.splits + split, len(values)) as index:
                    first = index * size + block * self.splits * self.width + member
                    total = _sum_in_pairs(
                        [scope.read(shared, first + x * self.width) for x in range(self.splits)]
                    )
                    row, column = position_among(index, origin, positions)
                    self.matrices.store(scope, body, at, row, column, Axis(1), [total])

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        matrices = self.matrices
        *blocks, sums_block = self._blocks()
        counts = [volume(matrices.batch), self.parts, self.tile_count]
        trips = ceil_divide(self.steps, self.splits * self.parts)

        def emit(scope: GridScope) -> None:
            batch, part, tile = delinearize(scope.group, counts)
            at = locate(matrices.at, matrices.batch, batch)
            subgroup, member = divmod(scope.item, self.width)
            number, split = divmod(subgroup, self.splits)
            row = tile * self.tile + number * (self.rows * self.use.unit.rows)
            sums = Sums(scope.builder, self.use, matrices.type, sums_block)
            with scope.loop(trips) as trip:
                # The parts take turns, so that all groups together go through memory in order.
                term = ((trip * self.parts + part) * self.splits + split) * self.depth
                left, right = (
                    FragmentReader(
                        scope,
                        factor,
                        block,
                        at,
                        line + block.origin(0, member, ZERO),
                        term + block.origin(1, member, ZERO),
                    )
                    for factor, block, line in zip(
                        (matrices.lhs, matrices.rhs), blocks, (row, ZERO), strict=True
                    )
                )
                for deep in range(blocks[0].counts[1]):
                    lhs = [left.words((line, deep)) for line in range(self.rows)]
                    sums.add_product(lhs, [right.words((line, deep)) for line in range(self.columns)])
            self._finish(scope, Body(stores), at | {part_axis: part}, row, sums)

        return GridSweep(counts[0] * counts[1] * counts[2], emit)
