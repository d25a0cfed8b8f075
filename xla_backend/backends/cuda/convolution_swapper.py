"""Restates the filter gradient of a transposed convolution as that of a strided one."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass

_TRADED_ATTRIBUTES = (
    ("input_batch_dimension", "kernel_output_feature_dimension"),
    ("input_feature_dimension", "kernel_input_feature_dimension"),
    ("input_spatial_dimensions", "kernel_spatial_dimensions"),
    ("output_batch_dimension", "output_feature_dimension"),
    ("lhs_dilation", "rhs_dilation"),
)


def _is_transposed_filter_gradient(convolution: Instruction) -> bool:
    """Whether its input is dilated and summed over the batch, and its kernel is an image."""
    attributes = convolution.attributes
    input_order, kernel_order, output_order = attributes.convolution_orders
    taps = math.prod(convolution.operands[1].dimensions[axis] for axis in kernel_order[2:])
    places = math.prod(convolution.dimensions[axis] for axis in output_order[2:])
    return (
        max(attributes.lhs_dilation, default=1) > 1
        and max(attributes.rhs_dilation) == 1
        and attributes.feature_group_count == attributes.batch_group_count == 1
        and input_order[1] < input_order[0]
        and taps > places
        and all(x.shape.element_count for x in (convolution, *convolution.operands))
    )


@dataclass(frozen=True)
class ConvolutionSwapper(RewritePass):
    """Slides the input over the kernel instead, which gives the same sums in reverse.

    Otherwise cuDNN would get a data gradient with a few results and a filter the size of an image.
    """

    opcodes = ("convolution",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if not _is_transposed_filter_gradient(instruction):
            return None
        attributes = instruction.attributes
        lhs, rhs = instruction.operands
        lhs_order, rhs_order, result_order = attributes.convolution_orders
        padding = []
        for number, (low, _) in enumerate(attributes.padding):
            lhs_size, rhs_size, result_size = (
                array.dimensions[order[2 + number]]
                for array, order in ((lhs, lhs_order), (rhs, rhs_order), (instruction, result_order))
            )
            last_start = (result_size - 1) * attributes.window_strides[number]
            window = (lhs_size - 1) * attributes.lhs_dilation[number] + 1
            padding.append((last_start - low, low + window - rhs_size))
        traded = {**attributes, "padding": tuple(padding)}
        for first, second in _TRADED_ATTRIBUTES:
            traded[first], traded[second] = traded[second], traded[first]
        swapped = ops.convolution(rhs, lhs, traded, instruction.element_type)
        return ops.reverse(swapped, sorted(result_order[2:]))
