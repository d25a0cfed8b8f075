"""The schedule of a pairwise fold. A group keeps a tile of lines, and steps along the folded side."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from codegen.grid.pairwise.async_kernel import AsyncKernel
from codegen.grid.pairwise.async_plan import async_plans
from codegen.grid.pairwise.on_unit import DirectTile, StagedTile, UnitMix, UnitProduct
from codegen.grid.pairwise.plain import PlainMix, PlainProduct
from codegen.grid.pairwise.plan import Plan, best_plan, unit_uses
from codegen.grid.pairwise.quick import exp_for, quick_math, quickened
from codegen.grid.pairwise.streamed.schedule import schedule_streamed
from codegen.grid.pairwise.tile import PairLayout, PairTile
from codegen.grid.pairwise.totals import LineTotals, pair_work
from codegen.grid.pairwise.walk import Steps, Walk
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import Value
from codegen.math import exponential
from codegen.targets.grid import Grid
from codegen.tensor.expression import Expression
from codegen.tensor.pairwise import PairwiseFold


def _needed(problem: PairwiseFold) -> PairwiseFold:
    """The problem without the totals that nothing stores, and the products that only they read."""
    folds, mixes = [x for x in problem.folds if x.stores], [x for x in problem.mixes if x.stores]
    problem = dataclasses.replace(problem, folds=folds, mixes=mixes)
    read = {node for node, _, _ in pair_work(problem)}
    return dataclasses.replace(problem, products=[x for x in problem.products if x.value in read])


def _halves(problem: PairwiseFold) -> list[PairwiseFold]:
    """Two problems that share out the mixes. The first has all other stores."""
    middle = len(problem.mixes) // 2
    softmax = problem.softmax and dataclasses.replace(problem.softmax, stores=())
    return [
        dataclasses.replace(problem, mixes=problem.mixes[:middle]),
        dataclasses.replace(problem, mixes=problem.mixes[middle:], folds=(), softmax=softmax),
    ]


class _Kernel:
    """The code of one item. Where a unit's operands are staged, each half of a step fetches for the next."""

    def __init__(self, plan: Plan, scope: GridScope) -> None:
        problem = plan.problem
        self.builder = scope.builder
        self.tile = tile = PairTile(scope, problem, plan.layout)
        self.totals = LineTotals(
            tile, exp_for(problem, scope.grid) if plan.unit else exponential.exp, bool(plan.unit)
        )
        sources = {
            key: (StagedTile if x in plan.staged else DirectTile)(tile, x) for key, x in plan.operands.items()
        }
        staged = [x for x in sources.values() if isinstance(x, StagedTile)]
        self.factors = [x for x in staged if not x.operand.is_matrix]
        self.matrices = [x for x in staged if x.operand.is_matrix]
        self.products: dict[Expression, UnitProduct | PlainProduct] = {
            x.value: UnitProduct(x, sources[x.value]) if x.value in sources else PlainProduct(tile, x)
            for x in problem.products
        }
        self.mixes: list[UnitMix | PlainMix] = [
            UnitMix(x, sources[x.total]) if x.total in sources else PlainMix(tile, x) for x in problem.mixes
        ]

    @contextmanager
    def _fetching(self, tiles: Sequence[StagedTile], steps: Steps, step: Value) -> Iterator[None]:
        """Half of a step. It sees what the half before has fetched, and meanwhile fetches these tiles."""
        builder = self.builder
        first = steps.first_column(builder.minimum(step, steps.length - 1))
        for tile in tiles:
            tile.fetch(first)
        if self.factors or self.matrices:
            builder.barrier()
        yield
        if tiles:
            # Outside a branch, NVIDIA's assembler would move this up, and so wait for the loads too soon.
            with builder.if_(step < steps.length):
                for tile in tiles:
                    tile.publish()

    def _take(self, steps: Steps) -> None:
        builder = self.builder
        if self.factors:
            # No step precedes the first, so its factors are fetched with nothing to do meanwhile.
            with builder.if_(steps.length > 0), self._fetching(self.factors, steps, builder.index(0)):
                pass
        with builder.loop(0, steps.length) as step:
            first = steps.first_column(step)
            with self._fetching(self.matrices, steps, step):
                terms, factors = self.totals.step(
                    first, {key: x.values(first) for key, x in self.products.items()}
                )
            with self._fetching(self.factors, steps, step + 1):
                for mix, own in zip(self.mixes, terms, strict=True):
                    mix.add(first, own, factors)

    def emit(self) -> None:
        with Walk(self.tile).batches(self.totals.lowest_peak) as steps:
            self._take(steps)
        self.totals.store()
        for mix in self.mixes:
            mix.store()


def _sweep(problem: PairwiseFold, layout: PairLayout, emit: Callable[[GridScope], None]) -> GridSweep:
    return GridSweep(layout.group_count(problem), emit, group_size=layout.group_size)


def _schedule_tiles(whole: PairwiseFold, grid: Grid) -> GridSchedule:
    """Mixes whose totals overflow the registers get sweeps of their own, each of which remakes the terms."""
    problem = whole = _needed(whole)
    uses = unit_uses(problem, grid)
    if uses and (math := quick_math(problem, grid)):
        problem = quickened(problem, [x.value for x in problem.products if x.value in uses], math)
    candidates = async_plans(problem, grid, uses)
    if best := next((x for x in candidates if x.resident_groups), None):
        sweep = _sweep(problem, best.layout, lambda scope: AsyncKernel(best, scope).emit())
        return GridSchedule([sweep], unit=best.unit.unit)
    plan = best_plan(problem, grid, uses)
    if (
        uses
        and len(problem.mixes) > 1
        and (candidates or plan.registers > grid.costs.grid.most_pair_registers)
    ):
        return functools.reduce(GridSchedule.then, (_schedule_tiles(x, grid) for x in _halves(whole)))
    return GridSchedule(
        [_sweep(problem, plan.layout, lambda scope: _Kernel(plan, scope).emit())], unit=plan.unit
    )


def schedule_pairwise(problem: PairwiseFold, grid: Grid) -> GridSchedule:
    assert not problem.crosses, "a grid folds one side at a time"
    if streamed := schedule_streamed(_needed(problem), grid):
        return streamed
    if problem.ceilings and not problem.ceilings.covers_matrices:
        # Looking through a block's matrices would cost about as much as taking the block.
        problem = dataclasses.replace(problem, ceilings=None)
    return _schedule_tiles(problem, grid)
