"""How a group divides one step of a product or a mix among its *workers*.

A worker is a subgroup that drives a matrix unit, or else one item. The folded side's operand is the left one,
and the lines are the columns of the right one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from codegen.grid.fragments import Block, Order, Sums, layouts_of, own_count, subgroup_size
from codegen.grid.products.matrices import Factor, FragmentReader
from codegen.grid.products.thin import MULTIPLY_ADD
from codegen.grid.scope import GridScope
from codegen.grid.teams import Teams
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.targets.units import FragmentLayout, FragmentLayouts, UnitUse
from codegen.tensor.expression import Expression
from codegen.tensor.factors import widened
from codegen.tensor.index import ZERO, Index, Place
from codegen.tensor.integers import ceil_divide, power_above, round_up
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold

ONE_ITEM = MULTIPLY_ADD._replace(
    unit=MULTIPLY_ADD.unit._replace(rows=1, fragments=FragmentLayouts(*[FragmentLayout(())] * 3))
)
"""A plain multiply-add as a unit, for sums of any type."""


class Shares:
    """The workers form a rectangle over the rows and terms of the left operand.

    Each takes one block of a step's columns. Along the depth or the width, it takes `trips` blocks.
    """

    def __init__(
        self, problem: PairwiseFold, user: PairProduct | Mix, use: UnitUse, columns: int, grid: Grid
    ) -> None:
        self.use = use
        self._format, self._type = user.format, problem.type
        self._line_count = problem.kept.extent
        if isinstance(user, Mix):
            self.factor = Factor(self.held(user.matrix), [user.width], [problem.folded], {}, grid)
            extents = user.width.extent, columns
        else:
            self.factor = Factor(self.held(user.folded), [problem.folded], [user.depth], {}, grid)
            extents = columns, user.depth.extent
        self.side = side = int(isinstance(user, Mix))
        """The dimension of the left operand that is the folded side."""
        unit, (lhs, rhs, sums) = use.unit, layouts_of(use.unit)
        near = int(self.factor.along_terms)
        fragments = ceil_divide(extents[0], unit.rows), ceil_divide(extents[1], unit.terms)
        counts = [1, 1]
        counts[near] = min(ceil_divide(self.factor.run, own_count(lhs, near)), power_above(fragments[near]))
        runs = [count * own_count(lhs, dimension) for dimension, count in enumerate(counts)]
        pieces = list(map(ceil_divide, fragments, counts))
        # Lone items must be neighbours where memory is. A unit's loads are that anyway, so it splits no sums.
        self._first = first = 0 if use.instruction else near
        self.workers = [1, 1]
        spare = grid.group_size // subgroup_size(unit)
        for dimension in first, 1 - first:
            self.workers[dimension] = min(spare, power_above(pieces[dimension]))
            spare //= self.workers[dimension]
        counts[side] *= pieces[side] // self.workers[side]
        self.trips = ceil_divide(pieces[1 - side], self.workers[1 - side])
        rows, terms, lines = Order(lhs, 0, runs[0]), Order(lhs, 1, runs[1]), Order(rhs, 0, 1)
        line_fragments = power_above(ceil_divide(self._line_count, unit.columns))
        self.left = Block(lhs, (rows, terms), (counts[0], counts[1]))
        self.right = Block(rhs, (lines, terms), (line_fragments, counts[1]))
        self.sums = Block(sums, (rows, lines), (counts[0], line_fragments))

    def held(self, operand: Expression) -> Expression:
        """An operand as the unit takes it."""
        return operand if self.use.instruction else widened(operand, self._format, self._type)

    @property
    def lines(self) -> int:
        """Those that are computed. Any past the problem's last one repeat that."""
        return round_up(self._line_count, self.use.unit.columns)

    @property
    def loads(self) -> int:
        """How many an item makes of the left operand in one step."""
        elements = len(self.left.fragments) << len(self.left.layout.elements)
        return self.trips * ceil_divide(elements, self.factor.run)

    @property
    def held_words(self) -> int:
        """Those that an item keeps from step to step: a mix's totals, or a product's kept factor."""
        block, type = (self.sums, self._type) if self.side else (self.right, self.factor.type)
        return self.trips * (len(block.fragments) << len(block.layout.elements)) * type.bits // 32

    @property
    def busy_items(self) -> int:
        """Any others repeat the work of these."""
        return self.workers[0] * self.workers[1] * subgroup_size(self.use.unit)

    @property
    def teams(self) -> Teams:
        """The items that hold parts of the same sums."""
        size = self.workers[1]
        return Teams(self.busy_items // size, size, are_interleaved=self._first == 0)

    def place(self, item: Index) -> tuple[Sequence[Index], Index]:
        """Where an item's worker is in the rectangle, and the item's number in that worker."""
        worker, member = divmod(item % self.busy_items, subgroup_size(self.use.unit))
        outer, inner = divmod(worker, self.workers[self._first])
        return ((outer, inner) if self._first else (inner, outer)), member


class Share:
    """An item's part in a product or a mix."""

    def __init__(self, scope: GridScope, shares: Shares, at: Place) -> None:
        self.shares = shares
        self._scope = scope
        self._at = at
        self.worker, self.member = shares.place(scope.item)

    def origin(self, block: Block, dimension: int, trip: int = 0) -> Index:
        """Where the item's elements start along the rows or the terms, in a block that has those."""
        own = trip * self.shares.workers[dimension] if dimension != self.shares.side else 0
        return block.origin(dimension, self.member, self.worker[dimension] + own)

    def load(self, first: Index) -> list[FragmentReader]:
        """Start the loads of each trip, for the step that starts at the column `first`."""
        shares, readers = self.shares, []
        for trip in range(shares.trips):
            origin = [self.origin(shares.left, dimension, trip) for dimension in (0, 1)]
            origin[shares.side] += first
            row, term = origin
            readers.append(FragmentReader(self._scope, shares.factor, shares.left, self._at, row, term))
        return readers

    def multiply(self, sums: Sums, left: FragmentReader, right: Sequence[Sequence[Sequence[Value]]]) -> None:
        """`right` has the words of each fragment, by terms and then by lines."""
        for term, words in enumerate(right):
            sums.add_product([left.words((row, term)) for row in range(self.shares.left.counts[0])], words)

    def by_line(self, values: Sequence[Value]) -> Iterator[tuple[Index, Sequence[Value]]]:
        """The values of a block of sums, for each of the item's lines."""
        block = self.shares.sums
        origin, offsets = block.origin(1, self.member, ZERO), block.positions(1)
        for number, offset in enumerate(offsets):
            if offset < self.shares.lines:
                yield origin + offset, values[number :: len(offsets)]
