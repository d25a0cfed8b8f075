"""States attention as one of cuDNN's operation graphs.

cuDNN knows fused attention by the shape of the graph, so the nodes, their order and their types are fixed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from ctypes import c_float, c_int32

from codegen.tensor.index import row_major_strides
from stream_executor.cuda.dnn.cudnn import Cudnn
from stream_executor.cuda.dnn.nodes import (
    TENSOR_ALIGNMENT,
    Graph,
    NodeBuilder,
    Pointwise,
    Reduction,
    Tensor,
    transposed,
)
from stream_executor.dnn import Operation, TensorDescriptor
from stream_executor.dnn.descriptors import LENGTHS, OF_QUERIES

_QUERY_AXIS, _KEY_AXIS = 2, 3
_RANK = 4


def has_aligned_rows(tensor: TensorDescriptor) -> bool:
    """Whether its last dimension is dense, and starts and ends at a multiple of 16 bytes."""
    *strides, last = tensor.strides
    spans = (x * tensor.dtype.itemsize for x in (*strides, tensor.dimensions[-1]))
    return last == 1 and all(x and x % TENSOR_ALIGNMENT == 0 for x in spans)


def _takes_tensor(name: str, tensor: TensorDescriptor) -> bool:
    if name in LENGTHS:
        return False  # The engines let NaNs out of padding, and give NaNs for an empty sequence.
    is_dense = tuple(tensor.strides) == tuple(row_major_strides(tensor.dimensions))
    is_small = max(math.prod(tensor.dimensions), tensor.byte_size // tensor.dtype.itemsize) < 2**31
    return is_small and (is_dense if name in OF_QUERIES else has_aligned_rows(tensor))


def is_expressible(operation: Operation) -> bool:
    """Whether it is attention of 16-bit floats that cuDNN's engines are made for. They accept more."""
    attention, tensors = operation.attention, operation.tensors
    assert attention
    queries, keys = (tensors[name].dimensions[2] for name in "qk")
    is_shifted = attention.mask == "causal_bottom_right"
    return (
        tensors["q"].dtype.itemsize == 2
        and attention.scale > 0
        and keys > 1
        and (queries <= keys or not (is_shifted or attention.window))
        and not (is_shifted and operation.bias)
        and not (operation.statistics and (operation.peaks or operation.masses))
        and all(_takes_tensor(name, tensor) for name, tensor in tensors.items())
    )


class _AttentionGraph:
    """What both directions share."""

    def __init__(self, cudnn: Cudnn, operation: Operation) -> None:
        assert operation.attention
        self.attention = operation.attention
        self.nodes = NodeBuilder(cudnn)
        q, k = (operation.tensors[name] for name in "qk")
        self.type = q.dtype.name
        *self.heads, self.queries, _ = q.dimensions
        self.keys = k.dimensions[2]
        self.pairs = [*self.heads, self.queries, self.keys]
        self.rows = [*self.heads, self.queries, 1]
        self.tensors: dict[str, Tensor] = {}
        flipped = ("k", "v") if operation.kind == "attention_backward" else ("k",)
        for name, x in operation.tensors.items():
            dimensions, strides = (
                transposed(y) if name in flipped else list(y) for y in (x.dimensions, x.strides)
            )
            self.tensors[name] = self.nodes.stored(name, x.dtype.name, dimensions, strides)
        self.scale = self.real(self.attention.scale)

    def real(self, value: float) -> Tensor:
        return self.nodes.scalar(c_float(value), _RANK)

    def _whole(self, value: int) -> Tensor:
        return self.nodes.scalar(c_int32(value), _RANK)

    def virtual(self, dimensions: Sequence[int]) -> Tensor:
        return self.nodes.virtual("float32", dimensions)

    def apply(self, mode: Pointwise, *operands: Tensor, type: str = "float32") -> Tensor:
        """A function whose result is shaped as its first operand."""
        return self.nodes.pointwise(mode, operands, self.nodes.virtual(type, operands[0].dimensions), type)

    def over_pairs(self, of_queries: str, of_keys: str) -> Tensor:
        return self.nodes.multiply(self.tensors[of_queries], self.tensors[of_keys], self.virtual(self.pairs))

    def scores(self) -> Tensor:
        scaled = self.apply(Pointwise.MULTIPLY, self.over_pairs("q", "k"), self.scale)
        return self.apply(Pointwise.ADD, scaled, self.tensors["bias"]) if "bias" in self.tensors else scaled

    def _positions(self, scores: Tensor) -> list[Tensor]:
        return [
            self.nodes.pointwise(
                Pointwise.INDEX, [scores], self.nodes.virtual("int32", self.pairs), axis=[axis]
            )
            for axis in (_QUERY_AXIS, _KEY_AXIS)
        ]

    def _where(self, relation: Pointwise, left: Tensor, right: Tensor, scores: Tensor) -> Tensor:
        is_seen = self.apply(relation, left, right, type="bool")
        return self.apply(Pointwise.SELECT, scores, self.real(-math.inf), is_seen)

    def masked(self, scores: Tensor) -> Tensor:
        if self.attention.mask == "none":
            return scores
        shift = self.keys - self.queries if self.attention.mask == "causal_bottom_right" else 0
        last, key = self._positions(scores)
        if shift:
            last = self.apply(Pointwise.ADD, last, self._whole(self.keys), type="int32")
            last = self.apply(Pointwise.SUBTRACT, last, self._whole(self.queries), type="int32")
        scores = self._where(Pointwise.GREATER_OR_EQUAL, last, key, scores)
        window = self.attention.window
        if window is None or window >= self.keys:
            return scores
        query, key = self._positions(scores)
        reach = self.apply(Pointwise.ADD, key, self.real(window - shift))
        return self._where(Pointwise.GREATER, reach, query, scores)


def _state_forward(graph: _AttentionGraph) -> None:
    """The graph must give the peaks and the masses, or else the statistics, even if none are wanted."""
    nodes, tensors = graph.nodes, graph.tensors
    has_parts = "peaks" in tensors or "masses" in tensors
    unwanted = nodes.scratch if has_parts else nodes.virtual
    peaks, masses = (tensors.get(name) or unwanted("float32", graph.rows) for name in ("peaks", "masses"))
    scores = graph.masked(graph.scores())
    nodes.reduce(Reduction.MAXIMUM, scores, peaks)
    weights = graph.apply(Pointwise.EXPONENTIAL, graph.apply(Pointwise.SUBTRACT, scores, peaks))
    nodes.reduce(Reduction.SUM, weights, masses)
    if not has_parts:
        statistics = tensors.get("statistics") or graph.virtual(graph.rows)
        nodes.pointwise(Pointwise.ADD, [peaks, graph.apply(Pointwise.LOGARITHM, masses)], statistics)
    shares = nodes.pointwise(Pointwise.DIVIDE, [weights, masses], nodes.virtual(graph.type, graph.pairs))
    nodes.multiply(shares, tensors["v"], tensors["o"])


def _sum_over_queries(graph: _AttentionGraph, pairs: Tensor, of_queries: str, name: str) -> None:
    """State a gradient of the keys or values. The heads of a group each have a part, which a sum joins."""
    nodes, gradient = graph.nodes, graph.tensors[name]
    dimensions = [*graph.heads, *gradient.dimensions[2:]]
    parts = gradient if dimensions == gradient.dimensions else nodes.virtual(graph.type, dimensions)
    nodes.multiply(nodes.transpose(pairs, graph.type), graph.tensors[of_queries], parts)
    if parts is not gradient:
        nodes.reduce(Reduction.SUM, parts, gradient)


def _state_backward(graph: _AttentionGraph) -> None:
    """The engines add up dq in f32 with atomics. Their other way stores an array over pairs."""
    nodes, tensors = graph.nodes, graph.tensors
    terms = graph.apply(Pointwise.MULTIPLY, tensors["do"], tensors["o"])
    sums = nodes.reduce(Reduction.SUM, terms, graph.virtual(graph.rows))
    # The factor stands where dropout's would.
    means = nodes.pointwise(Pointwise.MULTIPLY, [sums, graph.real(1)], nodes.scratch("float32", graph.rows))
    exponents = graph.masked(graph.apply(Pointwise.SUBTRACT, graph.scores(), tensors["statistics"]))
    shares = graph.apply(Pointwise.EXPONENTIAL, exponents)
    _sum_over_queries(graph, shares, "do", "dv")
    centred = graph.apply(Pointwise.SUBTRACT, graph.over_pairs("do", "v"), means)
    d_scores = graph.apply(Pointwise.MULTIPLY, graph.apply(Pointwise.MULTIPLY, centred, shares), graph.scale)
    _sum_over_queries(graph, d_scores, "q", "dk")
    wide = nodes.scratch("float32", tensors["dq"].dimensions)
    nodes.multiply(d_scores, nodes.transpose(tensors["k"], "float32"), wide)
    nodes.pointwise(Pointwise.IDENTITY, [wide], tensors["dq"])


def attention_graph(cudnn: Cudnn, handle: int, operation: Operation) -> Graph:
    graph = _AttentionGraph(cudnn, operation)
    (_state_forward if operation.kind == "attention_forward" else _state_backward)(graph)
    return graph.nodes.finish(handle)
