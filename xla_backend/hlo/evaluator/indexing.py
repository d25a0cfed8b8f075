"""Gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xla_backend.hlo.attributes import Indexing, split_scatter
from xla_backend.hlo.evaluator.interpreter import Array, Arrays, rule, vectorize
from xla_backend.hlo.evaluator.movement import positions
from xla_backend.hlo.evaluator.numbers import native
from xla_backend.hlo.ir import Computation, Instruction

_FAR_OUTSIDE = 2**62


def _window_starts(indices: Array, rank: int, vector_dim: int, indexing: Indexing) -> Array:
    """Where each window starts: the batch dimensions of `indices`, then one over the operand's."""
    indices = native(indices)
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, _FAR_OUTSIDE)
    vectors = indices[..., None] if vector_dim == indices.ndim else np.moveaxis(indices, vector_dim, -1)
    batch = vectors.shape[:-1]
    starts = np.zeros((*batch, rank), np.int64)
    starts[..., list(indexing.index_map)] = vectors
    for operand_axis, axis in zip(indexing.operand_batching, indexing.indices_batching, strict=True):
        starts[..., operand_axis] = positions(batch, axis - (axis > vector_dim))
    return starts


def _flat_places(dimensions: Sequence[int], starts: Array, sizes: Sequence[int]) -> Array:
    """The row-major place of each window's each element: the batch dimensions, then the window's."""
    origins, offsets = np.zeros(starts.shape[:-1], np.int64), np.zeros(sizes, np.int64)
    for axis, size in enumerate(dimensions):
        origins = origins * size + starts[..., axis]
        offsets = offsets * size + positions(sizes, axis)
    return np.asarray(np.add.outer(origins, offsets))


@rule("gather")
def gather(instruction: Instruction, operand: Array, start_indices: Array) -> Array:
    attributes = instruction.attributes
    if not instruction.shape.element_count or not operand.size:
        return np.zeros(instruction.dimensions, operand.dtype)
    indexing = attributes.gather_indexing
    starts = _window_starts(start_indices, operand.ndim, attributes.index_vector_dim, indexing)
    sizes = [max(size, 1) for size in attributes.slice_sizes]
    starts = np.clip(starts, 0, np.array(operand.shape, np.int64) - np.array(sizes, np.int64))
    batch = starts.shape[:-1]
    windows = np.asarray(operand.ravel()[_flat_places(operand.shape, starts, sizes)])
    windows = windows.reshape([*batch, *(instruction.dimensions[axis] for axis in indexing.window)])
    return np.moveaxis(windows, range(len(batch), windows.ndim), indexing.window)


def combine_at(inputs: Arrays, places: Array, updates: Arrays, body: Computation) -> list[Array]:
    """The inputs with each flat update combined, in order, into the element at its row-major place."""
    results = [x.flatten() for x in inputs]
    combine = vectorize(body)
    # Round k applies the k-th update of every place at once.
    order = np.argsort(places, kind="stable")
    rounds = np.arange(order.size) - np.searchsorted(places[order], places[order])
    for chosen in np.split(order[np.argsort(rounds, kind="stable")], np.cumsum(np.bincount(rounds))[:-1]):
        targets = places[chosen]
        values = combine(*(x[targets] for x in results), *(x[chosen] for x in updates))
        for result, value in zip(results, values, strict=True):
            result[targets] = value
    return [result.reshape(inputs[0].shape) for result in results]


@rule("scatter")
def scatter(instruction: Instruction, *operands: Array) -> Arrays:
    inputs, scatter_indices, updates = split_scatter(operands)
    dimensions = inputs[0].shape
    if not inputs[0].size or not updates[0].size:
        return inputs
    attributes = instruction.attributes
    indexing = attributes.scatter_indexing
    starts = _window_starts(scatter_indices, len(dimensions), attributes.index_vector_dim, indexing)
    inserted = indexing.dropped + indexing.operand_batching
    window = (updates[0].shape[axis] for axis in indexing.window)
    sizes = [1 if axis in inserted else next(window) for axis in range(len(dimensions))]
    is_inside = np.all((starts >= 0) & (starts <= np.subtract(dimensions, sizes)), axis=-1)
    last = range(is_inside.ndim, updates[0].ndim)
    kept = [np.moveaxis(update, indexing.window, last)[is_inside].ravel() for update in updates]
    places = _flat_places(dimensions, starts[is_inside], sizes).ravel()
    return combine_at(inputs, places, kept, instruction.computations[0])
