"""The schedule of elementwise work and data movement, with tiled transposes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from codegen.ir import POINTER, Builder, Function, KernelModule, Type, Value
from codegen.simd.loops import AxisLoop, Blocking, Box, Point, block_loops, nest, walk
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.simd.vectorize import Vectorizer
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Buffer, Expression, Read
from codegen.tensor.index import ZERO, Axis, Place, compose, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Map, Store
from codegen.tensor.scope import Scope


def _tile_transposer(
    module: KernelModule, type: Type, side: int, rows: int, columns: int, step: int
) -> Function:
    """`f(source, stride, tile)` writes the transpose of a `rows` by `columns` block into a square tile.

    The columns lie `step` elements apart.
    """
    builder = Builder(module, "transpose", [POINTER, module.index_type, POINTER])
    source, stride, tile = builder.parameters
    offsets = range(0, columns * step, step)
    windows = [(0, columns), (offsets[-1] - columns + 1, columns)]

    def load_row(row: int) -> Value:
        def load(start: int, length: int) -> Value:
            return builder.load(type.with_lanes(length), source, stride * row + start)

        return load(0, columns) if step == 1 else lane_ops.assemble(offsets, windows, load)

    loaded = list(map(load_row, range(rows)))
    square = [lane_ops.resize(loaded[min(row, rows - 1)], side) for row in range(side)]
    for column, vector in enumerate(lane_ops.transpose(square)[:columns]):
        builder.store(vector, tile, column * side)
    return builder.function


class MapLoops:
    """Loops for some stores. Other schedules use it for their packing and their epilogues.

    Boxes may come from `blocking`, or limit the axes of `granules` exactly, at multiples of those.
    With `is_packing` the stores go to the cache, so a transpose takes its tiles in the order of the reads.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        stores: Sequence[Store],
        target: Target,
        at: Place | None = None,
        granules: Mapping[Axis, int] | None = None,
        is_packing: bool = False,
    ) -> None:
        self.is_packing = is_packing
        self.body = Body(stores)
        self.granules = granules or {}
        self.axes, self.at = self._simplified(axes, at or {})
        self.transposed: list[Read] = []
        self.loops = self._choose_loops(Vectorizer(self.body, self.at, target))

    def _simplified(self, axes: Sequence[Axis], at: Place) -> tuple[list[Axis], Place]:
        """The simplest axes for the body at a place, and that place in terms of them.

        A merge takes its inner axis beyond its extent, which may bring back a division that `at` had removed.
        Then only those axes merge that `at` walks as one too.
        """
        indices = self.body.indices(at)
        (simple,), then = simplify_axes([axes], indices, self.granules)
        if at and then and {*self.body.indices(compose(at, then))} != {x.substitute(then) for x in indices}:
            (simple,), then = simplify_axes([axes], [*indices, *at.values()], self.granules)
        return simple, compose(at, then)

    def _fitted(self, loop: AxisLoop) -> AxisLoop:
        """The loop with a step that no box cuts."""
        if loop.axis not in self.granules:
            return loop
        step = math.gcd(loop.step, self.granules[loop.axis])
        return dataclasses.replace(loop, step=step, is_aligned=step > 1)

    def _choose_loops(self, vectorizer: Vectorizer) -> list[AxisLoop]:
        axes, width = self.axes, vectorizer.width
        self.element_cost = float(self.body.cost(self.at))
        if not axes or width == 1:
            return nest(axes, None)
        last = axes[-1]
        if (last.extent >= width or len(axes) == 1) and vectorizer.is_contiguous(last):
            self.element_cost /= min(width, last.extent)
            registers = vectorizer.interleaved_registers(self.element_cost * volume(axes))
            return nest(axes, self._fitted(vectorizer.along(last, registers)))

        def transposition(loop: AxisLoop) -> tuple[Axis, list[Read]]:
            """The axis across which the most reads would be transposed, and those reads."""
            choices = ((axis, vectorizer.transposed_reads(loop, axis)) for axis in axes)
            return max(choices, key=lambda choice: len(choice[1]))

        options = [AxisLoop(last), *map(self._fitted, vectorizer.candidates(axes, cut=self.granules))]
        costs = [vectorizer.element_cost(loop, transposition(loop)[1]) for loop in options]
        self.element_cost = min(costs)
        vector = options[costs.index(self.element_cost)]
        if not vector.is_vector:
            return nest(axes, None)
        across, self.transposed = transposition(vector)
        if not self.transposed:
            is_long = self.body.cost(self.at) >= vectorizer.costs.shortest_irregular_body
            if not vector.inner and (vectorizer.math_functions or is_long):
                registers = vectorizer.interleaved_registers(self.element_cost * volume(axes))
                vector = self._fitted(vectorizer.along(vector.axis, registers))
            return nest(axes, vector)
        self.side = min(width, vectorizer.costs.longest_transposed_side)
        outer = [AxisLoop(axis) for axis in axes if axis not in (across, vector.axis)]
        tile = AxisLoop(across, self.side), AxisLoop(vector.axis, self.side, is_vector=True)
        return [*outer, *map(self._fitted, tile[::-1] if self.is_packing else tile)]

    def blocking(self, tasks: int) -> Blocking:
        return block_loops(self.loops, ceil_divide(volume(self.axes), tasks))

    def emit(self, scope: Scope, box: Box | None = None, outer: Place | None = None) -> None:
        """Do the stores within a box. `outer` gives any axes that the loops and their `at` do not."""
        at = compose(self.at, outer) if outer else self.at
        for point in walk(scope, self.loops, self.body, at, box):
            if self.transposed:
                self._emit_tile(scope, point)
            else:
                scope.perform(self.body.stores, point.at)

    def _emit_tile(self, scope: Scope, point: Point) -> None:
        builder = scope.builder
        across, along = sorted(self.loops[-2:], key=lambda loop: loop.is_vector)
        row, lane = point.offsets[across.axis], point.offsets[along.axis]
        tiles: dict[Expression, Value] = {}
        for read, offset in self.body.reads(point.at):
            if read in self.transposed:
                corner = scope.value(offset.substitute({row: ZERO, lane: ZERO}))
                tiles[read] = builder.local(read.type, self.side**2)
                sizes = self.side, lane.extent, row.extent, offset.stride(row) or 1
                builder.call(
                    builder.module.once(_tile_transposer, read.type, *sizes),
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


def schedule_stores(
    axes: Sequence[Axis], stores: Sequence[Store], target: Target, shared: Sequence[Buffer] = ()
) -> SimdSchedule:
    """One sweep that does the stores at every point, and the scratch that it brings."""
    loops = MapLoops(axes, stores, target)
    work = loops.element_cost * volume(axes)
    blocks = loops.blocking(tasks_for(work, target))
    sweep = TaskSweep(blocks.count, lambda scope, task: loops.emit(scope, blocks.box(scope, task)), work)
    return SimdSchedule([sweep], shared)


def schedule_map(problem: Map, target: Target) -> SimdSchedule:
    return schedule_stores(problem.axes, problem.stores, target)
