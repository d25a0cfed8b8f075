"""The inner loops of a direct convolution. Tables give all addresses, so one copy serves every shape."""

from __future__ import annotations

from dataclasses import dataclass

from codegen.ir import I32, POINTER, Builder, Function, KernelModule, Type
from codegen.simd.register_tile import CACHE_LINE, MOST_ROWS, RegisterTile, most_rows
from codegen.targets.target import Target
from codegen.tensor.integers import ceil_divide


def panel_width(columns: int, type: Type, target: Target) -> int:
    """How many columns a tile of registers holds."""
    lanes = target.lanes(type.element_bytes)
    vectors = ceil_divide(columns, lanes)
    panels = ceil_divide(vectors, 4 if target.vector_registers >= 32 else 2)
    return min(columns, ceil_divide(vectors, panels) * lanes)


def _tile_height(width: int, type: Type, target: Target) -> int:
    vectors = ceil_divide(width, target.lanes(type.element_bytes))
    return max(2, most_rows(vectors, target))


@dataclass(frozen=True)
class PanelFunction:
    """`f(source, row_offsets, rows, weights, term_offsets, terms, upcoming, sums, accumulate)`.

    `term_offsets` holds pairs (a, b). `sums[row, :]`, which has room for `SPARE_ROWS` more rows,
    becomes the sum over the pairs of `source[row_offsets[row] + a] * weights[b:]`, plus what it held if
    `accumulate` is not zero. Meanwhile the weights at `upcoming` are fetched into the cache.
    """

    SPARE_ROWS = MOST_ROWS

    type: Type
    width: int
    pitch: int
    """The elements between rows of the sums."""

    def function(self, module: KernelModule) -> Function:
        if self not in module.shared:
            index = module.index_type
            parameters = [POINTER, POINTER, index, POINTER, POINTER, index, POINTER, POINTER, I32]
            builder = Builder(module, "convolve_panel", parameters)
            self._build(builder)
            module.shared[self] = builder.function
        return module.shared[self]

    def _build(self, builder: Builder) -> None:
        """Tiles of two heights cover almost any number of rows exactly."""
        source, row_offsets, rows, weights, term_offsets, terms, upcoming, sums, accumulate = (
            builder.parameters
        )
        height = _tile_height(self.width, self.type, builder.target)
        index = builder.index_type
        first_row, ahead = builder.variable(0), builder.variable(0)

        def tile(height: int) -> None:
            row = first_row.value
            pointers = []
            for number in range(height):
                offset = builder.load(index, row_offsets, builder.minimum(row + number, rows - 1))
                pointers.append(builder.offset(source, offset, self.type))
            # Each tile fetches one cache line of every upcoming row of weights, until all are there.
            line = ahead.value
            is_fetching = line < self.width * self.type.element_bytes
            fetched = builder.select(is_fetching, builder.offset(upcoming, line), weights)
            result = builder.offset(sums, row * self.pitch, self.type)
            totals = RegisterTile(builder, self.type, height, self.width)
            with builder.loop(0, terms * 2, 2) as pair:
                source_offset = builder.load(index, term_offsets, pair)
                weight_offset = builder.load(index, term_offsets, pair + 1)
                builder.prefetch(fetched, weight_offset, self.type)
                totals.add_products(pointers, source_offset, weights, weight_offset)
            totals.store([(result, number * self.pitch) for number in range(height)], accumulate)
            first_row.set(row + height)
            ahead.set(line + CACHE_LINE)

        with builder.forever():
            remaining = rows - first_row.value
            builder.break_if(remaining <= 0)
            with builder.if_((remaining % height).eq(0)):
                tile(height)
            with builder.else_():
                tile(height - 1)
