"""Chooses the blocks of a matrix product, which operands to pack, and the loops that pack them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from codegen.simd.loops import Blocking
from codegen.simd.map import MapLoops
from codegen.simd.microkernel import choose_tile, odd_pitch
from codegen.simd.reduce import split_product
from codegen.simd.sweeps import splits_for, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body, simplify_axes, steering_indices
from codegen.tensor.expression import Buffer, Expression, MovingView, Placeholder, Read, scratch_for
from codegen.tensor.index import Axis, Index, Place, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product, Store


@dataclass(frozen=True)
class StridedMatrix:
    """A matrix that lies in a buffer with constant strides."""

    buffer: Buffer
    offset: Index
    row_stride: int
    column_stride: int


def _as_matrix(
    buffer: Buffer, offset: Index, rows: Sequence[Axis], columns: Sequence[Axis], at: Place
) -> StridedMatrix | None:
    """The accesses at an offset as a matrix, if they stay in the buffer and have constant strides."""
    placed = offset.substitute(at)
    steering = steering_indices([placed], at)
    strides = []
    for axes in (rows, columns):
        stride = placed.stride(axes[-1])
        if stride is None or any(index.stride(axis) != 0 for index in steering for axis in axes):
            return None
        position = flatten(axes)
        if any(placed.stride(axis) != stride * position.terms[axis] for axis in position.axes()):
            return None
        strides.append(stride)
    return StridedMatrix(buffer, placed, *strides) if buffer.holds(placed) else None


class ProductBlocking:
    """A product in blocks: `m` rows in `strips`, by `n` columns in `panels`, over `k` terms in `depths`.

    `lhs`, `rhs` and `result` are those used where they lie; one that is None goes through scratch.
    """

    def __init__(self, problem: Product, target: Target) -> None:
        self.target = target
        self.costs = target.costs.simd
        indices = Body(problem.stores, [problem.lhs, problem.rhs]).indices({})
        groups = [problem.batch, problem.rows, problem.columns, problem.reduced]
        (batch, rows, columns, reduced), self.at = simplify_axes(groups, indices)
        self.problem = replace(problem, batch=batch, rows=rows, columns=columns, reduced=reduced)
        self.type = problem.total.type
        self.lanes = target.lanes(self.type.element_bytes)
        self.m, self.n, self.k = map(volume, (rows, columns, reduced))
        self.work = volume(batch) * self.m * round_up(self.n, self.lanes) * self.k / self.lanes
        self._choose_operands()
        self._choose_blocks()
        self._choose_units()
        first, self.split, self.combination = split_product(problem, self.splits, target)
        self._plan_copies(first.stores, first.total)

    def _in_memory(
        self, operand: Expression, rows: Sequence[Axis], columns: Sequence[Axis]
    ) -> StridedMatrix | None:
        if not isinstance(operand, Read):
            return None
        return _as_matrix(operand.buffer, operand.offset, rows, columns, self.at)

    def _choose_operands(self) -> None:
        problem, costs = self.problem, self.costs

        def fits_cache(term_stride: int) -> bool:
            return abs(term_stride) * self.k * self.type.element_bytes <= self.target.l1_bytes

        lhs = self._in_memory(problem.lhs, problem.rows, problem.reduced)
        self.lhs = lhs if lhs and (lhs.column_stride == 1 or fits_cache(lhs.column_stride)) else None
        self.rhs = None
        rhs = self._in_memory(problem.rhs, problem.reduced, problem.columns)
        if rhs and rhs.column_stride == 1:
            is_compact = 0 < rhs.row_stride <= costs.compact_row_vectors * self.lanes
            if is_compact or fits_cache(rhs.row_stride) or self.m <= costs.few_product_rows:
                self.rhs = rhs

    def _choose_blocks(self) -> None:
        problem, costs = self.problem, self.costs
        size = self.type.element_bytes
        deepest = int((2 if self.lhs else 1) * costs.depth_bytes // size * costs.depth_slack)
        self.depths = Blocking(problem.reduced, deepest, {problem.reduced[-1]: costs.depth_granule})
        self.splits = splits_for(self.work, volume(problem.axes), self.depths.count, self.target)
        is_deep = self.depths.size * size > costs.shallow_block_bytes and len(problem.rows) == 1
        highest = costs.strip_rows * (1 if is_deep else 2)
        self.strips = Blocking(problem.rows, highest, {problem.rows[-1]: costs.strip_rows})
        strips = [(self.strips.pieces - 1, self.strips.size), (1, self.strips.last_size)]
        self.tile_rows, self.tile_columns = choose_tile(strips, self.n, self.type, self.target)

    def _choose_units(self) -> None:
        """Choose the unit of work: a panel by a group of strips, for one split and batch position."""
        problem, costs = self.problem, self.costs
        size = self.type.element_bytes
        block_bytes = self.target.l2_bytes // costs.blocks_in_l2
        widest = max(self.tile_columns, block_bytes // (self.depths.size * size))
        self.tasks = tasks_for(self.work / costs.multiply_adds_per_cycle, self.target)
        threads = min(self.tasks, self.target.thread_count)

        def panels(count: int) -> Blocking:
            width = min(widest, round_up(ceil_divide(self.n, count), self.tile_columns))
            return Blocking(problem.columns, width, {problem.columns[-1]: self.tile_columns})

        panel_counts = {ceil_divide(self.n, widest) + extra for extra in (0, 1, threads - 1, 2 * threads - 1)}
        group_counts = {1, threads, 2 * threads, costs.units_per_thread * threads}
        options = itertools.product(map(panels, panel_counts), group_counts)
        self.panels, groups = min(options, key=lambda option: self._estimate(option[0], option[1], threads))
        if self.depths.count > 1:
            # The sums of a whole group wait in scratch between the blocks of the depth.
            fewest = ceil_divide(self.m * self.panels.size * size, self.target.l2_bytes)
            groups = round_up(fewest, groups)
        self.groups = min(groups, self.strips.count)
        self.units = self.splits * volume(problem.batch) * self.panels.count * self.groups
        self.tasks = min(self.tasks, self.units)

    def _estimate(self, panels: Blocking, groups: int, threads: int) -> float:
        """The time until all threads finish, in multiply-adds per term of the sum."""
        costs = self.costs
        groups = min(groups, self.strips.count)
        rows = min(self.m, ceil_divide(self.strips.count, groups) * self.strips.size)
        lhs_cost, rhs_cost = (costs.in_place_cost if x else costs.packing_cost for x in (self.lhs, self.rhs))
        unit = rows * panels.size + lhs_cost * rows + rhs_cost * panels.size
        units = self.splits * volume(self.problem.batch) * panels.count * groups
        return unit * (ceil_divide(units, threads) + (costs.late_thread_units if threads > 1 else 0))

    def _plan_copies(self, stores: Sequence[Store], total: Placeholder) -> None:
        """Make the scratch and the loops for whatever is not used in place."""
        problem, target, at = self.problem, self.target, self.at
        row, column, term = map(flatten, (problem.rows, problem.columns, problem.reduced))
        self.private: list[Buffer] = []

        def view(size: int) -> MovingView:
            self.private.append(scratch_for(self.type, size))
            return MovingView(self.private[-1])

        if self.lhs is None:
            self.lhs_pitch = odd_pitch(self.depths.size, self.lanes)
            self.lhs_view = view(self.strips.size * self.lhs_pitch)
            store = Store(self.lhs_view, row * self.lhs_pitch + term, problem.lhs)
            granules = self.strips.granules | self.depths.granules
            self.pack_lhs = MapLoops([*problem.rows, *problem.reduced], [store], target, at, granules)
        if self.rhs is None:
            width = self.tile_columns
            self.rhs_step, self.rhs_panel_step = odd_pitch(self.panels.size, self.lanes), 1
            offset = term * self.rhs_step + column
            if len(problem.columns) == 1:
                self.rhs_step, self.rhs_panel_step = width, self.depths.size
                offset = (column // width * self.depths.size + term) * width + column % width
            self.rhs_view = view(self.depths.size * max(self.rhs_step, round_up(self.panels.size, width)))
            granules = self.depths.granules | self.panels.granules
            store = Store(self.rhs_view, offset, problem.rhs)
            self.pack_rhs = MapLoops([*problem.reduced, *problem.columns], [store], target, at, granules)
        self.result = None
        if len(stores) == 1 and stores[0].value is total:
            self.result = _as_matrix(stores[0].buffer, stores[0].offset, problem.rows, problem.columns, at)
        if self.result is None or self.result.column_stride != 1:
            self.result = None
            self.sums_pitch = odd_pitch(self.panels.size, self.lanes)
            strips = ceil_divide(self.strips.count, self.groups) if self.depths.count > 1 else 1
            self.sums_view = view(strips * self.strips.size * self.sums_pitch)
            total.define(Read(self.sums_view, row * self.sums_pitch + column))
            granules = self.strips.granules | self.panels.granules
            self.epilogue = MapLoops([*problem.rows, *problem.columns], stores, target, at, granules)
