"""Winograd's F(4x4, 3x3): 36 products for each 4x4 tile of the result, in place of 144.

It interpolates at 0, 1, -1, 2, -2 and infinity. So it is no reordering of the sum: its error is relative
to a tile's largest terms, whole numbers come out inexact, and a NaN or infinity spoils its tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from codegen.ir import Builder, Value
from codegen.simd.convolution import staging
from codegen.simd.convolution.direct import schedule_strided
from codegen.simd.map import schedule_stores
from codegen.simd.sweeps import SimdSchedule, in_sequence
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution, ResultPart
from codegen.tensor.expression import Apply, Expression, Placeholder, Read, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, by_stride, flatten, linearize, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Product, Store

TILE = 4
_SIDE = TILE + 2

_Matrix = Sequence[Sequence[float]]
_INPUT: _Matrix = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER: _Matrix = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT: _Matrix = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def _combination(factors: Sequence[float], terms: Sequence[Expression]) -> Expression:
    """The sum of the terms times their factors, with no multiplication by 0, 1 or -1 after the first."""
    used = sorted(((f, x) for f, x in zip(factors, terms, strict=True) if f), key=lambda pair: pair[0] != 1)

    def combine(builder: Builder, values: Sequence[Value]) -> Value:
        total = values[0] if used[0][0] == 1 else values[0] * used[0][0]
        for (factor, _), value in zip(used[1:], values[1:], strict=True):
            if abs(factor) == 1:
                total = total + value if factor > 0 else total - value
            else:
                total = builder.multiply_add(value, factor, total)
        return total

    return Apply(terms[0].type, combine, [term for _, term in used], cost=len(used))


def _transformed(matrix: _Matrix, square: Sequence[Sequence[Expression]]) -> list[Expression]:
    """`matrix @ square @ matrix.T`, row by row."""
    columns = [[_combination(factors, row) for row in square] for factors in matrix]
    return [_combination(factors, column) for factors in matrix for column in columns]


class _Planes:
    """Scratch with one array over `axes` for each of the 36 points of a transformed tile."""

    def __init__(self, problem: Convolution, axes: Sequence[Axis], target: Target) -> None:
        self.axes = axes
        self.pitch = staging.row_pitch(volume(axes), problem.type, target)
        self.buffer = scratch_for(problem.type, _SIDE**2 * self.pitch)

    def offset(self, plane: Index | int) -> Index:
        return flatten(self.axes) + plane * self.pitch

    def read(self, plane: Index | int) -> Expression:
        return Read(self.buffer, self.offset(plane))

    def filled(self, values: Sequence[Expression], target: Target) -> SimdSchedule:
        stores = [Store(self.buffer, self.offset(plane), value) for plane, value in enumerate(values)]
        return schedule_stores(self.axes, stores, target, [self.buffer])


def _transform_inputs(
    problem: Convolution, part: ResultPart, tiles: Sequence[Axis], target: Target
) -> tuple[_Planes, SimdSchedule]:
    corners = [tile.index * TILE + place.low for tile, place in zip(tiles, part.source[2:], strict=True)]
    source, padding = staging.padded_source(problem, [range(x.low, x.high + _SIDE) for x in corners], target)
    square = [
        [source((*part.source[:2], corners[0] + down, corners[1] + across)) for across in range(_SIDE)]
        for down in range(_SIDE)
    ]
    planes = _Planes(problem, [part.rows[0], *tiles, part.group, part.reduced[-1]], target)
    return planes, in_sequence(padding, planes.filled(_transformed(_INPUT, square), target))


def _transform_filter(problem: Convolution, part: ResultPart, target: Target) -> tuple[_Planes, SimdSchedule]:
    assert part.weight is not None
    down, across, channel = part.reduced
    feature = part.columns[-1]
    others = [part.group, *part.reduced]
    weights, packing = staging.contiguous_along(feature, others, problem.weight(part.weight), target)
    square = [[weights.at({down: ZERO + y, across: ZERO + x}) for x in range(3)] for y in range(3)]
    planes = _Planes(problem, [part.group, channel, feature], target)
    return planes, in_sequence(packing, planes.filled(_transformed(_FILTER, square), target))


def _transform_outputs(
    problem: Convolution, part: ResultPart, products: _Planes, target: Target
) -> SimdSchedule:
    """Transform the products into whole tiles in scratch, whose real points the epilogue then takes."""
    image, down, across, group, feature = products.axes
    extents = [image.extent, down.extent * TILE, across.extent * TILE, group.extent, feature.extent]
    whole = scratch_for(problem.type, volume(products.axes) * TILE**2)

    def offset(row: Index, column: Index) -> Index:
        return linearize([image.index, row, column, group.index, feature.index], extents)

    square = [[products.read(row * _SIDE + column) for column in range(_SIDE)] for row in range(_SIDE)]
    places = itertools.product(range(TILE), repeat=2)
    stores = [
        Store(whole, offset(down.index * TILE + row, across.index * TILE + column), value)
        for (row, column), value in zip(places, _transformed(_OUTPUT, square), strict=True)
    ]
    final = problem.epilogue(part.result, Read(whole, offset(part.rows[1].index, part.rows[2].index)))
    transform = schedule_stores(products.axes, stores, target, [whole, products.buffer])
    return in_sequence(transform, schedule_stores(by_stride(part.axes, final[0].offset), final, target))


def schedule_winograd(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    (part,) = parts
    image, *places = part.rows
    feature = part.columns[-1]
    tiles = [Axis(ceil_divide(place.extent, TILE)) for place in places]
    inputs, input_transform = _transform_inputs(problem, part, tiles, target)
    filters, filter_transform = _transform_filter(problem, part, target)
    products = _Planes(problem, [image, *tiles, part.group, feature], target)
    plane = Axis(_SIDE**2)
    total = Placeholder(problem.type)
    product = Product(
        batch=[plane, part.group],
        rows=[image, *tiles],
        columns=[feature],
        reduced=[part.reduced[-1]],
        lhs=inputs.read(plane.index),
        rhs=filters.read(plane.index),
        total=total,
        stores=[Store(products.buffer, products.offset(plane.index), total)],
    )
    multiply = schedule_strided(product, target)
    finish = _transform_outputs(problem, part, products, target)
    return in_sequence(input_transform, filter_transform, multiply, finish)
