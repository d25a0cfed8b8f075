"""Builds one of cuDNN's operation graphs a node at a time."""

from __future__ import annotations

import ctypes
import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from codegen.tensor.index import row_major_strides
from codegen.tensor.integers import round_up
from stream_executor.cuda.dnn import kinds
from stream_executor.cuda.dnn.cudnn import Cudnn, Descriptor
from stream_executor.cuda.driver import ALIGNMENT

TENSOR_ALIGNMENT = 16
_Scalar = ctypes.c_float | ctypes.c_int32


class Pointwise(enum.IntEnum):
    """Elementwise functions, by their numbers in cudnn_graph.h."""

    ADD = 0
    MULTIPLY = 1
    DIVIDE = 6
    SUBTRACT = 9
    EXPONENTIAL = 13
    LOGARITHM = 15
    IDENTITY = 21
    GREATER = 302
    GREATER_OR_EQUAL = 303
    INDEX = 501
    SELECT = 601
    """Its condition is the last operand."""


class Reduction(enum.IntEnum):
    SUM = 0
    MAXIMUM = 3


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A finished graph, and where the tensors lie that a launch passes by their ids."""

    descriptor: Descriptor
    stored: Mapping[str, int]
    """The id of each of the operation's tensors."""
    scalars: Mapping[int, _Scalar] = field(default_factory=dict)
    scratch: Mapping[int, int] = field(default_factory=dict)
    """Offsets in the first `scratch_bytes` of the workspace."""
    scratch_bytes: int = 0

    def addresses(self, named: Mapping[str, int], workspace: int) -> dict[int, int]:
        return {
            **{id: named[name] for name, id in self.stored.items()},
            **{id: ctypes.addressof(scalar) for id, scalar in self.scalars.items()},
            **{id: workspace + offset for id, offset in self.scratch.items()},
        }


class Tensor(NamedTuple):
    descriptor: Descriptor
    dimensions: Sequence[int]
    strides: Sequence[int]


def transposed(sizes: Sequence[int]) -> list[int]:
    """Dimensions or strides, with the last two swapped."""
    return [*sizes[:-2], sizes[-1], sizes[-2]]


class NodeBuilder:
    """Makes tensors, and the nodes between them. Each node takes its result, and returns it."""

    def __init__(self, cudnn: Cudnn) -> None:
        self._cudnn = cudnn
        self._ids = itertools.count(1)
        self._nodes: list[Descriptor] = []
        self._stored: dict[str, int] = {}
        self._scalars: dict[int, _Scalar] = {}
        self._scratch: dict[int, int] = {}
        self._scratch_bytes = 0

    def _tensor(
        self, id: int, type: str, dimensions: Sequence[int], strides: Sequence[int] = (), **flags: bool
    ) -> Tensor:
        strides = strides or row_major_strides(dimensions)
        descriptor = Descriptor(
            self._cudnn,
            kinds.TENSOR,
            type=kinds.DATA_TYPES[type],
            dimensions=dimensions,
            strides=strides,
            id=id,
            alignment=TENSOR_ALIGNMENT,
            **flags,
        )
        return Tensor(descriptor, dimensions, strides)

    def stored(self, name: str, type: str, dimensions: Sequence[int], strides: Sequence[int]) -> Tensor:
        self._stored[name] = next(self._ids)
        return self._tensor(self._stored[name], type, dimensions, strides)

    def virtual(self, type: str, dimensions: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
        """A value between two nodes, which is never stored."""
        return self._tensor(next(self._ids), type, dimensions, strides, is_virtual=True)

    def scratch(self, type: str, dimensions: Sequence[int]) -> Tensor:
        """A value between two nodes, which lies in the workspace."""
        id = next(self._ids)
        self._scratch[id] = self._scratch_bytes
        self._scratch_bytes += round_up(math.prod(dimensions) * np.dtype(type).itemsize, ALIGNMENT)
        return self._tensor(id, type, dimensions)

    def scalar(self, value: _Scalar, rank: int) -> Tensor:
        id = next(self._ids)
        self._scalars[id] = value
        type = "float32" if isinstance(value, ctypes.c_float) else "int32"
        return self._tensor(id, type, [1] * rank, is_on_host=True)

    def _add(self, kind: kinds.DescriptorKind, tensors: Mapping[str, Tensor], **rest: object) -> None:
        descriptors = {name: tensor.descriptor for name, tensor in tensors.items()}
        self._nodes.append(Descriptor(self._cudnn, kind, **descriptors, **rest))

    def pointwise(
        self,
        mode: Pointwise,
        operands: Sequence[Tensor],
        result: Tensor,
        type: str = "float32",
        axis: Sequence[int] = (),
    ) -> Tensor:
        """`type` is that of the arithmetic, and `axis` holds the dimension that `INDEX` counts along."""
        function = Descriptor(self._cudnn, kinds.POINTWISE, mode=mode, type=kinds.DATA_TYPES[type], axis=axis)
        tensors = dict(zip(("first", "second", "third"), operands, strict=False), result=result)
        self._add(kinds.POINTWISE_OPERATION, tensors, function=function)
        return result

    def reduce(self, mode: Reduction, operand: Tensor, result: Tensor) -> Tensor:
        reduction = Descriptor(self._cudnn, kinds.REDUCTION, mode=mode, type=kinds.DATA_TYPES["float32"])
        self._add(kinds.REDUCTION_OPERATION, {"operand": operand, "result": result}, reduction=reduction)
        return result

    def multiply(self, left: Tensor, right: Tensor, result: Tensor) -> Tensor:
        """A product of matrices."""
        product = Descriptor(self._cudnn, kinds.PRODUCT, type=kinds.DATA_TYPES["float32"])
        tensors = {"left": left, "right": right, "result": result}
        self._add(kinds.PRODUCT_OPERATION, tensors, product=product)
        return result

    def transpose(self, operand: Tensor, type: str) -> Tensor:
        result = self.virtual(type, transposed(operand.dimensions), transposed(operand.strides))
        self._add(kinds.RESHAPE_OPERATION, {"operand": operand, "result": result})
        return result

    def finish(self, handle: int) -> Graph:
        return Graph(
            descriptor=Descriptor(self._cudnn, kinds.GRAPH, handle=handle, operations=self._nodes),
            stored=self._stored,
            scalars=self._scalars,
            scratch=self._scratch,
            scratch_bytes=self._scratch_bytes,
        )
