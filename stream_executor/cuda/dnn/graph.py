"""States a convolution as one of cuDNN's operation graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import c_double, c_float

import numpy as np

from stream_executor.cuda.dnn import kinds
from stream_executor.cuda.dnn.cudnn import Cudnn, Descriptor
from stream_executor.cuda.dnn.nodes import Graph
from stream_executor.dnn import Operation, TensorDescriptor

_TENSOR_IDS = {"x": 1, "w": 2, "y": 3, "bias": 4, "side_input": 5}

_FLOATS = ("float32", "float64", "float16", "bfloat16")
_CONVOLUTION_MODES = {"convolution": 0, "cross_correlation": 1}
_ADD, _RELU = 0, 100
_PROPAGATE_NAN = 1
_ALIGNMENT = 32
_KINDS_BY_DESTINATION = {"y": kinds.FORWARD, "x": kinds.BACKWARD_DATA, "w": kinds.BACKWARD_FILTER}


def _strides(dimensions: Sequence[int], layout: str) -> Sequence[int]:
    return TensorDescriptor(dtype=np.float32, dimensions=dimensions, layout=layout).strides


def _layouts(tensor: TensorDescriptor) -> list[str]:
    """The dense layouts that it has. The stride of a dimension of size one means nothing."""

    def has(layout: str) -> bool:
        strides = zip(tensor.dimensions, tensor.strides, _strides(tensor.dimensions, layout), strict=True)
        return all(size == 1 or own == dense for size, own, dense in strides)

    return list(filter(has, ("NHWC", "NCHW")))


def _has_faulty_engines(operation: Operation) -> bool:
    """Whether some of cuDNN 9.19's engines accept it, and then give wrong values."""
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
            x.dtype.name in _FLOATS and _layouts(x) and math.prod(x.dimensions) < 2**31
            for x in operation.tensors.values()
        )
    )


class _GraphBuilder:
    """Makes the descriptors of one operation."""

    def __init__(self, cudnn: Cudnn, operation: Operation) -> None:
        self.cudnn = cudnn
        self.operation = operation
        self.tensors = {**operation.tensors, "side_input": operation.tensors["y"]}
        is_double = self.tensors["y"].dtype == np.float64
        self.compute_type = kinds.DATA_TYPES["float64" if is_double else "float32"]
        self.scale_type = c_double if is_double else c_float
        self.added = [1] if len(self.tensors["y"].dimensions) == 3 else []
        """cuDNN wants two spatial dimensions or three, so one of size one goes before a single one."""
        self.is_channels_last = all("NHWC" in _layouts(x) for x in self.tensors.values())
        self.virtual_count = 0

    def _tensor(self, like: TensorDescriptor, id: int, type: int, is_virtual: bool) -> Descriptor:
        dimensions = [*like.dimensions[:2], *self.added, *like.dimensions[2:]]
        layout = _layouts(like)[0 if self.is_channels_last else -1]
        return Descriptor(
            self.cudnn,
            kinds.TENSOR,
            type=type,
            dimensions=dimensions,
            strides=_strides(dimensions, layout),
            id=id,
            alignment=_ALIGNMENT,
            is_virtual=is_virtual,
        )

    def stored(self, name: str) -> Descriptor:
        tensor = self.tensors[name]
        return self._tensor(tensor, _TENSOR_IDS[name], kinds.DATA_TYPES[tensor.dtype.name], False)

    def virtual(self) -> Descriptor:
        """A value between two operations."""
        self.virtual_count += 1
        return self._tensor(self.tensors["y"], len(_TENSOR_IDS) + self.virtual_count, self.compute_type, True)

    def convolve(self, y: Descriptor, alpha: float, beta: float) -> Descriptor:
        convolution = self.operation.convolution
        assert convolution
        low, high = zip(*[(0, 0) for _ in self.added], *convolution.padding, strict=True)
        geometry = Descriptor(
            self.cudnn,
            kinds.CONVOLUTION,
            type=self.compute_type,
            mode=_CONVOLUTION_MODES[convolution.mode],
            rank=len(low),
            low_padding=low,
            high_padding=high,
            dilations=[*self.added, *convolution.dilations],
            strides=[*self.added, *convolution.strides],
        )
        kind = _KINDS_BY_DESTINATION[self.operation.destination]
        scales = {"alpha": self.scale_type(alpha), "beta": self.scale_type(beta)}
        w, x = self.stored("w"), self.stored("x")
        return Descriptor(self.cudnn, kind, **scales, convolution=geometry, w=w, x=x, y=y)

    def pointwise(
        self, mode: int, operands: Sequence[Descriptor], result: Descriptor, scales: Sequence[float] = (1, 1)
    ) -> Descriptor:
        rule = [_PROPAGATE_NAN] if mode == _RELU else []
        function = Descriptor(self.cudnn, kinds.POINTWISE, mode=mode, type=self.compute_type, nan_rule=rule)
        return Descriptor(
            self.cudnn,
            kinds.POINTWISE_OPERATION,
            function=function,
            first=operands[0],
            second=operands[1:],
            result=result,
            first_scale=self.scale_type(scales[0]),
            second_scale=self.scale_type(scales[1]),
        )


def operation_graph(cudnn: Cudnn, handle: int, operation: Operation, alpha: float, beta: float) -> Graph:
    """An operation's graph. A fused one is the very sequence for which cuDNN has precompiled engines."""
    builder = _GraphBuilder(cudnn, operation)
    y = builder.stored("y")
    if operation.activation is None:
        nodes = [builder.convolve(y, alpha, beta)]
    else:
        sums, scaled = builder.virtual(), builder.virtual()
        biased = y if operation.activation.mode == "identity" else builder.virtual()
        nodes = [
            builder.convolve(sums, 1, 0),
            builder.pointwise(_ADD, [sums, builder.stored("side_input")], scaled, (alpha, beta)),
            builder.pointwise(_ADD, [scaled, builder.stored("bias")], biased),
        ]
        if biased is not y:
            nodes.append(builder.pointwise(_RELU, [biased], y))
    names = [*operation.tensors, *(["side_input"] if operation.activation else [])]
    descriptor = Descriptor(cudnn, kinds.GRAPH, handle=handle, operations=nodes)
    return Graph(descriptor=descriptor, stored={name: _TENSOR_IDS[name] for name in names})
