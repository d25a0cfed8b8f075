"""States a convolution as one of cuDNN's operation graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from stream_executor.cuda.dnn.cudnn import (
    DESCRIPTOR,
    DOUBLE,
    FLOAT,
    Attribute,
    Cudnn,
    Descriptor,
    DescriptorKind,
)
from stream_executor.dnn import Operation, TensorDescriptor

TENSOR_NUMBERS = {"x": 1, "w": 2, "y": 3, "bias": 4, "side_input": 5}

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
_CONVOLUTION_MODES = {"convolution": 0, "cross_correlation": 1}
_ADD, _RELU = 0, 100
_PROPAGATE_NAN = 1
_FIRST_SCALE, _SECOND_SCALE = 754, 755
_ALIGNMENT = 32
_CONVOLUTIONS = {
    "y": (DescriptorKind.FORWARD_OPERATION, 700),
    "x": (DescriptorKind.BACKWARD_DATA_OPERATION, 706),
    "w": (DescriptorKind.BACKWARD_FILTER_OPERATION, 712),
}
"""By destination. Attributes count up from the number: alpha, beta, the convolution, w, x and y."""


def _strides(dimensions: Sequence[int], layout: str) -> Sequence[int]:
    return TensorDescriptor(dtype=np.float32, dimensions=dimensions, layout=layout).strides


def _layouts(tensor: TensorDescriptor) -> list[str]:
    """The dense ones that it has. The stride of a dimension of size one means nothing."""

    def has(layout: str) -> bool:
        strides = zip(tensor.dimensions, tensor.strides, _strides(tensor.dimensions, layout), strict=True)
        return all(size == 1 or own == dense for size, own, dense in strides)

    return list(filter(has, ("NHWC", "NCHW")))


def _has_faulty_engines(operation: Operation) -> bool:
    """Some of cuDNN 9.19's engines accept these, and then give wrong values."""
    convolution = operation.convolution
    assert convolution
    if operation.destination != "y" and any(low != high for low, high in convolution.padding):
        return True
    return operation.kind == "backward_data" and convolution.mode == "convolution"


def is_expressible(operation: Operation) -> bool:
    """Whether it is a convolution of dense float tensors, with at most an activation that engines have."""
    activation = operation.activation
    if activation and not (
        activation.mode == "identity" or (activation.mode == "relu" and activation.propagates_nan)
    ):
        return False
    return (
        operation.convolution is not None
        and not _has_faulty_engines(operation)
        and all(
            x.dtype.name in _DATA_TYPES and _layouts(x) and math.prod(x.dimensions) < 2**31
            for x in operation.tensors.values()
        )
    )


class _GraphBuilder:
    """cuDNN wants two spatial dimensions or three, so one of size one goes before a single one."""

    def __init__(self, cudnn: Cudnn, operation: Operation) -> None:
        self.cudnn, self.operation = cudnn, operation
        self.tensors = {**operation.tensors, "side_input": operation.tensors["y"]}
        is_double = self.tensors["y"].dtype == np.float64
        self.compute_type = _DATA_TYPES["float64" if is_double else "float32"]
        self.scale_type = DOUBLE if is_double else FLOAT
        self.missing = int(len(self.tensors["y"].dimensions) == 3)
        self.is_channels_last = all("NHWC" in _layouts(x) for x in self.tensors.values())
        self.virtual_count = 0

    def _tensor(self, like: TensorDescriptor, number: int, type: int, is_virtual: bool) -> Descriptor:
        dimensions = [*like.dimensions[:2], *[1] * self.missing, *like.dimensions[2:]]
        layout = _layouts(like)[0 if self.is_channels_last else -1]
        return Descriptor(
            self.cudnn,
            DescriptorKind.TENSOR,
            (Attribute.TENSOR_TYPE, type),
            (Attribute.TENSOR_DIMENSIONS, dimensions),
            (Attribute.TENSOR_STRIDES, _strides(dimensions, layout)),
            (Attribute.TENSOR_NUMBER, number),
            (Attribute.TENSOR_ALIGNMENT, _ALIGNMENT),
            (Attribute.TENSOR_IS_VIRTUAL, is_virtual),
        )

    def stored(self, name: str) -> Descriptor:
        tensor = self.tensors[name]
        return self._tensor(tensor, TENSOR_NUMBERS[name], _DATA_TYPES[tensor.dtype.name], False)

    def virtual(self) -> Descriptor:
        """A value between two operations."""
        self.virtual_count += 1
        return self._tensor(
            self.tensors["y"], len(TENSOR_NUMBERS) + self.virtual_count, self.compute_type, True
        )

    def convolve(self, y: Descriptor, alpha: float, beta: float) -> Descriptor:
        convolution, ones = self.operation.convolution, [1] * self.missing
        assert convolution
        low, high = zip(*[(0, 0)] * self.missing, *convolution.padding, strict=True)
        geometry = Descriptor(
            self.cudnn,
            DescriptorKind.CONVOLUTION,
            (Attribute.CONVOLUTION_TYPE, self.compute_type),
            (Attribute.CONVOLUTION_MODE, _CONVOLUTION_MODES[convolution.mode]),
            (Attribute.CONVOLUTION_RANK, len(low)),
            (Attribute.CONVOLUTION_LOW_PADDING, low),
            (Attribute.CONVOLUTION_HIGH_PADDING, high),
            (Attribute.CONVOLUTION_DILATIONS, [*ones, *convolution.dilations]),
            (Attribute.CONVOLUTION_STRIDES, [*ones, *convolution.strides]),
        )
        kind, first = _CONVOLUTIONS[self.operation.destination]
        values = alpha, beta, geometry, self.stored("w"), self.stored("x"), y
        types = [self.scale_type] * 2 + [DESCRIPTOR] * 4
        return Descriptor(self.cudnn, kind, *zip(enumerate(types, first), values, strict=True))

    def pointwise(
        self, mode: int, operands: Sequence[Descriptor], result: Descriptor, scales: Sequence[float] = (1, 1)
    ) -> Descriptor:
        function = Descriptor(
            self.cudnn,
            DescriptorKind.POINTWISE,
            (Attribute.POINTWISE_MODE, mode),
            (Attribute.POINTWISE_TYPE, self.compute_type),
            *[(Attribute.POINTWISE_NAN_RULE, _PROPAGATE_NAN)] * (mode == _RELU),
        )
        return Descriptor(
            self.cudnn,
            DescriptorKind.POINTWISE_OPERATION,
            (Attribute.OPERATION_POINTWISE, function),
            *zip((Attribute.OPERATION_FIRST, Attribute.OPERATION_SECOND), operands, strict=False),
            (Attribute.OPERATION_RESULT, result),
            ((_FIRST_SCALE, self.scale_type), scales[0]),
            ((_SECOND_SCALE, self.scale_type), scales[1]),
        )

    def operations(self, alpha: float, beta: float) -> list[Descriptor]:
        """The fused ones are the very sequence for which cuDNN has precompiled engines."""
        y, activation = self.stored("y"), self.operation.activation
        if activation is None:
            return [self.convolve(y, alpha, beta)]
        sums, scaled = self.virtual(), self.virtual()
        biased = y if activation.mode == "identity" else self.virtual()
        return [
            self.convolve(sums, 1, 0),
            self.pointwise(_ADD, [sums, self.stored("side_input")], scaled, (alpha, beta)),
            self.pointwise(_ADD, [scaled, self.stored("bias")], biased),
            *([] if biased is y else [self.pointwise(_RELU, [biased], y)]),
        ]


def operation_graph(cudnn: Cudnn, handle: int, operation: Operation, alpha: float, beta: float) -> Descriptor:
    operations = _GraphBuilder(cudnn, operation).operations(alpha, beta)
    return Descriptor(
        cudnn,
        DescriptorKind.GRAPH,
        (Attribute.GRAPH_HANDLE, handle),
        (Attribute.GRAPH_OPERATIONS, operations),
    )
