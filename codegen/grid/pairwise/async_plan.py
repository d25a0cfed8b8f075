"""Picks the tile of a pairwise fold on an asynchronous unit. A *crew* is the subgroups that drive it."""

from __future__ import annotations

from collections.abc import Mapping

from codegen.grid.pairwise.on_unit import unit_layout
from codegen.grid.pairwise.plan import Uses
from codegen.grid.pairwise.rings import StoredRows, ring_bytes, step_inputs, stored_rows
from codegen.grid.pairwise.totals import pair_work
from codegen.targets.grid import Grid
from codegen.targets.units import AsyncUnit
from codegen.tensor.analysis import total_cost
from codegen.tensor.expression import Expression
from codegen.tensor.integers import power_above
from codegen.tensor.pairwise import PairwiseFold

_FEWEST_COLUMNS = 32
"""With fewer, some items would have nothing to copy."""
_SPARE_BYTES = 4 << 10
"""Enough shared memory for the walk."""


class AsyncPlan:
    """A tile for a fold whose folded operands can all be copied as they are."""

    def __init__(
        self, problem: PairwiseFold, grid: Grid, operands: Mapping[Expression, StoredRows], columns: int
    ) -> None:
        """The operands come by the placeholder of their sums."""
        assert grid.async_unit
        self.problem = problem
        self.unit: AsyncUnit = grid.async_unit
        self.operands = operands
        self.vectors, self.inputs = step_inputs(problem)
        self._costs = grid.costs.grid
        self._lay_out(2 if problem.kept.extent > self.unit.subgroups * self.unit.unit.rows else 1, columns)
        if self.resident_groups == 1 and self._groups_in_shared_memory > 1:
            # Two groups copy every tile twice, but each works while the other starts or ends.
            self._lay_out(1, columns)

    def _lay_out(self, crews: int, columns: int) -> None:
        self.crews = crews
        self.layout = unit_layout(self.unit.unit, crews * self.unit.subgroups, 1, columns)

    @property
    def registers(self) -> int:
        """Those that an item needs. Only one run of each vector has to be in them at a time."""
        problem, layout = self.problem, self.layout
        pairs = layout.item_lines * layout.item_columns
        sums = layout.item_lines * sum(x.width.extent for x in problem.mixes) // layout.members
        kept = layout.item_lines * sum(x.depth.extent for x in problem.products) // (2 * layout.members)
        made = pairs * len(problem.products) + pairs * len(problem.mixes) // 2
        inputs = sum(pairs if problem.kept in x.offset.axes() else layout.item_columns for x in self.inputs)
        return (
            sums + kept + made + inputs + len(self.vectors) * layout.run + self._costs.spare_async_registers
        )

    @property
    def _groups_in_shared_memory(self) -> int:
        rings = ring_bytes(self.operands.values(), self.vectors, self.layout.columns)
        return self.unit.shared_bytes // (rings + _SPARE_BYTES)

    @property
    def resident_groups(self) -> int:
        """How many groups fit one processor. It is none if the plan is of no use."""
        if self.registers > self._costs.most_async_registers:
            return 0
        in_registers = self._costs.processor_registers // (self.registers * self.layout.group_size)
        return min(in_registers, self._groups_in_shared_memory)


def async_plans(problem: PairwiseFold, grid: Grid, uses: Uses) -> list[AsyncPlan]:
    """Those that the problem's operands allow, with the best first."""
    unit = grid.async_unit
    if not unit or not uses or any(x.formats not in dict(unit.unit.instructions) for x in uses.values()):
        return []
    found = {x.value: stored_rows(x.folded, x.depth) for x in problem.products}
    found |= {x.total: stored_rows(x.matrix, x.width) for x in problem.mixes}
    operands: dict[Expression, StoredRows] = {key: x for key, x in found.items() if x and key in uses}
    is_half_full = 2 * problem.kept.extent > unit.subgroups * unit.unit.rows
    if len(operands) < len(found) or problem.block < _FEWEST_COLUMNS or not is_half_full:
        return []
    narrow = AsyncPlan(problem, grid, operands, _FEWEST_COLUMNS)
    if min(power_above(problem.folded.extent), problem.block) <= _FEWEST_COLUMNS:
        return [narrow]
    wide = AsyncPlan(problem, grid, operands, 2 * _FEWEST_COLUMNS)
    step_cost = wide.layout.item_lines * wide.layout.item_columns * total_cost(pair_work(problem))
    return [wide, narrow] if step_cost <= grid.costs.grid.most_pair_step_cost else [narrow, wide]
