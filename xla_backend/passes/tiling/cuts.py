"""How an op runs on one of several equal, contiguous tiles of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Instruction, map_arrays

Dimensions = tuple[int, ...]
AxisMap = Mapping[int, int]
"""For some axes of the result, the operand's axis that moves with it."""


@dataclass(frozen=True)
class Piece:
    """The part of an operand that a tile reads: tile `t` has piece `t // repeat % count`."""

    dimensions: Dimensions
    count: int
    repeat: int


@dataclass(frozen=True)
class Cut:
    """An op on one tile: the tile's shape, and the piece of each operand that it reads."""

    shape: Shape
    pieces: Sequence[Piece]
    is_partial: bool = False
    """Whether each tile gives a partial reduction of the whole result."""


def tile_dimensions(dimensions: Dimensions, count: int) -> Dimensions | None:
    """The dimensions of one of `count` equal runs of the elements, if such a run is a box."""
    tile = []
    for size in dimensions:
        if count % size and size % count:
            return None
        tile.append(max(size // count, 1))
        count = max(count // size, 1)
    return tuple(tile) if count == 1 else None


def _piece(operand: Instruction, axes: AxisMap, factors: Sequence[int]) -> Piece | None:
    """What a tile reads of an operand, if each axis of the result is cut by its factor. None unless a run."""
    cut = [axis for axis, factor in enumerate(factors) if factor > 1]
    moving = [axis for axis in cut if axis in axes]
    if not moving:
        return Piece(operand.dimensions, 1, 1)
    dimensions = list(operand.dimensions)
    for axis in moving:
        dimensions[axes[axis]] //= factors[axis]
    count = math.prod(factors[axis] for axis in moving)
    places = [axes[axis] for axis in moving]
    are_neighbours = math.prod(factors[moving[0] : moving[-1] + 1]) == count and places == sorted(places)
    if not are_neighbours or tile_dimensions(operand.dimensions, count) != tuple(dimensions):
        return None
    return Piece(tuple(dimensions), count, math.prod(factors[moving[-1] + 1 :]))


def untouched(instruction: Instruction, touched: Callable[[int], object]) -> list[AxisMap]:
    """For an op that keeps its rank, maps each axis that it does not touch to itself."""
    axes = {axis: axis for axis in range(instruction.operands[0].rank) if not touched(axis)}
    return [axes if operand.rank else {} for operand in instruction.operands]


def _dot_axes(dot: Instruction) -> list[AxisMap]:
    left, right = dot_sides(dot)
    return [dict(enumerate(left.batching + left.free)), dict(enumerate(right.batching))]


def _broadcast_axes(broadcast: Instruction) -> list[AxisMap]:
    places = enumerate(broadcast.attributes.broadcast_dimensions)
    return [{place: axis for axis, place in places if broadcast.operands[0].dimensions[axis] > 1}]


def _reduce_axes(reduce: Instruction) -> list[AxisMap]:
    kept = [axis for axis in range(reduce.operands[0].rank) if axis not in reduce.attributes.dimensions]
    return [dict(enumerate(kept)) if operand.rank else {} for operand in reduce.operands]


AXIS_MAPS: dict[str, Callable[[Instruction], list[AxisMap]]] = {
    **dict.fromkeys(opcodes.ELEMENTWISE, lambda x: untouched(x, lambda _: False)),
    "argsort": lambda x: untouched(x, lambda axis: axis == x.rank - 1),
    "broadcast_in_dim": _broadcast_axes,
    "concatenate": lambda x: untouched(x, lambda axis: axis == x.attributes.dimension),
    "cumulative": lambda x: untouched(x, lambda axis: axis == x.attributes.dimension),
    "dft": lambda _: [{0: 0}, {0: 0}],
    "dot_general": _dot_axes,
    "pad": lambda x: untouched(x, lambda axis: any(amounts[axis] for amounts in x.attributes.pad_amounts)),
    "reduce": _reduce_axes,
    "reverse": lambda x: untouched(x, lambda axis: axis in x.attributes.dimensions),
    "slice": lambda x: untouched(x, lambda axis: x.dimensions[axis] != x.operands[0].dimensions[axis]),
    "transpose": lambda x: [dict(enumerate(x.attributes.permutation))],
}


def _partial_reduction(reduce: Instruction, count: int, costs: PassCosts) -> Cut | None:
    """The cut of a reduction across tiles. A sum down the rows is a sum per tile, and then one of those."""
    operand = reduce.operands[0]
    monoids = traits.monoids(reduce.computations[0])
    tile = tile_dimensions(operand.dimensions, count)
    has_enough_terms = traits.reduced_count(reduce) >= count * costs.fewest_tile_terms
    if tile is None or not monoids or len(monoids) > 1 or not has_enough_terms:
        return None
    cut = {axis for axis, size in enumerate(operand.dimensions) if size != tile[axis]}
    is_neutral = monoids[0].opcode in ("maximum", "minimum", "and", "or") or (
        monoids[0].opcode == "add" and traits.splat_value(reduce.operands[1]) == 0
    )
    if not is_neutral or not cut <= set(reduce.attributes.dimensions):
        return None
    return Cut(reduce.shape, [Piece(tile, count, 1), Piece((), 1, 1)], is_partial=True)


def cut_of(instruction: Instruction, count: int, costs: PassCosts) -> Cut | None:
    """How the op runs as `count` tiles, if it can and should."""
    opcode = instruction.opcode
    if opcode == "reduce" and (partial := _partial_reduction(instruction, count, costs)):
        return partial
    if opcode not in AXIS_MAPS and opcode not in ("iota", "reshape"):
        return None
    dimensions = instruction.result_dimensions
    tile = None if 0 in dimensions else tile_dimensions(dimensions, count)
    if tile is None:
        return None
    shape = map_arrays(instruction.shape, lambda array: Shape(array.element_type, tile))
    factors = [size // part for size, part in zip(dimensions, tile, strict=True)]
    if opcode == "iota":
        return Cut(shape, [])
    if opcode == "reshape":
        source = tile_dimensions(instruction.operands[0].dimensions, count)
        return None if source is None else Cut(shape, [Piece(source, count, 1)])
    maps = AXIS_MAPS[opcode](instruction)
    pairs = zip(instruction.operands, maps, strict=True)
    pieces = [piece for operand, axes in pairs if (piece := _piece(operand, axes, factors))]
    if len(pieces) < len(maps) or (opcode != "broadcast_in_dim" and pieces[0].count != count):
        return None
    if opcode == "dft":
        # Each lane of a vector takes one transform.
        return None if math.prod(tile) // tile[1] % costs.fewest_dft_transforms else Cut(shape, pieces)
    if opcode == "dot_general" and pieces[1].count < count:
        rows = math.prod(tile[axis] for axis in maps[0] if axis not in maps[1])
        return Cut(shape, pieces) if rows >= costs.fewest_tile_rows else None
    return Cut(shape, pieces)


def on_tile(instruction: Instruction, cut: Cut, operands: Sequence[Instruction]) -> Instruction:
    """The op that computes one tile, from the pieces of its operands."""
    if instruction.opcode != "slice":
        return instruction.changed(cut.shape, operands)
    limits = map(min, instruction.attributes.limit_indices, operands[0].dimensions)
    return instruction.changed(cut.shape, operands, limit_indices=tuple(limits))
