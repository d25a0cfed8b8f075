"""Reductions, windows, prefix reductions and sorts."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xla_backend.hlo.attributes import split_reduction
from xla_backend.hlo.evaluator.grouping import Grouping, grouping_of
from xla_backend.hlo.evaluator.indexing import combine_at
from xla_backend.hlo.evaluator.interpreter import Array, Arrays, rule, vectorize
from xla_backend.hlo.evaluator.movement import padded
from xla_backend.hlo.evaluator.numbers import convert, double, total_order_key
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.widening import accumulating_in_f32

Combine = Callable[..., Arrays]

_LONGEST_SEQUENTIAL_FOLD = 32
"""Folds this short go from left to right, as the specification's examples do. Any order is legal."""


def _accumulation(body: Computation, operands: Arrays) -> tuple[Combine, Arrays]:
    """The body as a function, and its operands. Plain sums and products of floats accumulate in f64, and
    other bodies in at least f32."""
    root = body.results[0]
    is_plain = len(body.results) == 1 and set(root.operands) == set(body.parameters)
    is_inexact = root.element_type.is_float or root.element_type.is_complex
    if is_plain and is_inexact and root.opcode in ("add", "multiply"):
        function = np.add if root.opcode == "add" else np.multiply
        return lambda lhs, rhs: [np.asarray(function(lhs, rhs))], [double(x) for x in operands]
    wide = accumulating_in_f32(body)
    types = itertools.cycle(result.element_type for result in wide.results)
    return vectorize(wide), operands if wide is body else list(map(convert, operands, types))


def _rounded(instruction: Instruction, values: Arrays) -> Arrays:
    shapes = instruction.shape.tuple_shapes
    return [convert(value, shape.element_type) for value, shape in zip(values, shapes, strict=True)]


def _grouping(body: Computation, length: int) -> Grouping:
    return grouping_of(body) if length > _LONGEST_SEQUENTIAL_FOLD else Grouping.NONE


def _fold(combine: Combine, init_values: Arrays, inputs: Arrays, grouping: Grouping) -> Arrays:
    """Reduce the last dimension. Each combination has the earlier elements on its left."""
    if grouping is Grouping.FROM_INITIAL:
        inputs = combine(*(np.broadcast_to(value, inputs[0].shape) for value in init_values), *inputs)
    while (length := inputs[0].shape[-1]) > _LONGEST_SEQUENTIAL_FOLD and grouping is not Grouping.NONE:
        even = length - length % 2
        pairs = combine(*(x[..., 0:even:2] for x in inputs), *(x[..., 1:even:2] for x in inputs))
        inputs = [np.concatenate([pair, x[..., even:]], -1) for pair, x in zip(pairs, inputs, strict=True)]
    results: Arrays = [np.broadcast_to(value, inputs[0].shape[:-1]) for value in init_values]
    for index in range(length):
        results = combine(*results, *(x[..., index] for x in inputs))
    return results


@rule("reduce")
def reduce(instruction: Instruction, *operands: Array) -> Arrays:
    combine, values = _accumulation(instruction.computations[0], operands)
    inputs, init_values = split_reduction(values)
    dimensions = instruction.attributes.dimensions
    kept = instruction.result_dimensions
    length = math.prod(inputs[0].shape[axis] for axis in dimensions)
    rows = [np.moveaxis(x, dimensions, range(len(kept), x.ndim)).reshape(*kept, length) for x in inputs]
    grouping = _grouping(instruction.computations[0], length)
    return _rounded(instruction, _fold(combine, init_values, rows, grouping))


def windows_of(
    array: Array,
    counts: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Array:
    """A view whose leading dimensions pick a window, and whose others pick an element in it."""
    steps = [*map(operator.mul, array.strides, strides), *map(operator.mul, array.strides, dilations)]
    return np.ndarray((*counts, *sizes), array.dtype, array, 0, steps)


@rule("reduce_window")
def reduce_window(instruction: Instruction, *operands: Array) -> Arrays:
    attributes = instruction.attributes
    counts, sizes = instruction.result_dimensions, attributes.window_dimensions
    if not math.prod(counts):
        return [np.zeros(counts, shape.element_type.dtype) for shape in instruction.result_shapes]
    combine, values = _accumulation(instruction.computations[0], operands)
    inputs, init_values = split_reduction(values)
    steps = attributes.window_strides, attributes.window_dilations
    windows = [
        windows_of(padded(x, fill, attributes.padding, attributes.base_dilations), counts, sizes, *steps)
        for x, fill in zip(inputs, init_values, strict=True)
    ]
    grouping = _grouping(instruction.computations[0], math.prod(sizes))
    if math.prod(sizes) > math.prod(counts):
        rows = [x.reshape(*counts, -1) for x in windows]
        return _rounded(instruction, _fold(combine, init_values, rows, grouping))
    initial = [np.broadcast_to(value, counts) for value in init_values]

    def fold(total: Arrays, taps: Sequence[Arrays]) -> Arrays:
        """As `_fold`, for overlapping views, which would take too much memory as one array."""
        if len(taps) <= _LONGEST_SEQUENTIAL_FOLD or grouping is Grouping.NONE:
            for tap in taps:
                total = combine(*total, *tap)
            return total
        half = len(taps) // 2
        middle = taps[half] if grouping is Grouping.FREE else combine(*initial, *taps[half])
        return combine(*fold(total, taps[:half]), *fold(middle, taps[half + 1 :]))

    taps = [[x[..., *offset] for x in windows] for offset in np.ndindex(*sizes)]
    return _rounded(instruction, fold(initial, taps))


@rule("cumulative")
def cumulative(instruction: Instruction, *operands: Array) -> Arrays:
    combine, inputs = _accumulation(instruction.computations[0], operands)
    dimension = instruction.attributes.dimension
    step = -1 if instruction.attributes.reverse else 1
    rows = [np.moveaxis(x, dimension, 0)[::step] for x in inputs]
    distance = 1
    while distance < len(rows[0]):  # Each element covers `distance` inputs, and then twice as many.
        tails = combine(*(x[:-distance] for x in rows), *(x[distance:] for x in rows))
        rows = [np.concatenate([x[:distance], tail]) for x, tail in zip(rows, tails, strict=True)]
        distance *= 2
    return _rounded(instruction, [np.moveaxis(x[::step], 0, dimension) for x in rows])


@rule("select_and_scatter")
def select_and_scatter(instruction: Instruction, operand: Array, source: Array, init_value: Array) -> Array:
    attributes = instruction.attributes
    select, scatter = instruction.computations
    initial = np.broadcast_to(init_value, operand.shape)
    if not operand.size or not source.size:
        return initial
    ones = (1,) * operand.ndim
    sizes = attributes.window_dimensions
    places = padded(np.arange(operand.size).reshape(operand.shape), np.array(-1), attributes.padding, ones)
    windows = windows_of(places, source.shape, sizes, attributes.window_strides, ones)
    keeps = vectorize(select)
    elements = operand.ravel()
    selected = np.full(source.size, -1)
    for offset in np.ndindex(*sizes):
        candidate = windows[..., *offset].ravel()
        is_kept = (selected >= 0) & keeps(elements[selected], elements[candidate])[0]
        selected = np.where(is_kept | (candidate < 0), selected, candidate)
    return combine_at([initial], selected[selected >= 0], [source.ravel()[selected >= 0]], scatter)[0]


def _bitonic_network(length: int) -> Iterator[tuple[Array, Array]]:
    """Rounds of disjoint (lower, upper) places; putting each pair in order sorts the whole."""
    places = np.arange(length)
    for level in range(max(length - 1, 0).bit_length()):
        for mask in [2 ** (level + 1) - 1, *(2**x for x in reversed(range(level)))]:
            lower = places[(places < places ^ mask) & (places ^ mask < length)]
            yield lower, lower ^ mask


@rule("sort")
def sort(instruction: Instruction, *inputs: Array) -> Arrays:
    return _sorted(inputs, instruction.attributes.dimension, instruction.computations[0])[:-1]


@rule("argsort")
def argsort(instruction: Instruction, *keys: Array) -> Array:
    has_comparator = bool(instruction.computations)
    order = _sorted(keys, -1, instruction.computations[0])[-1] if has_comparator else np.lexsort(keys[::-1])
    return order[..., : instruction.dimensions[-1]].astype(np.int32)


def _sorted(inputs: Arrays, dimension: int, body: Computation) -> list[Array]:
    """The sorted inputs, and after them where each element came from."""
    comparator = vectorize(body)
    rows = [np.moveaxis(x, dimension, 0).copy() for x in inputs]
    origins = np.indices(rows[0].shape)[0]
    for lower, upper in _bitonic_network(len(origins)):
        pairs = [(x[lower], x[upper]) for x in rows]
        in_order = comparator(*(x for pair in pairs for x in pair))[0]
        out_of_order = comparator(*(x for pair in pairs for x in pair[::-1]))[0]
        swaps = np.where(in_order == out_of_order, origins[lower] > origins[upper], out_of_order)
        for x, (low, high) in zip([*rows, origins], [*pairs, (origins[lower], origins[upper])], strict=True):
            x[lower], x[upper] = np.where(swaps, high, low), np.where(swaps, low, high)
    return [np.moveaxis(x, 0, dimension) for x in [*rows, origins]]


@rule("top_k")
def top_k(instruction: Instruction, operand: Array) -> Arrays:
    order = np.argsort(~total_order_key(operand), axis=-1, kind="stable")
    indices = order[..., : instruction.attributes.k]
    return [np.take_along_axis(operand, indices, -1), indices.astype(np.int32)]
