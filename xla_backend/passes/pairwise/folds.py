"""Turns the consumers of a plane into *requests* for folds, and small ops on what those give.

In a softmax, the sum waits for the maximum and the product waits for the sum. But a term `f(score)` that is
made of `exp(score - x)` and of factors that are constant along the folded side equals
`exp(score - peak) * f(peak)`. The first part can be folded in one pass, and the second is applied afterwards.
It is the program's own expression, so a line with no finite peak gets what the program gives it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from transfer.element_type import F16
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.arrays import Array, apply, where
from xla_backend.hlo.attributes import FoldKind
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.passes.pairwise.digits import (
    COLUMNS,
    SIDES,
    Layout,
    Unsuited,
    View,
    arranged,
    joined,
    volume,
)
from xla_backend.passes.pairwise.planes import Consumer
from xla_backend.passes.pairwise.terms import HALVES, Terms


class Matrix(NamedTuple):
    """What a mix multiplies its term by."""

    view: View
    width: Layout
    is_narrow: bool
    """Whether it has 16 bits, to which the term may be rounded."""


class Request(NamedTuple):
    """A fold of a term, with a result for each position of the `kept` side."""

    kept: int
    kind: FoldKind | Literal["peak"]
    term: Instruction
    matrix: Matrix | None = None
    score: Instruction | None = None
    """If the term has the weight of an online softmax, its score."""


class _Factored(NamedTuple):
    """A term as the product of `varying` parts, one of which holds the weight, and a `factor`."""

    score: Instruction
    varying: list[Instruction]
    factor: Array


def on_side(array: Array, kept: int) -> Array:
    """Turns `[..., rows, columns]` into `[..., kept, folded]`, and back."""
    return array.transposed if kept == COLUMNS else array


def _multiplicands(term: Instruction) -> Iterator[Instruction]:
    if term.opcode == "multiply":
        for operand in term.operands:
            yield from _multiplicands(operand)
    else:
        yield term


def _is_zero(term: Instruction) -> bool:
    while term.opcode == "convert":
        (term,) = term.operands
    return bool(traits.splat_value(term) == 0)


class Folds:
    """The requests of one plane, and what replaces each of its consumers.

    `stages` gives for each value of the computation how many consumers of planes lie on a path to it.
    """

    def __init__(self, terms: Terms, stages: Mapping[Instruction, int]) -> None:
        self.terms = terms
        self.weight = terms.leaf("weight", terms.type, SIDES)
        self.requests: dict[Request, Array] = {}
        """Each with a parameter that stands for its totals, as `[*batch, kept, width]`."""
        self.replaced: dict[Instruction, Instruction] = {}
        self._stages = stages
        self._first_stage = min(stages[x.op] for x in terms.consumed)
        self._scores = {(self._kept(x), terms.consumed[x]) for x in terms.consumed if x.kind == "maximum"}
        for consumer in sorted(terms.consumed, key=lambda x: ("mix", "add", "maximum").index(x.kind)):
            self.replaced[consumer.op] = self._finished(consumer, self._totals(consumer))

    def is_early(self, term: Instruction) -> bool:
        """Whether the term surely needs no result of this plane's folds."""
        leaves = list(post_order([term]))
        views = [self.terms.views[x] for x in leaves if x in self.terms.views]
        views += [view for x in leaves if x in self.terms.products for view in self.terms.products[x].factors]
        return all(self._stages.get(view.value, 0) < self._first_stage for view in views)

    def _kept(self, consumer: Consumer) -> int:
        """The side that stays. If a reduction takes both, the rows are reduced afterwards."""
        costs = self.terms.plane.costs
        # A streamed pass sums its products in another order, so no other pass may remake them.
        shortest = max(costs.shortest_folded_side, costs.most_streamed_lines + 1)
        folded = joined(consumer.folded)
        others = joined(consumer.matrix.layout) if consumer.matrix else ()
        for kept in SIDES:
            own, other = (self.terms.side_digits[side] for side in (kept, 1 - kept))
            is_long = volume(own) >= costs.fewest_pair_lines and volume(other) >= shortest
            if is_long and set(other) <= set(folded) and set(own).isdisjoint(others):
                return kept
        raise Unsuited

    def _ask(self, request: Request) -> Array:
        if request not in self.requests:
            width = volume(request.matrix.width) if request.matrix else 1
            shape = Shape(self.terms.type, (*self.terms.extents(request.kept)[:-1], width))
            self.requests[request] = Array(ops.parameter(shape))
        return self.requests[request]

    def _peak(self, kept: int, score: Instruction) -> Array:
        return self._ask(Request(kept, "peak", self.weight, score=score))

    def _totals(self, consumer: Consumer) -> Array:
        terms, kept = self.terms, self._kept(consumer)
        term = terms.consumed[consumer]
        matrix = None
        if consumer.matrix:
            types = {x.element_type for x in consumer.op.operands}
            matrix = Matrix(consumer.matrix, consumer.width, len(types) == 1 and types <= set(HALVES))
            is_rounded = term.opcode == "convert" and term.operands[0].element_type is terms.type
            term = term.operands[0] if is_rounded and matrix.is_narrow else term
        term = terms.shared(ops.convert(term, terms.type))
        if consumer.kind == "maximum":
            if any(x.score is term and x.kept == kept for x in self.requests):
                return self._peak(kept, term)
        elif (online := self._online(Request(kept, consumer.kind, term, matrix))) is not None:
            return online
        elif (
            consumer.matrix and term.opcode == "multiply" and self._is_mild_factor(term.operands[1], consumer)
        ):
            # A gradient's terms end with the scores' scale, which costs less once they are summed.
            scale = traits.splat_value(term.operands[1])
            return self._ask(Request(kept, consumer.kind, term.operands[0], matrix)) * float(scale)
        return self._ask(Request(kept, consumer.kind, term, matrix))

    def _is_mild_factor(self, factor: Instruction, consumer: Consumer) -> bool:
        """Whether it is a constant without which the terms stay in their range. That of f16 is too narrow."""
        value = traits.splat_value(factor)
        has_range = all(x.element_type is not F16 for x in consumer.op.operands)
        return self.terms.is_smooth and has_range and value is not None and 2.0**-8 <= abs(value) <= 2.0**8

    def _finished(self, consumer: Consumer, totals: Array) -> Instruction:
        """The consumer's own result, from the totals of one side."""
        terms = self.terms
        layout = joined(terms.batch, terms.side_digits[self._kept(consumer)], consumer.width)
        result = joined(consumer.result)
        rest = tuple(digit for digit in layout if digit not in result)
        array = arranged(View(totals.instruction, layout), [rest, result])
        opcode, identity = ("maximum", -np.inf) if consumer.kind == "maximum" else ("add", 0)
        array = array.reduce(opcode, identity, 0) if rest else array
        array = array.reshape(*consumer.op.result_dimensions)
        if consumer.matrix:
            return array.astype(consumer.op.element_type).instruction
        initial = consumer.op.operands[1]
        if traits.splat_value(initial) != identity:
            array = apply(opcode, Array(initial).astype(terms.type), array)
        return ops.make_tuple([array.astype(initial.element_type).instruction])

    # Online softmax

    def _online(self, request: Request) -> Array | None:
        """The totals of a sum, by way of one that waits for no maximum."""
        kept = request.kept
        asked = dict(self.requests)
        if factored := self._factored(request.term, kept, ()):
            score, varying, factor = factored
            request = request._replace(score=score)
            if request.kind == "add" and (totals := self._through_mix(request, varying)) is not None:
                return totals * factor
            if all(map(self.is_early, varying)):
                return self._ask(request._replace(term=self._product_of(varying))) * factor
        self.requests = asked
        return None

    def _through_mix(self, request: Request, varying: Sequence[Instruction]) -> Array | None:
        """The sum of `x * (a @ b.T)` as that of `a * (x @ b)`. In a gradient, `x @ b` is the output."""
        terms, kept = self.terms, request.kept
        leaf = next((x for x in varying if x in terms.products), None)
        if leaf is None:
            return None
        others = list(varying)
        others.remove(leaf)
        if not all(map(self.is_early, others)):
            return None
        product = terms.products[leaf]
        own, other = product.factors[kept], product.factors[1 - kept]
        is_narrow = other.value.element_type in HALVES
        matrix = Matrix(other, product.depth, is_narrow)
        mix = request._replace(kind="mix", term=self._product_of(others), matrix=matrix)
        if is_narrow and mix not in self.requests and product.dot.element_type not in HALVES:
            return None  # The program rounds nothing on this way.
        return (self._ask(mix) * terms.matrix_of(own, kept, product.depth).astype(terms.type)).sum(-1)

    def _product_of(self, parts: Sequence[Instruction]) -> Instruction:
        """The parts in one order, so that equal products are one term."""
        ordered = sorted(parts, key=list(self.terms.sides).index)
        return self.terms.shared(functools.reduce(functools.partial(ops.elementwise, "multiply"), ordered))

    def _is_steady(self, term: Instruction, kept: int) -> bool:
        return self.terms.sides[term] <= {kept}

    def _steady(self, term: Instruction, kept: int) -> Array:
        return on_side(self.terms.array_of(term), kept)

    def _factored(self, term: Instruction, kept: int, conditions: Sequence[Instruction]) -> _Factored | None:
        """`conditions` are those of the selects through which the term reaches its fold."""
        if term.opcode == "exponential":
            shifted = self._at_peak(term.operands[0], kept)
            return shifted and _Factored(shifted[0], [self.weight], apply("exponential", shifted[1]))
        if term.opcode == "select" and _is_zero(term.operands[2]):
            return self._factored_select(term, kept, conditions)
        if term.opcode == "divide" and self._is_steady(term.operands[1], kept):
            inner = self._factored(term.operands[0], kept, conditions)
            return inner and inner._replace(factor=inner.factor / self._steady(term.operands[1], kept))
        parts = list(_multiplicands(term))
        for number, part in enumerate(parts if len(parts) > 1 else ()):
            if inner := self._factored(part, kept, conditions):
                others = [*parts[:number], *parts[number + 1 :]]
                factor = inner.factor
                for x in others:
                    factor = factor * self._steady(x, kept) if self._is_steady(x, kept) else factor
                varying = [x for x in others if not self._is_steady(x, kept)]
                return _Factored(inner.score, [*inner.varying, *varying], factor)
        return None

    def _at_peak(self, term: Instruction, kept: int) -> tuple[Instruction, Array] | None:
        """If the term is a score less some steady values, that score and the term's value at the peak."""
        if term.opcode != "subtract" or not self._is_steady(term.operands[1], kept):
            return None
        score, shift = term.operands
        found = (
            (score, self._peak(kept, score)) if (kept, score) in self._scores else self._at_peak(score, kept)
        )
        return found and (found[0], found[1] - self._steady(shift, kept))

    def _factored_select(
        self, select: Instruction, kept: int, conditions: Sequence[Instruction]
    ) -> _Factored | None:
        """A factor that is not finite must not reach a line in which the select never takes it."""
        terms = self.terms
        condition, taken, _ = select.operands
        conditions = [*conditions, condition]
        inner = self._factored(taken, kept, conditions)
        if inner is None:
            return None
        is_odd = ~apply("is_finite", inner.factor)
        is_met = terms.standing_for(on_side(is_odd, kept), kept)
        for x in conditions:
            is_met = ops.elementwise("and", is_met, x)
        count = self._ask(Request(kept, "add", terms.shared(ops.convert(is_met, terms.type))))
        term = terms.shared(ops.select(condition, self._product_of(inner.varying), 0))
        return _Factored(inner.score, [term], where(is_odd & (count == 0), 1, inner.factor))
