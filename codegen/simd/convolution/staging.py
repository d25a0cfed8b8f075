"""Brings operands into a form that kernels address by constant strides, with no test for padding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from codegen.ir import BOOL, POINTER, Builder, Function, KernelModule, Type, Value
from codegen.simd.loops import share
from codegen.simd.map import MapLoops, map_sweep
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import reads
from codegen.tensor.convolution import Convolution, Loader, Point
from codegen.tensor.expression import Expression, Read, scratch_for, specialize
from codegen.tensor.index import ZERO, Axis, Index, by_stride, delinearize, flatten, linearize, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Map, Store
from codegen.tensor.scope import Scope

_FEW_CHANNELS = 4
"""Planes up to this many are read where they are; more would crowd each other out of the cache."""

NOTHING = SimdSchedule([])


def in_sequence(kernels: Iterable[SimdSchedule]) -> SimdSchedule:
    kernels = list(kernels)
    return SimdSchedule(
        [sweep for kernel in kernels for sweep in kernel.sweeps],
        [buffer for kernel in kernels for buffer in kernel.shared],
        [buffer for kernel in kernels for buffer in kernel.private],
    )


def strided_offset(expression: Expression) -> Index | None:
    """The offset of a plain read that stays in its buffer and has a constant stride along every axis."""
    if not isinstance(expression, Read):
        return None
    (offset,) = expression.indices
    is_strided = all(isinstance(atom, Axis) and atom.source is None for atom in offset.terms)
    return offset if is_strided and offset.low >= 0 and offset.high < expression.buffer.size else None


def in_memory_order(axes: Sequence[Axis], expression: Expression) -> list[Axis]:
    found = reads(specialize([expression], {}))
    return by_stride(axes, found[0][1]) if found else list(axes)


def odd_pitch(length: int, lanes: int) -> int:
    """Room for a row, in an odd number of vectors so that rows fall into different cache sets."""
    return (ceil_divide(length, lanes) | 1) * lanes if length > 4 * lanes else length


def contiguous_along(
    column: Axis, others: Sequence[Axis], operand: Expression, target: Target
) -> tuple[Read, SimdSchedule]:
    """The operand as a strided read with consecutive columns, and the copy that it takes, if any."""
    offset = strided_offset(operand)
    if offset is not None and (column.extent == 1 or offset.stride(column) == 1):
        assert isinstance(operand, Read)
        return operand, NOTHING
    outer = in_memory_order(others, operand)
    pitch = odd_pitch(column.extent, target.lanes(operand.type.element_bytes))
    packed, offset = scratch_for(operand.type, volume(outer) * pitch), flatten(outer) * pitch + column.index
    copy = Map(axes=[*outer, column], stores=[Store(packed, offset, operand)])
    return Read(packed, offset), SimdSchedule([map_sweep(copy, target)], [packed])


def _clearer(module: KernelModule, type: Type) -> Function:
    """`f(address, count)` writes zeros."""
    key = "clear", type
    if key not in module.shared:
        builder = Builder(module, "clear", [POINTER, module.index_type])
        address, count = builder.parameters
        lanes = module.target.lanes(type.element_bytes)
        with builder.loop(0, count - (lanes - 1), lanes) as start:
            builder.store(builder.constant(0, type.with_lanes(lanes)), address, start)
        with builder.loop(count & -lanes, count) as position:
            builder.store(builder.constant(0, type), address, position)
        module.shared[key] = builder.function
    return module.shared[key]


def _is_usable_in_place(problem: Convolution, ranges: Sequence[range]) -> bool:
    sizes = problem.geometry.source_dimensions
    if any(used.start < 0 or used.stop > size for used, size in zip(ranges, sizes[2:], strict=True)):
        return False
    axes = [Axis(size) for size in sizes]
    offset = strided_offset(problem.source(tuple(axis.index for axis in axes)))
    return offset is not None and (sizes[1] <= _FEW_CHANNELS or offset.stride(axes[1]) == 1)


def padded_source(
    problem: Convolution, ranges: Sequence[range], target: Target
) -> tuple[Loader, SimdSchedule]:
    """Strided reads of the source over these spatial ranges, and the copy that they take, if any.

    The copy has its channels last and its padding written out.
    """
    if _is_usable_in_place(problem, ranges):
        return problem.source, NOTHING
    type, (images, channels, *sizes) = problem.type, problem.geometry.source_dimensions
    extents = [images, *map(len, ranges), channels]
    lines, line_size = volume(map(Axis, extents[:-2])), extents[-2] * channels
    staged = scratch_for(type, lines * line_size)

    def offset_of(point: Point) -> Index:
        places = [place - used.start for place, used in zip(point[2:], ranges, strict=True)]
        return linearize([point[0], *places, point[1]], extents)

    kept = [range(max(x.start, 0), min(x.stop, size)) for x, size in zip(ranges, sizes, strict=True)]
    has_data = all(kept)
    image, channel, places = Axis(images), Axis(channels), [Axis(max(len(x), 1)) for x in kept]
    if has_data:
        point = (image.index, channel.index, *(x.index + k.start for x, k in zip(places, kept, strict=True)))
        store = Store(staged, offset_of(point), problem.source(point))
        copy = MapLoops([places[-1], channel], [store], target)
    before = (kept[-1].start - ranges[-1].start) * channels
    after = (ranges[-1].stop - kept[-1].stop) * channels
    tasks = min(lines, tasks_for(3 * staged.size / target.lanes(type.element_bytes), target))

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        clear = _clearer(builder.module, type)
        with builder.loop(*share(scope, task, tasks, lines)) as line:
            start = builder.offset(scope.pointers[staged], line * line_size, type)
            outer, *positions = delinearize(scope.bind(line, lines), extents[:-2])
            place, is_inside = {image: outer}, builder.constant(has_data, BOOL)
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
