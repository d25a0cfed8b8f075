"""Quick forms of the dearer ops in scores and terms, for values that come from a unit's product.

Those are already off by a few roundings, and these forms add a few more. They have no branch, so an item
works on all its pairs at once. Whether an op takes its quick form depends only on what it is computed from,
so all kernels that remake a score give it the same bits.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import frexp

from codegen.grid.pairwise.totals import pair_work
from codegen.ir import F32, Builder, Value
from codegen.ir.arithmetic import known
from codegen.math import coefficients
from codegen.math.exponential import LOG2_E, exp
from codegen.math.primitives import multiply_add, polynomial, select
from codegen.targets.grid import Grid, QuickMath
from codegen.tensor.expression import Apply, Elementwise, Expression, Step
from codegen.tensor.pairwise import PairwiseFold

_TANH_SERIES_END = 0.7
_PLAIN = "add", "multiply", "negate", "select"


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


def _subtract(_: QuickMath, x: Value, y: Value) -> Value:
    """Halving is exact, so a score's scale joins its subtraction if it is a power of two."""
    factor = known(x.operands[1]) if x.op == "multiply" else None
    is_exact = factor is not None and factor < 1 and frexp(factor)[0] == 0.5
    return multiply_add(x.operands[0], x.operands[1], -y) if is_exact else x - y


def _add_contracted(_: Builder, values: Sequence[Value]) -> Value:
    x, y = values
    return multiply_add(x.operands[0], x.operands[1], y) if x.op == "multiply" else x + y


_FORMS: dict[str, tuple[Callable[..., Value], int]] = {
    "divide": (_divide, 5),
    "exponential": (quick_exp, 2),
    "logistic": (_logistic, 4),
    "subtract": (_subtract, 1),
    "tanh": (_tanh, 14),
}
"""Each with its cost. They are for ops whose first operand alone comes from a product."""


def _finishing(problem: PairwiseFold, work: Sequence[Step]) -> set[Expression]:
    """The nodes that reach nothing but mixes, by plain arithmetic. No kernel depends on their last bits."""
    exact = {x.term for x in problem.folds} | ({problem.softmax.score} if problem.softmax else set())
    finishing: set[Expression] = set()
    for node, _, operands in reversed(work):
        if node not in exact and isinstance(node, Elementwise) and node.opcode in _PLAIN and node.type is F32:
            finishing.add(node)
        else:
            exact.update(operands)
    return finishing


def _copy(node: Apply, copies: Mapping[Expression, Expression], math: QuickMath, is_finishing: bool) -> Apply:
    operands = [copies.get(x, x) for x in node.operands]
    suits = node.type is F32 and not any(x in copies for x in node.operands[1:])
    if not isinstance(node, Elementwise):
        return Apply(node.type, node.function, operands, node.cost)
    if is_finishing and node.opcode == "add":
        return Apply(F32, _add_contracted, operands, node.cost)
    if not (suits and node.opcode in _FORMS):
        return Elementwise(node.opcode, node.type, node.function, operands, node.cost)
    form, cost = _FORMS[node.opcode]
    return Apply(F32, lambda _, values: form(math, *values), operands, cost)


def quickened(problem: PairwiseFold, products: Iterable[Expression], math: QuickMath) -> PairwiseFold:
    """The problem with quick forms for what is computed from those products' values."""
    copies = {x: x for x in products}
    work = pair_work(problem)
    finishing = _finishing(problem, work)
    for node, _, operands in work:
        if isinstance(node, Apply) and any(x in copies for x in operands):
            copies[node] = _copy(node, copies, math, node in finishing)
    softmax = problem.softmax
    return dataclasses.replace(
        problem,
        softmax=softmax and dataclasses.replace(softmax, score=copies.get(softmax.score, softmax.score)),
        folds=[dataclasses.replace(x, term=copies.get(x.term, x.term)) for x in problem.folds],
        mixes=[dataclasses.replace(x, term=copies.get(x.term, x.term)) for x in problem.mixes],
    )
