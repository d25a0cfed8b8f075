"""Picks the size of a group and of its steps, and what multiplies each product and mix."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from codegen.grid.fragments import powers, subgroup_size
from codegen.grid.pairwise.streamed.shares import ONE_ITEM, Shares
from codegen.grid.pairwise.tile import PairLayout
from codegen.grid.scope import aligned
from codegen.ir.grid import WIDEST_ACCESS
from codegen.targets.grid import Grid
from codegen.targets.units import UnitUse, uses_of
from codegen.tensor.factors import sums_name
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold

Uses = Mapping[PairProduct | Mix, UnitUse]

_SURVEYED_VALUES = 3
"""So many does a walk fold across the group at once."""


def _pair_layout(lines: int, columns: int, grid: Grid) -> PairLayout:
    """Who makes the terms. A line's team stays within a subgroup, and spare teams repeat the last line."""
    largest_team = grid.subgroup_size if grid.subgroup_size > 1 else grid.costs.grid.team_radix
    members = min(columns, largest_team, ceil_divide(grid.group_size, power_above(lines)))
    teams, item_columns = grid.group_size // members, columns // members
    return PairLayout(teams, members, power_above(ceil_divide(lines, teams)), item_columns, item_columns)


class StreamPlan:
    """A step takes `columns` positions of the folded side, for all lines."""

    def __init__(self, problem: PairwiseFold, uses: Uses, columns: int, grid: Grid) -> None:
        self.problem = problem
        self.grid = grid
        self.shares = {user: Shares(problem, user, use, columns, grid) for user, use in uses.items()}
        self.layout = _pair_layout(problem.kept.extent, columns, grid)
        self.pitch = columns + min(columns, WIDEST_ACCESS // problem.type.element_bytes)
        """The length of a row of columns in shared memory, which is padded by one access."""

    def shown_size(self, user: PairProduct | Mix) -> int:
        """The elements of shared memory for a mix's terms, or for each worker's part of a product."""
        shares = self.shares[user]
        rows = self.problem.kept.extent if isinstance(user, Mix) else shares.lines * shares.workers[1]
        return rows * self.pitch

    @property
    def fits(self) -> bool:
        element_bytes = self.problem.type.element_bytes
        sizes = [self.problem.kept.extent, *map(self.shown_size, self.shares)]
        sizes += [self.grid.group_size] * max(self.layout.item_lines, _SURVEYED_VALUES)
        return sum(aligned(size * element_bytes) for size in sizes) <= self.grid.shared_bytes

    @property
    def is_light(self) -> bool:
        """Whether an item's registers hold a step."""
        costs, layout = self.grid.costs.grid, self.layout
        loads = sum(x.loads for x in self.shares.values())
        pairs = layout.item_lines * layout.item_columns
        return loads <= costs.most_streamed_loads and pairs <= costs.most_streamed_pairs

    @property
    def resident_groups(self) -> int:
        """How many share a processor. Left to itself, an assembler may take a few registers too many."""
        costs = self.grid.costs.grid
        has_room = self.is_light and sum(x.held_words for x in self.shares.values()) <= costs.most_held_words
        return costs.resident_streams if has_room else 1


def _best_use(problem: PairwiseFold, user: PairProduct | Mix, grid: Grid) -> UnitUse:
    formats = user.format, user.format
    uses = uses_of(grid.matrix_units, sums_name(problem.type), formats, problem.keeps_subnormals)
    suitable = (
        x
        for x in uses
        if x.formats == formats
        and user.format in ("bf16", "f16")
        and subgroup_size(x.unit) <= grid.group_size
        and max(x.unit.rows, x.unit.terms) <= problem.block
    )
    return max(suitable, key=lambda x: x.unit.speed, default=ONE_ITEM)


def stream_plan(problem: PairwiseFold, grid: Grid) -> StreamPlan | None:
    """The largest group, with the longest steps, for which shared memory has room."""
    if not problem.ceilings and problem.part.extent == 1:
        # Then blocks mean nothing, and need not limit a step.
        problem = dataclasses.replace(problem, block=max(problem.block, power_above(problem.folded.extent)))
    largest = min(grid.group_size, grid.costs.grid.streamed_group_size) if grid.has_cheap_barriers else 1
    users: list[PairProduct | Mix] = [*problem.products, *problem.mixes]
    for size in reversed(powers(1, 2 * largest)):
        own = dataclasses.replace(grid, group_size=size)
        uses = {x: _best_use(problem, x, own) for x in users}
        fewest = max((max(x.unit.rows, x.unit.terms) for x in uses.values()), default=1)
        most = max(min(power_above(problem.folded.extent), problem.block), fewest)
        for columns in reversed(powers(fewest, 2 * most // fewest)):
            plan = StreamPlan(problem, uses, columns, own)
            if plan.fits and (plan.is_light or columns == fewest):
                return plan
    return None
