"""Recognises forward convolutions, their two gradients and transposed convolutions."""

from __future__ import annotations

import math
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import F32, F64, S32, ElementType
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.convolution_calls import ConvolutionConfig, swapped
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


def _unreversed(kernel: Instruction, spatial: tuple[int, ...]) -> Instruction | None:
    """What the kernel is the reverse of, in every spatial dimension and no other."""
    if kernel.opcode != "reverse":
        return None
    differing = set(kernel.attributes.dimensions) ^ set(spatial)
    return kernel.operands[0] if all(kernel.dimensions[axis] == 1 for axis in differing) else None


def _backward_input(convolution: Instruction) -> Instruction | None:
    """The op as a data gradient: input dilation is the stride, and padding is what the windows leave out."""
    attributes = convolution.attributes
    gradient, kernel = convolution.operands
    y_order, kernel_order, x_order = attributes.convolution_orders
    original = _unreversed(kernel, kernel_order[2:])
    if max(attributes.window_strides) > 1 or attributes.batch_group_count > 1:
        return None
    if original is None and max(attributes.lhs_dilation) == 1:
        return None
    steps = zip(kernel_order[2:], attributes.rhs_dilation, strict=True)
    reach = [(kernel.dimensions[axis] - 1) * dilation for axis, dilation in steps]
    config = ConvolutionConfig(
        x_order=x_order,
        w_order=swapped(kernel_order),
        y_order=y_order,
        strides=attributes.lhs_dilation,
        padding=tuple((x - low, x - high) for x, (low, high) in zip(reach, attributes.padding, strict=True)),
        dilations=attributes.rhs_dilation,
        groups=attributes.feature_group_count,
        is_flipped=original is None,
        precision=attributes.precision,
    )
    w = calls.regrouped(original or kernel, kernel_order[0], kernel_order[1], config.groups)
    return calls.make_call(calls.BACKWARD_INPUT, [gradient, w], convolution.shape, config)


def _backward_filter(convolution: Instruction, costs: PassCosts) -> Instruction | None:
    """The op as a filter gradient, of equal values: batch and feature swap, as do stride and dilation."""
    attributes = convolution.attributes
    x, gradient = convolution.operands
    x_order, y_order, w_order = map(swapped, attributes.convolution_orders)
    if max(attributes.lhs_dilation) > 1 or attributes.feature_group_count > 1:
        return None
    places = [gradient.dimensions[axis] for axis in y_order[2:]]
    taps = [convolution.dimensions[axis] for axis in w_order[2:]]
    has_few_taps = math.prod(taps) < costs.most_gradient_taps * math.prod(places)
    has_swapped_roles = x_order[0] < x_order[1] and has_few_taps
    if not has_swapped_roles and attributes.batch_group_count == 1:
        return None
    strides, dilations = attributes.rhs_dilation, attributes.window_strides
    padding = tuple(
        (low, (outputs - 1) * stride + (count - 1) * dilation + 1 - x.dimensions[axis] - low)
        for (low, _), outputs, stride, count, dilation, axis in zip(
            attributes.padding, places, strides, taps, dilations, x_order[2:], strict=True
        )
    )
    config = ConvolutionConfig(
        x_order=x_order,
        w_order=w_order,
        y_order=y_order,
        strides=strides,
        padding=padding,
        dilations=dilations,
        groups=attributes.batch_group_count,
        precision=attributes.precision,
    )
    return calls.make_call(calls.BACKWARD_FILTER, [x, gradient], convolution.shape, config)


def _forward(convolution: Instruction) -> Instruction | None:
    attributes = convolution.attributes
    if max(attributes.lhs_dilation) > 1 or attributes.batch_group_count > 1:
        return None
    x_order, w_order, y_order = attributes.convolution_orders
    config = ConvolutionConfig(
        x_order=x_order,
        w_order=w_order,
        y_order=y_order,
        strides=attributes.window_strides,
        padding=attributes.padding,
        dilations=attributes.rhs_dilation,
        groups=attributes.feature_group_count,
        precision=attributes.precision,
    )
    return calls.make_call(calls.FORWARD, convolution.operands, convolution.shape, config)


def _is_thin(convolution: Instruction, call: Instruction, costs: PassCosts) -> bool:
    """Whether it is depthwise, or joins one channel and a few."""
    attributes = convolution.attributes
    inputs = convolution.operands[0].dimensions[attributes.input_feature_dimension]
    outputs = convolution.dimensions[attributes.output_feature_dimension]
    if 1 < attributes.feature_group_count == inputs == outputs:
        return True
    fewer, more = sorted(calls.sizes(call)[role][1] for role in "xy")
    # A dilated input does not count, because only a call skips its zeros.
    return fewer == 1 and more <= costs.most_thin_channels and max(attributes.lhs_dilation) == 1


@dataclass(frozen=True)
class ConvolutionRewriter(RewritePass):
    """Makes each convolution a call, after accumulation widening. One that no call can express stays."""

    opcodes = ("convolution",)

    costs: PassCosts
    types: tuple[ElementType, ...] = (F32, F64, S32)
    fewest_terms: int = 0
    """A convolution with fewer multiplications stays too."""
    takes_thin: bool = True
    """Whether to rewrite depthwise ones, and those between one channel and a few."""
    takes_narrow: bool = True
    """Whether the operands may have other types than the result."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if not 3 <= instruction.rank <= 5:
            return None
        arrays = [instruction, *instruction.operands]
        is_mixed = len({x.element_type for x in arrays}) > 1
        if (is_mixed and not self.takes_narrow) or instruction.element_type not in self.types:
            return None
        if flops_of(instruction) < 2 * self.fewest_terms or not all(x.shape.element_count for x in arrays):
            return None
        costs = self.costs
        call = _backward_input(instruction) or _backward_filter(instruction, costs) or _forward(instruction)
        if call is None or (not self.takes_thin and _is_thin(instruction, call, costs)):
            return None
        sizes = zip(calls.sizes(call)["x"][2:], call.attributes.convolution.padding, strict=True)
        if any(size + min(low, 0) + min(high, 0) <= 0 for size, (low, high) in sizes):
            return None
        return ops.get_tuple_element(call, 0)
