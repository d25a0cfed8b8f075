"""The schedule of elementwise work and data movement, with tiled transposes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from codegen.ir import POINTER, Builder, Function, KernelModule, Type, Value
from codegen.simd import vectorize
from codegen.simd.loops import AxisLoop, Blocking, Box, Point, block_loops, nest, walk
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body, compose, reads, simplify_axes
from codegen.tensor.expression import Expression, Read
from codegen.tensor.index import ZERO, Axis, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Map, Store
from codegen.tensor.scope import Place, Scope

_LARGEST_SQUARE = 16


def _tile_transposer(module: KernelModule, type: Type, side: int, rows: int, columns: int) -> Function:
    """`f(source, stride, tile)` writes the transpose of a `rows` by `columns` block into a square tile."""
    key = "transpose", type, side, rows, columns
    if key not in module.shared:
        builder = Builder(module, "transpose", [POINTER, module.index_type, POINTER])
        source, stride, tile = builder.parameters
        loaded = [builder.load(type.with_lanes(columns), source, stride * row) for row in range(rows)]
        square = [lane_ops.resize(loaded[min(row, rows - 1)], side) for row in range(side)]
        for column, vector in enumerate(lane_ops.transpose(square)[:columns]):
            builder.store(vector, tile, column * side)
        module.shared[key] = builder.function
    return module.shared[key]


class MapLoops:
    """Loops for some stores. Other schedules use it for their packing and their epilogues.

    Boxes may come from `blocking`, or limit the axes of `granules` exactly, at multiples of those.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        stores: Sequence[Store],
        target: Target,
        at: Place | None = None,
        granules: Mapping[Axis, int] | None = None,
    ) -> None:
        self.body = Body(stores)
        self.granules = granules or {}
        at = at or {}
        (self.axes,), simplified = simplify_axes([axes], self.body.indices(at), self.granules)
        self.at = compose(at, simplified)
        self.width = self.body.natural_lanes(target)
        self.transposed: list[Read] = []
        self.loops = self._choose_loops()

    def _transposed_reads(self, loop: AxisLoop) -> tuple[Axis, list[Read]]:
        """The axis across which the most reads are contiguous but not along the loop, and those reads."""
        accesses = [] if loop.inner else reads(self.body.steps(self.at))

        def across(axis: Axis) -> list[Read]:
            return [
                read for read, offset in accesses if vectorize.is_transposed(read, offset, loop.axis, axis)
            ]

        return max(((axis, across(axis)) for axis in self.axes), key=lambda option: len(option[1]))

    def _fitted(self, loop: AxisLoop) -> AxisLoop:
        if loop.axis not in self.granules:
            return loop
        step = math.gcd(loop.step, self.granules[loop.axis])
        return dataclasses.replace(loop, step=step, is_aligned=step > 1)

    def _choose_loops(self) -> list[AxisLoop]:
        body, at, axes, width = self.body, self.at, self.axes, self.width
        self.element_cost = float(body.cost(at))
        if not axes or width == 1:
            return nest(axes, None)
        last = axes[-1]
        fills_vectors = last.extent >= width or len(axes) == 1
        if fills_vectors and vectorize.is_contiguous(body.steps(at), body.offsets(at), last):
            self.element_cost /= min(width, last.extent)
            return nest(axes, self._fitted(AxisLoop(last, min(width, last.extent), is_vector=True)))
        candidates = vectorize.candidates(axes, width, set(axes) - set(self.granules))
        options = [AxisLoop(last), *map(self._fitted, candidates)]
        costs = [
            vectorize.element_cost(body, at, loop, width, self._transposed_reads(loop)[1]) for loop in options
        ]
        self.element_cost = min(costs)
        vector = options[costs.index(self.element_cost)]
        if not vector.is_vector:
            return nest(axes, None)
        across, self.transposed = self._transposed_reads(vector)
        if not self.transposed:
            return nest(axes, vector)
        self.side = min(width, _LARGEST_SQUARE)
        outer = [AxisLoop(axis) for axis in axes if axis not in (across, vector.axis)]
        return [
            *outer,
            *map(
                self._fitted, [AxisLoop(across, self.side), AxisLoop(vector.axis, self.side, is_vector=True)]
            ),
        ]

    def blocking(self, tasks: int) -> Blocking:
        return block_loops(self.loops, ceil_divide(volume(self.axes), tasks))

    def emit(self, scope: Scope, box: Box | None = None, outer: Place | None = None) -> None:
        """`outer` gives the axes that are neither the plan's nor in its `at`."""
        at = compose(self.at, outer) if outer else self.at
        for point in walk(scope, self.loops, self.body, at, box):
            if self.transposed:
                self._emit_tile(scope, point)
            else:
                scope.perform(self.body.stores, point.at)

    def _emit_tile(self, scope: Scope, point: Point) -> None:
        builder = scope.builder
        across, along = self.loops[-2:]
        row, lane = point.offsets[across.axis], point.offsets[along.axis]
        tiles: dict[Expression, Value] = {}
        for read, offset in reads(self.body.steps(point.at)):
            if read in self.transposed:
                corner = scope.value(offset.substitute({row: ZERO, lane: ZERO}))
                tiles[read] = builder.local(read.type, self.side**2)
                builder.call(
                    _tile_transposer(builder.module, read.type, self.side, lane.extent, row.extent),
                    builder.offset(scope.pointers[read.buffer], corner, read.type),
                    offset.stride(lane) or 0,
                    tiles[read],
                )
        with builder.loop(0, row.extent) as counter:
            given = {
                read: builder.load(read.type.with_lanes(lane.extent), tile, counter * self.side)
                for read, tile in tiles.items()
            }
            scope.perform(self.body.stores, compose(point.at, {row: scope.bind(counter, row.extent)}), given)


def map_sweep(problem: Map, target: Target) -> TaskSweep:
    plan = MapLoops(problem.axes, problem.stores, target)
    work = plan.element_cost * volume(problem.axes)
    blocking = plan.blocking(tasks_for(work, target))
    return TaskSweep(blocking.count, lambda scope, task: plan.emit(scope, blocking.box(scope, task)), work)


def schedule_map(problem: Map, target: Target) -> SimdSchedule:
    return SimdSchedule([map_sweep(problem, target)])
