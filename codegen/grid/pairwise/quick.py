"""Quick forms of the dearer ops in scores and terms, for values that come from a unit's product.

Those are already off by a few roundings, and these forms add a few more. They have no branch, so an item
works on all its pairs at once. Whether an op takes its quick form depends only on what it is computed from,
so all kernels that remake a score give it the same bits.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

from codegen.grid.pairwise.totals import pair_work
from codegen.ir import F32, Value
from codegen.math import coefficients
from codegen.math.exponential import LOG2_E, exp
from codegen.math.primitives import multiply_add, polynomial, select
from codegen.targets.grid import Grid, QuickMath
from codegen.tensor.expression import Apply, Elementwise, Expression
from codegen.tensor.pairwise import PairwiseFold

_TANH_SERIES_END = 0.7


def quick_math(problem: PairwiseFold, grid: Grid) -> QuickMath | None:
    """The grid's quick instructions, if the problem allows them."""
    return grid.quick_math if problem.type is F32 and not problem.keeps_subnormals else None


def quick_exp(math: QuickMath, x: Value, scale: float = 1.0) -> Value:
    """`exp(scale * x)`."""
    return x.builder.spelled(math.exp2, F32, operand=x * (scale * LOG2_E))


def exp_for(problem: PairwiseFold, grid: Grid) -> Callable[[Value], Value]:
    """The exponential of a softmax whose products come from a unit."""
    math = quick_math(problem, grid)
    return functools.partial(quick_exp, math) if math else exp


def _logistic(math: QuickMath, x: Value, scale: float = 1.0) -> Value:
    return x.builder.spelled(math.reciprocal, F32, operand=quick_exp(math, x, -scale) + 1)


def _tanh(math: QuickMath, x: Value) -> Value:
    square = x * x
    near_zero = multiply_add(square * x, polynomial(square, coefficients.TANH_F32), x)
    return select(abs(x) < _TANH_SERIES_END, near_zero, multiply_add(_logistic(math, x, -2), -2, 1))


def _divide(_: QuickMath, x: Value, divisor: Value) -> Value:
    """Many pairs share the divisor, and so its reciprocal. One correction keeps exact quotients exact."""
    reciprocal = 1 / divisor
    estimate = x * reciprocal
    corrected = multiply_add(-multiply_add(estimate, divisor, -x), reciprocal, estimate)
    return select(corrected.ne(corrected), estimate, corrected)


_FORMS: dict[str, tuple[Callable[..., Value], int]] = {
    "divide": (_divide, 5),
    "exponential": (quick_exp, 2),
    "logistic": (_logistic, 4),
    "tanh": (_tanh, 14),
}
"""Each with its cost. They are for ops whose first operand alone comes from a product."""


def _copy(node: Apply, copies: Mapping[Expression, Expression], math: QuickMath) -> Apply:
    operands = [copies.get(x, x) for x in node.operands]
    suits = node.type is F32 and not any(x in copies for x in node.operands[1:])
    if not isinstance(node, Elementwise):
        return Apply(node.type, node.function, operands, node.cost)
    if not (suits and node.opcode in _FORMS):
        return Elementwise(node.opcode, node.type, node.function, operands, node.cost)
    form, cost = _FORMS[node.opcode]
    return Apply(F32, lambda _, values: form(math, *values), operands, cost)


def quickened(problem: PairwiseFold, products: Iterable[Expression], math: QuickMath) -> PairwiseFold:
    """The problem with quick forms for what is computed from those products' values."""
    copies = {x: x for x in products}
    for node, _, operands in pair_work(problem):
        if isinstance(node, Apply) and any(x in copies for x in operands):
            copies[node] = _copy(node, copies, math)
    softmax = problem.softmax
    return dataclasses.replace(
        problem,
        softmax=softmax and dataclasses.replace(softmax, score=copies.get(softmax.score, softmax.score)),
        folds=[dataclasses.replace(x, term=copies.get(x.term, x.term)) for x in problem.folds],
        mixes=[dataclasses.replace(x, term=copies.get(x.term, x.term)) for x in problem.mixes],
    )
