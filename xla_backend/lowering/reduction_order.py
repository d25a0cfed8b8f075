"""Keeps a reduction's winner the same when lanes and work items take its elements out of order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from codegen.ir import Value
from codegen.tensor.problems import Combine
from codegen.tensor.totals import choose
from transfer.element_type import ElementType
from xla_backend.hlo import traits
from xla_backend.hlo.evaluator.grouping import Grouping
from xla_backend.hlo.evaluator.interpreter import vectorize
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering import elements, types

_SELECTIONS = frozenset({"and", "compare", "maximum", "minimum", "not", "or", "parameter", "select"})
_TRIALS = 1024


def may_reorder(body: Computation) -> bool:
    """Whether a body may run out of order: it is a known monoid or, as in argmax, only picks among inputs.

    StableHLO lets any body be reordered, but users expect the others to keep their operands' order. A body
    must keep it too if it picks a value that it never compares or joins, which leaves ties to the order.
    """
    count = len(body.results)
    if traits.monoids(body) is not None:
        return True
    if count == 1 or any(x.opcode not in _SELECTIONS for x in body.instructions):
        return False
    met = [{*x.operands} for x in body.instructions]
    return all({*body.parameters[number::count]} in met for number in range(count))


def _trial_values(element_type: ElementType, body: Computation, random: np.random.Generator) -> np.ndarray:
    """Values of both signs and of every magnitude, half of them so small that ties are common.

    Some are the body's own constants, since a sentinel is one value among billions.
    """
    shifts = random.integers(64 - min(element_type.bits, 64), 64, _TRIALS)
    wide = random.integers(-(2**63), 2**63, _TRIALS) >> shifts
    values = np.where(random.random(_TRIALS) < 0.5, random.integers(-2, 3, _TRIALS), wide)
    values = (values / 2 if element_type.is_float else values).astype(element_type.dtype)
    for constant in (x for x in body.instructions if x.opcode == "constant"):
        values[random.random(_TRIALS) < 0.1] = constant.attributes.value.astype(element_type.dtype)
    return values


def exact_grouping(body: Computation, initial: Sequence[Instruction]) -> Grouping:
    """As `grouping_of`, for a body that never rounds. Regrouping must change the result of no trial."""
    if not traits.is_elementwise(body):
        return Grouping.NONE
    random = np.random.default_rng(0)
    join = vectorize(body)

    def agree(left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> bool:
        return all(np.all(x == y) for x, y in zip(left, right, strict=True))

    def associate(a: Sequence[np.ndarray], b: Sequence[np.ndarray], c: Sequence[np.ndarray]) -> bool:
        return agree(join(*join(*a, *b), *c), join(*a, *join(*b, *c)))

    with np.errstate(all="ignore"):
        samples = [[_trial_values(x.element_type, body, random) for x in body.results] for _ in range(3)]
        if associate(*samples):
            return Grouping.FREE
        starts = list(map(traits.splat_value, initial))
        if any(start is None for start in starts):
            return Grouping.NONE
        a, b, c = (join(*(np.broadcast_to(x, _TRIALS) for x in starts), *sample) for sample in samples)
        joins_totals = agree(join(*a, *b), join(*a, *samples[1])) and associate(a, b, c)
    return Grouping.FROM_INITIAL if joins_totals else Grouping.NONE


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
    """Any body as a function of two neighbouring totals, each followed by 1 if it has a term, or else 0."""
    function = elements.as_function(body)

    def join(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        *left, has_left = earlier
        *right, has_right = later
        with_right = choose(has_left.ne(0), function([*left, *right]), right)
        return [*choose(has_right.ne(0), with_right, left), has_left | has_right]

    return join
