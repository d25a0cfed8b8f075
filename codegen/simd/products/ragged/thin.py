"""The schedule of ragged products whose groups mostly have few rows, as when a mixture of experts decodes.

It is a thin product's, with the blocks and tiles that suit a usual group. The matrix of a group that has
rows is read once for each band, and the others are not read at all.
"""

from __future__ import annotations

import math
from dataclasses import replace

from codegen.ir import BOOL, Value
from codegen.simd.loops import share, walk
from codegen.simd.products.ragged.bands import Band, Bands
from codegen.simd.products.thin.plan import ThinPlan
from codegen.simd.products.thin.schedule import ThinScheduler, usable_stream
from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.index import ZERO, Axis, Index, Place, flatten, volume
from codegen.tensor.problems import Product, RaggedProduct
from codegen.tensor.scope import Scope


def _usual_groups(problem: RaggedProduct) -> Product:
    """A batch of plain products with about the same work, whose sizes alone mean anything.

    If rows fall into groups at random, few groups have more than the mean and its root together.
    """
    rows, groups = problem.groups.ragged.extent, problem.groups.axis.extent
    usual = min(rows, math.ceil(rows / groups + math.sqrt(rows / groups)))
    return replace(problem.product, batch=[*problem.batch, Axis(min(rows, groups))], rows=[Axis(usual)])


class _RaggedThinScheduler(ThinScheduler):
    """A piece of work takes a band through one part of the terms, for one panel."""

    def __init__(self, problem: RaggedProduct, plan: ThinPlan) -> None:
        super().__init__(problem.product, plan)
        self.adds_to_sums = True
        costs = plan.target.costs
        self.bands = Bands(problem, costs.passes.most_thin_rows, costs.simd.packing_cost)

    def _emit(self, scope: Scope, task: Value) -> None:
        builder, plan = scope.builder, self.plan
        count = plan.part.extent * plan.panels.count
        with builder.flushing_subnormals(plan.thread_flushes):
            for at, band, piece in self.bands.pieces(scope, task, self.tasks, count):
                part, panel = divmod(scope.bind(piece, count), plan.panels.count)
                self._emit_piece(scope, {**at, plan.part: part}, band, panel)

    def _emit_piece(self, scope: Scope, at: Place, band: Band, panel: Index) -> None:
        builder, plan = scope.builder, self.plan
        columns = plan.panels.box(scope, scope.value(panel))
        blocks = share(scope, scope.value(at[plan.part]), plan.part.extent, plan.blocks.count)
        has_sums = builder.variable(False, BOOL)
        for in_group in self.bands.holders(scope, at, band):
            with builder.loop(*blocks, runs=True) as block:
                terms = plan.blocks.box(scope, block)
                for corner in walk(scope, plan.column_loops, Body(), in_group, columns, unroll=False):
                    with builder.loop(band.top, band.bottom, plan.height, runs=True) as top:
                        self._tile(scope, corner, self._rows(scope, top, band), terms, has_sums.value)
                has_sums.set(True)
        with builder.if_(~has_sums.value & scope.value(panel).eq(0)):
            self._clear(scope, at, band)

    def _rows(self, scope: Scope, top: Value, band: Band) -> list[Place]:
        """A short last tile repeats its last row, and stores the same sums there more than once."""
        numbers = (scope.builder.minimum(top + row, band.bottom - 1) for row in range(self.plan.height))
        return [{self.row: scope.bind(number, self.row.extent)} for number in numbers]

    def _clear(self, scope: Scope, at: Place, band: Band) -> None:
        """Zero a part's sums in all panels."""
        builder, plan = scope.builder, self.plan
        first_row = flatten([plan.part, *self.problem.batch, self.row]).substitute({self.row: ZERO})
        sums = scope.address(self.sums, first_row * self.sums_pitch, at)
        lanes = math.gcd(plan.lanes, self.sums_pitch)
        with builder.loop(band.top * self.sums_pitch, band.bottom * self.sums_pitch, lanes) as offset:
            builder.store(builder.constant(0, plan.type.with_lanes(lanes)), sums, offset)


def schedule_thin_groups(problem: RaggedProduct, target: Target) -> SimdSchedule | None:
    """The schedule, if a usual group has so few rows that streaming its matrix beats packing it."""
    usual = _usual_groups(problem)
    if not problem.has_ragged_rows or volume(usual.rows) > target.costs.simd.few_product_rows:
        return None
    stream = usable_stream(usual, target)
    return _RaggedThinScheduler(problem, ThinPlan(usual, stream, target)).schedule() if stream else None
