"""Packs blocks of plain matrices for the multiply-add, in functions that all of a module's products share.

Each reads elements of a format, and writes them in the type of the sums. Pitches count elements.
"""

from __future__ import annotations

from codegen.ir import POINTER, Builder, Function, KernelModule, Type, Value
from codegen.targets.target import Target
from codegen.targets.units import Format
from codegen.tensor import factors
from codegen.tensor import lanes as lane_ops


def square_side(type: Type, target: Target) -> int:
    """The side of the squares in which `transposer` works."""
    return min(target.lanes(type.element_bytes), target.costs.simd.longest_transposed_side)


def _load(source: Value, offset: Value, count: int, format: Format, type: Type) -> Value:
    codes = source.builder.load(factors.held_as(format, type).with_lanes(count), source, offset)
    return factors.widen(codes, format, type)


def transposer(module: KernelModule, format: Format, type: Type) -> Function:
    """`f(source, source_pitch, destination, destination_pitch, lines, length)` turns lines into columns.

    Both sizes are at least `square_side`. The last square each way overlaps the one before.
    """
    index, side = module.index_type, square_side(type, module.target)
    builder = Builder(module, "pack_transposed", [POINTER, index, POINTER, index, index, index])
    source, source_pitch, destination, destination_pitch, lines, length = builder.parameters
    with builder.loop(0, lines, side, runs=True) as line:
        top = builder.minimum(line, lines - side)
        with builder.loop(0, length, side, runs=True) as position:
            left = builder.minimum(position, length - side)
            corner = builder.offset(source, top * source_pitch + left, factors.held_as(format, type))
            square = [_load(corner, source_pitch * row, side, format, type) for row in range(side)]
            corner = builder.offset(destination, left * destination_pitch + top, type)
            for column, vector in enumerate(lane_ops.transpose(square)):
                builder.store(vector, corner, destination_pitch * column)
    return builder.function


def tile_copier(module: KernelModule, format: Format, type: Type, width: int, used: int) -> Function:
    """`f(source, pitch, destination, tile_size, lines, tiles)` cuts lines into tiles of `width` columns.

    Only the first `used` columns of a tile are copied.
    """
    index, lanes = module.index_type, module.target.lanes(type.element_bytes)
    builder = Builder(module, "pack_tiles", [POINTER, index, POINTER, index, index, index])
    source, pitch, destination, tile_size, lines, tiles = builder.parameters
    with builder.loop(0, lines, runs=True) as line, builder.loop(0, tiles, runs=True) as tile:
        for left in range(0, used, lanes):
            piece = _load(source, line * pitch + tile * width + left, min(lanes, used - left), format, type)
            builder.store(piece, destination, line * width + tile * tile_size + left)
    return builder.function
