"""Picks the tile of a pairwise fold, and how each of its products and mixes is made.

A gradient compares the products that different kernels have made. So whether one runs on the unit depends on
nothing but its format and the grid, and never on what else its kernel has to hold.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from codegen.grid.fragments import layouts_of, powers, subgroup_size
from codegen.grid.pairwise.on_unit import UnitOperand, can_chain, unit_layout, use_for
from codegen.grid.pairwise.plain import borrowed_bytes
from codegen.grid.pairwise.tile import PairLayout
from codegen.grid.pairwise.totals import pair_work
from codegen.grid.pairwise.walk import list_bytes
from codegen.grid.scope import aligned
from codegen.targets.grid import Grid
from codegen.targets.units import MatrixUnit, UnitUse
from codegen.tensor.analysis import reads, total_cost
from codegen.tensor.expression import Expression
from codegen.tensor.factors import sums_name
from codegen.tensor.integers import ceil_divide, power_above, power_below
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold

_LEAST_BYTES_FOR_UNIT = 4096
"""With so much shared memory, a unit's smallest tile has room for any plain product or mix."""
_SHORTEST_BLOCK = 16
"""A step takes at least a unit's terms, and must lie within a block."""


def _users(problem: PairwiseFold) -> dict[Expression, PairProduct | Mix]:
    """The products and the mixes, by the placeholder of their sums."""
    return {**{x.value: x for x in problem.products}, **{x.total: x for x in problem.mixes}}


Uses = Mapping[Expression, UnitUse]
"""Of those products and mixes that a unit takes, by the placeholder of their sums."""


def unit_uses(problem: PairwiseFold, grid: Grid) -> Uses:
    """The grid's best units for the problem's formats. They agree on where the sums lie."""

    def suits(unit: MatrixUnit) -> bool:
        is_exact = unit.keeps_subnormals or not problem.keeps_subnormals
        has_items = subgroup_size(unit) <= min(grid.group_size, grid.subgroup_size)
        has_room = has_items and grid.shared_bytes >= _LEAST_BYTES_FOR_UNIT
        has_shape = unit.terms <= _SHORTEST_BLOCK and can_chain(unit)
        return unit.sums == sums_name(problem.type) and is_exact and has_room and has_shape

    units = sorted(filter(suits, grid.matrix_units), key=lambda x: -x.speed)
    units = [x for x in units if layouts_of(x).sums == layouts_of(units[0]).sums]
    uses = {}
    for key, user in _users(problem).items():
        use = next(filter(None, (use_for(x, user.format) for x in units)), None)
        # A shallow product that is stored keeps all of f32, and distances that are made from one need that.
        depth = user.depth if isinstance(user, PairProduct) else problem.folded
        if use and (user.format != "wide" or depth.extent >= grid.costs.libraries.shallowest_product):
            uses[key] = use
    return uses


class Plan:
    """A layout, and the operands of those products and mixes that the unit takes."""

    def __init__(self, problem: PairwiseFold, layout: PairLayout, grid: Grid, uses: Uses) -> None:
        self.problem = problem
        self.layout = layout
        self.unit = next((x.unit for x in uses.values()), None)
        users = _users(problem)
        self.operands = {key: UnitOperand(problem, users[key], x, layout, grid) for key, x in uses.items()}
        plain = [x for key, x in users.items() if key not in self.operands]
        borrowed = [borrowed_bytes(problem, x, layout, grid.costs.grid) for x in plain]
        exchanged = layout.item_lines * aligned(layout.group_size * problem.type.element_bytes)
        room = grid.shared_bytes - list_bytes(problem, layout.group_size) - max([exchanged, *borrowed])
        self.fits = room >= 0
        self.staged: list[UnitOperand] = []
        """The operands that pass through shared memory."""
        for operand in self.operands.values():
            if operand.shared_bytes <= room:
                self.staged.append(operand)
                room -= operand.shared_bytes

    @property
    def registers(self) -> int:
        """Those that an item needs for its sums, its kept factors, and what it loads at one time."""
        layout, problem = self.layout, self.problem
        sums = sum(ceil_divide(x.width.extent, layout.members) for x in problem.mixes)
        sums += max(len(problem.products), 1) * layout.item_columns
        kept = sum(x.counts[1] * x.piece_words for x in self.operands.values() if not x.is_matrix)
        fetched = [0, 0]
        for operand in self.staged:
            fetched[operand.is_matrix] += operand.trips * operand.piece_words
        # About half of the inputs' elements wait in registers at any time.
        inputs = sum(problem.folded in offset.axes() for _, offset in reads(pair_work(problem)))
        return layout.item_lines * (sums + kept) + max(fetched) + inputs * layout.item_columns // 2


def _plain_layouts(problem: PairwiseFold, grid: Grid) -> Iterator[PairLayout]:
    """Ever smaller tiles, down to a single pair."""
    costs = grid.costs.grid
    side = costs.pair_item_side
    lines = min(power_above(problem.kept.extent), costs.longest_pair_tile)
    columns = min(power_above(problem.folded.extent), costs.longest_pair_tile, problem.block)
    while True:
        members = min(max(columns // side, grid.group_size // lines, 1), columns, grid.group_size)
        teams = min(lines, grid.group_size // members)
        sums = sum(ceil_divide(mix.width.extent, members) for mix in problem.mixes)
        item_lines = min(side, lines // teams, power_below(costs.most_pair_sums // max(sums, 1)))
        item_columns = min(side, columns // members)
        yield PairLayout(teams, members, item_lines, item_columns, item_columns)
        lines, columns = (lines // 2, columns) if lines > columns else (lines, columns // 2)


def _unit_layouts(problem: PairwiseFold, unit: MatrixUnit, grid: Grid) -> Iterator[PairLayout]:
    """Subgroups take several fragments of lines only if there are enough lines to fill the machine."""
    costs = grid.costs.grid
    subgroups = min(costs.pair_subgroups, grid.group_size // subgroup_size(unit))
    columns = min(power_above(problem.folded.extent), costs.longest_pair_tile, problem.block)
    mosts = subgroups, costs.most_pair_fragments, max(columns // _SHORTEST_BLOCK, 1)
    for count, fragments, deep in itertools.product(*(powers(1, 2 * most) for most in mosts)):
        layout = unit_layout(unit, count, fragments, deep * _SHORTEST_BLOCK)
        items = layout.group_count(problem) * layout.group_size
        is_full = items * costs.unit_item_weight >= grid.parallel_items
        if fragments == 1 or (is_full and layout.lines < 2 * problem.kept.extent):
            yield layout


def best_plan(problem: PairwiseFold, grid: Grid, uses: Uses) -> Plan:
    """The largest tile that fits."""
    if not uses:
        plain = (Plan(problem, layout, grid, uses) for layout in _plain_layouts(problem, grid))
        return next(plan for plan in plain if plan.fits)
    costs, pair_cost = grid.costs.grid, total_cost(pair_work(problem))

    def merit(plan: Plan) -> tuple[int, ...]:
        layout = plan.layout
        spilled = max(plan.registers - costs.most_pair_registers, 0)
        pairs = layout.item_lines * layout.item_columns
        excess = max(pairs * pair_cost - costs.most_pair_step_cost, 0)
        return plan.fits, layout.group_size, len(plan.staged), -spilled, -excess, pairs, layout.item_lines

    layouts = _unit_layouts(problem, next(iter(uses.values())).unit, grid)
    return max((Plan(problem, x, grid, uses) for x in layouts), key=merit)
