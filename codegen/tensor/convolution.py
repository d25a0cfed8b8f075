"""A convolution or one of its gradients as a problem, and as the sums of products that make it up.

Points are in logical order, whatever the layout: (image, channel, *place) for data, and
(feature, channel within the group, *tap) for filters.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from codegen.ir import Type
from codegen.targets.units import WIDE, Formats
from codegen.tensor import factors
from codegen.tensor.expression import Choose, Expression, Placeholder, zero
from codegen.tensor.index import Axis, Index
from codegen.tensor.problems import Product, Store

Point = tuple[Index, ...]
Loader = Callable[[Point], Expression]
Epilogue = Callable[[Point, Expression], Sequence[Store]]
"""What to store, given a point of the result and the sum there."""


class Direction(enum.Enum):
    """Which array a convolution computes: y from x and w, dx from dy and w, or dw from x and dy."""

    FORWARD = "y"
    BACKWARD_DATA = "x"
    BACKWARD_FILTER = "w"


@dataclass(frozen=True, kw_only=True)
class Window:
    """One spatial dimension: output `o` and tap `t` meet input `o * stride + t * dilation - padding`."""

    inputs: int
    taps: int
    outputs: int
    stride: int
    dilation: int
    padding: int


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes of a convolution, which in any direction are those of the forward one. None is zero."""

    direction: Direction
    images: int
    groups: int
    channels: int
    features: int
    """`channels` go into each group, and `features` come out of it."""
    windows: tuple[Window, ...]
    is_flipped: bool = False
    """Whether the filter holds its taps in reverse, which makes a true convolution."""

    @staticmethod
    def of(
        result: str,
        dimensions: Mapping[str, Sequence[int]],
        *,
        strides: Sequence[int],
        dilations: Sequence[int],
        padding: Sequence[tuple[int, int]],
        groups: int,
        is_flipped: bool,
    ) -> Geometry:
        """From the dimensions of x, w and y in logical order. `result` names the one to compute."""
        x, w, y = (dimensions[name] for name in "xwy")
        spatial = zip(x[2:], w[2:], y[2:], strides, dilations, padding, strict=True)
        windows = tuple(
            Window(inputs=inputs, taps=taps, outputs=outputs, stride=stride, dilation=dilation, padding=low)
            for inputs, taps, outputs, stride, dilation, (low, _) in spatial
        )
        return Geometry(
            direction=Direction(result),
            images=x[0],
            groups=groups,
            channels=w[1],
            features=w[0] // groups,
            windows=windows,
            is_flipped=is_flipped,
        )

    @property
    def source_dimensions(self) -> tuple[int, ...]:
        """The dimensions of the first operand, over which the windows slide."""
        if self.direction is Direction.BACKWARD_DATA:
            return (self.images, self.groups * self.features, *(x.outputs for x in self.windows))
        return (self.images, self.groups * self.channels, *(x.inputs for x in self.windows))


@dataclass(frozen=True, kw_only=True)
class ResultPart:
    """Points of the result that are one sum over `reduced` of source times weight. Each is in one part.

    The source's point may lie outside it, where it is zero. `columns` ends with the result's channel.
    """

    group: Axis
    rows: Sequence[Axis]
    columns: Sequence[Axis]
    reduced: Sequence[Axis]
    source: Point
    weight: Point | None
    """The second operand's point; None if the sum has no term."""
    result: Point

    @property
    def axes(self) -> list[Axis]:
        return [*self.rows, self.group, *self.columns]


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """The problem of a convolution. Its loaders are only used inside arrays."""

    geometry: Geometry
    type: Type
    """That of the sums."""
    source: Loader
    weight: Loader
    epilogue: Epilogue
    algorithm: str
    formats: Formats = WIDE
    """How the loaders give their elements."""
    keeps_subnormals: bool = False

    @property
    def source_type(self) -> Type:
        return factors.held_as(self.formats[0], self.type)

    def widened(self) -> Convolution:
        """The same convolution, with loaders that give the type of the sums."""
        return replace(
            self,
            source=lambda point: factors.widened(self.source(point), self.formats[0], self.type),
            weight=lambda point: factors.widened(self.weight(point), self.formats[1], self.type),
            formats=WIDE,
        )

    def padded_source(self, point: Point) -> Expression:
        """The source at a point, or zero outside it."""
        sizes = self.geometry.source_dimensions
        conditions = [x for at, size in zip(point, sizes, strict=True) for x in (at, size - 1 - at)]
        if any(condition.high < 0 for condition in conditions):
            return zero(self.source_type)
        undecided = [condition for condition in conditions if condition.low < 0]
        element = self.source(point)
        return Choose(undecided, element, zero(self.source_type)) if undecided else element

    def product(self, part: ResultPart, source: Loader | None = None) -> Product:
        """A part as a matrix product. `source` stands in for `padded_source`."""
        assert part.weight is not None
        total = Placeholder(self.type)
        return Product(
            batch=[part.group],
            rows=part.rows,
            columns=part.columns,
            reduced=part.reduced,
            lhs=(source or self.padded_source)(part.source),
            rhs=self.weight(part.weight),
            total=total,
            stores=self.epilogue(part.result, total),
            formats=self.formats,
            keeps_subnormals=self.keeps_subnormals,
        )


def _stored_taps(geometry: Geometry, taps: Sequence[Index]) -> list[Index]:
    pairs = zip(geometry.windows, taps, strict=True)
    return [window.taps - 1 - tap if geometry.is_flipped else tap for window, tap in pairs]


@dataclass(frozen=True)
class _Phases:
    """Neighbouring remainders, modulo the stride, of a padded input position that use the same outputs.

    Remainder `n` of the run has the positions `first + n + stride * place`. Term `u` of each is output
    `first_output + place + u * output_step` times tap `last_tap + n - u * tap_step`.
    """

    count: int
    first: int
    places: int
    terms: int
    first_output: int
    last_tap: int

    def extended(self, following: _Phases) -> _Phases | None:
        """This run with one more remainder, if that uses the same outputs."""
        last_tap = self.last_tap + self.count if self.terms else 0
        alike = replace(self, count=1, first=self.first + self.count, last_tap=last_tap)
        return replace(self, count=self.count + 1) if following == alike else None


def _phases(window: Window) -> list[_Phases]:
    stride, dilation = window.stride, window.dilation
    taps_of: dict[int, list[int]] = {}
    for tap in range(window.taps):
        taps_of.setdefault(tap * dilation % stride, []).append(tap)
    runs: list[_Phases] = []
    for first in range(min(stride, window.inputs)):
        taps = taps_of.get((first + window.padding) % stride, [])
        places = len(range(first, window.inputs, stride))
        last_tap = taps[-1] if taps else 0
        first_output = (first + window.padding - last_tap * dilation) // stride if taps else 0
        phase = _Phases(1, first, places, len(taps), first_output, last_tap)
        if runs and (longer := runs[-1].extended(phase)):
            runs[-1] = longer
        else:
            runs.append(phase)
    return runs


def _backward_data_part(geometry: Geometry, runs: Sequence[_Phases]) -> ResultPart:
    image, group, channel, feature = _named_axes(geometry)
    places = [Axis(run.places) for run in runs]
    phases = [Axis(run.count) for run in runs]
    terms = [Axis(max(run.terms, 1)) for run in runs]
    outputs, taps, inputs = [], [], []
    for window, run, place, phase, term in zip(geometry.windows, runs, places, phases, terms, strict=True):
        common = math.gcd(window.stride, window.dilation)
        outputs.append(place.index + term.index * (window.dilation // common) + run.first_output)
        taps.append(phase.index - term.index * (window.stride // common) + run.last_tap)
        inputs.append(place.index * window.stride + phase.index + run.first)
    any_feature = group.index * feature.extent + feature.index
    has_terms = all(run.terms for run in runs)
    return ResultPart(
        group=group,
        rows=[image, *places],
        columns=[*phases, channel],
        reduced=[*terms, feature],
        source=(image.index, any_feature, *outputs),
        weight=(any_feature, channel.index, *_stored_taps(geometry, taps)) if has_terms else None,
        result=(image.index, group.index * channel.extent + channel.index, *inputs),
    )


def _named_axes(geometry: Geometry) -> list[Axis]:
    return [Axis(size) for size in (geometry.images, geometry.groups, geometry.channels, geometry.features)]


def parts(geometry: Geometry) -> list[ResultPart]:
    """Cut the result into parts. Only a strided backward-data pass has several, to skip its zero terms."""
    if geometry.direction is Direction.BACKWARD_DATA:
        choices = itertools.product(*map(_phases, geometry.windows))
        return [_backward_data_part(geometry, runs) for runs in choices]
    image, group, channel, feature = _named_axes(geometry)
    places = [Axis(window.outputs) for window in geometry.windows]
    taps = [Axis(window.taps) for window in geometry.windows]
    inputs = [
        place.index * window.stride + tap.index * window.dilation - window.padding
        for window, place, tap in zip(geometry.windows, places, taps, strict=True)
    ]
    any_feature = group.index * feature.extent + feature.index
    x = (image.index, group.index * channel.extent + channel.index, *inputs)
    w = (any_feature, channel.index, *_stored_taps(geometry, [tap.index for tap in taps]))
    y = (image.index, any_feature, *(place.index for place in places))
    rows, reduced = [image, *places], [*taps, channel]
    part = ResultPart(
        group=group, rows=rows, columns=[feature], reduced=reduced, source=x, weight=w, result=y
    )
    if geometry.direction is Direction.BACKWARD_FILTER:
        return [replace(part, rows=reduced, reduced=rows, weight=y, result=w)]
    return [part]
