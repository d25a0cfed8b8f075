"""Describes arrays to cuDNN by offsets and strides, so that their transposes and slices need no copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from codegen.tensor.index import row_major_strides
from stream_executor import dnn
from stream_executor.cuda.dnn.attention_graph import has_aligned_rows
from stream_executor.cuda.dnn.nodes import TENSOR_ALIGNMENT
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.pairwise.digits import Unsuited

_VIEWS = ("reshape", "slice", "transpose")

Groups = Sequence[Sequence[int]]
"""The axes of an array that make each of cuDNN's dimensions."""


class StridedArray(NamedTuple):
    """A tensor that starts `byte_offset` into a row-major array."""

    array: Instruction
    byte_offset: int
    descriptor: dnn.TensorDescriptor

    @property
    def is_copy(self) -> bool:
        return self.array.opcode in _VIEWS


class _Placement(NamedTuple):
    """Elements of a row-major `array`, counted from `offset` by a stride for each of the `sizes`."""

    array: Instruction
    offset: int
    sizes: Sequence[int]
    strides: Sequence[int]

    def strided(self, groups: Groups) -> StridedArray | None:
        """None unless each group has one stride, and cuDNN takes the strides and the offset."""
        runs = [[axis for axis in group if self.sizes[axis] > 1] for group in groups]
        for outer, inner in itertools.chain(*map(itertools.pairwise, runs)):
            if self.strides[outer] != self.strides[inner] * self.sizes[inner]:
                return None
        dimensions = [math.prod(self.sizes[axis] for axis in run) for run in runs]
        dense = row_major_strides(dimensions)
        strides = [self.strides[run[-1]] if run else x for run, x in zip(runs, dense, strict=True)]
        tensor = dnn.TensorDescriptor(
            dtype=self.array.element_type.dtype, dimensions=dimensions, strides=strides
        )
        byte_offset = self.offset * tensor.dtype.itemsize
        is_taken = has_aligned_rows(tensor) and byte_offset % TENSOR_ALIGNMENT == 0
        return StridedArray(self.array, byte_offset, tensor) if is_taken else None


def _in_operand(placement: _Placement) -> _Placement | None:
    """The same elements in the operand of a view, unless an axis runs across its dimensions."""
    view = placement.array
    (operand,) = view.operands
    if view.opcode == "reshape":
        return placement._replace(array=operand)
    moves = [stride * (size > 1) for size, stride in zip(placement.sizes, placement.strides, strict=True)]
    start, *steps = np.transpose(np.unravel_index([placement.offset, *moves], view.dimensions))
    if (start + (np.array(placement.sizes) - 1) @ steps >= view.dimensions).any():
        return None
    weights, base = np.array(row_major_strides(operand.dimensions)), 0
    if view.opcode == "transpose":
        weights = weights[list(view.attributes.permutation)]
    else:
        base, weights = weights @ view.attributes.start_indices, weights * view.attributes.strides
    return _Placement(operand, int(base + start @ weights), placement.sizes, (steps @ weights).tolist())


def _placements(array: Instruction) -> Iterator[_Placement]:
    """Those of an array's elements in itself, and then in each earlier array that has them at strides."""
    placement: _Placement | None = _Placement(array, 0, array.dimensions, row_major_strides(array.dimensions))
    while placement:
        yield placement
        placement = _in_operand(placement) if placement.array.opcode in _VIEWS else None


def as_transposed(array: Instruction, order: Sequence[int], groups: Groups) -> StridedArray | None:
    """A transpose of the array as it lies in memory, if cuDNN can take that."""
    copy = ops.transpose(array, order)
    strides = row_major_strides(copy.dimensions)
    return _Placement(
        copy, 0, array.dimensions, [strides[order.index(x)] for x in range(array.rank)]
    ).strided(groups)


def as_strided(array: Instruction, groups: Groups) -> StridedArray:
    """The array where it lies furthest back, or else a copy in cuDNN's own order."""
    views = (x.strided(groups) for x in reversed(list(_placements(array))))
    found = next(filter(None, views), None) or as_transposed(array, list(itertools.chain(*groups)), groups)
    if found is None:
        raise Unsuited
    return found


def behind_views(array: Instruction) -> Instruction:
    while array.opcode in _VIEWS:
        (array,) = array.operands
    return array
