"""Chooses the blocks of a matrix product, which operands to pack, and the loops that pack them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.simd.loops import Blocking
from codegen.simd.map import MapLoops
from codegen.simd.microkernel import choose_tile
from codegen.simd.sweeps import splits_for, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Expression, Placeholder, Read, moving_view, scratch_for
from codegen.tensor.index import Axis, Index, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product, Store
from codegen.tensor.scope import Place

_STRIP_ROWS = 48
"""A multiple of the usual tile heights and of every vector's lanes."""
_DEPTH_BYTES = 2048
"""How much of a packed row one block of the sum takes; rows used in place take twice that."""
_FEW_ROWS = 16
"""So few rows use each element of the right operand too seldom to repay packing it."""
_READING_COST, _PACKING_COST = 4, 14
"""In multiply-adds, for an operand's element that is used in place and for one that is packed."""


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
    placed = offset.substitute(at)
    steering = Body((), [axis.source for axis in placed.axes() if axis.source]).indices(at)
    strides = []
    for axes in (rows, columns):
        stride = placed.stride(axes[-1])
        if stride is None or any(index.stride(axis) != 0 for index in steering for axis in axes):
            return None
        position = flatten(axes)
        if any(placed.stride(axis) != stride * position.terms[axis] for axis in position.axes()):
            return None
        strides.append(stride)
    return StridedMatrix(buffer, placed, *strides) if placed.low >= 0 and placed.high < buffer.size else None


class ProductBlocking:
    """`m` rows in `strips`, by `n` columns in `panels`, over `k` terms in `depths`.

    `lhs`, `rhs` and `result` are those used where they lie; one that is None goes through scratch.
    """

    def __init__(self, problem: Product, at: Place, target: Target) -> None:
        """The problem's axes are simplified, and `at` gives its expressions' axes in terms of them."""
        self.problem, self.at, self.target = problem, at, target
        self.type = problem.total.type
        self.lanes = target.lanes(self.type.element_bytes)
        self.m, self.n, self.k = map(volume, (problem.rows, problem.columns, problem.reduced))
        self.work = volume(problem.batch) * self.m * round_up(self.n, self.lanes) * self.k / self.lanes
        self._choose_operands()
        self._choose_blocks()
        self._plan_copies()

    def _in_memory(
        self, operand: Expression, rows: Sequence[Axis], columns: Sequence[Axis]
    ) -> StridedMatrix | None:
        if not isinstance(operand, Read):
            return None
        return _as_matrix(operand.buffer, operand.indices[0], rows, columns, self.at)

    def _choose_operands(self) -> None:
        problem, size = self.problem, self.type.element_bytes
        lhs = self._in_memory(problem.lhs, problem.rows, problem.reduced)
        if lhs and lhs.column_stride != 1 and abs(lhs.column_stride) * self.k * size > self.target.l1_bytes:
            lhs = None
        rhs = self._in_memory(problem.rhs, problem.reduced, problem.columns)
        if rhs:
            fits_cache = abs(rhs.row_stride) * self.k * size <= self.target.l1_bytes
            is_compact = fits_cache or 0 < rhs.row_stride <= 4 * self.lanes
            if rhs.column_stride != 1 or not (is_compact or self.m <= _FEW_ROWS):
                rhs = None
        self.lhs, self.rhs = lhs, rhs

    def _choose_blocks(self) -> None:
        problem, size = self.problem, self.type.element_bytes
        depth = (2 if self.lhs else 1) * _DEPTH_BYTES // size
        self.depths = Blocking(problem.reduced, depth + depth // 8, {problem.reduced[-1]: 16})
        self.splits = splits_for(self.work, volume(problem.batch) * self.m * self.n, self.depths.count)
        strip = _STRIP_ROWS * (1 if self.depths.size * size > 1024 and len(problem.rows) == 1 else 2)
        self.strips = Blocking(problem.rows, strip, {problem.rows[-1]: _STRIP_ROWS})
        strips = [(self.strips.pieces - 1, self.strips.size), (1, self.strips.last_size)]
        self.tile_rows, self.tile_columns = choose_tile(strips, self.n, self.type, self.target)
        self._choose_units()

    def _choose_units(self) -> None:
        """A unit of work is a panel of columns by a group of strips, for one split and batch position."""
        problem, size = self.problem, self.type.element_bytes
        widest = max(self.tile_columns, self.target.l2_bytes // 2 // (self.depths.size * size))
        self.tasks = tasks_for(self.work / 2, self.target)
        threads = min(self.tasks, self.target.thread_count)

        def panels(count: int) -> Blocking:
            width = min(widest, round_up(ceil_divide(self.n, count), self.tile_columns))
            return Blocking(problem.columns, width, {problem.columns[-1]: self.tile_columns})

        panel_counts = {ceil_divide(self.n, widest) + extra for extra in (0, 1, threads - 1, 2 * threads - 1)}
        options = itertools.product(map(panels, panel_counts), {1, threads, 2 * threads, 4 * threads})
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
        groups = min(groups, self.strips.count)
        rows = min(self.m, ceil_divide(self.strips.count, groups) * self.strips.size)
        lhs_cost, rhs_cost = (_READING_COST if x else _PACKING_COST for x in (self.lhs, self.rhs))
        unit = rows * panels.size + lhs_cost * rows + rhs_cost * panels.size
        units = self.splits * volume(self.problem.batch) * panels.count * groups
        # A thread that is late holds up the rest for a part of one unit.
        return unit * (ceil_divide(units, threads) + 0.1 * (threads > 1))

    def _plan_copies(self) -> None:
        problem, target, at = self.problem, self.target, self.at
        row, column, term = map(flatten, (problem.rows, problem.columns, problem.reduced))
        self.private: list[Buffer] = []
        self.views: dict[str, tuple[Buffer, Buffer]] = {}

        def view(name: str, size: int) -> Buffer:
            self.private.append(scratch_for(self.type, size))
            self.views[name] = moving_view(self.type), self.private[-1]
            return self.views[name][0]

        def pitch(length: int) -> int:
            """An odd number of vectors, so that rows fall into different cache sets."""
            return (ceil_divide(length, self.lanes) | 1) * self.lanes

        if self.lhs is None:
            self.lhs_pitch = pitch(self.depths.size)
            packed = view("lhs", self.strips.size * self.lhs_pitch)
            store = Store(packed, row * self.lhs_pitch + term, problem.lhs)
            granules = self.strips.granules | self.depths.granules
            self.pack_lhs = MapLoops([*problem.rows, *problem.reduced], [store], target, at, granules)
        if self.rhs is None:
            width = self.tile_columns
            self.rhs_step, self.rhs_panel_step = pitch(self.panels.size), 1
            offset = term * self.rhs_step + column
            if len(problem.columns) == 1:
                self.rhs_step, self.rhs_panel_step = width, self.depths.size
                offset = (column // width * self.depths.size + term) * width + column % width
            size = self.depths.size * max(self.rhs_step, round_up(self.panels.size, width))
            granules = self.depths.granules | self.panels.granules
            store = Store(view("rhs", size), offset, problem.rhs)
            self.pack_rhs = MapLoops([*problem.reduced, *problem.columns], [store], target, at, granules)
        self.split = Axis(self.splits)
        stores, total = problem.stores, problem.total
        if self.splits > 1:
            axes = [self.split, *problem.batch, *problem.rows, *problem.columns]
            self.partials = scratch_for(self.type, volume(axes))
            total = Placeholder(self.type)
            stores = [Store(self.partials, flatten(axes), total)]
        self.result = None
        if len(stores) == 1 and stores[0].value is total:
            self.result = _as_matrix(stores[0].buffer, stores[0].offset, problem.rows, problem.columns, at)
        if self.result is None or self.result.column_stride != 1:
            self.result, self.sums_pitch = None, pitch(self.panels.size)
            strips = ceil_divide(self.strips.count, self.groups) if self.depths.count > 1 else 1
            sums = view("sums", strips * self.strips.size * self.sums_pitch)
            total.define(Read(sums, row * self.sums_pitch + column))
            granules = self.strips.granules | self.panels.granules
            self.epilogue = MapLoops([*problem.rows, *problem.columns], stores, target, at, granules)
