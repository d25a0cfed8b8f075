"""Dots, convolutions, linear algebra and FFTs. Floats are computed in f64 and rounded once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from transfer.element_type import ElementType
from xla_backend.hlo.attributes import DotSide, dot_sides
from xla_backend.hlo.evaluator.interpreter import Array, rule
from xla_backend.hlo.evaluator.movement import padded
from xla_backend.hlo.evaluator.numbers import convert, double, native
from xla_backend.hlo.evaluator.reductions import windows_of
from xla_backend.hlo.ir import Instruction


def _factor(operand: Array, result_type: ElementType) -> Array:
    """An operand in the type in which its products are summed."""
    if result_type.is_float or result_type.is_complex:
        return double(operand)
    return native(convert(operand, result_type)).astype(np.uint64)


@rule("dot_general")
def dot_general(instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    def as_matrices(operand: Array, side: DotSide) -> Array:
        groups = side.batching, side.free, side.contracting
        sizes = [math.prod(operand.shape[axis] for axis in group) for group in groups]
        return _factor(operand, instruction.element_type).transpose(sum(groups, ())).reshape(sizes)

    left, right = map(as_matrices, (lhs, rhs), dot_sides(instruction))
    product = left @ right.swapaxes(1, 2)
    return convert(product, instruction.element_type).reshape(instruction.dimensions)


@rule("ragged_dot")
def ragged_dot(instruction: Instruction, lhs: Array, rhs: Array, ends: Array) -> Array:
    left, right = (_factor(operand, instruction.element_type) for operand in (lhs, rhs))
    result = np.zeros(instruction.dimensions, np.result_type(left, right))
    for batch in np.ndindex(*ends.shape[:-1]):
        bounds = [0, *(max(end, 0) for end in native(ends[batch]).tolist())]
        for group, own in enumerate(map(slice, bounds, bounds[1:])):
            if instruction.attributes.ragged == "rows":
                result[batch][own] += left[batch][own] @ right[batch][group]
            else:
                result[group][batch] = left[batch][:, own] @ right[batch][own]
    return convert(result, instruction.element_type)


@rule("convolution")
def convolution(instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    attributes = instruction.attributes
    element_type = instruction.element_type
    if not instruction.shape.element_count or not rhs.size:
        return np.zeros(instruction.dimensions, element_type.dtype)
    x, w, y = attributes.convolution_orders
    inputs = _factor(lhs, element_type).transpose(x[0], *x[2:], x[1])
    kernel = _factor(rhs, element_type).transpose(*w[1:], w[0])
    output_order = y[0], *y[2:], y[1]
    batch, *counts, features = (instruction.dimensions[axis] for axis in output_order)
    windows = windows_of(
        padded(inputs, np.array(0), [(0, 0), *attributes.padding, (0, 0)], [1, *attributes.lhs_dilation, 1]),
        [inputs.shape[0], *counts, inputs.shape[-1]],
        [1, *kernel.shape[1:-1], 1],
        [1, *attributes.window_strides, 1],
        [1, *attributes.rhs_dilation, 1],
    )
    # At most one of the two group counts exceeds one. Group g makes the g-th share of the output features.
    batch_groups, feature_groups = attributes.batch_group_count, attributes.feature_group_count
    groups = batch_groups * feature_groups
    depth = kernel.shape[0]
    rows = batch * math.prod(counts)
    result = np.zeros((groups, rows, features // groups), np.result_type(inputs, kernel))
    for offset in np.ndindex(*kernel.shape[1:-1]):
        place: tuple[Any, ...] = (..., 0, *offset, 0)
        patch = windows[place].reshape(batch_groups, rows, feature_groups, depth)
        weights = kernel[:, *offset].reshape(depth, groups, -1).swapaxes(0, 1)
        result += patch.swapaxes(1, 2).reshape(groups, rows, depth) @ weights
    result = result.swapaxes(0, 1).reshape(batch, *counts, features)
    return convert(result, element_type).transpose(np.argsort(output_order))


def _adjoint(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2).conj()


@rule("cholesky")
def cholesky(instruction: Instruction, a: Array) -> Array:
    is_lower = instruction.attributes.lower
    matrices = double(a) if is_lower else _adjoint(double(a))
    factor = np.zeros_like(matrices)
    is_definite = np.ones(a.shape[:-2], np.bool_)
    for j in range(a.shape[-1]):
        column = matrices[..., j:, j] - (factor[..., j:, :j] * factor[..., j : j + 1, :j].conj()).sum(-1)
        is_definite &= column[..., 0].real > 0
        root = np.sqrt(column[..., :1].real)
        factor[..., j:, j] = np.concatenate([root, column[..., 1:] / root], -1)
    failure = complex(np.nan, np.nan) if a.dtype.kind == "c" else np.nan
    factor = np.tril(np.where(is_definite[..., None, None], factor, failure))
    return convert(factor if is_lower else _adjoint(factor), instruction.element_type)


@rule("triangular_solve")
def triangular_solve(instruction: Instruction, a: Array, b: Array) -> Array:
    attributes = instruction.attributes
    a = double(a)
    is_lower = attributes.lower
    if attributes.transpose_a == "ADJOINT":
        a = a.conj()
    # x @ a = b is a.T @ x.T = b.T.
    if (attributes.transpose_a == "NO_TRANSPOSE") != attributes.left_side:
        a, is_lower = a.swapaxes(-1, -2), not is_lower
    result = double(b).copy()
    x = result if attributes.left_side else result.swapaxes(-1, -2)
    size = a.shape[-1]
    for i in range(size) if is_lower else reversed(range(size)):
        solved = slice(0, i) if is_lower else slice(i + 1, size)
        x[..., i, :] -= (a[..., i, solved, None] * x[..., solved, :]).sum(-2)
        if not attributes.unit_diagonal:
            x[..., i, :] /= a[..., i, i, None]
    return convert(result, instruction.element_type)


@rule("dft")
def dft(instruction: Instruction, real: np.ndarray, imag: np.ndarray) -> list[np.ndarray]:
    signal = real + 1j * imag.astype(np.float64)
    count = instruction.result_dimensions[1]
    is_inverse = instruction.attributes.is_inverse
    spectrum = np.fft.ifft(signal, axis=2, norm="forward") if is_inverse else np.fft.fft(signal, axis=2)
    spectrum = spectrum[:, :, :count].swapaxes(1, 2)
    return [spectrum.real.astype(real.dtype), spectrum.imag.astype(real.dtype)]


@rule("fft")
def fft(instruction: Instruction, operand: Array) -> Array:
    if not operand.size or not instruction.shape.element_count:
        return np.zeros(instruction.dimensions, instruction.element_type.dtype)
    lengths = instruction.attributes.fft_length
    transform = getattr(np.fft, f"{instruction.attributes.fft_type.lower()}n")
    return convert(transform(double(operand), lengths, range(-len(lengths), 0)), instruction.element_type)
