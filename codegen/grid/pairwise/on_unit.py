"""A pairwise fold's products and mixes on a matrix unit. Each subgroup has some lines to itself.

The kept factors stay in registers, and the terms are made where the products' sums lie, which is also where
a mix takes them. Only the folded side's operands pass through shared memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from codegen.grid.fragments import (
    Block,
    Order,
    Pair,
    Sums,
    as_word,
    layouts_of,
    longest_run,
    own_count,
    subgroup_size,
)
from codegen.grid.pairwise.tile import PairLayout, PairTile, Rows, as_rows
from codegen.grid.products.matrices import Factor, FragmentReader
from codegen.grid.products.on_unit import bank_slot, loading_role
from codegen.ir import U32, Value
from codegen.ir.grid import WIDEST_ACCESS
from codegen.targets.grid import Grid
from codegen.targets.units import Format, MatrixUnit, UnitUse
from codegen.tensor.factors import narrow
from codegen.tensor.index import ZERO, Index
from codegen.tensor.integers import ceil_divide, power_below, round_up
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold

_WORDS = WIDEST_ACCESS // U32.element_bytes
"""Those in one access."""
_LONGEST_RUN = 2 * _WORDS
"""The most neighbouring columns that an item holds. They are one access of halves."""

Fragments = Sequence[Sequence[Value]]
"""The words of each."""


def can_chain(unit: MatrixUnit) -> bool:
    """Whether items hold the same places of the sums and of the left operand, and teams are neighbours."""
    lhs, _, sums = layouts_of(unit)
    return sums.items == lhs.items == tuple(sorted(lhs.items))


def unit_layout(unit: MatrixUnit, subgroups: int, fragments: int, columns: int) -> PairLayout:
    """That of a group in which each subgroup has so many fragments' lines."""
    item_lines = own_count(layouts_of(unit).sums, 0)
    teams = unit.rows // item_lines
    members = subgroup_size(unit) // teams
    item_columns = columns // members
    return PairLayout(
        subgroups * teams, members, fragments * item_lines, item_columns, min(item_columns, _LONGEST_RUN)
    )


def use_for(unit: MatrixUnit, format: Format) -> UnitUse | None:
    """How the unit takes two operands of a format of floats, if it does."""
    taken: Format = "tf32" if format == "wide" else format
    return UnitUse(unit, (taken, taken)) if (taken, taken) in dict(unit.instructions) else None


def _as_taken(use: UnitUse, words: Iterable[Value]) -> list[Value]:
    """An operand's words as the unit takes them. Only those that are still floats need rounding."""
    return [narrow(x, use.formats[0]) if x.type.is_float else x for x in words]


def kept_fragments(
    tile: PairTile, product: PairProduct, use: UnitUse, block: Block, count: int
) -> list[list[Fragments]]:
    """Load a subgroup's kept factor, in so many blocks along the depth. Each is by terms, then lines."""
    factor = Factor(product.kept, [tile.problem.kept], [product.depth], {}, tile.scope.grid)
    member, (lines, deep) = tile.scope.item % subgroup_size(use.unit), block.counts
    origins = (block.origin(1, member, ZERO + number) for number in range(count))
    readers = (FragmentReader(tile.scope, factor, block, tile.at, tile.lines[0], x) for x in origins)
    return [
        [[_as_taken(use, reader.words((line, term))) for line in range(lines)] for term in range(deep)]
        for reader in readers
    ]


def term_words(use: UnitUse, block: Block, terms: Rows, fragment: Pair) -> list[Value]:
    """A fragment of a mix's left operand: the item's terms, rounded to the unit's format."""
    columns = block.positions(1)
    codes = [narrow(terms[line][columns.index(x)], use.formats[0]) for line, x in block.offsets(fragment)]
    return list(map(as_word, as_rows(codes, use.unit.group)))


class UnitOperand:
    """A step's tile of a folded factor or of a matrix, in pieces that one subgroup each loads."""

    def __init__(
        self, problem: PairwiseFold, user: PairProduct | Mix, use: UnitUse, layout: PairLayout, grid: Grid
    ) -> None:
        self.use = use
        unit = use.unit
        self.layouts = lhs, rhs, sums = layouts_of(unit)
        self.subgroups = layout.group_size // subgroup_size(unit)
        self.line_order = Order(lhs, 0, layout.item_lines)
        self.line_fragments = layout.item_lines // own_count(lhs, 0)
        self.is_matrix = isinstance(user, Mix)
        access = _WORDS * unit.group
        together = access >> len(rhs.elements)
        if isinstance(user, Mix):
            self.factor = Factor(user.matrix, [user.width], [problem.folded], {}, grid)
            run = self._width_run(layout.columns // unit.terms, together)
            self.piece = Block(rhs, (Order(rhs, 0, run), Order(lhs, 1, layout.run)), (run, 1))
            self.counts = ceil_divide(user.width.extent, run * unit.columns), layout.columns // unit.terms
        else:
            # Which terms share an instruction decides a product's bits, so that depends only on the grid.
            # An asynchronous unit takes them as they lie.
            run = 1 if grid.async_unit and use.formats in dict(grid.async_unit.unit.instructions) else access
            self.factor = Factor(user.folded, [problem.folded], [user.depth], {}, grid)
            self.piece = Block(rhs, (Order(sums, 1, layout.run), Order(lhs, 1, run)), (1, together))
            self.counts = (
                layout.columns // unit.columns,
                ceil_divide(user.depth.extent, together * unit.terms),
            )
        self.piece_words = len(self.piece.fragments) * _WORDS // together
        """What each item holds of a piece."""

    def _width_run(self, depth: int, shortest: int) -> int:
        """The fragments along a matrix's piece: many for wide loads, but with no padding or idle subgroup."""
        needed = round_up(ceil_divide(self.factor.extent, self.use.unit.columns), shortest)
        run = 1 if self.factor.along_terms else min(self.factor.run, _LONGEST_RUN, needed & -needed)
        return max(min(run, power_below(needed * depth // self.subgroups)), shortest)

    @property
    def trips(self) -> int:
        """How many pieces each subgroup loads."""
        return ceil_divide(self.counts[0] * self.counts[1], self.subgroups)

    @property
    def shared_bytes(self) -> int:
        words = self.counts[0] * self.counts[1] * self.piece_words * subgroup_size(self.use.unit)
        return words * U32.element_bytes


class DirectTile:
    """An operand for which shared memory has no room. Each subgroup loads all of it, as it is needed."""

    def __init__(self, tile: PairTile, operand: UnitOperand) -> None:
        self.tile = tile
        self.operand = operand
        self.subgroup, self.member = divmod(tile.scope.item, subgroup_size(operand.use.unit))

    def _reader(self, first: Index, member: Index, numbers: Sequence[Index]) -> FragmentReader:
        operand = self.operand
        origin = [operand.piece.origin(dimension, member, numbers[dimension]) for dimension in (0, 1)]
        origin[operand.is_matrix] += first
        return FragmentReader(
            self.tile.scope, operand.factor, operand.piece, self.tile.at, origin[0], origin[1]
        )

    def read(self, first: Index, piece: Pair) -> Fragments:
        reader = self._reader(first, self.member, [ZERO + number for number in piece])
        return [_as_taken(self.operand.use, reader.words(x)) for x in self.operand.piece.fragments]


class StagedTile(DirectTile):
    """An operand that the subgroups load together. Its pieces lie in shared memory as the items hold them."""

    def __init__(self, tile: PairTile, operand: UnitOperand) -> None:
        super().__init__(tile, operand)
        self._width = subgroup_size(operand.use.unit)
        self._buffer = tile.scope.shared(U32, operand.shared_bytes // U32.element_bytes)
        self._role = loading_role(operand.piece.layout, operand.factor.along_terms, self.member)
        self._read_slot, self._write_slot = (
            bank_slot(tile.scope, x, self._width) for x in (self.member, self._role)
        )
        self._fetched: list[tuple[Index, FragmentReader]] = []

    def _starts(self, number: Index, slot: Index) -> list[Index]:
        """Where each access to an item's words of a piece starts."""
        words = self.operand.piece_words
        return [(number * words + x) * self._width + slot * _WORDS for x in range(0, words, _WORDS)]

    def fetch(self, first: Index) -> None:
        """Start to load this subgroup's pieces of a step. Spare subgroups repeat the last."""
        operand, (across, deep) = self.operand, self.operand.counts
        self._fetched = []
        for trip in range(operand.trips):
            number = self.tile.scope.clamp(trip * operand.subgroups + self.subgroup, across * deep)
            self._fetched.append((number, self._reader(first, self._role, divmod(number, across)[::-1])))

    def publish(self) -> None:
        """Write what was fetched to shared memory."""
        for number, reader in self._fetched:
            words = _as_taken(
                self.operand.use, itertools.chain(*map(reader.words, self.operand.piece.fragments))
            )
            for start, run in zip(
                self._starts(number, self._write_slot), as_rows(words, _WORDS), strict=True
            ):
                self.tile.scope.write_run(self._buffer, start, run)

    def read(self, first: Index, piece: Pair) -> Fragments:
        starts = self._starts(ZERO + (piece[1] * self.operand.counts[0] + piece[0]), self._read_slot)
        words = [word for start in starts for word in self.tile.scope.read_run(self._buffer, start, _WORDS)]
        return as_rows(words, len(words) // len(self.operand.piece.fragments))


def _new_sums(source: DirectTile, fragments: int) -> Sums:
    """Those of a subgroup's lines with so many fragments of an operand."""
    tile, operand = source.tile, source.operand
    orders = operand.line_order, operand.piece.orders[0]
    block = Block(operand.layouts.sums, orders, (operand.line_fragments, fragments))
    return Sums(tile.scope.builder, operand.use, tile.problem.type, block)


class UnitProduct:
    """It loads the kept factor when it is made."""

    def __init__(self, product: PairProduct, source: DirectTile) -> None:
        self._source = source
        operand = source.operand
        counts = operand.line_fragments, operand.piece.counts[1]
        block = Block(operand.layouts.lhs, (operand.line_order, operand.piece.orders[1]), counts)
        self._kept = kept_fragments(source.tile, product, operand.use, block, operand.counts[1])

    def values(self, first: Index) -> Rows:
        source = self._source
        across = source.operand.counts[0]
        sums = _new_sums(source, across)
        for number, kept in enumerate(self._kept):
            pieces = [source.read(first, (column, number)) for column in range(across)]
            for term, left in enumerate(kept):
                sums.add_product(left, [piece[term] for piece in pieces])
        return as_rows(sums.values(), source.tile.layout.item_columns)


class UnitMix:
    """Rounds the terms to the matrix's format."""

    def __init__(self, mix: Mix, source: DirectTile) -> None:
        self._mix = mix
        self._source = source
        operand = source.operand
        self._sums = [_new_sums(source, operand.piece.counts[0]) for _ in range(operand.counts[0])]

    def add(self, first: Index, terms: Rows, factors: Sequence[Value]) -> None:
        source, operand = self._source, self._source.operand
        lines, deep = operand.line_fragments, operand.counts[1]
        block = Block(operand.layouts.lhs, (operand.line_order, operand.piece.orders[1]), (lines, deep))
        for sums in self._sums if factors else ():
            sums.scale_rows(factors)
        for term in range(deep):
            left = [term_words(operand.use, block, terms, (line, term)) for line in range(lines)]
            for number, sums in enumerate(self._sums):
                sums.add_product(left, source.read(first, (number, term)))

    def store(self) -> None:
        source, block = self._source, self._sums[0].block
        own = block.positions(1)
        width = block.counts[1] * source.operand.use.unit.columns
        offsets = [number * width + x for number in range(len(self._sums)) for x in own]
        pieces = [as_rows(sums.values(), len(own)) for sums in self._sums]
        totals = [list(itertools.chain(*rows)) for rows in zip(*pieces, strict=True)]
        origin = block.origin(1, source.member, ZERO)
        source.tile.store_mix(self._mix, origin, offsets, longest_run(own), totals)
