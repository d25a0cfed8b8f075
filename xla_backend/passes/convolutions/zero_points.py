"""Takes zero points out of integer convolutions, so that their operands stay narrow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from transfer.element_type import S8, S16, S32, U8, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.hlo.widening import before_widening
from xla_backend.passes.base import RewritePass

_CODES = (S8, U8, S16)
_FOLDED = opcodes.ELEMENTWISE | opcodes.MOVEMENT | {"constant"}


def _range_of(value: Instruction) -> range:
    """The numbers that an integer's elements may be."""
    if value.opcode == "constant":
        return range(int(value.attributes.value.min()), int(value.attributes.value.max()) + 1)
    own = _range_of_type(value.element_type)
    is_widened = value.opcode == "convert" and value.operands[0].element_type in _CODES
    return source if is_widened and _includes(own, source := _range_of(value.operands[0])) else own


def _range_of_type(type: ElementType) -> range:
    limits = np.iinfo(type.dtype)
    return range(limits.min, limits.max + 1)


def _includes(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


class _Shifted(NamedTuple):
    """An array that is narrow `codes` minus a scalar `zero`, in 32 bits."""

    codes: Instruction
    zero: Instruction

    def fits(self, type: ElementType) -> bool:
        """Whether the type holds every difference."""
        codes, zero = _range_of(self.codes), _range_of(self.zero)
        return _includes(_range_of_type(type), range(codes[0] - zero[-1], codes[-1] - zero[0] + 1))

    def zero_code(self) -> Instruction | None:
        """The code that stands for zero, if there is sure to be one."""
        type = self.codes.element_type
        return ops.convert(self.zero, type) if _includes(_range_of_type(type), _range_of(self.zero)) else None


def _difference(value: Instruction) -> _Shifted | None:
    """The parts of `widened - zero`, or of a sum with a constant."""
    orders = [value.operands, value.operands[::-1]] if value.opcode == "add" else [value.operands]
    for widened, offset in orders:
        if widened.opcode != "convert" or offset.opcode != "broadcast_in_dim" or offset.operands[0].rank:
            continue
        codes, zero = widened.operands[0], offset.operands[0]
        if codes.element_type not in _CODES or (value.opcode == "add" and zero.opcode != "constant"):
            continue
        if value.opcode == "add":
            zero = ops.constant(np.negative(zero.attributes.value.astype(np.int64)))
        shifted = _Shifted(codes, zero)
        if value.element_type.bits == 32 or shifted.fits(value.element_type):
            return shifted
    return None


def _shifted(value: Instruction) -> _Shifted | None:
    """The value as codes and a zero point, which may have been subtracted before it was moved or padded."""
    if value.element_type not in (S16, S32):
        return None
    if value.opcode in ("add", "subtract"):
        return _difference(value)
    is_moved = value.opcode in ("pad", "reshape", "reverse", "slice", "transpose")
    if not is_moved or (inner := _shifted(value.operands[0])) is None:
        return None
    operands = [inner.codes]
    if value.opcode == "pad":
        if traits.splat_value(value.operands[1]) != 0 or (fill := inner.zero_code()) is None:
            return None
        operands.append(fill)
    return _Shifted(value.changed(Shape(inner.codes.element_type, value.dimensions), operands), inner.zero)


def _narrowed(value: Instruction) -> Instruction:
    """The same numbers in the narrowest type that is sure to hold them, if the value has a zero point."""
    if (source := before_widening(value)).element_type in _CODES:
        value = source  # A zero point of 0 hid this from accumulation widening, and has gone since.
    shifted = _shifted(value)
    type = next(filter(shifted.fits, _CODES), None) if shifted else None
    if shifted is None or type is None or type.bits >= value.element_type.bits:
        return value
    return ops.elementwise("subtract", ops.convert(shifted.codes, type), ops.convert(shifted.zero, type))


def _folded(value: Instruction, *sources: Instruction) -> Instruction:
    """The value as a constant, if the sources that it is computed from depend on constants alone."""
    if all(x.opcode in _FOLDED for x in post_order(sources, {})):
        return ops.constant(evaluate_constant(value))
    return value


def _with_zero_outside(convolution: Instruction, x: _Shifted, kernel: Instruction) -> Instruction | None:
    """Convolve the codes, padded with the one for zero, and take off zero times the sum of each filter."""
    attributes = convolution.attributes
    if max(attributes.lhs_dilation, default=1) > 1:
        return None  # It would have to multiply what lies between the elements too.
    codes = x.codes
    if any(map(any, attributes.padding)):
        if (fill := x.zero_code()) is None:
            return None
        amounts = dict(zip(attributes.input_spatial_dimensions, attributes.padding, strict=True))
        low, high = zip(*(amounts.get(axis, (0, 0)) for axis in range(codes.rank)), strict=True)
        codes = ops.pad(codes, fill, low, high)
    sums = convolution.changed(operands=[codes, kernel], padding=((0, 0),) * len(attributes.padding))
    type = convolution.element_type
    summed = set(range(kernel.rank)) - {attributes.kernel_output_feature_dimension}
    totals = ops.reduce_with("add", ops.convert(kernel, type), 0, summed)
    factor = ops.elementwise("negate", ops.convert(x.zero, type))
    correction = _folded(ops.elementwise("multiply", totals, factor), kernel, x.zero)
    spread = ops.broadcast(correction, sums.dimensions, [attributes.output_feature_dimension])
    return ops.elementwise("add", sums, spread)


def _constant_vector(value: Instruction) -> tuple[int, int] | None:
    """The length of a constant vector that is broadcast, and for how many places each element repeats."""
    if value.opcode != "broadcast_in_dim" or value.operands[0].opcode != "constant":
        return None
    axes = value.attributes.broadcast_dimensions
    return (value.dimensions[axes[0]], math.prod(value.dimensions[axes[0] + 1 :])) if len(axes) == 1 else None


def _with_one_bias(outer: Instruction) -> Instruction | None:
    """Join two constant vectors that are added to a convolution, such as a correction and a bias."""
    for value, second in (outer.operands, outer.operands[::-1]):
        inner = value.operands[0] if value.opcode == "reshape" else value
        if inner.opcode != "add" or inner.operands[0].opcode != "convolution":
            continue
        sums, first = inner.operands
        if _constant_vector(first) and _constant_vector(first) == _constant_vector(second):
            bias = ops.constant(first.operands[0].attributes.value + second.operands[0].attributes.value)
            return ops.reshape(ops.elementwise("add", sums, first.with_operands([bias])), outer.dimensions)
    return None


@dataclass(frozen=True)
class ConvolutionZeroPoints(RewritePass):
    """Moves the input's zero point out of the sum. Where that is not possible, and for the filter's, the
    difference is taken in 16 bits or fewer. Integers wrap, so no bit changes.

    It follows accumulation widening and simplification.
    """

    opcodes = ("add", "convolution")

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.element_type is not S32:
            return None
        if instruction.opcode == "add":
            return _with_one_bias(instruction)
        data, kernel = instruction.operands
        kernel = _narrowed(kernel)
        if (shifted := _shifted(data)) and (moved := _with_zero_outside(instruction, shifted, kernel)):
            return moved
        operands = _narrowed(data), kernel
        return None if operands == instruction.operands else instruction.with_operands(operands)
