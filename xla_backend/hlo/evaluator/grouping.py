"""Decides how a long reduction with a body of the user's own may be cut into blocks.

StableHLO allows any grouping, and JAX asks for an associative body whose identity is the initial value.
Programs stray from that, and still expect what a fold from left to right gives. So the body is tried on a
few values, and gets the freest grouping under which it keeps its meaning. Every choice is a legal one.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from transfer.element_type import F64, ElementType
from xla_backend.hlo import traits
from xla_backend.hlo.evaluator.interpreter import vectorize
from xla_backend.hlo.evaluator.numbers import double
from xla_backend.hlo.ir import Computation
from xla_backend.hlo.widening import with_wide_floats

_TRIALS = 128
_POSITIVE = (1, 1.5, 2, 3, 5)
_ASSORTED = (-1000, -2, -1, 0, 0.5, 1, 3, 1000, np.nan)
_LEAST_AGREEMENT = 0.9
"""The share of positive trials that must agree. A few may land on a jump, such as a branch cut."""


class Grouping(enum.Enum):
    """How freely the elements of a reduction may be bracketed."""

    FREE = enum.auto()
    """Any neighbours may be joined. The initial value counts once, whatever it is."""
    FROM_INITIAL = enum.auto()
    """The body is associative on totals but not on every element, as `total + abs(x)` is. So each element
    first becomes a total, by joining the initial value."""
    NONE = enum.auto()
    """The elements are joined one by one."""


def grouping_of(body: Computation) -> Grouping:
    if traits.monoids(body):
        return Grouping.FREE
    if any(x.opcode in ("custom_call", "while") for x in body.walk()):
        return Grouping.NONE  # It might fail, or never end, on our values.
    floats = {x.element_type for x in body.results if x.element_type.is_float}
    precise = with_wide_floats(body, floats - {F64}, F64)
    if _associates(precise, _ASSORTED).all():
        return Grouping.FREE
    is_associative = _associates(precise, _POSITIVE).mean() >= _LEAST_AGREEMENT
    return Grouping.FROM_INITIAL if is_associative else Grouping.NONE


def _triples(element_type: ElementType, floats: Sequence[float], random: np.random.Generator) -> np.ndarray:
    """Three rows of values. Integers are mostly counts, positions or segments, so they ascend from 1."""
    shape = (3, _TRIALS)
    if element_type.is_float:
        return random.choice(np.array(floats, np.float64), shape)
    if element_type.is_complex:
        real, imaginary = random.choice(floats, (2, *shape))
        return (real + 1j * imaginary).astype(element_type.dtype)
    if element_type.is_integer:
        return np.sort(random.integers(1, 4, shape), axis=0).astype(element_type.dtype)
    return random.integers(0, 2, shape).astype(element_type.dtype)


def _associates(body: Computation, floats: Sequence[float]) -> Any:
    """For each trial, whether `(a b) c` is `a (b c)` up to rounding."""
    random = np.random.default_rng(0)
    join = vectorize(body)
    a, b, c = zip(*(_triples(x.element_type, floats, random) for x in body.results), strict=True)
    with np.errstate(all="ignore"):
        from_left = [double(x) for x in join(*join(*a, *b), *c)]
        from_right = [double(x) for x in join(*a, *join(*b, *c))]
        return np.isclose(from_left, from_right, rtol=1e-4, atol=1e-6, equal_nan=True).all(axis=0)
