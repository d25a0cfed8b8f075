"""What a dynamic update or a scatter writes, apart from the array that it writes into."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transfer.element_type import S32
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline_elementwise
from xla_backend.passes.indexing.windows import (
    BatchAxis,
    Windows,
    batch_first,
    dynamic_window,
    indexed_windows,
)


def _all_hold(conditions: Sequence[Instruction]) -> Instruction:
    return functools.reduce(functools.partial(ops.elementwise, "and"), conditions, ops.constant(True))


def _is_between(value: Instruction, highest: int) -> Instruction:
    return _all_hold([ops.compare(value, "GE", 0), ops.compare(value, "LE", highest)])


@dataclass(frozen=True)
class Patch:
    """Values for some windows, which are written in the order of their batch."""

    windows: Windows
    values: Instruction
    body: Computation | None = None
    """It is elementwise, and joins an old element with a value. Without one, values replace elements."""
    skips: bool = False
    """Whether a window that lies outside is skipped. Otherwise there is one, and it is moved inside."""

    @property
    def adds(self) -> bool:
        monoids = self.body and traits.monoids(self.body)
        return bool(monoids and monoids[0].opcode == "add")

    def _joined(self, old: Instruction, new: Instruction) -> Instruction:
        results = inline_elementwise(self.body, [old, new]) if self.body else [new]
        assert results
        return results[0]

    def write(self, array: Instruction) -> Instruction:
        """The array with the patch, in the dimensions that the windows know it by."""
        windows = self.windows
        array = ops.reshape(array, windows.dimensions)
        if not self.skips:
            starts = list(map(windows.given, range(array.rank)))
            return ops.dynamic_update_slice(array, self._joined(windows.read(array), self.values), starts)
        indexing = windows.indexing()
        scatter = ops.scatter(
            [array],
            windows.index_vectors(indexing.index_map),
            [ops.reshape(self.values, [*windows.batch, *(size for size in windows.sizes if size != 1)])],
            self.body or ops.trace(lambda _, new: new, [Shape(array.element_type)] * 2),
            update_window_dims=indexing.window,
            inserted_window_dims=indexing.dropped,
            scatter_dims_to_operand_dims=indexing.index_map,
            index_vector_dim=len(windows.batch),
            input_batching_dims=indexing.operand_batching,
            scatter_indices_batching_dims=indexing.indices_batching,
        )
        return ops.get_tuple_element(scatter, 0)

    def only_where(self, guard: Instruction) -> Patch:
        """For a patch that skips: with a window outside wherever the guard of its first element is false."""
        windows = self.windows
        corners = replace(windows, sizes=(1,) * len(windows.sizes))
        is_written = ops.reshape(corners.read(guard), windows.batch)
        axis = windows.indexing().index_map[0]
        return replace(
            self, windows=windows.with_start(axis, ops.select(is_written, windows.given(axis), -1))
        )

    def transposed(self, permutation: Sequence[int]) -> Patch:
        windows = self.windows
        dimensions, sizes = (
            tuple(x[axis] for axis in permutation) for x in (windows.dimensions, windows.sizes)
        )
        starts = tuple(windows.starts[axis] for axis in permutation)
        count = len(windows.batch)
        values = ops.transpose(self.values, [*range(count), *(count + axis for axis in permutation)])
        return replace(self, windows=Windows(dimensions, starts, sizes, windows.batch), values=values)

    def moved(self, axis: int, offset: int, dimension: int, direction: int = 1) -> Patch:
        """At `offset + direction * start` along an axis, which now has another size."""
        windows = self.windows
        start = windows.shifted(axis, offset, direction)
        if self.skips and isinstance(start, Instruction):
            start = ops.select(_is_between(windows.given(axis), windows.highest(axis)), start, -1)
        return replace(self, windows=windows.with_start(axis, start, dimension))

    def skipping(self) -> Patch:
        """The same patch, in a form that may be moved outside."""
        windows = self.windows
        starts = (x if isinstance(x, int) else windows.position(n) for n, x in enumerate(windows.starts))
        return self if self.skips else replace(self, windows=replace(windows, starts=(*starts,)), skips=True)

    def as_replacement(self, array: Instruction, most_comparisons: int) -> Patch | None:
        """A patch without a body that does the same to this array, if that is cheap to find."""
        windows = self.windows
        old = windows.read(array)
        if self.body is None or windows.rivals == 1:
            return replace(self, values=self._joined(old, self.values), body=None)
        axes = [axis for axis, start in enumerate(windows.starts) if not isinstance(start, int)]
        count = math.prod(windows.batch)
        if count**2 > most_comparisons or any(windows.sizes[axis] > 1 for axis in axes):
            return None
        # Windows at one place are joined in the first of them, and then all write its values.
        starts = (ops.broadcast(x, windows.batch, range(x.rank)) for x in map(windows.given, axes))
        first = _first_equal([ops.reshape(start, [count]) for start in starts])
        rows = Windows(
            (count, *windows.sizes), (first, *[0] * len(windows.sizes)), (1, *windows.sizes), (count,)
        )
        totals = Patch(rows, ops.reshape(self.values, rows.shape), self.body, skips=True).write(old)
        return replace(self, values=ops.reshape(rows.read(totals), windows.shape), body=None)

    def spelled_out(self, array: Instruction) -> Instruction:
        """The array with the patch, in ops of which any element can be computed alone."""
        windows = self.windows
        following = {number: axis for axis, number in windows.batch_axes.items()}
        choices = ([None] if n in following else range(size) for n, size in enumerate(windows.batch))
        for point in itertools.product(*choices):
            is_inside, values = self._spread_window(point, following)
            array = ops.select(is_inside, self._joined(array, values), array)
        return array

    def _spread_window(
        self, point: Sequence[int | None], following: dict[int, int]
    ) -> tuple[Instruction, Instruction]:
        """For each element of the array, whether one of the rivals covers it, and with which value."""
        windows = self.windows
        dimensions = windows.dimensions
        spread = functools.partial(_spread, point, [following[n] for n in sorted(following)], dimensions)
        conditions = []
        offsets = {}
        for axis, size in enumerate(windows.sizes):
            if isinstance(windows.starts[axis], BatchAxis):
                continue
            start = spread(windows.given(axis) if self.skips else windows.position(axis))
            offset = ops.elementwise("subtract", ops.iota(start.shape, axis), start)
            if not windows.is_whole(axis):
                conditions += [_is_between(offset, size - 1), _is_between(start, windows.highest(axis))]
            if 1 < size < dimensions[axis]:
                offsets[axis] = ops.convert(offset, S32)
        is_inside = _all_hold(conditions)
        if not offsets:
            return is_inside, spread(self.values)
        places = [
            ops.iota(Shape(S32, dimensions), following[n]) if x is None else x for n, x in enumerate(point)
        ]
        for axis, size in enumerate(windows.sizes):
            places.append(offsets.get(axis, ops.iota(Shape(S32, dimensions), axis) if size > 1 else 0))
        starts = tuple(places)
        elements = Windows(windows.shape, starts, (1,) * len(starts), dimensions).read(self.values)
        return is_inside, ops.reshape(elements, dimensions)


def _spread(
    point: Sequence[int | None], axes: Sequence[int], dimensions: Sequence[int], value: Instruction
) -> Instruction:
    """A start or the values of a window, over the array. Where its point is None, it follows the `axes`."""
    if not value.rank:
        return ops.broadcast(value, dimensions, ())
    for number, place in enumerate(point):
        value = value if place is None else ops.slice_in_dimension(value, number, place, place + 1)
    window = {axis: size for axis, size in enumerate(value.dimensions[len(point) :]) if size > 1}
    value = ops.reshape(value, [*(dimensions[axis] for axis in axes), *window.values()])
    return ops.broadcast(value, dimensions, [*axes, *window])


def _first_equal(keys: Sequence[Instruction]) -> Instruction:
    """For each position of some vectors, the first at which all of them hold the same."""
    (count,) = keys[0].dimensions
    square = count, count
    pairs = ([ops.broadcast(key, square, [axis]) for axis in (0, 1)] for key in keys)
    is_equal = _all_hold([ops.compare(down, "EQ", across) for down, across in pairs])
    return ops.reduce_with(
        "minimum", ops.select(is_equal, ops.iota(Shape(S32, square), 0), count), count, [0]
    )


def patch_of(value: Instruction) -> tuple[Instruction, Patch] | None:
    """If a value is an array that was updated in place, that array before the update, and the patch."""
    if value.opcode == "dynamic_update_slice" and traits.in_place_operands(value):
        array, update = value.operands[:2]
        return array, Patch(dynamic_window(value, update.dimensions), update)
    scatter = value.operands[0] if value.opcode == "get_tuple_element" else value
    if scatter is value or scatter.opcode != "scatter" or len(scatter.operands) != 3:
        return None
    (body,) = scatter.computations
    indexing = scatter.attributes.scatter_indexing
    if not indexing.index_map or scatter.attributes.is_sorted or not traits.is_elementwise(body):
        return None
    array, _, updates = scatter.operands
    window = [updates.dimensions[axis] for axis in indexing.window]
    dropped = indexing.dropped + indexing.operand_batching
    sizes = [1 if axis in dropped else window.pop(0) for axis in range(array.rank)]
    windows = indexed_windows(scatter, indexing, sizes)
    values = ops.reshape(ops.transpose(updates, batch_first(updates.rank, indexing.window)), windows.shape)
    return array, Patch(windows, values, None if body.results == body.parameters[1:] else body, skips=True)
