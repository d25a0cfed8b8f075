"""Long reductions and scans of floats, with their results as NumPy computes them in f64.

No term cancels another, so each result has a small relative error unless a total is kept running for too
long, in too narrow a type, or with its terms out of order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from transfer.element_type import BF16, F16, F32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, maximum, sqrt, where
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.tools.testing.random_programs.dice import Dice
from xla_backend.tools.testing.random_programs.reductions import window_along
from xla_backend.tools.testing.sample import Sample

_MOST_ELEMENTS = 2_000_000
_SCALE = 2.0**-8
"""The size of a term, which keeps the longest sum within the range of f16."""

Fold = tuple[Instruction, np.ndarray]
"""An op, and its exact result."""


@dataclass(frozen=True)
class _Monoid:
    """A way to fold, as ops and in NumPy."""

    join: Callable[[Array, Array], Array]
    identity: float
    prefixes: Callable[..., np.ndarray]
    """The exact scan of an array along its last `axis`."""
    has_marks: bool = False
    """Whether a few of the terms are to be negative."""

    def body(self, element_type: ElementType) -> Computation:
        return ops.trace(lambda a, b: self.join(Array(a), Array(b)).instruction, [Shape(element_type)] * 2)


def _logaddexp(a: Array, b: Array) -> Array:
    larger = maximum(a, b)
    is_empty = larger == -math.inf
    return where(is_empty, larger, larger + apply("log_plus_one", apply("exponential", -abs(a - b))))


def _since_mark(a: Array, b: Array) -> Array:
    """A sum of magnitudes that starts again at each negative term, and from then on is negative."""
    return where(b < 0, b, where(a < 0, a - b, a + b))


def _sums_since_mark(x: np.ndarray, axis: int) -> np.ndarray:
    sums = np.cumsum(abs(x), axis)
    before_mark = np.maximum.accumulate(np.where(x < 0, sums - abs(x), 0), axis)
    return np.where(np.logical_or.accumulate(x < 0, axis), -1, 1) * (sums - before_mark)


_MONOIDS = (
    _Monoid(Array.__add__, 0, np.cumsum),
    _Monoid(_logaddexp, -math.inf, np.logaddexp.accumulate),
    _Monoid(lambda a, b: sqrt(a * a + b * b), 0, np.hypot.accumulate),
    _Monoid(_since_mark, 0, _sums_since_mark, has_marks=True),
)


def _reduce(dice: Dice, monoid: _Monoid, x: Instruction, values: np.ndarray, axis: int) -> Fold:
    axes = sorted({axis, *dice.subset(range(x.rank), 0.25)})
    rows = np.moveaxis(values, axes, range(-len(axes), 0))
    rows = rows.reshape(*rows.shape[: -len(axes)], -1)
    initial = ops.constant(monoid.identity, x.element_type)
    exact = monoid.prefixes(rows, axis=-1)[..., -1]
    return ops.reduce([x], [initial], axes, monoid.body(x.element_type)), exact


def _scan(dice: Dice, monoid: _Monoid, x: Instruction, values: np.ndarray, axis: int) -> Fold:
    step = dice.choice([1, -1])
    exact = monoid.prefixes(np.moveaxis(values, axis, -1)[..., ::step], axis=-1)[..., ::step]
    return ops.cumulative([x], axis, step < 0, monoid.body(x.element_type)), np.moveaxis(exact, -1, axis)


def _windows(dice: Dice, monoid: _Monoid, x: Instruction, values: np.ndarray, axis: int) -> Fold:
    size = dice.between(x.dimensions[axis] // 4, x.dimensions[axis])
    stride = dice.between(size // 3 + 1, size)
    windows = np.lib.stride_tricks.sliding_window_view(values, size, axis)
    windows = windows[(slice(None),) * axis + (slice(None, None, stride),)]
    initial = ops.constant(monoid.identity, x.element_type)
    window = window_along(x.rank, axis, size, stride=stride)
    op = ops.reduce_window([x], [initial], monoid.body(x.element_type), **window)
    return op, monoid.prefixes(windows, axis=-1)[..., -1]


def generate_long_fold(seed: int) -> Sample:
    """One long reduction or scan, whose terms do round."""
    dice = Dice(seed)
    monoid = dice.choice(_MONOIDS)
    element_type = dice.choice([F32, F32, BF16, F16])
    dimensions = [dice.choice([1, 2, 3, 17, 70]) for _ in range(dice.between(0, 2))]
    longest = _MOST_ELEMENTS // math.prod(dimensions)
    axis = dice.between(0, len(dimensions))
    dimensions.insert(axis, dice.between(260, dice.choice([1000, longest // 20, longest, longest])))
    random = np.random.default_rng(dice.getrandbits(32))
    # Equal terms are the worst case, since each is rounded in the same direction.
    values = _SCALE * random.uniform(0.5, 1.5, dice.choice([(), dimensions])) * np.ones(dimensions)
    if monoid.has_marks:
        values[random.random(dimensions) < 3 / dimensions[axis]] *= -1
    argument = values.astype(element_type.dtype)
    x = ops.parameter(Shape.of(argument))
    form = dice.weighted({_reduce: 3, _scan: 3, _windows: 1})
    op, exact = form(dice, monoid, x, argument.astype(np.float64), axis)
    return Sample(Module(name=f"seed_{seed}", entry=Computation([x], ops.unpack(op))), [argument], exact)
