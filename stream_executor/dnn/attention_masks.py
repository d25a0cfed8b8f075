"""Which keys a query sees by its position, both for one pair and for a block of pairs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from codegen.ir import BOOL, I32, Type, Value
from codegen.math.primitives import select
from codegen.tensor.expression import Apply, Expression, Position
from codegen.tensor.index import ZERO, Index
from stream_executor.dnn.buffers import TensorBuffers, computed
from stream_executor.dnn.descriptors import LENGTHS, AttentionDescriptor

Span = tuple[Index, Index]
"""The first and the last of some consecutive positions."""


def _compared(relation: Callable[[Value, Value], Value], left: Expression, right: Expression) -> Expression:
    return computed(BOOL, relation, left, right)


def _where(condition: Expression | None, value: Expression, otherwise: float) -> Expression:
    if condition is None:
        return value
    return computed(value.type, lambda holds, x: select(holds, x, otherwise), condition, value)


class AttentionMask:
    """The mask of the sequence at one point of the `batch`."""

    def __init__(self, attention: AttentionDescriptor, tensors: TensorBuffers, batch: Index) -> None:
        self._attention = attention
        self._tensors = tensors
        self._batch = batch
        self._extents = {name: tensors.tensors[x].dimensions[2] for name, x in LENGTHS.items()}
        self._lengths = {name: self._length(name) for name in LENGTHS}

    def _length(self, name: str) -> Expression:
        """One that is out of range counts as the nearest in range."""
        extent = self._extents[name]
        if name not in self._tensors.tensors:
            return Position(ZERO + extent)
        given = self._tensors.read(name, (self._batch, ZERO, ZERO, ZERO))
        return computed(I32, lambda x: x.builder.minimum(x.builder.maximum(x, 0), extent), given)

    def _is_filled(self, name: str, position: Index) -> Expression | None:
        """Whether a position is no padding, if any may be."""
        if name not in self._tensors.tensors:
            return None
        return _compared(operator.lt, Position(position), self._lengths[name])

    def _last_key(self, query: Index) -> Expression:
        """That of a query under a causal mask."""
        if self._attention.mask == "causal":
            return Position(query)
        lengths = self._lengths["q_lengths"], self._lengths["kv_lengths"]
        return computed(I32, lambda x, queries, keys: x + (keys - queries), Position(query), *lengths)

    def _may_see(self, queries: Span, keys: Span) -> Expression | None:
        """False only if none of the queries sees any of the keys, and exact for one pair. None if all do."""
        conditions = [self._is_filled("q_lengths", queries[0]), self._is_filled("kv_lengths", keys[0])]
        if self._attention.mask != "none":
            conditions.append(_compared(operator.le, Position(keys[0]), self._last_key(queries[1])))
        window = self._attention.window
        if window is not None and window < max(self._extents.values()):
            conditions.append(_compared(operator.gt, Position(keys[1]), self._last_key(queries[0] - window)))
        needed = [x for x in conditions if x is not None]
        return functools.reduce(functools.partial(_compared, operator.and_), needed) if needed else None

    def if_seen(self, query: Index, key: Index, value: Expression, otherwise: float) -> Expression:
        return _where(self._may_see((query, query), (key, key)), value, otherwise)

    def without_padding(self, lengths: str, position: Index, element: Expression) -> Expression:
        """Zero in place of padding, which may hold NaNs that a weight of zero would not stop."""
        return _where(self._is_filled(lengths, position), element, 0)

    def ceiling(self, queries: Span, keys: Span, type: Type) -> Expression | None:
        """A bound on the scores of a block: minus infinity if it is hidden, and otherwise infinity."""
        may_see = self._may_see(queries, keys)
        unbounded = Apply(type, lambda builder, _: builder.constant(math.inf, type), cost=0)
        return may_see and _where(may_see, unbounded, -math.inf)
