"""Hands the four convolution calls to cuDNN, in the layouts for which it has its fast engines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_executor import dnn
from transfer import Shape
from xla_backend.backends.cuda.library_calls import DnnCall, call_library
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass

_KINDS = {
    calls.FORWARD: "forward",
    calls.BACKWARD_INPUT: "backward_data",
    calls.BACKWARD_FILTER: "backward_filter",
    calls.BIAS_ACTIVATION_FORWARD: "fused_forward",
}
_CHANNEL_BYTES = 16
"""Tensor cores take input channels in runs of this size."""


def _channels_last(order: Sequence[int]) -> tuple[int, ...]:
    return (order[0], *order[2:], order[1])


def _resized_channels(array: Instruction, change: int) -> Instruction:
    zeros = [0] * array.rank
    return ops.pad(array, 0, zeros, [*zeros[1:], change]) if change else array


class _Layouts:
    """A call's tensors x, w and y as cuDNN gets them: NHWC, with zeros that fill up the input channels."""

    def __init__(self, call: Instruction) -> None:
        self.config = call.attributes.convolution
        self.type = call.operands[0].element_type
        self.sizes = {role: list(size) for role, size in calls.sizes(call).items()}
        run = _CHANNEL_BYTES // self.type.byte_size
        missing = -self.sizes["x"][1] % run if self.config.groups == 1 else 0
        self.added = {"x": missing, "w": missing, "y": 0}
        for role, size in self.sizes.items():
            size[1] += self.added[role]

    def descriptor(self, role: str) -> dnn.TensorDescriptor:
        return dnn.TensorDescriptor(dtype=self.type.dtype, dimensions=self.sizes[role], layout="NHWC")

    def shape(self, role: str) -> Shape:
        return Shape(self.type, _channels_last(self.sizes[role]))

    def to_library(self, role: str, array: Instruction) -> Instruction:
        order = self.config.order(role)
        if role == "w" and self.config.is_flipped:
            array = ops.reverse(array, sorted(order[2:]))
        return _resized_channels(ops.transpose(array, _channels_last(order)), self.added[role])

    def from_library(self, role: str, array: Instruction) -> Instruction:
        order = _channels_last(self.config.order(role))
        return ops.transpose(_resized_channels(array, -self.added[role]), map(order.index, range(array.rank)))


@dataclass(frozen=True)
class CudnnRewriter(RewritePass):
    """Turns each `convolution_call`, once it is fused, into a `DnnCall`. Loading picks its engine."""

    opcodes = ("convolution_call",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        layouts = _Layouts(instruction)
        config = layouts.config
        target = instruction.name
        *names, destination = list(calls.roles(instruction))
        operands = list(map(layouts.to_library, names, instruction.operands))
        fields: dict[str, Any] = {role: layouts.descriptor(role) for role in "xwy"}
        if target == calls.BIAS_ACTIVATION_FORWARD:
            features = layouts.sizes["y"][1]
            ones = [1] * len(config.strides)
            no_bias = ops.constant(np.full(features, -0.0), layouts.type)
            names.append("bias")
            operands.append(instruction.operands[2] if config.has_bias else no_bias)
            fields["bias"] = dnn.TensorDescriptor(dtype=layouts.type.dtype, dimensions=[1, features, *ones])
            fields["activation"] = dnn.ActivationDescriptor(mode=config.activation)
        if config.side_input_scale is not None:
            names.append("side_input")
            operands.append(layouts.to_library("y", instruction.operands[-1]))
        convolution = dnn.ConvolutionDescriptor(
            padding=config.padding,
            strides=config.strides,
            dilations=config.dilations,
            groups=config.groups,
            math_type="fma" if config.precision == "HIGHEST" else "default",
        )
        call = DnnCall(
            operation=dnn.Operation(kind=_KINDS[target], convolution=convolution, **fields),
            names=(*names, destination),
            alpha=config.result_scale,
            beta=config.side_input_scale or 0.0,
        )
        (result,) = call_library(target, call, operands, [layouts.shape(destination)], flops_of(instruction))
        return ops.make_tuple([layouts.from_library(destination, result)])
