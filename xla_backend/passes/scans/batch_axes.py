"""Finds the batches of a loop: sets of axes, one of each array at most, along which elements never meet.

Every op ties axes of its operands to axes of its results. An axis that some op leaves untied is mixed there,
and so is all that is tied to it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Sequence

from transfer.shape import Shape
from xla_backend.hlo.attributes import dot_sides, split_scatter
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.tiling.cuts import AXIS_MAPS, AxisMap, untouched

Array = tuple[Instruction, int]
"""One result of an instruction."""
Batch = dict[Array, int]
"""The axis of each array that has one in the batch."""


def array_of(value: Instruction) -> Array:
    return (value.operands[0], value.attributes.index) if value.opcode == "get_tuple_element" else (value, 0)


def shape_of(array: Array) -> Shape:
    return array[0].result_shapes[array[1]]


def _dot_axes(dot: Instruction) -> list[AxisMap]:
    left, right = dot_sides(dot)
    columns = enumerate(right.free, dot.rank - len(right.free))
    return [dict(enumerate(left.batching + left.free)), dict([*enumerate(right.batching), *columns])]


def _reshape_axes(reshape: Instruction) -> list[AxisMap]:
    """Axes with as many elements before them are cut into the same runs."""
    new, old = (
        {math.prod(x.dimensions[:axis]): axis for axis, size in enumerate(x.dimensions) if size > 1}
        for x in (reshape, *reshape.operands)
    )
    return [{axis: old[before] for before, axis in new.items() if before in old}]


def _window_axes(op: Instruction, window: Instruction) -> list[AxisMap]:
    return untouched(op, lambda axis: window.dimensions[axis] != op.operands[0].dimensions[axis])


def _indexed_axes(
    op: Instruction, whole: Instruction, indices: Instruction, windows: Instruction
) -> tuple[dict[int, int], dict[int, int]]:
    """For the axes of a gather's or a scatter's windows, those of the whole array and of the indices."""
    indexing = op.attributes.gather_indexing if op.opcode == "gather" else op.attributes.scatter_indexing
    positions = [axis for axis in range(windows.rank) if axis not in indexing.window]
    counted = [axis for axis in range(indices.rank) if axis != op.attributes.index_vector_dim]
    of_indices = dict(zip(positions, counted, strict=True))
    paired = dict(zip(indexing.indices_batching, indexing.operand_batching, strict=True))
    of_whole = {axis: paired[of_indices[axis]] for axis in positions if of_indices[axis] in paired}
    spanned = [x for x in range(whole.rank) if x not in (*indexing.dropped, *indexing.operand_batching)]
    for axis, place in zip(indexing.window, spanned, strict=True):
        if place not in indexing.index_map and windows.dimensions[axis] == whole.dimensions[place]:
            of_whole[axis] = place
    return of_whole, of_indices


def _scatter_axes(scatter: Instruction) -> list[AxisMap]:
    inputs, indices, updates = split_scatter(scatter.operands)
    of_whole, of_indices = _indexed_axes(scatter, inputs[0], indices, updates[0])
    return [
        *[{place: place for place in of_whole.values()}] * len(inputs),
        {place: of_indices[axis] for axis, place in of_whole.items() if axis in of_indices},
        *[{place: axis for axis, place in of_whole.items()}] * len(updates),
    ]


TIES: dict[str, Callable[[Instruction], Sequence[AxisMap]]] = {
    **AXIS_MAPS,
    "dot_general": _dot_axes,
    "dynamic_slice": lambda x: _window_axes(x, x),
    "dynamic_update_slice": lambda x: _window_axes(x, x.operands[1]),
    "gather": lambda x: _indexed_axes(x, x.operands[0], x.operands[1], x),
    "reshape": _reshape_axes,
    "scatter": _scatter_axes,
}

_Node = tuple[Array, int] | None
"""An axis of an array. None is tied to all that are mixed."""


class _Ties:
    """Disjoint sets of axes."""

    def __init__(self) -> None:
        self.parents: dict[_Node, _Node] = {None: None}

    def root(self, node: _Node) -> _Node:
        parents = self.parents
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = node = parents[parent]
        return node

    def tie(self, first: _Node, second: _Node) -> None:
        self.parents[self.root(first)] = self.root(second)

    def _tie_arrays(self, first: Array, second: Array) -> None:
        for axis in range(shape_of(first).rank):
            self.tie((first, axis), (second, axis))

    def _add_control_flow(self, op: Instruction) -> None:
        is_loop = op.opcode == "while"
        operands = op.operands if is_loop else op.operands[1:]
        for computation in op.computations:
            for parameter, operand in zip(computation.parameters, operands, strict=True):
                self._tie_arrays((parameter, 0), array_of(operand))
            for x in computation.instructions[len(operands) :]:
                self.add(x)
        for computation in op.computations[is_loop:]:
            for number, result in enumerate(computation.results):
                self._tie_arrays((op, number), array_of(result))
                if is_loop:
                    self._tie_arrays((op, number), (computation.parameters[number], 0))

    def add(self, op: Instruction) -> None:
        if op.opcode in ("case", "while"):
            return self._add_control_flow(op)
        if op.opcode == "get_tuple_element":
            return None
        maps = TIES[op.opcode](op) if op.opcode in TIES else [{}] * len(op.operands)
        for operand, axes in zip(op.operands, maps, strict=True):
            places = {axis: ((op, 0), place) for place, axis in axes.items()}
            for axis in range(operand.rank):
                self.tie((array_of(operand), axis), places.get(axis))
        for number, shape in enumerate(op.result_shapes):
            for axis in range(shape.rank):
                is_tied = op.opcode == "broadcast_in_dim" or any(axis in axes for axes in maps)
                self.tie(((op, number), axis), ((op, 0), axis) if is_tied else None)
        return None


def batches_of(loop: Instruction) -> Iterator[Batch]:
    """The batches that some of a loop's results are in. Its operands must be distinct parameters."""
    ties = _Ties()
    ties.add(loop)
    sets = collections.defaultdict(list)
    for node in filter(None, list(ties.parents)):
        sets[ties.root(node)].append(node)
    sets.pop(ties.root(None), None)
    for nodes in sets.values():
        batch = dict(nodes)
        if len(batch) == len(nodes) and any(op is loop for op, _ in batch):
            yield batch
