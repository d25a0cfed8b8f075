"""One form for the places that slices, gathers, dynamic updates and scatters touch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transfer.element_type import S32, S64, U32, U64
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.attributes import Indexing
from xla_backend.hlo.ir import Instruction


@dataclass(frozen=True)
class BatchAxis:
    """A start that is the window's own position along this axis of the batch."""

    number: int


Start = int | BatchAxis | Instruction
"""An instruction is in s32 or s64, has the batch's dimensions or none, and may lie outside the array."""


def _signed(start: Instruction) -> Instruction:
    if start.element_type is U64:
        start = ops.elementwise("minimum", start, 2**62)
    return ops.convert(start, S64 if start.element_type in (U32, S64, U64) else S32)


@dataclass(frozen=True)
class Windows:
    """Equal boxes in an array, one for each point of a batch. Their elements have the dimensions `shape`."""

    dimensions: tuple[int, ...]
    """Those of the array."""
    starts: tuple[Start, ...]
    sizes: tuple[int, ...]
    batch: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.batch, *self.sizes)

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def batch_axes(self) -> dict[int, int]:
        """For each axis of the array along which the windows follow the batch, that axis of the batch."""
        return {axis: x.number for axis, x in enumerate(self.starts) if isinstance(x, BatchAxis)}

    @property
    def rivals(self) -> int:
        """How many windows may lie at one place."""
        return math.prod(self.batch) // math.prod(self.batch[x] for x in self.batch_axes.values())

    def highest(self, axis: int) -> int:
        return self.dimensions[axis] - self.sizes[axis]

    def is_whole(self, axis: int) -> bool:
        return not self.highest(axis) and isinstance(self.starts[axis], int)

    def given(self, axis: int) -> Instruction:
        """The start along an axis, as it is."""
        start = self.starts[axis]
        if isinstance(start, BatchAxis):
            return ops.iota(Shape(S32, self.batch), start.number)
        return ops.constant(start, S32) if isinstance(start, int) else start

    def position(self, axis: int) -> Instruction:
        """The start along an axis in s32, moved so that the window lies inside."""
        if not isinstance(self.starts[axis], Instruction):
            return self.given(axis)
        return ops.convert(ops.elementwise("clamp", 0, self.given(axis), self.highest(axis)), S32)

    def shifted(self, axis: int, offset: int | Instruction, direction: int = 1) -> Start:
        """The start `offset + direction * position`."""
        start = self.starts[axis]
        if isinstance(start, int) and isinstance(offset, int):
            return offset + direction * start
        return ops.elementwise("add" if direction > 0 else "subtract", offset, self.position(axis))

    def within(self, array: Instruction, axes: Sequence[int | None]) -> Windows:
        """Windows in an array whose axes are these of ours, or are taken whole where they are None.

        They have no batch if they are all the same.
        """
        starts = tuple(0 if axis is None else self.starts[axis] for axis in axes)
        pairs = zip(axes, array.dimensions, strict=True)
        sizes = tuple(size if axis is None else self.sizes[axis] for axis, size in pairs)
        return Windows(array.dimensions, starts, sizes, self.batch if any(map(varies, starts)) else ())

    def index_vectors(self, axes: Sequence[int]) -> Instruction:
        """The starts along some axes, in an array with the batch's dimensions and one more."""
        starts = list(map(self.given, axes))
        index_type = S64 if any(x.element_type is S64 for x in starts) else S32
        spread = (ops.broadcast(ops.convert(x, index_type), (*self.batch, 1), range(x.rank)) for x in starts)
        return ops.concatenate(list(spread), len(self.batch))

    def indexing(self) -> Indexing:
        """The dimension numbers of a gather or scatter whose elements have no window axis of size one."""
        batch_axes = self.batch_axes
        others = [axis for axis in range(len(self.sizes)) if axis not in batch_axes]
        dropped = tuple(axis for axis in others if self.sizes[axis] == 1)
        window = tuple(range(len(self.batch), len(self.batch) + len(others) - len(dropped)))
        indexed = tuple(axis for axis in others if self.starts[axis] != 0)
        return Indexing(window, dropped, indexed, tuple(batch_axes), tuple(batch_axes.values()))

    def read(self, array: Instruction) -> Instruction:
        """The windows' elements. One that lies outside is moved inside."""
        array = ops.reshape(array, self.dimensions)
        if not any(isinstance(start, Instruction) and start.rank for start in self.starts):
            return self._read_box(array)
        indexing = self.indexing()
        gathered = ops.gather(
            array,
            self.index_vectors(indexing.index_map),
            offset_dims=indexing.window,
            collapsed_slice_dims=indexing.dropped,
            start_index_map=indexing.index_map,
            index_vector_dim=len(self.batch),
            slice_sizes=self.sizes,
            operand_batching_dims=indexing.operand_batching,
            start_indices_batching_dims=indexing.indices_batching,
        )
        return ops.reshape(gathered, self.shape)

    def _read_box(self, array: Instruction) -> Instruction:
        """Windows that only follow the batch lie side by side."""
        batch_axes = self.batch_axes
        starts = [0 if isinstance(x, BatchAxis) else x for x in self.starts]
        sizes = [self.dimensions[axis] if axis in batch_axes else x for axis, x in enumerate(self.sizes)]
        box = array if tuple(sizes) == self.dimensions else ops.dynamic_slice(array, starts, sizes)
        mapping = (batch_axes.get(axis, len(self.batch) + axis) for axis in range(array.rank))
        return ops.broadcast(box, self.shape, mapping)

    def with_start(self, axis: int, start: Start, dimension: int | None = None) -> Windows:
        """With another start along an axis, and perhaps in an array that has another size along it."""
        starts, dimensions = list(self.starts), list(self.dimensions)
        starts[axis], dimensions[axis] = start, dimension or dimensions[axis]
        return replace(self, dimensions=tuple(dimensions), starts=tuple(starts))


def varies(start: Start) -> bool:
    return isinstance(start, BatchAxis) or (isinstance(start, Instruction) and start.rank > 0)


def dynamic_window(instruction: Instruction, sizes: Sequence[int]) -> Windows:
    """That of a dynamic slice or update."""
    dimensions = instruction.operands[0].dimensions
    starts: list[Start] = []
    for start, size, limit in zip(traits.start_operands(instruction), sizes, dimensions, strict=True):
        known = 0 if size == limit else traits.splat_value(start)
        starts.append(_signed(start) if known is None else min(max(int(known), 0), limit - size))
    return Windows(dimensions, tuple(starts), tuple(sizes))


def indexed_windows(instruction: Instruction, indexing: Indexing, sizes: Sequence[int]) -> Windows:
    """Those of a gather, or of a scatter into one array."""
    array, indices = instruction.operands[:2]
    vector_axis = instruction.attributes.index_vector_dim
    batch = tuple(size for axis, size in enumerate(indices.dimensions) if axis != vector_axis)
    starts: list[Start] = [0] * array.rank
    for number, axis in enumerate(indexing.index_map):
        is_vector = vector_axis < indices.rank
        start = ops.slice_in_dimension(indices, vector_axis, number, number + 1) if is_vector else indices
        starts[axis] = _signed(ops.reshape(start, batch))
    for axis, source in zip(indexing.operand_batching, indexing.indices_batching, strict=True):
        starts[axis] = BatchAxis(source - (source > vector_axis))
    return Windows(array.dimensions, tuple(starts), tuple(sizes), batch)


def batch_first(rank: int, window_axes: Sequence[int]) -> list[int]:
    """The axes of a gather's result or a scatter's updates, in the order that `Windows.shape` has."""
    return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]
