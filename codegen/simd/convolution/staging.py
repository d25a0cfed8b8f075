"""Brings operands into a form that kernels address by constant strides, with no test for padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeGuard

from codegen.ir import BOOL, POINTER, Builder, Function, KernelModule, Type, Value
from codegen.simd.loops import share
from codegen.simd.map import MapLoops, schedule_stores
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.products.microkernel import odd_pitch
from codegen.simd.products.operands import in_memory_order
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution, Direction, Loader, Point, ResultPart
from codegen.tensor.expression import Expression, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, delinearize, flatten, linearize, volume
from codegen.tensor.problems import Store
from codegen.tensor.scope import Scope


def _is_strided(node: Expression) -> TypeGuard[Read]:
    """Whether a node is a read that stays in its buffer, and has a constant stride along every axis."""
    if not isinstance(node, Read) or not node.buffer.holds(node.offset):
        return False
    return all(isinstance(atom, Axis) and atom.source is None for atom in node.offset.terms)


def row_pitch(length: int, type: Type, target: Target) -> int:
    """Room for a row of scratch, which is padded unless it is short."""
    lanes = target.lanes(type.element_bytes)
    return odd_pitch(length, lanes) if length > target.costs.simd.compact_row_vectors * lanes else length


def contiguous_along(
    column: Axis, others: Sequence[Axis], operand: Expression, target: Target
) -> tuple[Read, SimdSchedule]:
    """The operand as a strided read with consecutive columns, and the copy that it takes, if any."""
    if _is_strided(operand) and (column.extent == 1 or operand.offset.stride(column) == 1):
        return operand, SimdSchedule()
    outer = in_memory_order(others, operand, {})
    pitch = row_pitch(column.extent, operand.type, target)
    packed = scratch_for(operand.type, volume(outer) * pitch)
    offset = flatten(outer) * pitch + column.index
    copy = schedule_stores([*outer, column], [Store(packed, offset, operand)], target, [packed])
    return Read(packed, offset), copy


def _clearer(module: KernelModule, type: Type) -> Function:
    """`f(address, count)` writes zeros."""
    builder = Builder(module, "clear", [POINTER, module.index_type])
    address, count = builder.parameters
    lanes = module.target.lanes(type.element_bytes)
    with builder.loop(0, count - (lanes - 1), lanes) as start:
        builder.store(builder.constant(0, type.with_lanes(lanes)), address, start)
    with builder.loop(count & -lanes, count) as position:
        builder.store(builder.constant(0, type), address, position)
    return builder.function


def _is_usable_in_place(problem: Convolution, ranges: Sequence[range], target: Target) -> bool:
    sizes = problem.geometry.source_dimensions
    if any(used.start < 0 or used.stop > size for used, size in zip(ranges, sizes[2:], strict=True)):
        return False
    axes = [Axis(size) for size in sizes]
    read = problem.source(tuple(axis.index for axis in axes))
    has_few_planes = sizes[1] <= target.costs.simd.few_planes
    return _is_strided(read) and (has_few_planes or read.offset.stride(axes[1]) == 1)


def _pixel_pitch(problem: Convolution, target: Target) -> int:
    """Room for a place's channels. A filter's gradient sums over places, which must spread over the cache."""
    channels, line = problem.geometry.source_dimensions[1], CACHE_LINE // problem.source_type.element_bytes
    is_crowded = channels % line == 0 and row_pitch(channels, problem.source_type, target) > channels
    sums_places = problem.geometry.direction is Direction.BACKWARD_FILTER
    return odd_pitch(channels, line) if is_crowded and sums_places else channels


def padded_source(
    problem: Convolution, ranges: Sequence[range], target: Target
) -> tuple[Loader, SimdSchedule]:
    """Strided reads of the source over these spatial ranges, and the copy that they take, if any.

    The copy has its channels last and its padding written out.
    """
    if _is_usable_in_place(problem, ranges, target):
        return problem.source, SimdSchedule()
    type = problem.source_type
    images, channels, *sizes = problem.geometry.source_dimensions
    pitch = _pixel_pitch(problem, target)
    extents = [images, *map(len, ranges), pitch]
    lines = math.prod(extents[:-2])
    line_size = extents[-2] * pitch
    staged = scratch_for(type, lines * line_size)

    def offset_of(point: Point) -> Index:
        places = [place - used.start for place, used in zip(point[2:], ranges, strict=True)]
        return linearize([point[0], *places, point[1]], extents)

    kept = [range(max(x.start, 0), min(x.stop, size)) for x, size in zip(ranges, sizes, strict=True)]
    has_data = all(kept)
    image, channel = Axis(images), Axis(channels)
    places = [Axis(max(len(x), 1)) for x in kept]
    if has_data:
        point = (image.index, channel.index, *(x.index + k.start for x, k in zip(places, kept, strict=True)))
        store = Store(staged, offset_of(point), problem.source(point))
        copy = MapLoops([places[-1], channel], [store], target)
    before = (kept[-1].start - ranges[-1].start) * pitch
    after = (ranges[-1].stop - kept[-1].stop) * pitch
    work = target.costs.simd.padding_work * staged.size / target.lanes(type.element_bytes)
    tasks = min(lines, tasks_for(work, target))

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        clear = builder.module.once(_clearer, type)
        with builder.loop(*share(scope, task, tasks, lines)) as line:
            start = builder.offset(scope.pointers[staged], line * line_size, type)
            outer, *positions = delinearize(scope.bind(line, lines), extents[:-2])
            place = {image: outer}
            is_inside = builder.constant(has_data, BOOL)
            for axis, position, used, inside in zip(places, positions, ranges, kept, strict=False):
                value = scope.value(position + (used.start - inside.start))
                is_inside &= value.convert(value.type.with_kind("unsigned")) < axis.extent
                place[axis] = scope.bind(value, axis.extent) if axis.extent > 1 else ZERO
            builder.call(clear, start, builder.select(is_inside, builder.index(before), line_size))
            if has_data:
                with builder.if_(is_inside):
                    copy.emit(scope, None, place)
                    builder.call(clear, builder.offset(start, line_size - after, type), after)

    return lambda point: Read(staged, offset_of(point)), SimdSchedule([TaskSweep(tasks, emit)], [staged])


def source_of_parts(
    problem: Convolution, parts: Sequence[ResultPart], target: Target
) -> tuple[Loader, SimdSchedule]:
    """As `padded_source`, over all that these parts read."""
    places = zip(*(part.source[2:] for part in parts), strict=True)
    ranges = [range(min(x.low for x in used), max(x.high for x in used) + 1) for used in places]
    return padded_source(problem, ranges, target)
