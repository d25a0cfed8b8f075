"""Chains of row reductions and maps, as in softmax, in one kernel that keeps each row in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from codegen.grid import teams
from codegen.grid.access import Accesses, spread
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.grid.teams import Teams
from codegen.ir import Value
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Expression
from codegen.tensor.index import Axis, Index, Place, compose, locate, volume
from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.problems import Map, Problem, Reduce, RowChain
from codegen.tensor.totals import choose


@dataclass(frozen=True)
class _Link:
    """One problem, as work at each element of a row and then work for the row."""

    at: Place
    per_element: Body
    per_row: Body
    reduction: Reduce | None = None


class _ChainScheduler:
    """A team takes one row through all links. Each member holds `trips` runs of its elements."""

    def __init__(self, chain: RowChain, grid: Grid) -> None:
        self.chain = chain
        self.grid = grid
        costs = grid.costs.grid
        self.row, self.column = Axis(chain.rows), Axis(chain.columns)
        self.element = self.row.index * chain.columns + self.column.index
        self.links = [link for problem in chain.problems if (link := self._link(problem))]
        widest = costs.most_narrow_lanes if self._is_narrow() else costs.most_wide_lanes
        widths = widest, costs.most_wide_lanes
        fitting = (x for x in widths if chain.columns % x == 0 and chain.columns >= costs.coalesced_items * x)
        self.lane = Axis(next(fitting, 1))
        self.steps = chain.columns // self.lane.extent
        wanted = self.steps // costs.fewest_row_steps
        if chain.rows * chain.columns >= costs.usual_chain_elements * grid.parallel_items:
            wanted = chain.columns // costs.usual_chain_elements
        size = min(power_above(wanted), grid.group_size)
        self.teams = Teams(grid.group_size // size, size)
        self.trips = ceil_divide(self.steps, size)

    def _is_narrow(self) -> bool:
        """Whether the rows that pass through memory have elements of at most two bytes."""
        chain = self.chain
        read = [node.buffer for link in self.links for node, _ in link.per_element.reads(link.at)]
        buffers = [*chain.outputs, *(buffer for buffer in read if buffer not in chain.sources)]
        return all(x.type.element_bytes <= 2 for x in buffers if x.size >= chain.rows * chain.columns)

    def _link(self, problem: Problem) -> _Link | None:
        """The problem as a link, if it has the chain's rows."""
        rows, columns = self.chain.rows, self.chain.columns
        if isinstance(problem, Map) and volume(problem.axes) == rows * columns:
            return _Link(locate({}, problem.axes, self.element), Body(problem.stores), Body())
        if isinstance(problem, Map) and volume(problem.axes) == rows:
            return _Link(locate({}, problem.axes, self.row.index), Body(), Body(problem.stores))
        if not isinstance(problem, Reduce) or problem.combine is None or problem.is_ordered:
            return None
        fits = teams.can_exchange([total.type for total in problem.totals], self.grid)
        if not fits or (volume(problem.axes), volume(problem.reduced)) != (rows, columns):
            return None
        at = locate(locate({}, problem.axes, self.row.index), problem.reduced, self.column.index)
        return _Link(at, Body(problem.inner_stores, problem.inputs), Body(problem.stores), problem)

    def _starts_from_chain(self, reduction: Reduce) -> bool:
        """Whether the initial value comes from the chain. It must not, since all rows share it."""
        return any(x.buffer in self.chain.sources for x, _ in Body(values=reduction.initial).reads({}))

    def is_valid(self) -> bool:
        costs = self.grid.costs.grid
        elements = self.trips * self.lane.extent
        if len(self.links) < len(self.chain.problems) or elements > costs.most_chain_elements:
            return False
        written: dict[Buffer, Index] = {}
        for link in self.links:
            is_across = not Accesses(link.per_element, link.at, self.grid).prefers([self.column], [self.row])
            if link.reduction and (is_across or self._starts_from_chain(link.reduction)):
                return False
            for body, own in ((link.per_element, self.element), (link.per_row, self.row.index)):
                for node, offset in body.reads(link.at):
                    source = self.chain.sources.get(node.buffer)
                    if source and (offset != written[source] or offset not in (own, self.row.index)):
                        return False
                if any(offset != own for offset in body.offsets(link.at)):
                    return False
                written |= {store.buffer: own for store in body.stores}
        return elements * sum(link.per_element.cost(link.at) for link in self.links) <= costs.most_chain_cost

    def emit(self, scope: GridScope) -> None:
        """Build an item's code. Past the end of a row or of all rows, it repeats work and stores nothing."""
        chain, lane = self.chain, self.lane
        team, member = self.teams.split(scope.item)
        position = scope.group * self.teams.count + team
        is_real = scope.is_below(position, chain.rows)
        row = {self.row: scope.clamp(position, chain.rows)}
        steps = [member + trip * self.teams.size for trip in range(self.trips)]
        columns = [spread(scope.clamp(step, self.steps), lane) for step in steps]
        # What this item holds of each result: that of its row, and that of each of its elements.
        of_row: dict[Buffer, Value] = {}
        of_elements: list[list[dict[Buffer, Value]]] = [[{} for _ in range(lane.extent)] for _ in steps]
        for link in self.links:
            reduction = link.reduction
            totals: Sequence[Value] = scope.evaluate(reduction.initial, {}) if reduction else []
            for step, column, held in zip(steps, columns, of_elements, strict=True):
                is_inside = scope.is_below(step, self.steps)
                at = compose(link.at, row | {self.column: column})
                given = [self._given(link, link.per_element, of_row | own) for own in held]
                for inputs in self._run(scope, link.per_element, at, lane, given, held, is_real & is_inside):
                    if reduction:
                        totals = choose(is_inside, reduction.accumulate(totals, inputs), totals)
            known = self._given(link, link.per_row, of_row)
            if reduction and reduction.combine:
                folded = teams.fold(scope, self.teams, totals, reduction.combine)
                known |= zip(reduction.totals, folded, strict=True)
            is_first = is_real & scope.is_below(member, 1)
            self._run(scope, link.per_row, compose(link.at, row), Axis(1), [known], [of_row], is_first)

    def _given(self, link: _Link, body: Body, held: Mapping[Buffer, Value]) -> dict[Expression, Value]:
        """The values of a body's reads of earlier results, which this item holds."""
        sources = self.chain.sources
        return {x: held[sources[x.buffer]] for x, _ in body.reads(link.at) if x.buffer in sources}

    def _run(
        self,
        scope: GridScope,
        body: Body,
        at: Place,
        lane: Axis,
        given: Sequence[Mapping[Expression, Value]],
        held: Sequence[dict[Buffer, Value]],
        stores_if: Value,
    ) -> list[list[Value]]:
        """Run a body, leaving each lane's results in `held`. Returns each lane's other values."""
        outputs = [store for store in body.stores if store.buffer in self.chain.outputs]
        whole = Body(outputs, [*(store.value for store in body.stores), *body.values])
        lanes = scope.run_lanes(whole, at, lane, given, stores_if)
        for own, values in zip(held, lanes, strict=True):
            for store, value in zip(body.stores, values, strict=False):
                own[store.buffer] = value.convert(store.buffer.type)
        return [values[len(body.stores) :] for values in lanes]


def can_run(chain: RowChain, grid: Grid) -> bool:
    """Whether each problem reads earlier results only in its own row, and an item can afford its share."""
    return chain.columns >= grid.costs.grid.shortest_chained_row and _ChainScheduler(chain, grid).is_valid()


def schedule_row_chain(chain: RowChain, grid: Grid) -> GridSchedule:
    scheduler = _ChainScheduler(chain, grid)
    return GridSchedule([GridSweep(ceil_divide(chain.rows, scheduler.teams.count), scheduler.emit)])
