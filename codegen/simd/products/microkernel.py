"""The inner loops of products and convolutions, which keep a tile of sums in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from codegen.ir import I32, POINTER, Builder, Function, KernelModule, Type, Value
from codegen.simd.products.fetching import CACHE_LINE, continue_fetch
from codegen.simd.products.register_tiles import NumberedTile, VectorTile
from codegen.simd.products.unit_choice import cell_type
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit, UnitUse
from codegen.tensor.integers import ceil_divide, round_up


def _most_rows(vectors: int, unit: MatrixUnit, target: Target) -> int:
    """The rows of so many fragments that leave registers for the factors.

    Those are a row of right ones, and one left one or, in a unit's own registers, a column of them.
    """
    if unit.tiles:
        return (unit.tiles.registers - vectors) // (vectors + 1) * unit.rows
    return min(target.costs.simd.most_tile_rows, ((target.vector_registers - 1) // vectors - 1) * unit.rows)


def odd_pitch(length: int, lanes: int) -> int:
    """Room for a row, in an odd number of vectors so that rows fall into different cache sets."""
    return (ceil_divide(length, lanes) | 1) * lanes


def _term_cycles(rows: int, vectors: int, costs: SimdCosts) -> float:
    """The cycles in which a tile adds one term, with the right operand streaming from L2."""
    arithmetic = max(rows * vectors / costs.multiply_adds_per_cycle, costs.multiply_add_cycles)
    loads = (rows + vectors) / costs.loads_per_cycle + costs.load_slack_cycles
    return max(arithmetic, loads, costs.l2_vector_cycles * vectors) + costs.term_overhead_cycles


def choose_tile(
    strips: Sequence[tuple[int, int]], columns: int, unit: MatrixUnit, target: Target
) -> tuple[int, int]:
    """The rows and columns of the register tile that soonest covers so many strips of so many rows."""
    costs = target.costs.simd

    def step_cycles(height: int, width: int) -> float:
        down, across = height // unit.rows, ceil_divide(width, unit.columns)
        # A unit's own registers take as long to load as to multiply.
        return max(down * across, down + across) if unit.tiles else _term_cycles(down, across, costs)

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        whole, rest = divmod(columns, width)
        across = whole * step_cycles(height, width) + (step_cycles(height, rest) if rest else 0)
        return across * sum(count * ceil_divide(rows, height) for count, rows in strips)

    # Widths that are powers of two come first, as they divide more products, and more evenly among threads.
    widths = sorted(range(costs.most_tile_vectors * unit.rows, 0, -1), key=lambda x: x.bit_count() > 1)
    tiles = [
        (height * unit.rows, vectors * unit.columns)
        for vectors in widths
        for height in range(_most_rows(vectors, unit, target) // unit.rows, 0, -1)
    ]
    best = min(map(cycles, tiles))
    height, width = next(tile for tile in tiles if cycles(tile) <= costs.tile_tolerance * best)
    return min(height, round_up(max(rows for _, rows in strips), unit.rows)), width


class TileForm(NamedTuple):
    """What a microkernel is made for. Distances count cells."""

    use: UnitUse
    type: Type
    """That of the sums."""
    height: int
    width: int
    lhs_step: int
    rhs_step: int
    """The distances between one cell of terms and the next."""
    fragment_pitch: int
    """The distance between the right operand's fragments along a row of the tile."""
    fetch_interval: int = 0
    """After how many cells it goes on with a fetch each time; 0 for never."""
    rescales: bool = False
    has_tables: bool = False
    """Whether two more arguments are tables, of where the left operand's rows and terms are."""


@contextmanager
def _each_step(form: TileForm, depth: Value, fetch: Value) -> Iterator[Value]:
    """Loop over the cells at which the unit's instructions start, and keep a fetch going."""
    builder, unit = depth.builder, form.use.unit
    interval = form.fetch_interval
    with builder.loop(0, depth, interval, runs=True) if interval else nullcontext(0) as first:
        if interval:
            continue_fetch(builder, fetch)
        stop = builder.minimum(first + interval, depth) if interval else depth
        with builder.loop(first, stop, unit.terms // unit.group, runs=True) as term:
            yield term


def microkernel(module: KernelModule, form: TileForm) -> Function:
    """A function that multiplies `rows` rows by `tiles` panels of the right operand, a tile at a time.

    The sums run over `depth` cells. Pitches are the distances between rows or panels. The result is the
    product, plus what it held if `accumulate` is not zero. If the use flips a sign, the row `adjustment` is
    subtracted. If the form `rescales`, what the result held is first multiplied by that row.
    """
    use, type, height, width, lhs_step, rhs_step, fragment_pitch, _, rescales, has_tables = form
    costs = module.target.costs.simd
    cell, index = cell_type(use, type), module.index_type
    pointers = [POINTER] * (4 if has_tables else 2)
    builder = Builder(module, "microkernel", [*[POINTER, index] * 3, index, index, index, I32, *pointers])
    lhs, lhs_pitch, rhs, rhs_pitch, result, result_pitch, *others = builder.parameters
    rows, tiles, depth, accumulate, adjustment, fetch, *tables = others

    def lhs_offset(side: int, number: Value, stride: Value | int) -> Value:
        return builder.load(index, tables[side], number) if has_tables else number * stride

    def adjusting(tile: Value, is_used: bool) -> Value | None:
        return builder.offset(adjustment, tile * width, type) if is_used else None

    def in_numbered_registers(top: Value) -> None:
        left = builder.offset(lhs, top * lhs_pitch, cell)
        with builder.loop(0, tiles, runs=True) as tile:
            sums = NumberedTile(builder, use, type, height, width)
            with _each_step(form, depth, fetch) as term:
                right = builder.offset(rhs, tile * rhs_pitch + term * rhs_step, cell)
                sums.add_products(
                    builder.offset(left, term, cell), lhs_pitch, right, rhs_step, fragment_pitch
                )
            corner = builder.offset(result, top * result_pitch + tile * width, type)
            sums.store(corner, result_pitch, accumulate, adjusting(tile, rescales))

    def in_vectors(top: Value) -> None:
        # A short last tile repeats its last row, and stores the same sums there more than once.
        numbers = [builder.minimum(top + row, rows - 1) if row else top for row in range(height)]
        lhs_rows = [builder.offset(lhs, lhs_offset(0, number, lhs_pitch), cell) for number in numbers]
        with builder.loop(0, tiles, runs=True) as tile:
            panel = builder.offset(rhs, tile * rhs_pitch, cell)
            sums = VectorTile(builder, use, type, height, width)
            with _each_step(form, depth, fetch) as term:
                rhs_offset = term * rhs_step
                if rhs_step * cell.element_bytes > costs.longest_prefetched_stride:
                    for start in range(0, width, CACHE_LINE // cell.element_bytes):
                        builder.prefetch(panel, rhs_offset + (costs.prefetch_terms * rhs_step + start), cell)
                sums.add_products(lhs_rows, lhs_offset(1, term, lhs_step), panel, rhs_offset, fragment_pitch)
            corner = builder.offset(result, tile * width, type)
            places = [(builder.offset(corner, result_pitch * number, type), 0) for number in numbers]
            sums.store(places, accumulate, adjusting(tile, use.flips_sign), adjusting(tile, rescales))

    with builder.loop(0, rows, height, runs=True) as top:
        (in_numbered_registers if use.unit.tiles else in_vectors)(top)
    return builder.function
