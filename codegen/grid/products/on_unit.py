"""The schedule of products on a matrix unit. A group makes a tile of sums, and each subgroup a block of it.

Each fragment of the operands is made once, by one subgroup, and reaches the others through shared memory.
The loads of one step are under way while the unit multiplies the step before.
"""

from __future__ import annotations

from collections.abc import Sequence

from codegen.grid.fragments import Block, Order, Pair, Sums, layouts_of, own_count, subgroup_size, weigh_bits
from codegen.grid.products.matrices import DEEPEST_PART, Factor, FragmentReader, Span
from codegen.grid.products.tiling import Tile, Tiling
from codegen.grid.reduce import bounded_parts
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSweep
from codegen.ir import U32, Value
from codegen.targets.units import FragmentLayout, UnitUse
from codegen.tensor.analysis import Body
from codegen.tensor.index import ZERO, Axis, Index, Place, delinearize, volume
from codegen.tensor.integers import ceil_divide, power_above, power_below
from codegen.tensor.problems import Store

_STAGES = 2
"""One tile of each operand is read while the next is written."""
_ACCESSES_IN_BANKS = 8
"""So many of the widest accesses reach every bank of shared memory once."""


def loading_role(layout: FragmentLayout, along_terms: bool, member: Index) -> Index:
    """The item whose fragments a subgroup's member loads, such that neighbours read neighbouring memory."""
    bits = sorted(range(len(layout.items)), key=lambda bit: not layout.items[bit][along_terms])
    return weigh_bits(member, [1 << bit for bit in bits])


def bank_slot(scope: GridScope, member: Index, width: int) -> Index:
    """Where an item's words lie in a shared fragment. Neither readers nor writers then meet in a bank."""
    return scope.bind(scope.value(member) ^ scope.value(member // _ACCESSES_IN_BANKS), width)


class _Side:
    """One operand, and how its lines are divided among groups and subgroups."""

    def __init__(self, factor: Factor, layout: FragmentLayout, unit_lines: int, longest: int) -> None:
        self.factor = factor
        self.layout = layout
        self.unit_lines = unit_lines
        self.tile = max(power_above(min(longest, factor.extent)), unit_lines)
        self.subgroups = 1

    @property
    def fragments(self) -> int:
        """How many lie along the lines of a tile."""
        return self.tile // self.unit_lines

    def loaded_counts(self, depth: int, subgroups: int) -> tuple[int, int]:
        """The shape of the block that a subgroup loads, of a tile that is `depth` fragments deep."""
        count = max(self.fragments * depth // subgroups, 1)
        across = 1 if self.factor.along_terms else max(self.factor.run // own_count(self.layout, 0), 1)
        deep = min(depth, count // min(across, count, self.fragments))
        return count // deep, deep

    def run(self, dimension: int, counts: tuple[int, int]) -> int:
        """The neighbours that an item can load at once, in a block of that shape."""
        return min(self.factor.run, counts[dimension] * own_count(self.layout, dimension))


class _SharedTiles:
    """An operand's tiles in shared memory, where each fragment lies as the items hold it."""

    def __init__(self, scope: GridScope, side: _Side, loaded: Block, depth: int) -> None:
        self.scope = scope
        self.side = side
        self.loaded = loaded
        self.depth = depth
        self.width = 1 << len(side.layout.items)
        self.words = (side.factor.type.element_bytes << len(side.layout.elements)) // 4
        self.buffer = scope.shared(U32, _STAGES * side.fragments * depth * self.width * self.words)
        subgroup, member = divmod(scope.item, self.width)
        blocks = side.fragments // loaded.counts[0], depth // loaded.counts[1]
        self.numbers = delinearize(subgroup % (blocks[0] * blocks[1]), blocks)
        self.role = loading_role(side.layout, side.factor.along_terms, member)
        self.read_slot = bank_slot(scope, member, self.width)
        self.write_slot = bank_slot(scope, self.role, self.width)

    def _start(self, stage: Index, line: Index, term: Index, slot: Index) -> Index:
        return (((stage * self.side.fragments + line) * self.depth + term) * self.width + slot) * self.words

    def fetch(self, at: Place, line: Index, term: Index, span: Span | None) -> FragmentReader:
        """Start to load this subgroup's block of the tile that has its corner there."""
        origin = [self.loaded.origin(dimension, self.role, self.numbers[dimension]) for dimension in (0, 1)]
        return FragmentReader(
            self.scope, self.side.factor, self.loaded, at, line + origin[0], term + origin[1], span
        )

    def publish(self, reader: FragmentReader, stage: Index) -> None:
        first_line, first_term = (
            x * count for x, count in zip(self.numbers, self.loaded.counts, strict=True)
        )
        for line, term in self.loaded.fragments:
            start = self._start(stage, first_line + line, first_term + term, self.write_slot)
            self.scope.write_run(self.buffer, start, reader.words((line, term)))

    def read(self, stage: Index, block: Index, term: int) -> list[list[Value]]:
        """The fragments for the lines of one block of sums."""
        count = self.side.fragments // self.side.subgroups
        starts = [self._start(stage, block * count + x, ZERO + term, self.read_slot) for x in range(count)]
        return [self.scope.read_run(self.buffer, start, self.words) for start in starts]


class UnitScheduler:
    """Each group makes one tile of the result, over one of the `parts` of the terms."""

    def __init__(self, tiling: Tiling, use: UnitUse) -> None:
        self.tiling = tiling
        self.matrices = matrices = tiling.matrices
        self.use = use
        self.grid = matrices.grid
        self.costs = self.grid.costs.grid
        self.subgroups = self.grid.group_size // subgroup_size(use.unit)
        layouts, longest = layouts_of(use.unit), self.costs.longest_unit_tile
        self.rows = _Side(matrices.lhs, layouts.lhs, use.unit.rows, min(longest, tiling.usual_rows))
        self.columns = _Side(matrices.rhs, layouts.rhs, use.unit.columns, longest)
        self.sides = self.rows, self.columns
        self._fill_machine()
        self._divide_tile()
        deepest = power_below(self.grid.shared_bytes // self._bytes_per_term)
        self.depth = max(min(deepest, power_above(tiling.usual_terms // self.parts)), use.unit.terms)
        """The terms in one tile."""
        self.fits = self.depth * self._bytes_per_term <= self.grid.shared_bytes

    @property
    def tile_sides(self) -> Pair:
        return self.rows.tile, self.columns.tile

    @property
    def tile_count(self) -> int:
        return self.tiling.count(self.tile_sides)

    @property
    def _bytes_per_term(self) -> int:
        """What the tiles take of shared memory."""
        return _STAGES * sum(side.tile * side.factor.type.element_bytes for side in self.sides)

    @property
    def _item_sums(self) -> int:
        return self.rows.tile * self.columns.tile // self.grid.group_size

    @property
    def _resident_groups(self) -> int:
        return 2 if self._item_sums <= self.costs.most_paired_sums else 1

    @property
    def _wanted_groups(self) -> int:
        weight = self.costs.unit_item_weight * self.grid.group_size
        return self._resident_groups * self.grid.parallel_items // weight

    def _fill_machine(self) -> None:
        """Too few tiles share out their terms, and become smaller if those are too few as well."""
        costs, terms = self.costs, self.tiling.usual_terms
        most_parts = max(terms // costs.shallowest_unit_part, 1)
        while (side := max(self.sides, key=lambda side: side.tile)).fragments > 1:
            has_room = self.use.unit.terms * self._bytes_per_term <= self.grid.shared_bytes
            is_final = (
                self.tile_count * most_parts >= self._wanted_groups or side.tile <= costs.shortest_unit_tile
            )
            if has_room and self._item_sums <= costs.most_unit_sums and is_final:
                break
            side.tile //= 2
        parts = max(min(self._wanted_groups // self.tile_count, most_parts), ceil_divide(terms, DEEPEST_PART))
        self.parts = bounded_parts(parts, volume(self.matrices.problem.axes))

    def _divide_tile(self) -> None:
        """Give each subgroup a block that is about square. A tile with too few fragments grows."""
        while self.rows.subgroups * self.columns.subgroups < self.subgroups:
            side = max(self.sides, key=lambda x: (x.fragments > x.subgroups, x.tile // x.subgroups))
            side.subgroups *= 2
            side.tile = max(side.tile, side.subgroups * side.unit_lines)

    def _blocks(self) -> tuple[list[Block], Block]:
        """Those that a subgroup loads of both operands, and that of its sums."""
        counts = [
            side.loaded_counts(self.depth // self.use.unit.terms, self.subgroups) for side in self.sides
        ]
        pairs = list(zip(self.sides, counts, strict=True))
        term_run = min((side.run(1, shape) for side, shape in pairs if side.factor.along_terms), default=1)
        terms = Order(self.rows.layout, 1, term_run)
        lines = []
        for side, shape in pairs:
            held = side.fragments // side.subgroups * own_count(side.layout, 0)
            stored = min(held, self.costs.product_run) if side is self.columns else 1
            lines.append(Order(side.layout, 0, stored if side.factor.along_terms else side.run(0, shape)))
        loaded = [
            Block(side.layout, (order, terms), shape)
            for (side, shape), order in zip(pairs, lines, strict=True)
        ]
        rows, columns = (side.fragments // side.subgroups for side in self.sides)
        return loaded, Block(layouts_of(self.use.unit).sums, (lines[0], lines[1]), (rows, columns))

    def _multiply(
        self, scope: GridScope, shared: Sequence[_SharedTiles], sums: Sums, tile: Tile, part: Index
    ) -> None:
        """Add a part's terms. Each trip loads one step, and multiplies the one before."""
        builder = scope.builder
        numbers = divmod(scope.item // subgroup_size(self.use.unit), self.columns.subgroups)
        first, count = self.tiling.steps(scope, tile, self.depth, part, self.parts)
        last = builder.maximum(first + count - 1, 0)
        with builder.loop(0, count + 1, runs=True) as trip:
            step = scope.bind(
                builder.minimum(first + trip, last), ceil_divide(self.matrices.terms, self.depth)
            )
            pairs = zip(shared, tile.corner, strict=True)
            readers = [x.fetch(tile.at, line, step * self.depth, tile.terms) for x, line in pairs]
            builder.barrier()
            with builder.if_(trip > 0):
                stage = scope.bind((trip + 1) & (_STAGES - 1), _STAGES)
                for term in range(self.depth // self.use.unit.terms):
                    sums.add_product(*(x.read(stage, n, term) for x, n in zip(shared, numbers, strict=True)))
            # Outside a branch, NVIDIA's assembler would move this up, and so wait for the loads too soon.
            with builder.if_(trip < count):
                for tiles, reader in zip(shared, readers, strict=True):
                    tiles.publish(reader, scope.bind(trip & (_STAGES - 1), _STAGES))

    def sweep(self, stores: Sequence[Store], part_axis: Axis) -> GridSweep:
        loaded, block = self._blocks()
        deep = self.depth // self.use.unit.terms

        def emit(scope: GridScope) -> None:
            scope.builder.function.resident_groups = self._resident_groups
            part, number = divmod(scope.group, self.tile_count)
            shared = [_SharedTiles(scope, *x, deep) for x in zip(self.sides, loaded, strict=True)]
            with self.tiling.tile(scope, number, self.tile_sides) as tile:
                sums = Sums(scope.builder, self.use, self.matrices.type, block)
                with self.tiling.products(scope, tile) as at:
                    self._multiply(scope, shared, sums, tile._replace(at=at), part)
                subgroup, member = divmod(scope.item, subgroup_size(self.use.unit))
                numbers = divmod(subgroup, self.columns.subgroups)
                origin = [tile.corner[n] + block.origin(n, member, numbers[n]) for n in (0, 1)]
                positions = [block.positions(n) for n in (0, 1)]
                at = {**tile.at, part_axis: part}
                self.matrices.store_all(scope, Body(stores), at, origin, positions, sums.values(), tile.rows)

        return GridSweep(self.tile_count * self.parts, emit)
