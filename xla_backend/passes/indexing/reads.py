"""Computes an array only where it is read, if all its users are slices and gathers that take little of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import S32
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import append_new
from xla_backend.passes.fusion.work import decodes_as_it_reads, is_inlinable, producer
from xla_backend.passes.indexing.patches import patch_of
from xla_backend.passes.indexing.replacement import replace_values
from xla_backend.passes.indexing.windows import (
    Start,
    Windows,
    batch_first,
    dynamic_window,
    indexed_windows,
    varies,
)

Read = tuple[Instruction, Windows]


class _Recipe(NamedTuple):
    """How some windows of an op's result are made of windows of its operands."""

    reads: Sequence[Read]
    build: Callable[..., Instruction] = lambda elements: elements


# Rules. Each gives the recipe for windows of an op's result, if there is one.


def _elementwise(x: Instruction, windows: Windows) -> _Recipe:
    shape = Shape(x.element_type, windows.shape)
    return _Recipe([(operand, windows) for operand in x.operands], lambda *parts: x.changed(shape, parts))


def _broadcast(x: Instruction, windows: Windows) -> _Recipe:
    (operand,) = x.operands
    axes = x.attributes.broadcast_dimensions
    kept = [axis if size > 1 else None for axis, size in zip(axes, operand.dimensions, strict=True)]
    inner = windows.within(operand, kept)
    mapping = [*range(len(inner.batch)), *(len(windows.batch) + axis for axis in axes)]
    return _Recipe([(operand, inner)], lambda part: ops.broadcast(part, windows.shape, mapping))


def _transpose(x: Instruction, windows: Windows) -> _Recipe:
    permutation = x.attributes.permutation
    inner = windows.within(x.operands[0], [permutation.index(axis) for axis in range(x.rank)])
    order = [*range(len(windows.batch)), *(len(windows.batch) + axis for axis in permutation)]
    return _Recipe([(x.operands[0], inner)], lambda part: ops.transpose(part, order))


def _reverse(x: Instruction, windows: Windows) -> _Recipe:
    axes = [len(windows.batch) + axis for axis in x.attributes.dimensions]
    for axis in x.attributes.dimensions:
        windows = windows.with_start(axis, windows.shifted(axis, windows.highest(axis), direction=-1))
    return _Recipe([(x.operands[0], windows)], lambda part: ops.reverse(part, axes))


def _slice(x: Instruction, windows: Windows) -> _Recipe | None:
    box = windows_read_by(x)
    if box.batch:
        return None
    for axis, start in enumerate(box.starts):
        if box.highest(axis):
            offset = start if isinstance(start, int) else box.position(axis)
            windows = windows.with_start(axis, windows.shifted(axis, offset), box.dimensions[axis])
    return _Recipe([(x.operands[0], windows)])


def _reshape(x: Instruction, windows: Windows) -> _Recipe | None:
    """Each axis that the windows cut must be one of the operand's too."""
    (operand,) = x.operands
    cut = {_extent(x, axis): axis for axis in range(x.rank) if windows.highest(axis)}
    axes = [cut.pop(_extent(operand, axis), None) for axis in range(operand.rank)]
    inner = windows.within(operand, axes)
    if cut or inner.batch != windows.batch:
        return None
    return _Recipe([(operand, inner)], lambda part: ops.reshape(part, windows.shape))


def _extent(array: Instruction, axis: int) -> tuple[int, int]:
    """An axis's size and stride, which tell it from all others that are longer than one."""
    return array.dimensions[axis], math.prod(array.dimensions[axis + 1 :])


def _concatenate(x: Instruction, windows: Windows) -> _Recipe | None:
    joined = x.attributes.dimension
    if not windows.is_whole(joined):
        return None
    axes = [None if axis == joined else axis for axis in range(x.rank)]
    reads = [(piece, windows.within(piece, axes)) for piece in x.operands]
    return _Recipe(reads, lambda *parts: ops.concatenate(parts, len(windows.batch) + joined))


def _reduction(x: Instruction, windows: Windows) -> _Recipe | None:
    (reduce,) = x.operands
    if reduce.opcode != "reduce" or len(reduce.operands) != 2:
        return None
    operand, initial = reduce.operands
    reduced = reduce.attributes.dimensions
    kept = iter(range(x.rank))
    inner = windows.within(operand, [None if axis in reduced else next(kept) for axis in range(operand.rank)])
    axes = [len(windows.batch) + axis for axis in reduced]
    body = reduce.computations[0]
    return _Recipe([(operand, inner)], lambda part: ops.unpack(ops.reduce([part], [initial], axes, body))[0])


def _factor_reads(dot: Instruction, windows: Windows) -> list[Read]:
    reads = []
    first_free = len(dot.attributes.lhs_batching_dimensions)
    for operand, side in zip(dot.operands, dot_sides(dot), strict=True):
        axes = {axis: number for number, axis in enumerate(side.batching)}
        axes |= {axis: number for number, axis in enumerate(side.free, first_free)}
        first_free += len(side.free)
        reads.append((operand, windows.within(operand, list(map(axes.get, range(operand.rank))))))
    return reads


def _dot(x: Instruction, windows: Windows) -> _Recipe:
    """The batch of the windows becomes part of the product's batch, of its rows or of its columns."""
    reads = _factor_reads(x, windows)
    sides = dot_sides(x)
    left = sides[0]
    lengths = [len(inner.batch) for _, inner in reads]
    shared = range(min(lengths))
    contracting = [[n + axis for axis in side.contracting] for n, side in zip(lengths, sides, strict=True)]
    batching = [
        [*shared, *(n + axis for axis in side.batching)] for n, side in zip(lengths, sides, strict=True)
    ]
    count = len(windows.batch)
    at = 0 if shared else len(left.batching) + (0 if lengths[0] else len(left.free))
    order = [*range(at, at + count), *range(at), *range(at + count, count + x.rank)]

    def build(lhs: Instruction, rhs: Instruction) -> Instruction:
        pairs = (contracting[0], contracting[1]), (batching[0], batching[1])
        return ops.transpose(ops.dot_general(lhs, rhs, *pairs, x.element_type, x.attributes.precision), order)

    return _Recipe(reads, build)


def _gather(x: Instruction, windows: Windows) -> _Recipe | None:
    """Windows that cut only the gather's batch take fewer of its indices."""
    inner = windows_read_by(x)
    window_axes = x.attributes.offset_dims
    if not all(map(windows.is_whole, window_axes)):
        return None
    order = batch_first(x.rank, window_axes)
    axes = order[: len(inner.batch)]
    # Its own starts are read afresh, so that one along the batch's axis follows the new batch.
    varying = [axis for axis, start in enumerate(inner.starts) if varies(start)]
    indices = inner.index_vectors(varying) if varying else x
    places = windows.within(indices, [*axes, None]) if varying else windows
    if not varying or places.batch != windows.batch:
        return None

    def build(part: Instruction) -> Instruction:
        batch = places.shape[:-1]
        starts = list(inner.starts)
        for number, axis in enumerate(varying):
            starts[axis] = ops.reshape(ops.slice_in_dimension(part, len(batch), number, number + 1), batch)
        elements = Windows(inner.dimensions, tuple(starts), inner.sizes, batch).read(x.operands[0])
        elements = ops.reshape(elements, [*windows.batch, *(windows.sizes[axis] for axis in order)])
        count = len(windows.batch)
        return ops.transpose(
            elements, [*range(count), *(count + order.index(axis) for axis in range(x.rank))]
        )

    return _Recipe([(indices, places)], build)


def _argsort(x: Instruction, windows: Windows) -> _Recipe | None:
    """The first or last few of a sorted row are selected, as for `top_k`."""
    start, size, length = windows.starts[-1], windows.sizes[-1], x.operands[0].dimensions[-1]
    is_at_end = isinstance(start, int) and 2 * start > length
    if not isinstance(start, int) or (is_at_end and x.computations):
        return None
    reads = [(key, windows.within(key, [*range(x.rank - 1), None])) for key in x.operands]
    last = len(windows.shape) - 1

    def build(*keys: Instruction) -> Instruction:
        if not is_at_end:
            return ops.slice_in_dimension(
                ops.argsort(keys, start + size, *x.computations), last, start, start + size
            )
        # A stable order from the end is that of the inverted keys of the reversed row.
        order = ops.argsort(
            [ops.elementwise("not", ops.reverse(key, [last])) for key in keys], length - start
        )
        positions = ops.elementwise("subtract", length - 1, ops.reverse(order, [last]))
        return ops.slice_in_dimension(positions, last, 0, size)

    return _Recipe(reads, build)


_RULES: dict[str, Callable[[Instruction, Windows], _Recipe | None]] = {
    **dict.fromkeys(opcodes.ELEMENTWISE, _elementwise),
    "argsort": _argsort,
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "dynamic_slice": _slice,
    "gather": _gather,
    "get_tuple_element": _reduction,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
}


# The ops that read


def _strided_axes(read: Instruction) -> list[int]:
    return [
        axis for axis, step in enumerate(read.attributes.strides) if step > 1 and read.dimensions[axis] > 1
    ]


def windows_read_by(read: Instruction) -> Windows:
    """The elements of a slice along an axis with a stride count as a batch of windows."""
    attributes = read.attributes
    if read.opcode == "gather":
        return indexed_windows(read, attributes.gather_indexing, attributes.slice_sizes)
    if read.opcode == "dynamic_slice":
        return dynamic_window(read, read.dimensions)
    strided = _strided_axes(read)
    batch = tuple(read.dimensions[axis] for axis in strided)
    starts: list[Start] = list(attributes.start_indices)
    for number, axis in enumerate(strided):
        steps = ops.elementwise("multiply", ops.iota(Shape(S32, batch), number), attributes.strides[axis])
        starts[axis] = ops.elementwise("add", steps, attributes.start_indices[axis])
    sizes = tuple(1 if axis in strided else size for axis, size in enumerate(read.dimensions))
    return Windows(read.operands[0].dimensions, tuple(starts), sizes, batch)


def _arranged(read: Instruction, elements: Instruction) -> Instruction:
    """The result of a read, from the elements of its windows."""
    if read.opcode == "gather":
        window = list(read.attributes.offset_dims)
    else:
        strided = _strided_axes(read) if read.opcode == "slice" else []
        window = [axis for axis in range(read.rank) if axis not in strided]
    order = batch_first(read.rank, window)
    elements = ops.reshape(elements, [read.dimensions[axis] for axis in order])
    return ops.transpose(elements, [order.index(axis) for axis in range(read.rank)])


class _Narrower:
    """Passes the windows that are needed from the results backwards, as far as they spare work."""

    def __init__(self, computation: Computation, costs: PassCosts) -> None:
        self.costs = costs
        self.works = _works(computation)
        self.users = computation.users()
        self.whole = {*computation.results, *computation.effects}
        """The values of which every element is needed."""
        self.needed: dict[Instruction, dict[Windows, None]] = {}
        self.recipes: dict[Read, _Recipe] = {}
        self.reads: dict[Instruction, Read] = {}
        self.known = dict.fromkeys(computation.instructions)
        self.pending = list(computation.instructions)
        while self.pending:
            self._visit(self.pending.pop())

    def _need(self, array: Instruction, windows: Windows) -> None:
        self.needed.setdefault(array, {})[windows] = None

    def _visit(self, x: Instruction) -> None:
        if x not in self.whole and (x not in self.needed or self._narrow(x, list(self.needed[x]))):
            return
        if traits.reads_part(x, self.costs.sparse_divisor) and self._may_spare(x.operands[0]):
            windows = windows_read_by(x)
            if windows.within(x.operands[0], range(len(windows.sizes))) == windows:
                self.reads[x] = x.operands[0], windows
                self._need(*self.reads[x])
                self.whole.update(x.operands[1:])
                return
        self.whole.update(x.operands)

    def _may_spare(self, x: Instruction) -> bool:
        is_large = self.works.get(x, x.shape.element_count) >= self.costs.least_spared_elements
        return is_large and x.shape.element_count < 2**31 and x not in self.whole

    def _work(self, x: Instruction, windows: Windows) -> int:
        """What computing some windows takes, in elements of the whole array."""
        if x.opcode == "dot_general" and all(inner.batch for _, inner in _factor_reads(x, windows)):
            return windows.element_count * self.costs.gathered_product_work
        cut = max((axis for axis in range(x.rank) if windows.highest(axis)), default=0)
        is_scattered = windows.batch and math.prod(windows.sizes[cut:]) < self.costs.shortest_gathered_row
        return windows.element_count * (self.costs.gathered_element_work if is_scattered else 1)

    def _most_windows(self, x: Instruction) -> int:
        """For how many different reads an op may be computed."""
        costs = self.costs
        if x.opcode in ("broadcast_in_dim", "reshape", "transpose"):
            return costs.most_read_windows
        if x.opcode == "argsort":
            return 1
        if x.opcode != "dot_general":
            return max(1, min(costs.most_read_windows, x.shape.element_count // costs.least_spared_elements))
        # A product reads its other operand again for each. And weights that several products decode as
        # they read them would have to be stored for a part.
        shared = (n for n, y in enumerate(x.operands) if is_inlinable(y) and len(self.users[y]) > 1)
        return 0 if any(decodes_as_it_reads(x, number, costs) for number in shared) else 1

    def _narrow(self, x: Instruction, needed: Sequence[Windows]) -> bool:
        costs = self.costs
        count = x.shape.element_count
        if not self._may_spare(x) or len(needed) > self._most_windows(x):
            return False
        if sum(self._work(x, windows) for windows in needed) * costs.sparse_divisor > count:
            return False
        recipes = self._recipes(x, needed)
        if recipes is None:
            return False
        self.recipes |= {(x, windows): recipe for windows, recipe in zip(needed, recipes, strict=True)}
        for recipe in recipes:
            for array, windows in recipe.reads:
                self._need(array, windows)
                self.pending += post_order([array], self.known)
                append_new(self.known, [array], x.location)
        maker = producer(x)
        self.whole.update(maker.operands[_USED_WHOLE.get(maker.opcode, slice(0))])
        return True

    def _recipes(self, x: Instruction, needed: Sequence[Windows]) -> list[_Recipe] | None:
        update = patch_of(x)
        if update and update[1].windows.rivals <= self.costs.most_spelled_updates:
            spelled = update[1].spelled_out(update[0])
            return [_Recipe([(spelled, windows)]) for windows in needed]
        if x.opcode not in _RULES or any(operand.element_type.is_complex for operand in _arrays(x)):
            return None
        recipes = [_RULES[x.opcode](x, windows) for windows in needed]
        return None if None in recipes else [recipe for recipe in recipes if recipe]

    def replacements(self) -> dict[Instruction, Instruction]:
        built: dict[Read, Instruction] = {}
        for (x, windows), recipe in reversed(self.recipes.items()):
            parts = (built.get(read) or read[1].read(read[0]) for read in recipe.reads)
            built[x, windows] = recipe.build(*parts)
            append_new(self.known, [built[x, windows]], x.location)
        return {x: _arranged(x, built[read]) for x, read in self.reads.items() if read in built}


_USED_WHOLE = {
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice", "reduce", "scatter"), slice(1, None)),
    "gather": slice(1),
}
"""The operands that an op's recipes use without narrowing them."""


def _arrays(x: Instruction) -> list[Instruction]:
    return [y for y in (x, *x.operands) if not y.shape.is_tuple]


def _works(computation: Computation) -> dict[Instruction, int]:
    """For each value that follows a sort, product or reduction, about how many elements that has to read."""
    works: dict[Instruction, int] = {}
    for x in computation.instructions:
        if x.opcode in ("argsort", "dot_general", "reduce"):
            works[x] = sum(y.shape.element_count for y in _arrays(x))
        elif x.opcode in _RULES and (behind := [works[y] for y in x.operands if y in works]):
            works[x] = max(x.shape.element_count, *behind)
    return works


def narrow_reads(computation: Computation, costs: PassCosts) -> Computation:
    if not any(traits.reads_part(x, costs.sparse_divisor) for x in computation.instructions):
        return computation
    return replace_values(computation, _Narrower(computation, costs).replacements())
