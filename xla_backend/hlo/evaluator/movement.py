"""Leaves, and ops that move elements to places that their attributes or scalar operands give."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xla_backend.hlo.evaluator.interpreter import RULES, Array, rule
from xla_backend.hlo.evaluator.numbers import convert, native
from xla_backend.hlo.ir import Instruction


def positions(dimensions: Sequence[int], axis: int) -> Array:
    """Each element's index along `axis`, as an array that broadcasts to `dimensions`."""
    return np.arange(dimensions[axis]).reshape([-1 if x == axis else 1 for x in range(len(dimensions))])


def padded(operand: Array, value: Array, padding: Sequence[tuple[int, int]], steps: Sequence[int]) -> Array:
    """The operand's elements, `steps` apart, among copies of `value`. Negative padding removes places."""
    dimensions, sources, targets = [], [], []
    for size, (low, high), step in zip(operand.shape, padding, steps, strict=True):
        dimensions.append(max(low + (size and (size - 1) * step + 1) + high, 0))
        first = max(-(low // step), 0)
        stop = max(min(-((low - dimensions[-1]) // step), size), first)
        sources.append(slice(first, stop))
        targets.append(slice(low + first * step, low + stop * step, step))
    result = np.full(dimensions, value, operand.dtype)
    result[tuple(targets)] = operand[tuple(sources)]
    return result


RULES["constant"] = lambda op: op.attributes.value
RULES["concatenate"] = lambda op, *inputs: np.concatenate(inputs, op.attributes.dimension)
RULES["reshape"] = lambda op, operand: operand.reshape(op.dimensions)
RULES["reverse"] = lambda op, operand: np.flip(operand, op.attributes.dimensions)
RULES["slice"] = lambda op, operand: operand[tuple(map(slice, *op.attributes.slice_bounds))]
RULES["transpose"] = lambda op, operand: operand.transpose(op.attributes.permutation)


@rule("allocate")
def allocate(instruction: Instruction) -> list[Array]:
    """Ones, which show more readily than zeros would if they are read."""
    return [np.ones(shape.dimensions, shape.element_type.dtype) for shape in instruction.shape.tuple_shapes]


@rule("iota")
def iota(instruction: Instruction) -> Array:
    counts = positions(instruction.dimensions, instruction.attributes.iota_dimension)
    return np.broadcast_to(convert(counts, instruction.element_type), instruction.dimensions)


@rule("reinterpret")
def reinterpret(instruction: Instruction, operand: Array) -> Array:
    return operand.ravel().view(np.uint8).view(instruction.element_type.dtype).reshape(instruction.dimensions)


@rule("broadcast_in_dim")
def broadcast_in_dim(instruction: Instruction, operand: Array) -> Array:
    mapping = instruction.attributes.broadcast_dimensions
    sizes = dict(zip(mapping, operand.shape, strict=True))
    ordered = operand.transpose([mapping.index(axis) for axis in sorted(mapping)])
    expanded = ordered.reshape([sizes.get(axis, 1) for axis in range(instruction.rank)])
    return np.broadcast_to(expanded, instruction.dimensions)


@rule("pad")
def pad(instruction: Instruction, operand: Array, padding_value: Array) -> Array:
    low, high, interior = instruction.attributes.pad_amounts
    return padded(operand, padding_value, list(zip(low, high, strict=True)), [gap + 1 for gap in interior])


def _clamped_window(
    operand: Array, start_indices: Sequence[Array], sizes: Sequence[int]
) -> tuple[slice, ...]:
    window = []
    for limit, start_index, size in zip(operand.shape, start_indices, sizes, strict=True):
        start = min(max(int(native(start_index)), 0), limit - size)
        window.append(slice(start, start + size))
    return tuple(window)


@rule("dynamic_slice")
def dynamic_slice(instruction: Instruction, operand: Array, *start_indices: Array) -> Array:
    return operand[_clamped_window(operand, start_indices, instruction.dimensions)]


@rule("dynamic_update_slice")
def dynamic_update_slice(instruction: Instruction, operand: Array, update: Array, *starts: Array) -> Array:
    result = operand.copy()
    result[_clamped_window(operand, starts, update.shape)] = update
    return result


@rule("unpack_panels")
def unpack_panels(instruction: Instruction, packed: Array) -> Array:
    batch, panels, cells, width, group = packed.shape
    _, terms, columns = instruction.dimensions
    return packed.transpose(0, 2, 4, 1, 3).reshape(batch, cells * group, panels * width)[:, :terms, :columns]
