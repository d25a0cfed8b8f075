"""States attention and its gradient as pairwise folds, so that no array over pairs is ever stored."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from codegen.ir import Value
from codegen.math.exponential import exp
from codegen.math.logarithm import log
from codegen.math.primitives import select
from codegen.targets.grid import Grid
from codegen.targets.target import Target
from codegen.tensor.expression import Buffer, Elementwise, Expression, Placeholder, Read
from codegen.tensor.index import ZERO, Axis, Index, by_stride, flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import Ceilings, Mix, PairProduct, PairwiseFold, Softmax, part_count
from codegen.tensor.problems import Map, Problem, Store
from stream_executor.dnn.attention_masks import AttentionMask, Span
from stream_executor.dnn.buffers import TensorBuffers, computed, format_of, scaling_type, summation
from stream_executor.dnn.descriptors import Operation

_EXPONENTIAL_COST = 12
_OF_KEYS = frozenset({"k", "v", "dk", "dv"})
"""The tensors that have a row for each key. The others have one for each query."""


class _Attention:
    """The axes, and what both directions compute from them. A `member` is a head of q within its group."""

    def __init__(self, operation: Operation, tensors: TensorBuffers, target: Target | Grid) -> None:
        assert operation.attention
        self.tensors = tensors
        self.target = target
        self.scale = operation.attention.scale
        q, v = (tensors.tensors[name] for name in "qv")
        self.type, self.format = scaling_type(q.dtype), format_of(q.dtype)
        self.batch, self.group, self.key, self.width = map(Axis, v.dimensions)
        self.member = Axis(q.dimensions[1] // self.group.extent)
        self.query, self.depth = map(Axis, q.dimensions[2:])
        self.heads = [self.batch, self.group, self.member]
        self.rows = [*self.heads, self.query]
        self.mask = AttentionMask(operation.attention, tensors, self.batch.index)
        self.problems: list[Problem] = []
        self.intermediates: list[Buffer] = []

    def point(self, name: str, last: Index) -> tuple[Index, ...]:
        if name in _OF_KEYS:
            return self.batch.index, self.group.index, self.key.index, last
        return self.batch.index, flatten([self.group, self.member]), self.query.index, last

    def load(self, name: str, last: Index) -> Expression:
        return self.tensors.load(name, self.point(name, last), self.type)

    def store(self, name: str, last: Index, value: Expression) -> Store:
        return self.tensors.store(name, self.point(name, last), value)

    def intermediate(self, axes: Sequence[Axis], value: Expression) -> tuple[Store, Read]:
        """The store of a value in the workspace, and the read of it by a later problem."""
        buffer = Buffer(self.type, volume(axes))
        self.intermediates.append(buffer)
        return Store(buffer, flatten(axes), value), Read(buffer, flatten(axes))

    def product(self, of_queries: str, of_keys: str, depth: Axis, kept: Axis) -> PairProduct:
        names = (of_keys, of_queries) if kept is self.key else (of_queries, of_keys)
        left, right = (self.tensors.read(name, self.point(name, depth.index)) for name in names)
        return PairProduct(
            depth=depth, kept=left, folded=right, format=self.format, value=Placeholder(self.type)
        )

    def mix(self, term: Expression, name: str, width: Axis) -> Mix:
        """The terms times the named tensor, with no stores yet."""
        lengths, side = ("kv_lengths", self.key) if name in _OF_KEYS else ("q_lengths", self.query)
        element = self.tensors.read(name, self.point(name, width.index))
        matrix = self.mask.without_padding(lengths, side.index, element)
        return Mix(
            term=term, width=width, matrix=matrix, format=self.format, total=Placeholder(self.type), stores=()
        )

    def scaled(self, value: Expression) -> Expression:
        return computed(self.type, lambda x: x * self.scale, value)

    def score(self, product: PairProduct) -> Expression:
        score = self.scaled(product.value)
        if "bias" not in self.tensors.tensors:
            return score
        return computed(self.type, operator.add, score, self.load("bias", self.key.index))

    def if_seen(self, value: Expression, otherwise: float) -> Expression:
        return self.mask.if_seen(self.query.index, self.key.index, value, otherwise)

    def empty_fold(
        self, batch: Sequence[Axis], kept: Axis, folded: Axis, has_crosses: bool = False
    ) -> PairwiseFold:
        """A fold that has its parts and skips the hidden blocks, but computes nothing yet."""
        costs = self.target.costs.passes
        block = costs.pair_block
        numbers = {side: Axis(ceil_divide(side.extent, block)) for side in (kept, folded)}

        def span(side: Axis) -> Span:
            if side not in numbers:
                return side.index, side.index
            first = numbers[side].index * block
            return first, first + min(block - 1, side.high)

        ceiling = self.mask.ceiling(span(self.query), span(self.key), self.type)
        ceilings = None
        if ceiling is not None:
            ceilings = Ceilings(kept_block=numbers[kept], folded_block=numbers[folded], value=ceiling)
        return PairwiseFold(
            part=Axis(part_count([x.extent for x in (*batch, kept, folded)], block, has_crosses, costs)),
            batch=batch,
            kept=kept,
            folded=folded,
            block=block,
            type=self.type,
            products=(),
            softmax=None,
            folds=(),
            mixes=(),
            ceilings=ceilings,
            keeps_subnormals=False,
        )


def _each(read: Read, axis: Axis) -> list[Expression]:
    return [read.at({axis: ZERO + number}) for number in range(axis.extent)]


def _rescaling(own: Value, common: Value) -> Value:
    """The factor that brings a part's totals to the common peak. Both peaks may be minus infinity."""
    return select(own.eq(common), own.builder.constant(1, own.type), exp(own - common))


class _Forward(_Attention):
    """An online softmax leaves each part's totals in the workspace, and two maps normalise them."""

    def state(self) -> None:
        # A single query's heads are the lines of one task, which then reads their keys only once.
        kept = self.member if self.query.extent == 1 else self.query
        fold = self.empty_fold([x for x in self.rows if x is not kept], kept, self.key)
        lines = [fold.part, *self.rows]
        product = self.product("q", "k", self.depth, kept)
        weight, peak, mass = (Placeholder(self.type) for _ in range(3))
        (peak_store, peaks), (mass_store, masses) = (self.intermediate(lines, x) for x in (peak, mass))
        score = self.if_seen(self.score(product), -math.inf)
        softmax = Softmax(score=score, weight=weight, peak=peak, mass=mass, stores=[peak_store, mass_store])
        mix = self.mix(weight, "v", self.width)
        sum_store, sums = self.intermediate([*lines, self.width], mix.total)
        mixes = [replace(mix, stores=[sum_store])]
        self.problems.append(replace(fold, products=[product], softmax=softmax, mixes=mixes))
        shares = self._state_shares(_each(peaks, fold.part), _each(masses, fold.part))
        store = self.store("o", self.width.index, self._weighted(_each(sums, fold.part), shares))
        self.problems.append(Map(axes=by_stride([*self.rows, self.width], store.offset), stores=[store]))

    def _weighted(self, values: Sequence[Expression], weights: Sequence[Expression]) -> Expression:
        terms = (computed(self.type, operator.mul, *pair) for pair in zip(values, weights, strict=True))
        return functools.reduce(functools.partial(computed, self.type, operator.add), terms)

    def _state_shares(self, peaks: Sequence[Expression], masses: Sequence[Expression]) -> list[Read]:
        """Store the statistics, and what each part's sums count for. A query that sees no key has no mass."""
        type = self.type
        peak = computed(type, lambda *x: functools.reduce(x[0].builder.maximum, x), *peaks)
        factors = [computed(type, _rescaling, x, peak, cost=_EXPONENTIAL_COST) for x in peaks]
        mass = self._weighted(masses, factors)
        shares = (computed(type, lambda x, y: select(y.eq(0), y, x / y), x, mass) for x in factors)
        stored = [self.intermediate(self.rows, share) for share in shares]
        stores = [store for store, _ in stored]
        statistic = computed(type, lambda x, y: x + log(y), peak, mass, cost=_EXPONENTIAL_COST)
        for name, value in {"statistics": statistic, "peaks": peak, "masses": mass}.items():
            if name in self.tensors.tensors:
                stores.append(self.store(name, ZERO, value))
        self.problems.append(Map(axes=self.rows, stores=stores))
        return [read for _, read in stored]


class _Backward(_Attention):
    """Remakes the probabilities from the statistics. Each sum has one order, so no atomics are needed."""

    def state(self) -> None:
        self._state_rows()
        costs = self.target.costs.libraries
        if isinstance(self.target, Target) and volume(self.heads) >= costs.fewest_crossed_heads:
            self._state_pass(self.query, self.key, ["dq"], ["dk", "dv"])
        else:
            self._state_pass(self.query, self.key, ["dq"])
            self._state_pass(self.key, self.query, ["dk", "dv"])

    def _state_rows(self) -> None:
        """Store each query's mean gradient of the probabilities, and what to subtract from its scores."""
        mean = Placeholder(self.type)
        term = computed(self.type, operator.mul, *(self.load(x, self.width.index) for x in ("o", "do")))
        # With a shift of infinity, a query that sees no key has probabilities of zero.
        shift = computed(self.type, lambda x: select(x.eq(-math.inf), -x, x), self.load("statistics", ZERO))
        mean_store, self._mean = self.intermediate(self.rows, mean)
        shift_store, self._shift = self.intermediate(self.rows, shift)
        self.problems.append(summation(self.rows, [self.width], term, mean, [mean_store, shift_store]))

    def _state_pass(
        self, kept: Axis, folded: Axis, mixed: Sequence[str], crossed: Sequence[str] = ()
    ) -> None:
        """One pass over the pairs, for some gradients of its kept side and some of its folded one."""
        type = self.type
        fold = self.empty_fold(self.heads, kept, folded, has_crosses=bool(crossed))
        products = [self.product("q", "k", self.depth, kept), self.product("do", "v", self.width, kept)]
        exponent = computed(type, operator.sub, self.score(products[0]), self._shift)
        probability = Elementwise("exponential", type, lambda _, x: exp(x[0]), [exponent], _EXPONENTIAL_COST)
        d_score = computed(
            type, lambda p, dp, mean: p * (dp - mean), probability, products[1].value, self._mean
        )
        d_score = self.if_seen(d_score, 0)
        gradients = {
            "dq": self.mix(d_score, "k", self.depth),
            "dk": self.mix(d_score, "q", self.depth),
            "dv": self.mix(self.if_seen(probability, 0), "do", self.width),
        }
        joins: list[Problem] = []
        mixes = [self._stored(x, gradients[x], [] if crossed else [fold.part], joins) for x in mixed]
        crosses = [self._stored(x, gradients[x], [fold.part], joins) for x in crossed]
        self.problems += [replace(fold, products=products, mixes=mixes, crosses=crosses), *joins]

    def _stored(self, name: str, mix: Mix, parts: Sequence[Axis], joins: list[Problem]) -> Mix:
        """The mix with its store. If parts or a group's heads share a gradient, a new join sums theirs."""
        is_of_keys = name in _OF_KEYS
        shared = [*parts, self.member] if is_of_keys else parts
        axes = [*([self.batch, self.group, self.key] if is_of_keys else self.rows), mix.width]
        total = mix.total if volume(shared) == 1 else Placeholder(self.type)
        store = self.store(name, mix.width.index, total if name == "dv" else self.scaled(total))
        if total is mix.total:
            return replace(mix, stores=[store])
        partial_store, partial = self.intermediate([*shared, *axes], mix.total)
        joins.append(summation(axes, shared, partial, total, [store]))
        return replace(mix, stores=[partial_store])


def state_attention(
    operation: Operation, tensors: TensorBuffers, target: Target | Grid
) -> tuple[list[Problem], list[Buffer]]:
    """The problems in their order, and the buffers that pass between them."""
    direction = _Forward if operation.kind == "attention_forward" else _Backward
    attention = direction(operation, tensors, target)
    attention.state()
    return attention.problems, attention.intermediates
