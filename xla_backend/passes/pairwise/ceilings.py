"""Works out which blocks of a plane add nothing to its folds, by interval arithmetic on their terms.

The result is ordinary HLO on arrays with one element for each block, so it sees masks of any origin. A block
is only given up if no value changes by it: zero times a NaN or an infinity still counts.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import PLAINLY_HIDDEN
from transfer.element_type import F32, F64, PRED, S32, S64, ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, constant, where
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.hlo.widening import holds, largest_integers
from xla_backend.passes.pairwise.digits import SIDES
from xla_backend.passes.pairwise.folds import Folds, Request, on_side
from xla_backend.passes.pairwise.terms import HALVES, applied

_FLOATS = (*HALVES, F32, F64)
_ROUNDING_MARGIN = 1.001
"""A short product exceeds the sum of its terms' magnitudes by less than this factor."""


class Interval(NamedTuple):
    """Where `is_known`, a term is no NaN and lies between the ends. False is below true."""

    low: Array
    high: Array
    is_known: Array

    @property
    def is_finite(self) -> Array:
        return self.is_known & apply("is_finite", self.low) & apply("is_finite", self.high)

    def is_within(self, limit: int) -> Array:
        return self.is_known & (self.low >= -limit) & (self.high <= limit)


def _hull(corners: Sequence[Array], is_known: Array) -> Interval:
    low, high = (functools.reduce(functools.partial(apply, x), corners) for x in ("minimum", "maximum"))
    return Interval(low, high, is_known)


def _truth(must: Array, may: Array) -> Interval:
    """Booleans are always known, since they can say that nothing is."""
    return Interval(must, may, constant(True, PRED).reshape(*[1] * must.rank))


# One rule for each op. It gives None for what it cannot bound.


def _rising(term: Instruction, *operands: Interval) -> Interval:
    lows, highs, known = zip(*operands, strict=True)
    return Interval(applied(term, lows), applied(term, highs), functools.reduce(operator.and_, known))


def _convert(term: Instruction, x: Interval) -> Interval | None:
    source, result = x.low.type, term.element_type
    keeps_order = result in _FLOATS or source is PRED or (result is not PRED and holds(result, source))
    return _rising(term, x) if keeps_order else None


def _negate(_: Instruction | None, x: Interval) -> Interval:
    is_known = x.is_known if x.low.type.is_float else x.is_within(largest_integers(x.low.type)[1])
    return Interval(-x.high, -x.low, is_known)


def _absolute(_: Instruction, x: Interval) -> Interval:
    negated = _negate(None, x)
    low = apply("maximum", apply("maximum", x.low, negated.low), 0)
    return Interval(low, apply("maximum", x.high, negated.high), negated.is_known)


def _add(_: Instruction, x: Interval, y: Interval) -> Interval:
    if x.low.type.is_float:
        crossed = x.low + y.high, x.high + y.low
        is_known = x.is_known & y.is_known & (crossed[0] == crossed[0]) & (crossed[1] == crossed[1])
    else:
        limit = largest_integers(x.low.type)[1] // 2
        is_known = x.is_within(limit) & y.is_within(limit)
    return Interval(x.low + y.low, x.high + y.high, is_known)


def _multiply(term: Instruction, x: Interval, y: Interval) -> Interval:
    ends = ([z.low] if z.low is z.high else [z.low, z.high] for z in (x, y))
    corners = [a * b for a, b in itertools.product(*ends)]
    if not term.element_type.is_float:
        limit = math.isqrt(largest_integers(term.element_type)[1])
        return _hull(corners, x.is_within(limit) & y.is_within(limit))
    is_safe = (x.is_finite | (y.low > 0) | (y.high < 0)) & (y.is_finite | (x.low > 0) | (x.high < 0))
    return _hull(corners, x.is_known & y.is_known & is_safe)


def _divide(term: Instruction, x: Interval, y: Interval) -> Interval | None:
    if not term.element_type.is_float:
        return None
    corners = [a / b for a in (x.low, x.high) for b in (y.low, y.high)]
    return _hull(corners, x.is_known & y.is_finite & ((y.low > 0) | (y.high < 0)))


def _not(_: Instruction | None, x: Interval) -> Interval:
    return _truth(~x.high, ~x.low)


def _compare(term: Instruction, x: Interval, y: Interval) -> Interval | None:
    if term.attributes.total_order:
        return None
    direction = term.attributes.comparison_direction
    if direction in ("EQ", "NE"):
        must, may = (x.high <= y.low) & (y.high <= x.low), (x.low <= y.high) & (y.low <= x.high)
        must, may = (must, may) if direction == "EQ" else (~may, ~must)
    else:
        extremes = applied(term, [x.high, y.low]), applied(term, [x.low, y.high])
        must, may = extremes if direction in ("LT", "LE") else extremes[::-1]
    is_known = x.is_known & y.is_known
    return _truth(must & is_known, may | ~is_known)


def _select(_: Instruction, condition: Interval, x: Interval, y: Interval) -> Interval:
    def pick(on_true: Array, on_false: Array, opcode: str) -> Array:
        either = apply(opcode, on_true, on_false)
        return where(condition.low, on_true, where(condition.high, either, on_false))

    is_known = pick(x.is_known, y.is_known, "and")
    return Interval(pick(x.low, y.low, "minimum"), pick(x.high, y.high, "maximum"), is_known)


_Rule = Callable[..., Interval | None]
_ANY_TYPE: dict[str, _Rule] = {
    "compare": _compare,
    "convert": _convert,
    "maximum": _rising,
    "minimum": _rising,
    "select": _select,
}
_NUMBERS: dict[str, _Rule] = {
    **dict.fromkeys(("exponential", "logistic", "tanh"), _rising),
    "abs": _absolute,
    "add": _add,
    "divide": _divide,
    "multiply": _multiply,
    "negate": _negate,
    "subtract": lambda term, x, y: _add(term, x, _negate(term, y)),
}
_RULES: dict[ElementType, dict[str, _Rule]] = {
    **dict.fromkeys((*_FLOATS, S32, S64), _ANY_TYPE | _NUMBERS),
    PRED: _ANY_TYPE | {"and": _rising, "or": _rising, "not": _not},
}
"""By the type of the result."""


def _extremes(element_type: ElementType) -> tuple[float, float]:
    if element_type is PRED:
        return False, True
    return (-np.inf, np.inf) if element_type.is_float else largest_integers(element_type)


def _reduce_blocks(array: Array, opcode: str, identity: float, block: int) -> Array:
    """The extreme in each block of the last two dimensions."""
    *batch, rows, columns = array.shape
    sizes = [min(size, block) for size in (rows, columns)]
    counts = [ceil_divide(size, block) for size in (rows, columns)]
    if sizes == [1, 1]:
        return array
    spare = [
        count * size - length for count, size, length in zip(counts, sizes, (rows, columns), strict=True)
    ]
    padded = Array(ops.pad(array.instruction, identity, [0] * array.rank, [*[0] * len(batch), *spare]))
    blocks = padded.reshape(*batch, counts[0], sizes[0], counts[1], sizes[1])
    return blocks.reduce(opcode, identity, -3, -1).reshape(*batch, *counts)


def _largest_magnitude(matrix: Array, element_type: ElementType) -> Array:
    return abs(matrix.astype(element_type)).reduce("maximum", 0, -2, -1)


class Ceilings:
    """Bounds the terms of one plane in each of its blocks."""

    def __init__(self, folds: Folds, block: int) -> None:
        self.terms = terms = folds.terms
        self.block = block
        self._intervals = {folds.weight: self._exactly(constant(0, terms.type))}
        """They are those of a block whose weights are all zero."""
        cone = list(terms.cone(x.score or x.term for x in folds.requests))
        self.has_mask = any(terms.is_input(x) and terms.sides[x] and folds.is_early(x) for x in cone)
        """Whether anything but the products could tell one block from another."""
        self.masks = {x.operands[0] for x in cone if self._hides_outright(x)}
        """Where there are such conditions, they alone are followed. That spares reading the factors again."""

    def _hides_outright(self, term: Instruction) -> bool:
        """Whether it puts a very low constant in place of some scores, so that their size does not matter."""
        if term.opcode != "select" or not term.element_type.is_float:
            return False
        steady = [x for x in term.operands[1:] if all(y.opcode != "parameter" for y in post_order([x]))]
        return any(evaluate_constant(x) < PLAINLY_HIDDEN for x in steady)

    def _ones(self, scalar: Array) -> Array:
        return scalar.reshape(*[1] * len(self.terms.extents(0)))

    def _exactly(self, scalar: Array) -> Interval:
        array = self._ones(scalar)
        return Interval(array, array, array == array)

    def _unknown(self, element_type: ElementType) -> Interval:
        false, true = (self._ones(constant(x, PRED)) for x in (False, True))
        anything = self._ones(constant(0, element_type))
        return _truth(false, true) if element_type is PRED else Interval(anything, anything, false)

    def _of_input(self, term: Instruction) -> Interval | None:
        element_type = term.element_type
        if element_type.is_float and element_type not in _FLOATS:
            return None
        array = self.terms.array_of(term)
        lowest, highest = _extremes(element_type)
        low = _reduce_blocks(array, "minimum", highest, self.block)
        high = _reduce_blocks(array, "maximum", lowest, self.block)
        return Interval(low, high, low <= high) if element_type.is_float else _truth(low, high)

    def _of_product(self, term: Instruction) -> Interval:
        terms, product = self.terms, self.terms.products[term]
        matrices = [terms.matrix_of(product.factors[side], side, product.depth) for side in SIDES]
        left, right = (_largest_magnitude(x, terms.type) for x in matrices)
        bound = left * right * (_ROUNDING_MARGIN * matrices[0].shape[-1])
        return Interval(-bound, bound, apply("is_finite", bound))

    def _bound(self, term: Instruction) -> Interval | None:
        if term.opcode == "constant":
            return self._exactly(Array(term.with_operands(())))
        if self.terms.is_input(term):
            return self._of_input(term)
        if term in self.terms.products:
            return None if self.masks else self._of_product(term)
        rule = _RULES.get(term.element_type, _ANY_TYPE).get(term.opcode)
        operands = [self._intervals[x] for x in term.operands]
        if term.opcode == "select" and term.operands[0] in self.masks:
            operands[1:] = map(self._behind_mask, term.operands[1:], itertools.repeat(term.operands[0]))
        return rule and rule(term, *operands)

    def _behind_mask(self, arm: Instruction, mask: Instruction) -> Interval:
        """What a mask lets through is not worth bounding, unless another mask acts on it."""
        cone = set(self.terms.cone([arm]))
        is_plain = cone.isdisjoint(self.masks - {mask}) and not cone.isdisjoint(self.terms.products)
        return self._unknown(arm.element_type) if is_plain else self._intervals[arm]

    def _interval(self, term: Instruction) -> Interval:
        for x in self.terms.cone([term]):
            if x not in self._intervals:
                self._intervals[x] = self._bound(x) or self._unknown(x.element_type)
        return self._intervals[term]

    def _is_harmless(self, request: Request, covers_matrices: bool) -> Array:
        """Whether a block adds nothing to a fold."""
        low, high, is_known = self._interval(request.term)
        if request.kind == "maximum":
            return is_known & (high == -np.inf)
        is_zero = is_known & (low == 0) & (high == 0)
        if request.matrix is None or not covers_matrices:
            return is_zero
        matrix = self.terms.matrix_of(request.matrix.view, 1 - request.kept, request.matrix.width)
        return is_zero & apply("is_finite", _largest_magnitude(matrix, self.terms.type))

    def of(self, requests: Sequence[Request], covers_matrices: bool) -> Array:
        """The ceilings of the op that serves these requests. The first gives its side and score."""
        kept, score = requests[0].kept, requests[0].score
        scores = self._interval(score) if score else self._exactly(constant(-np.inf, self.terms.type))
        conditions = (self._is_harmless(x, covers_matrices) for x in requests)
        is_harmless = functools.reduce(operator.and_, conditions, scores.is_known)
        ceilings = on_side(where(is_harmless, scores.high, np.inf), kept)
        counts = [ceil_divide(length, self.block) for length in self.terms.extents(kept)[-2:]]
        return ceilings.broadcast_to([*ceilings.shape[:-2], *counts])
