"""Keeps a reduction's winner the same when lanes and work items take its elements out of order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from codegen.ir import Value
from codegen.tensor.problems import Combine
from codegen.tensor.totals import choose
from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation
from xla_backend.lowering import elements, types


def _meets_its_partner(body: Computation, number: int) -> bool:
    """Whether the body compares or joins the two values of an operand, rather than only passing one on."""
    pair = {*body.parameters[number :: len(body.results)]}
    return any({*x.operands} == pair for x in body.instructions)


def may_reorder(body: Computation) -> bool:
    """Whether a body may run out of order. Not if it picks a value unseen, which leaves ties to the order."""
    return traits.is_reorderable(body) and all(_meets_its_partner(body, n) for n in range(len(body.results)))


def joining_parts(body: Computation) -> Callable[[Sequence[Value]], list[Value]]:
    """A body that `may_reorder`, as a function of two partial totals that come in either order.

    An argmax breaks ties by position, but of two NaNs it keeps the left. So the lower position goes left.
    """
    function = elements.as_function(body)
    count = len(body.results)
    element_types = [result.element_type for result in body.results]
    positions = [number for number, type in enumerate(element_types) if type.is_integer]
    if traits.monoids(body) or not positions or not any(type.is_float for type in element_types):
        return function

    def join(values: Sequence[Value]) -> list[Value]:
        left, right = (types.widen(x, element_types[positions[-1]]) for x in values[positions[-1] :: count])
        pairs = zip(values, [*values[count:], *values[:count]], strict=True)
        return function([left.builder.select(right < left, partner, own) for own, partner in pairs])

    return join


def joining_stretches(body: Computation) -> Combine:
    """Any body as a function of two neighbouring totals, each followed by whether it has a term at all."""
    function = elements.as_function(body)

    def join(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        *left, has_left = earlier
        *right, has_right = later
        with_right = choose(has_left, function([*left, *right]), right)
        return [*choose(has_right, with_right, left), has_left | has_right]

    return join
