"""The inner loops of a direct convolution. Tables give all addresses, so one copy serves every shape."""

from __future__ import annotations

from codegen.ir import I32, POINTER, Builder, Function, KernelModule, Type
from codegen.simd.microkernel import CACHE_LINE, RegisterTile, most_rows
from codegen.targets.target import Target
from codegen.tensor.integers import ceil_divide


def panel_width(columns: int, type: Type, target: Target) -> int:
    """How many columns a tile of registers holds."""
    lanes = target.lanes(type.element_bytes)
    vectors = ceil_divide(columns, lanes)
    widest = target.costs.simd.most_tile_vectors
    panels = ceil_divide(vectors, widest if target.vector_registers >= 32 else ceil_divide(widest, 2))
    return min(columns, ceil_divide(vectors, panels) * lanes)


def panel_function(module: KernelModule, type: Type, width: int, pitch: int) -> Function:
    """A function that sums some terms for `rows` rows of a panel, `pitch` elements apart in `sums`.

    `term_offsets` holds pairs (a, b). `sums[row, :]`, which has room for `most_tile_rows` more rows, becomes
    the sum over the pairs of `source[row_offsets[row] + a] * weights[b:]`, plus what it held if
    `accumulate` is not zero. Meanwhile the weights at `upcoming` are fetched into the cache.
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
        totals = RegisterTile(builder, type, height, width)
        with builder.loop(0, terms * 2, 2) as pair:
            source_offset = builder.load(index, term_offsets, pair)
            weight_offset = builder.load(index, term_offsets, pair + 1)
            builder.prefetch(fetched, weight_offset, type)
            totals.add_products(pointers, source_offset, weights, weight_offset)
        totals.store([(result, number * pitch) for number in range(height)], accumulate)
        first_row.set(row + height)
        ahead.set(line + CACHE_LINE)

    # Tiles of two heights cover almost any number of rows exactly.
    height = max(2, most_rows(ceil_divide(width, target.lanes(type.element_bytes)), target))
    with builder.forever():
        remaining = rows - first_row.value
        builder.break_if(remaining <= 0)
        with builder.if_((remaining % height).eq(0)):
            tile(height)
        with builder.else_():
            tile(height - 1)
    return builder.function
