"""The folded side's operands and vectors, as rings of tiles in shared memory that fill ahead of time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from codegen.grid.fragments import Order, layouts_of, powers, weigh_bits
from codegen.grid.pairwise.tile import PairTile, Rows
from codegen.grid.pairwise.totals import pair_work
from codegen.ir import I32, U8, VOID, Value
from codegen.ir.grid import WIDEST_ACCESS
from codegen.targets.units import AsyncUnit
from codegen.tensor.analysis import reads
from codegen.tensor.expression import Buffer, Expression, Placeholder, Read
from codegen.tensor.index import ZERO, Axis, Index
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import PairwiseFold

_STAGES = 4
"""A step's tile is copied, arrives, serves the products and serves the mixes, each in a step of its own."""
PANEL_WIDTH = 64
"""The elements in a row of a panel."""
_CHUNKS = 8
"""The copies that fill such a row."""
_ALIGNMENT = 1024


def _chunk_length(buffer: Buffer) -> int:
    return WIDEST_ACCESS // buffer.type.element_bytes


def _is_copyable(read: Read, inner: Axis) -> bool:
    """Whether it walks memory along the axis, in whole and aligned chunks."""
    start = read.offset.substitute({inner: ZERO})
    if any(x % _chunk_length(read.buffer) for x in (*start.terms.values(), start.constant, inner.extent)):
        return False
    return read.offset.stride(inner) == 1 and read.buffer.is_stable and read.buffer.holds(read.offset)


class StoredRows(NamedTuple):
    """An operand of halves that has a row of neighbours in memory for each position of the folded side."""

    buffer: Buffer
    start: Index
    length: int

    @property
    def panels(self) -> int:
        return ceil_divide(self.length, PANEL_WIDTH)


def stored_rows(operand: Expression, inner: Axis) -> StoredRows | None:
    """The operand's rows, if they can be copied as they are."""
    while isinstance(operand, Placeholder):
        (operand,) = operand.operands
    if isinstance(operand, Read) and _is_copyable(operand, inner):
        return StoredRows(operand.buffer, operand.offset.substitute({inner: ZERO}), inner.extent)
    return None


def step_inputs(problem: PairwiseFold) -> tuple[list[Read], list[Read]]:
    """The reads that each step does anew: the vectors that can be copied, and the others."""
    varying = [node for node, offset in reads(pair_work(problem)) if problem.folded in offset.axes()]
    vectors = [x for x in varying if problem.kept not in x.offset.axes() and _is_copyable(x, problem.folded)]
    return vectors, [x for x in varying if x not in vectors]


def ring_bytes(operands: Iterable[StoredRows], vectors: Sequence[Read], columns: int) -> int:
    row_bytes = sum(x.panels for x in set(operands)) * _CHUNKS * WIDEST_ACCESS
    return _STAGES * columns * (row_bytes + sum(x.buffer.type.element_bytes for x in vectors))


class Rings:
    """Each stage holds a step's tiles. An operand that serves both a product and a mix is there once."""

    def __init__(
        self, tile: PairTile, unit: AsyncUnit, operands: Iterable[StoredRows], vectors: Sequence[Read]
    ) -> None:
        self.tile = tile
        self.unit = unit
        self.order = Order(layouts_of(unit.unit).sums, 1, tile.layout.run)
        """Which of a step's positions each row of a panel holds."""
        scope, columns = tile.scope, tile.layout.columns
        self._panel_chunks = columns * _CHUNKS
        self._stage_chunks = 0
        self._starts: dict[StoredRows, int] = {}
        for rows in dict.fromkeys(operands):
            self._starts[rows] = self._stage_chunks
            self._stage_chunks += rows.panels * self._panel_chunks
        assert not scope.holds_shared_memory, "only the start of shared memory is aligned for panels"
        scope.builder.function.shared_alignment = _ALIGNMENT
        self.panels = scope.pointers[scope.shared(U8, _STAGES * self._stage_chunks * WIDEST_ACCESS)]
        self._vectors = {x: scope.shared(x.buffer.type, _STAGES * columns) for x in vectors}

    def _stage(self, step: Value) -> Index:
        return self.tile.scope.bind(step & (_STAGES - 1), _STAGES)

    def place(self, rows: StoredRows, step: Value, row: int, element: int) -> Value:
        """Where an element of a step's tile is, as the unit counts."""
        panel, within = divmod(element, PANEL_WIDTH)
        start = (
            self._starts[rows] + panel * self._panel_chunks + row * _CHUNKS + within * _CHUNKS // PANEL_WIDTH
        )
        return self.tile.scope.value(self._stage(step) * self._stage_chunks + start).convert(I32)

    def _copy(self, tiles: Value, chunk: Value, source: Value, is_read: Value) -> None:
        offset = chunk.convert(I32) * WIDEST_ACCESS
        tiles.builder.spelled(
            self.unit.copy, VOID, tiles=tiles, offset=offset, source=source, is_read=is_read.convert(I32)
        )

    def _fetch_panels(self, step: Value, first: Index, is_step: Value) -> None:
        tile, scope = self.tile, self.tile.scope
        folded, columns = tile.problem.folded, tile.layout.columns
        own_row, own_chunk = divmod(scope.item, _CHUNKS)
        swizzled = (scope.value(scope.item) ^ scope.value(own_row % _CHUNKS)).convert(I32)
        for row in range(0, columns, tile.layout.group_size // _CHUNKS):
            position = first + weigh_bits(own_row + row, list(map(self.order.moved, powers(1, columns))))
            at = {**tile.at, folded: scope.clamp(position, folded.extent)}
            is_row = is_step & scope.is_below(position, folded.extent)
            for rows in self._starts:
                length = _chunk_length(rows.buffer)
                for element in range(0, rows.length, PANEL_WIDTH):
                    chunk, count = own_chunk + element // length, rows.length // length
                    source = scope.address(rows.buffer, rows.start + scope.clamp(chunk, count) * length, at)
                    place = self.place(rows, step, row, element) + swizzled
                    self._copy(self.panels, place, source, is_row & scope.is_below(chunk, count))

    def _fetch_vectors(self, step: Value, first: Index, is_step: Value) -> None:
        tile, scope = self.tile, self.tile.scope
        folded = tile.problem.folded
        for length in dict.fromkeys(_chunk_length(x.buffer) for x in self._vectors):
            count = tile.layout.columns // length
            with scope.within(scope.item, count) as own:
                chunk = first // length + own
                at = {**tile.at, folded: scope.clamp(chunk, folded.extent // length) * length}
                for read, ring in self._vectors.items():
                    if _chunk_length(read.buffer) == length:
                        source = scope.address(read.buffer, read.offset, at)
                        self._copy(
                            scope.pointers[ring],
                            scope.value(self._stage(step) * count + own),
                            source,
                            is_step,
                        )

    def fetch(self, step: Value, first: Index, is_step: Value) -> None:
        """Start to copy a step's tiles. Panels get zeros past their ends, and throughout unless `is_step`."""
        self._fetch_panels(step, first, is_step)
        self._fetch_vectors(step, first, is_step)

    def finish_copies(self) -> None:
        self.tile.scope.builder.spelled(self.unit.finish_copies, VOID)

    def vectors(self, step: Value) -> dict[Expression, Rows]:
        """The elements of each vector at the item's pairs."""
        tile, layout = self.tile, self.tile.layout
        origin = self._stage(step) * layout.columns + tile.member * layout.run
        starts = [origin + offset for offset in layout.column_offsets[:: layout.run]]
        return {
            read: [[x for start in starts for x in tile.scope.read_run(ring, start, layout.run)]]
            * layout.item_lines
            for read, ring in self._vectors.items()
        }
