"""States a convolution call as an operation of the DNN library."""

from __future__ import annotations

from typing import Any

from codegen.tensor.index import row_major_strides
from stream_executor import dnn
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo.ir import Instruction


def operation_of(call: Instruction) -> dnn.Operation:
    """The call's convolution in its result's type. The epilogue costs every algorithm the same."""
    config = call.attributes.convolution
    tensors: dict[str, Any] = {}
    shapes = call.operands[0].shape, call.operands[1].shape, call.shape.tuple_shapes[0]
    for role, shape in zip(calls.roles(call), shapes, strict=True):
        strides = row_major_strides(shape.dimensions)
        tensors[role] = dnn.TensorDescriptor(
            dtype=calls.result_type(call).dtype,
            dimensions=calls.sizes(call)[role],
            strides=[strides[axis] for axis in config.order(role)],
        )
    convolution = dnn.ConvolutionDescriptor(
        padding=config.padding,
        strides=config.strides,
        dilations=config.dilations,
        groups=config.groups,
        mode="convolution" if config.is_flipped else "cross_correlation",
        math_type="default" if config.precision == "DEFAULT" else "fma",
    )
    kind = {"y": "forward", "x": "backward_data", "w": "backward_filter"}[calls.roles(call)[2]]
    return dnn.Operation(kind=kind, convolution=convolution, **tensors)
