"""A group's tile of pairs, and which of them each item holds in its registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from codegen.grid.access import spread
from codegen.grid.scope import GridScope
from codegen.grid.teams import Teams, fold
from codegen.ir import Value
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Expression
from codegen.tensor.index import ZERO, Axis, Index, Place, locate, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import Mix, PairwiseFold
from codegen.tensor.problems import Combine
from codegen.tensor.scope import Given

Rows = Sequence[Sequence[Value]]
"""An item's values, by its lines and then by its columns."""


def as_rows(values: Sequence[Value], length: int) -> Rows:
    return [values[start : start + length] for start in range(0, len(values), length)]


class PairLayout(NamedTuple):
    """How a group divides its tile. A team of neighbouring items has some consecutive lines to itself.

    The tile's columns are the positions of the folded side that one step takes. All fields are powers of two.
    """

    teams: int
    members: int
    item_lines: int
    item_columns: int
    run: int
    """A team's members take turns, with so many neighbouring columns each."""

    @property
    def group_size(self) -> int:
        return self.teams * self.members

    @property
    def lines(self) -> int:
        return self.teams * self.item_lines

    @property
    def columns(self) -> int:
        return self.members * self.item_columns

    @property
    def column_offsets(self) -> list[int]:
        """Where an item's columns are, from its first."""
        starts = range(0, self.columns, self.members * self.run)
        return [start + x for start in starts for x in range(self.run)]

    def group_count(self, problem: PairwiseFold) -> int:
        return volume([problem.part, *problem.batch]) * ceil_divide(problem.kept.extent, self.lines)


def _dealt(scope: GridScope, problem: PairwiseFold, tile_count: int) -> tuple[Index, Index]:
    """The number of a group's part and batch element, and that of its tile among their lines.

    A mask may leave the tiles at one end more work. Those go first, so that short ones even out the finish,
    in as many batch elements at a time as the cache has room for.
    """
    ceilings = problem.ceilings
    if not ceilings or tile_count == 1:
        return divmod(scope.group, tile_count)
    outer = [problem.part, *problem.batch]
    widths = [*(x.depth.extent for x in problem.products), *(x.width.extent for x in problem.mixes)]
    most = scope.grid.costs.grid.cached_pair_elements // max(problem.folded.extent * sum(widths), 1)
    together = next(x for x in range(max(min(most, volume(outer)), 1), 0, -1) if volume(outer) % x == 0)
    rest, member = divmod(scope.group, together)
    chunk, turn = divmod(rest, tile_count)

    def corner(side: Axis) -> Value:
        at = dict.fromkeys([*outer, ceilings.kept_block, ceilings.folded_block], ZERO)
        return scope.evaluate([ceilings.value], {**at, side: ZERO + side.high})[0]

    are_later_longer = corner(ceilings.folded_block) < corner(ceilings.kept_block)
    number = scope.builder.select(are_later_longer, scope.value(tile_count - 1 - turn), scope.value(turn))
    return chunk * together + member, scope.bind(number, tile_count)


class PairTile:
    """An item's place in the problem. Lines and columns past the end repeat valid ones."""

    def __init__(self, scope: GridScope, problem: PairwiseFold, layout: PairLayout) -> None:
        self.scope = scope
        self.problem = problem
        self.layout = layout
        outer, number = _dealt(scope, problem, ceil_divide(problem.kept.extent, layout.lines))
        self.at = locate({}, [problem.part, *problem.batch], outer)
        self.first_line = number * layout.lines
        self.team, self.member = divmod(scope.item, layout.members)
        self.lines = [self.first_line + self.team * layout.item_lines + x for x in range(layout.item_lines)]
        self.valid_lines = [scope.clamp(line, problem.kept.extent) for line in self.lines]
        self._lane = Axis(math.gcd(layout.run, problem.folded.extent))
        self._run_count = problem.folded.extent // self._lane.extent

    def _runs(self, first: Index) -> list[Index]:
        """The numbers of the item's runs of columns, each of which is wholly inside or wholly outside."""
        origin, width = first + self.member * self.layout.run, self._lane.extent
        return [(origin + offset) // width for offset in self.layout.column_offsets[::width]]

    def _places(self, first: Index) -> list[list[Place]]:
        """Those of the item's runs, by its lines."""
        problem = self.problem
        runs = [spread(self.scope.clamp(run, self._run_count), self._lane) for run in self._runs(first)]
        return [
            [{**self.at, problem.kept: line, problem.folded: columns} for columns in runs]
            for line in self.valid_lines
        ]

    def start_reads(self, roots: Sequence[Expression], first: Index) -> None:
        """Do the loads that evaluating these will need."""
        for at in itertools.chain(*self._places(first)):
            self.scope.start_reads(Body(values=roots), at, self._lane)

    def evaluate(self, root: Expression, first: Index, given: Sequence[Sequence[Given]]) -> Rows:
        """An expression at each of the item's pairs, in the step that starts at the column `first`."""
        rows = []
        for places, own in zip(self._places(first), given, strict=True):
            row: list[Value] = []
            for at in places:
                lanes = self.scope.run_lanes(Body(values=[root]), at, self._lane, own[len(row) :])
                row += [value for (value,) in lanes]
            rows.append(row)
        return rows

    def masked(self, rows: Rows, first: Index, outside: float) -> Rows:
        """The values, with a number in place of those whose columns are past the end."""
        inside = [self.scope.is_below(run, self._run_count) for run in self._runs(first)]
        select, width = self.scope.builder.select, self._lane.extent
        return [[select(inside[n // width], x, outside) for n, x in enumerate(row)] for row in rows]

    def join(self, values: Sequence[Value], combine: Combine) -> Sequence[Value]:
        """Combine a value for each line across the team."""
        return fold(self.scope, Teams(self.layout.teams, self.layout.members), values, combine)

    def store_mix(self, mix: Mix, origin: Index, offsets: Sequence[int], run: int, totals: Rows) -> None:
        """Do a mix's stores. The item's totals lie at `offsets` from `origin` in its width, in runs."""
        scope, kept = self.scope, self.problem.kept
        lane = Axis(math.gcd(run, mix.width.extent))
        run_count = mix.width.extent // lane.extent
        for line, row in zip(self.lines, totals, strict=True):
            with scope.within(line, kept.extent) as line:
                for start in range(0, len(offsets), lane.extent):
                    if offsets[start] >= mix.width.extent:
                        break
                    with scope.within((origin + offsets[start]) // lane.extent, run_count) as number:
                        at = {**self.at, kept: line, mix.width: spread(number, lane)}
                        given = [{mix.total: x} for x in row[start : start + lane.extent]]
                        scope.run_lanes(Body(mix.stores), at, lane, given)
