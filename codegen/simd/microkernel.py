"""The inner loops of products and of direct convolutions, which keep a tile of sums in registers."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.ir import I32, POINTER, Builder, Function, KernelModule, Type, Value
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.tensor.integers import ceil_divide

CACHE_LINE = 64
"""The bytes in a line of the cache."""


def _most_rows(vectors: int, target: Target) -> int:
    """The rows of so many vectors that leave registers for a row of right factors and one left factor."""
    return min(target.costs.simd.most_tile_rows, (target.vector_registers - 1) // vectors - 1)


def odd_pitch(length: int, lanes: int) -> int:
    """Room for a row, in an odd number of vectors so that rows fall into different cache sets."""
    return (ceil_divide(length, lanes) | 1) * lanes


class _RegisterTile:
    """`height` by `width` sums of a scalar type, which start at zero. `is_paired` is the `Product`'s."""

    def __init__(
        self, builder: Builder, type: Type, height: int, width: int, is_paired: bool = False
    ) -> None:
        self._builder = builder
        self._type = type
        self._is_paired = is_paired
        lanes = builder.target.lanes(type.element_bytes)
        self._vectors = {x: type.with_lanes(min(lanes, width - x)) for x in range(0, width, lanes)}
        """The types of a row's vectors, by their first column."""
        self._sums = [
            {column: builder.variable(0, vector) for column, vector in self._vectors.items()}
            for _ in range(height)
        ]

    def add_products(
        self, rows: Sequence[Value], row_offset: Value, right: Value, right_offset: Value
    ) -> None:
        """Add one term to each sum: an element of its row, times its column's element from `right`."""
        builder = self._builder
        factors = {x: builder.load(vector, right, right_offset + x) for x, vector in self._vectors.items()}
        for row, sums in zip(rows, self._sums, strict=True):
            left = builder.load(self._type, row, row_offset)
            for column, total in sums.items():
                if self._is_paired:
                    total.set(total.value + builder.pair_products(left, factors[column]))
                else:
                    total.set(builder.multiply_add(left, factors[column], total.value))

    def store(self, rows: Sequence[tuple[Value, int]], accumulate: Value) -> None:
        """Write each row at a pointer and an offset, plus what is there if `accumulate` is not zero."""
        builder = self._builder
        places = [
            (total, pointer, offset + column)
            for (pointer, offset), sums in zip(rows, self._sums, strict=True)
            for column, total in sums.items()
        ]
        with builder.if_(accumulate.ne(0)):
            for total, pointer, offset in places:
                total.set(builder.load(total.type, pointer, offset) + total.value)
        for total, pointer, offset in places:
            builder.store(total.value, pointer, offset)


def _term_cycles(rows: int, vectors: int, costs: SimdCosts) -> float:
    """The cycles in which a tile adds one term, with the right operand streaming from L2."""
    arithmetic = max(rows * vectors / costs.multiply_adds_per_cycle, costs.multiply_add_cycles)
    loads = (rows + vectors) / costs.loads_per_cycle + costs.load_slack_cycles
    return max(arithmetic, loads, costs.l2_vector_cycles * vectors) + costs.term_overhead_cycles


def choose_tile(
    strips: Sequence[tuple[int, int]], columns: int, type: Type, target: Target
) -> tuple[int, int]:
    """The rows and columns of the register tile that soonest covers so many strips of so many rows."""
    costs = target.costs.simd
    lanes = target.lanes(type.element_bytes)

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        whole, rest = divmod(columns, width)
        across = whole * _term_cycles(height, width // lanes, costs)
        across += _term_cycles(height, ceil_divide(rest, lanes), costs) if rest else 0
        return across * sum(count * ceil_divide(rows, height) for count, rows in strips)

    tiles = [
        (height, vectors * lanes)
        for vectors in range(costs.most_tile_vectors, 0, -1)
        for height in range(_most_rows(vectors, target), 0, -1)
    ]
    best = min(map(cycles, tiles))
    height, width = next(tile for tile in tiles if cycles(tile) <= costs.tile_tolerance * best)
    return min(height, max(rows for _, rows in strips)), width


def microkernel(
    module: KernelModule, type: Type, height: int, width: int, lhs_step: int, rhs_step: int, is_paired: bool
) -> Function:
    """A function that multiplies `rows` rows by `tiles` panels of the right operand, a tile at a time.

    Steps count the elements between terms of the sum, and pitches those between rows or panels. The result is
    the product, plus what it held if `accumulate` is not zero.
    """
    costs = module.target.costs.simd
    index = module.index_type
    builder = Builder(module, "microkernel", [*[POINTER, index] * 3, index, index, index, I32])
    lhs, lhs_pitch, rhs, rhs_pitch, result, result_pitch, rows, tiles, depth, accumulate = builder.parameters
    with builder.loop(0, rows, height, runs=True) as top:
        # A short last tile repeats its last row, and stores the same sums there more than once.
        numbers = [builder.minimum(top + row, rows - 1) if row else top for row in range(height)]
        lhs_rows = [builder.offset(lhs, lhs_pitch * number, type) for number in numbers]
        with builder.loop(0, tiles, runs=True) as tile:
            panel = builder.offset(rhs, tile * rhs_pitch, type)
            sums = _RegisterTile(builder, type, height, width, is_paired)
            with builder.loop(0, depth, runs=True) as term:
                rhs_offset = term * rhs_step
                if rhs_step * type.element_bytes > costs.longest_prefetched_stride:
                    for start in range(0, width, CACHE_LINE // type.element_bytes):
                        builder.prefetch(panel, rhs_offset + (costs.prefetch_terms * rhs_step + start), type)
                sums.add_products(lhs_rows, term * lhs_step, panel, rhs_offset)
            corner = builder.offset(result, tile * width, type)
            sums.store([(builder.offset(corner, result_pitch * x, type), 0) for x in numbers], accumulate)
    return builder.function


def panel_width(columns: int, type: Type, target: Target) -> int:
    """How many columns a direct convolution's tile of registers holds."""
    lanes = target.lanes(type.element_bytes)
    vectors = ceil_divide(columns, lanes)
    widest = target.costs.simd.most_tile_vectors
    panels = ceil_divide(vectors, widest if target.vector_registers >= 32 else ceil_divide(widest, 2))
    return min(columns, ceil_divide(vectors, panels) * lanes)


def panel_function(module: KernelModule, type: Type, width: int, pitch: int) -> Function:
    """A function that sums some terms for `rows` rows of a panel, `pitch` elements apart in `sums`.

    `term_offsets` holds pairs (a, b). `sums[row, :]`, which has room for `most_tile_rows` more rows, becomes
    the sum over the pairs of `source[row_offsets[row] + a] * weights[b:]`, plus what it held if
    `accumulate` is not zero. Meanwhile the weights at `upcoming` are fetched into the cache. Tables give all
    addresses, so one copy serves direct convolutions of every shape.
    """
    index, target = module.index_type, module.target
    parameters = [POINTER, POINTER, index, POINTER, POINTER, index, POINTER, POINTER, I32]
    builder = Builder(module, "convolve_panel", parameters)
    source, row_offsets, rows, weights, term_offsets, terms, upcoming, sums, accumulate = builder.parameters
    first_row, ahead = builder.variable(0), builder.variable(0)

    def tile(height: int) -> None:
        row = first_row.value
        pointers = []
        for number in range(height):
            offset = builder.load(index, row_offsets, builder.minimum(row + number, rows - 1))
            pointers.append(builder.offset(source, offset, type))
        # Each tile fetches one cache line of every upcoming row of weights, until all are there.
        line = ahead.value
        fetched = builder.select(line < width * type.element_bytes, builder.offset(upcoming, line), weights)
        result = builder.offset(sums, row * pitch, type)
        totals = _RegisterTile(builder, type, height, width)
        with builder.loop(0, terms * 2, 2) as pair:
            source_offset = builder.load(index, term_offsets, pair)
            weight_offset = builder.load(index, term_offsets, pair + 1)
            builder.prefetch(fetched, weight_offset, type)
            totals.add_products(pointers, source_offset, weights, weight_offset)
        totals.store([(result, number * pitch) for number in range(height)], accumulate)
        first_row.set(row + height)
        ahead.set(line + CACHE_LINE)

    # Tiles of two heights cover almost any number of rows exactly.
    height = max(2, _most_rows(ceil_divide(width, target.lanes(type.element_bytes)), target))
    with builder.forever():
        remaining = rows - first_row.value
        builder.break_if(remaining <= 0)
        with builder.if_((remaining % height).eq(0)):
            tile(height)
        with builder.else_():
            tile(height - 1)
    return builder.function
