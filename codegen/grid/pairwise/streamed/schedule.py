"""Splits a streamed fold among enough groups to keep memory busy. A second sweep joins their totals."""

from __future__ import annotations

from dataclasses import replace

from codegen.grid.pairwise.streamed.kernel import StreamKernel
from codegen.grid.pairwise.streamed.plan import StreamPlan, stream_plan
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.targets.grid import Grid
from codegen.tensor.expression import Apply, Buffer, Expression, Placeholder, Read
from codegen.tensor.index import Axis, flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import Fold, PairwiseFold, Softmax
from codegen.tensor.problems import MOST_RUNNING_TERMS, Store


class _SplitFold:
    """A fold as two. The first leaves each split's totals in scratch, and the second folds along the splits.

    There, each line is a position of the batch, a split's peak is a score, and its mixed totals are a matrix.
    """

    def __init__(self, problem: PairwiseFold, split: Axis) -> None:
        self.scratch: list[Buffer] = []
        self._type = type = problem.type
        self._split = split
        self._lines = [problem.part, *problem.batch, problem.kept]
        self.first = replace(problem, batch=[split, *problem.batch], folds=[], mixes=[])
        self.second = replace(
            self.first,
            part=Axis(1),
            batch=self._lines,
            kept=Axis(1),
            folded=split,
            products=(),
            ceilings=None,
        )
        self._factor: Expression = Apply(type, lambda builder, _: builder.constant(1, type), cost=0)
        """What brings a split's totals to the common peak."""
        if problem.softmax:
            self._add_softmax(problem.softmax)
        for fold in problem.folds:
            stores, totals = self._handed_on(fold.total)
            self.first = replace(self.first, folds=[*self.first.folds, replace(fold, stores=stores)])
            self._join(replace(fold, term=totals))
        for mix in problem.mixes:
            stores, totals = self._handed_on(mix.total, mix.width)
            self.first = replace(self.first, mixes=[*self.first.mixes, replace(mix, stores=stores)])
            joining = replace(mix, term=self._factor, matrix=totals, format="wide")
            self.second = replace(self.second, mixes=[*self.second.mixes, joining])

    def _handed_on(self, total: Placeholder, *width: Axis) -> tuple[list[Store], Read]:
        """The stores of a total in the first fold, and the read of it in the second."""
        axes = [*self._lines, self._split, *width]
        self.scratch.append(Buffer(self._type, volume(axes)))
        return [Store(self.scratch[-1], flatten(axes), total)], Read(self.scratch[-1], flatten(axes))

    def _join(self, fold: Fold) -> None:
        term = Apply(self._type, lambda _, x: x[0] * x[1], [fold.term, self._factor])
        self.second = replace(self.second, folds=[*self.second.folds, replace(fold, term=term)])

    def _add_softmax(self, softmax: Softmax) -> None:
        (peak_stores, peaks), (mass_stores, masses) = map(self._handed_on, (softmax.peak, softmax.mass))
        self.first = replace(self.first, softmax=replace(softmax, stores=peak_stores + mass_stores))
        weight, spare = Placeholder(self._type), Placeholder(self._type)
        self.second = replace(self.second, softmax=replace(softmax, score=peaks, weight=weight, mass=spare))
        # Only an infinite peak has a larger weight, and its split's totals have been multiplied by that.
        self._factor = Apply(self._type, lambda builder, x: builder.minimum(x[0], 1), [weight])
        self._join(Fold(kind="add", term=masses, total=softmax.mass, stores=()))


def _split_count(plan: StreamPlan) -> int:
    """The one that takes the least time, if the groups run in waves that each fill the machine."""
    problem, grid, costs = plan.problem, plan.grid, plan.grid.costs.grid
    steps = ceil_divide(problem.folded.extent, plan.layout.columns * problem.part.extent)
    wave = ceil_divide(grid.parallel_items, costs.streamed_item_weight * grid.group_size)

    def time(count: int) -> float:
        waves = ceil_divide(plan.layout.group_count(problem) * count, wave)
        joining = costs.stream_joining_steps + count / costs.splits_joined_in_step if count > 1 else 0
        return waves * (ceil_divide(steps, count) + costs.stream_starting_steps) + joining

    fewest = ceil_divide(steps, MOST_RUNNING_TERMS)
    return min(range(fewest, max(min(steps, wave), fewest) + 1), key=time)


def _sweep(plan: StreamPlan, split: Axis) -> GridSweep:
    return GridSweep(
        plan.layout.group_count(plan.problem),
        lambda scope: StreamKernel(plan, split, scope).emit(),
        group_size=plan.layout.group_size,
    )


def _suits(plan: StreamPlan) -> bool:
    problem, costs = plan.problem, plan.grid.costs.passes
    is_on_unit = all(x.use.instruction for x in plan.shares.values())
    is_long = problem.folded.extent >= costs.shortest_streamed_side
    return problem.kept.extent <= costs.most_plain_streamed_lines or (is_on_unit and is_long)


def schedule_streamed(problem: PairwiseFold, grid: Grid) -> GridSchedule | None:
    """None if the fold has too many lines, or shared memory has no room for them."""
    is_thin = problem.kept.extent <= grid.costs.passes.most_streamed_lines
    plan = stream_plan(problem, grid) if is_thin else None
    if plan is None or not _suits(plan):
        return None
    unit = next((x.use.unit for x in plan.shares.values() if x.use.instruction), None)
    split = Axis(_split_count(plan))
    if split.extent > 1:
        fold = _SplitFold(problem, split)
        first, second = (stream_plan(x, grid) for x in (fold.first, fold.second))
        if first and second:
            return GridSchedule([_sweep(first, split), _sweep(second, Axis(1))], fold.scratch, unit)
    return GridSchedule([_sweep(plan, Axis(1))], unit=unit)
