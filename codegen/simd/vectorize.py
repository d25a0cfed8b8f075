"""Chooses which axes a nest's vectors run along, by an estimate of the instructions per element."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from codegen.simd.loops import AxisLoop
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body, compose, reads
from codegen.tensor.expression import Expression, Read, Step
from codegen.tensor.index import Axis, Index, lane_axis, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.scope import Place

_LARGEST_TILE = 4
"""The most registers that one value may span."""
_TRANSPOSE_COST = 5


def is_transposed(read: Read, offset: Index, along: Axis, across: Axis) -> bool:
    """Whether a read that is strided `along` the vectors is contiguous `across` them."""
    return (
        offset.stride(across) == 1
        and abs(offset.stride(along) or 0) > _LARGEST_TILE
        and min(along.extent, across.extent) >= 4
        and offset.low >= 0
        and offset.high < read.buffer.size
        and not any(axis.source for axis in offset.axes())
    )


def _varying_part(index: Index, varying: Collection[Expression]) -> Index:
    def varies(term: Index) -> bool:
        return any(axis.is_lane or axis.source in varying for axis in term.axes())

    return Index({atom: factor for atom, factor in index.terms.items() if varies(Index({atom: 1}))})


def _read_cost(part: Index, lanes: int, width: int) -> float:
    offsets = lane_ops.lane_offsets(part)
    windows = offsets and lane_ops.covering_windows(offsets, width)
    if not offsets or not windows:
        return 2 * lanes + 2 * len(list(part.divisions()))
    registers = ceil_divide(lanes, width)
    is_contiguous = offsets == list(range(offsets[0], offsets[0] + lanes))
    return registers if is_contiguous else 2 * max(registers, len(windows))


def trip_cost(
    body: Body, at: Place, loop: AxisLoop, width: int, transposed: Collection[Expression] = ()
) -> float:
    """The instructions in one trip of an innermost loop; `width` lanes fill a register."""
    start = Axis(ceil_divide(loop.axis.extent, loop.step)).index * loop.step
    place = compose(at, loop.place(start, lane_axis(loop.lanes)))
    registers = ceil_divide(loop.lanes, width)
    varying: set[Expression] = set()
    cost = 1.0
    for node, indices, operands in body.steps(place):
        parts = [_varying_part(index, varying) for index in indices]
        if not any(part.terms for part in parts) and varying.isdisjoint(operands):
            cost += node.cost if loop.lanes == 1 or loop.step == loop.axis.extent else 0.2
            continue
        varying.add(node)
        if node in transposed:
            cost += _TRANSPOSE_COST * registers
        else:
            cost += (
                _read_cost(parts[0], loop.lanes, width) if isinstance(node, Read) else node.cost * registers
            )
    for offset in body.offsets(place):
        offsets = lane_ops.lane_offsets(_varying_part(offset, varying)) if loop.lanes > 1 else [0]
        cost += max(registers, 2 * len(lane_ops.consecutive_runs(offsets)) - 1) if offsets else 4 * loop.lanes
    return cost


def element_cost(
    body: Body, at: Place, loop: AxisLoop, width: int, transposed: Collection[Expression] = ()
) -> float:
    trips = ceil_divide(loop.axis.extent, loop.step)
    return trip_cost(body, at, loop, width, transposed) * trips / (loop.axis.extent * volume(loop.inner))


def candidates(axes: Sequence[Axis], width: int, whole: Collection[Axis]) -> Iterator[AxisLoop]:
    """Vector loops along each axis, and along the trailing axes together if those are short and `whole`."""
    if width == 1:
        return
    for position in reversed(range(len(axes))):
        axis, inner = axes[position], tuple(axes[position + 1 :])
        yield AxisLoop(axis, min(axis.extent, width), is_vector=True)
        size = volume(inner)
        if inner and size < 2 * width and all(axis in whole for axis in inner):
            step = 1
            while step * size % width and 2 * step * size <= _LARGEST_TILE * width:
                step *= 2
            if axis.extent * size <= _LARGEST_TILE * width:
                step = axis.extent
            yield AxisLoop(axis, min(axis.extent, step), is_vector=True, inner=inner)


def is_contiguous(steps: Sequence[Step], offsets: Sequence[Index], axis: Axis) -> bool:
    """Whether every access is constant or consecutive along the axis, and none steers another."""
    accesses = [*offsets, *(offset for _, offset in reads(steps))]
    sources = [other.source for offset in accesses for other in offset.axes() if other.source]
    if sources and any(index.stride(axis) != 0 for index in Body((), sources).indices({})):
        return False
    return all(offset.stride(axis) in (0, 1) for offset in accesses)


def widened(loop: AxisLoop, body: Body, at: Place, target: Target, extra_cost: int = 0) -> AxisLoop:
    """The loop with several registers per value, if the body is short, to hide latency and overhead.

    Strided reads stay narrow, since shuffles across registers cost more than they hide.
    """
    strides = (offset.stride(loop.axis) or 0 for _, offset in reads(body.steps(at)))
    if not loop.is_vector or loop.inner or any(abs(stride) > 1 for stride in strides):
        return loop
    cost = body.cost(at) + extra_cost
    registers = 4 if cost <= target.vector_registers // 3 else 2 if cost <= target.vector_registers else 1
    return AxisLoop(loop.axis, min(loop.axis.extent, loop.step * registers), is_vector=True)
