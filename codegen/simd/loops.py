"""Emits loop nests: blocks of the iteration space, ranges cut where a choice flips, and vector tails."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from codegen.ir import Value
from codegen.targets.costs.simd import SimdCosts
from codegen.tensor.analysis import Body, total_cost
from codegen.tensor.expression import Buffer, Choose
from codegen.tensor.index import Axis, Index, Place, compose, delinearize, lane_axis, locate, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.scope import Scope

Box = Mapping[Axis, tuple[Value, Value | None]]
"""A start and a stop for some axes; without a stop, that one position."""


class Span(NamedTuple):
    """One block of a `Blocking` at run time, as a box and as a run of row-major positions."""

    box: Box
    start: Value
    size: Value


class Blocking:
    """Cuts the row-major points of some axes into runs of about `limit`, each of which is a box.

    The `outer` axes take one position per block, `split` takes `length` positions, and the rest are whole.
    An axis in `steps` is only cut at multiples of its step.
    """

    def __init__(self, axes: Sequence[Axis], limit: int, steps: Mapping[Axis, int] | None = None) -> None:
        steps = steps or {}
        self.axes = axes = axes or [Axis(1)]
        position = 0
        for axis in axes[:-1]:
            if axis in steps or volume(axes[position + 1 :]) <= limit:
                break
            position += 1
        self.outer, self.split, self.inner = axes[:position], axes[position], axes[position + 1 :]
        step = steps.get(self.split, 1)
        pieces = ceil_divide(self.split.extent, max(step, limit // volume(self.inner) // step * step))
        if volume(axes) <= limit:
            pieces = 1
        self.length = min(self.split.extent, round_up(ceil_divide(self.split.extent, pieces), step))
        self.pieces = ceil_divide(self.split.extent, self.length)
        self.count = volume(self.outer) * self.pieces
        self.size = self.length * volume(self.inner)
        """The points in a whole block."""
        self.last_size = (self.split.extent - (self.pieces - 1) * self.length) * volume(self.inner)
        """The points in a block at the end of `split`."""

    def box(self, scope: Scope, block: Value) -> Box:
        extents = [*(axis.extent for axis in self.outer), self.pieces]
        *outer, piece = map(scope.value, delinearize(scope.bind(block, self.count), extents))
        box: dict[Axis, tuple[Value, Value | None]] = {
            axis: (value, None) for axis, value in zip(self.outer, outer, strict=True)
        }
        if self.pieces > 1:
            start = piece * self.length
            stop = start + self.length
            stop = scope.builder.minimum(stop, self.split.extent) if self.split.extent % self.length else stop
            box[self.split] = (start, stop if self.length > 1 else None)
        return box

    @property
    def granules(self) -> dict[Axis, int]:
        """The axes that boxes limit, each with a number that divides every start."""
        return dict.fromkeys(self.outer, 1) | ({self.split: self.length} if self.pieces > 1 else {})

    def bounds(self, scope: Scope, block: Value) -> tuple[Value, Value]:
        """The row-major position of a block's first point, and how many points it has."""
        outer, piece = divmod(scope.bind(block, self.count), self.pieces)
        start = scope.value((outer * self.split.extent + piece * self.length) * volume(self.inner))
        is_last = scope.value(piece).eq(self.pieces - 1)
        return start, scope.builder.select(is_last, scope.builder.index(self.last_size), self.size)

    def span(self, scope: Scope, block: Value) -> Span:
        return Span(self.box(scope, block), *self.bounds(scope, block))


class MovingView(Buffer):
    """A whole array, with no bounds, of which `scratch` holds one block at a time."""

    def __init__(self, scratch: Buffer) -> None:
        super().__init__(scratch.type, 1 << 62, is_stable=False)
        self.scratch = scratch

    def move(self, scope: Scope, first: Value) -> Value:
        """Let the scratch hold the block that starts at offset `first`. Returns its address."""
        scope.pointers[self] = scope.builder.offset(scope.pointers[self.scratch], -first, self.type)
        return scope.pointers[self.scratch]


@dataclass(frozen=True)
class AxisLoop:
    """Walks `axis`, `step` positions at a time. A vector loop's lanes hold those, times all of `inner`."""

    axis: Axis
    step: int = 1
    is_vector: bool = False
    inner: Sequence[Axis] = ()
    is_aligned: bool = False
    """Whether trips must start at multiples of `step`, so that none crosses the end of a box."""

    @property
    def lanes(self) -> int:
        return self.step * volume(self.inner) if self.is_vector else 1

    def place(self, start: Index, offset: Axis) -> Place:
        """Where the axes are in a trip from `start`, whose points `offset` counts."""
        along, within = divmod(offset.index, volume(self.inner))
        return {self.axis: start + along, **locate({}, self.inner, within)}


def nest(axes: Sequence[Axis], vector: AxisLoop | None) -> list[AxisLoop]:
    """Scalar loops in the axes' order, and innermost the vector loop."""
    if vector is None:
        return [AxisLoop(axis) for axis in axes]
    return [AxisLoop(axis) for axis in axes if axis not in (vector.axis, *vector.inner)] + [vector]


def block_loops(loops: Sequence[AxisLoop], limit: int) -> Blocking:
    """Blocks of about `limit` points that hold whole trips of the loops."""
    axes = [axis for loop in loops for axis in (loop.axis, *loop.inner)]
    return Blocking(axes, limit, {loop.axis: loop.step for loop in loops if loop.step > 1 or loop.inner})


def share(scope: Scope, part: Value, parts: int, total: int) -> tuple[Value, Value]:
    """The start and stop of one of several nearly equal parts of `range(total)`."""
    index = scope.bind(part, parts)
    if total % parts == 0:
        start = scope.value(index * (total // parts))
        return start, start + total // parts
    return scope.value(index * total // parts), scope.value((index + 1) * total // parts)


@dataclass(frozen=True)
class Point:
    """One copy of a nest's body."""

    at: Place
    lanes: int = 1
    offsets: Mapping[Axis, Axis] = field(default_factory=dict)
    """For each axis walked in steps, the axis that counts within a step. Only lanes have a value yet."""


def _cuts(body: Body, at: Place, axis: Axis, budget: int, costs: SimdCosts) -> list[int]:
    """Where to cut an axis so that choices are decided, as far as the code then stays within the budget."""
    steps = body.steps(at)
    cuts = set()
    for condition in (index for node, indices, _ in steps if isinstance(node, Choose) for index in indices):
        if stride := condition.stride(axis):
            rest = condition - axis.index * stride
            for extreme in (rest.low, rest.high):
                cuts.add(ceil_divide(-extreme, stride) if stride > 0 else extreme // -stride + 1)
    bounds = [0, *sorted(cut for cut in cuts if 0 < cut < axis.extent), axis.extent]
    if len(bounds) > 2:
        ranges = (Axis(stop - start).index + start for start, stop in itertools.pairwise(bounds))
        size = sum(total_cost(body.steps(compose(at, {axis: positions}))) for positions in ranges)
        if size > max(budget, costs.cut_growth * total_cost(steps)):
            return _around_interior(bounds, costs)
    return bounds


def _around_interior(bounds: Sequence[int], costs: SimdCosts) -> list[int]:
    """Only the cuts around a range that takes most of its axis, as that between a window's borders does."""
    start, stop = max(itertools.pairwise(bounds), key=lambda pair: pair[1] - pair[0])
    is_most = stop - start > costs.least_interior_share * bounds[-1]
    return sorted({0, start, stop, bounds[-1]}) if is_most else [0, bounds[-1]]


def _trips(
    scope: Scope, start: int, count: int, step: int, limits: tuple[Value, Value | None] | None, unroll: bool
) -> Iterator[Index]:
    """Yield the position of `count` trips, inside their loop. `limits` keeps those that start within them."""
    builder = scope.builder
    if limits is None and (unroll or count == 1):
        yield from (Index({}, start + trip * step) for trip in range(count))
        return
    first, last = builder.index(0), builder.index(count)
    if limits is not None:
        low = limits[0]
        high = low + 1 if limits[1] is None else limits[1]
        if count == 1:
            with builder.if_((low <= start) & (high > start)):
                yield Index({}, start)
            return
        distances = (builder.maximum(limit - start, 0) if start else limit for limit in (low, high))
        any_size = (1 << builder.index_type.bits - 1) - step
        first, stop = (scope.value((scope.bind(x, any_size) + step - 1) // step) for x in distances)
        last = builder.minimum(stop, count)
    with builder.loop(first, last) as counter:
        yield scope.bind(counter, count) * step + start


def walk(
    scope: Scope,
    loops: Sequence[AxisLoop],
    body: Body,
    at: Place,
    box: Box | None = None,
    unroll: bool = True,
) -> Iterator[Point]:
    """Open the loops, and yield inside them once for each copy of the body that must be emitted."""
    box = box or {}
    costs = scope.builder.target.costs.simd
    steps = body.steps(at)
    may_repeat = not scope.builder.target.saves_code
    has_choices = may_repeat and any(isinstance(node, Choose) for node, _, _ in steps)
    trips = math.prod(ceil_divide(loop.axis.extent, loop.step) for loop in loops)
    is_short = trips <= costs.most_unrolled_trips and trips * total_cost(steps) <= costs.unroll_budget
    unroll = unroll and may_repeat and not box and is_short

    def descend(depth: int, point: Point, budget: int) -> Iterator[Point]:
        if depth == len(loops):
            yield point
            return
        loop = loops[depth]
        limits = box.get(loop.axis)
        bounds = [0, loop.axis.extent]
        if has_choices and not loop.is_aligned and not (unroll and loop.step == 1):
            own_budget = budget if depth + 1 == len(loops) else budget // costs.outer_cut_divisor
            bounds = _cuts(body, point.at, loop.axis, own_budget, costs)
        for start, stop in itertools.pairwise(bounds):
            whole, rest = divmod(stop - start, loop.step)
            for first, count, size in ((start, whole, loop.step), (stop - rest, int(rest > 0), rest)):
                if not count:
                    continue
                offset = lane_axis(size * volume(loop.inner)) if loop.is_vector else Axis(size)
                positions = _trips(scope, first, count, size, limits, unroll)
                if limits is not None and limits[1] is None and count == loop.axis.extent:
                    positions = iter([scope.bind(limits[0], count)])
                for position in positions:
                    inner = Point(
                        compose(point.at, loop.place(position, offset)),
                        offset.extent if loop.is_vector else point.lanes,
                        {**point.offsets, loop.axis: offset},
                    )
                    yield from descend(depth + 1, inner, budget // (len(bounds) - 1))

    return descend(0, Point(at), costs.cut_budget)
