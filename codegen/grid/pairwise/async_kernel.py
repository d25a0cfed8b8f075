"""The kernel of a pairwise fold on an asynchronous unit.

In each step, a crew starts this step's products, the mixes of the step before, and the copies of a later
step. It then makes the terms, while the unit serves the other crews of its processor.
"""

from __future__ import annotations

from collections.abc import Iterable

from codegen.grid.pairwise.async_plan import AsyncPlan
from codegen.grid.pairwise.on_async_unit import AsyncMix, AsyncProduct
from codegen.grid.pairwise.quick import exp_for
from codegen.grid.pairwise.rings import Rings
from codegen.grid.pairwise.tile import PairTile
from codegen.grid.pairwise.totals import LineTotals
from codegen.grid.pairwise.walk import Steps, Walk
from codegen.grid.scope import GridScope
from codegen.ir import BOOL, VOID, Value
from codegen.tensor.index import ZERO, Index
from codegen.tensor.totals import Variables

_AHEAD = 2
"""A step's copies start so many steps before it."""


class AsyncKernel:
    """The code of one item."""

    def __init__(self, plan: AsyncPlan, scope: GridScope) -> None:
        problem = plan.problem
        self._plan = plan
        self._unit = plan.unit
        self._scope = scope
        self._builder = scope.builder
        self._tile = tile = PairTile(scope, problem, plan.layout)
        self._rings = rings = Rings(tile, plan.unit, plan.operands.values(), plan.vectors)
        self._totals = LineTotals(tile, exp_for(problem, scope.grid), has_unit=True)
        self._products = {x.value: AsyncProduct(rings, plan.operands[x.value], x) for x in problem.products}
        self._mixes = [AsyncMix(rings, plan.operands[x.total], x) for x in problem.mixes]
        scope.builder.function.resident_groups = plan.resident_groups

    def _do(self, text: str) -> None:
        self._builder.spelled(text, VOID)

    def _start_batch(self, users: Iterable[AsyncProduct | AsyncMix], step: Value) -> None:
        for user in users:
            user.start(step)
        self._do(self._unit.commit)

    def _finish_mixes(self) -> None:
        self._do(self._unit.waits[0])
        for mix in self._mixes:
            mix.finish()

    def _meet(self, is_early: bool) -> None:
        """A step's barrier, which shows the copies for the next step and frees the stage of an old one.

        Crews come to it once they have started the unit. But if two have a processor to themselves, the
        second comes before that. It so runs half a step behind, and they take turns on the unit.
        """
        plan, scope = self._plan, self._scope
        crew = scope.item // (plan.layout.group_size // plan.crews) if plan.resident_groups == 1 else ZERO
        if is_early <= crew.high:
            with scope.when(scope.value(crew).eq(int(is_early))):
                self._rings.finish_copies()
                self._builder.barrier()

    def _start_unit(self, step: Value) -> None:
        self._meet(is_early=True)
        self._do(self._unit.begin)
        self._start_batch(self._products.values(), step)
        self._start_batch(self._mixes, step - 1)

    def _step(self, step: Value, first: Index, later: Index, step_count: Value) -> None:
        """`first` is its first column, and `later` that of the step whose copies it starts."""
        # Vectors would be slow to arrive from shared memory once the unit reads it too.
        starts_last = self._plan.crews == 1 and bool(self._plan.vectors)
        if not starts_last:
            self._start_unit(step)
        self._meet(is_early=False)
        self._rings.fetch(step + _AHEAD, later, step + _AHEAD < step_count)
        self._tile.start_reads(self._plan.inputs, first)
        given = self._rings.vectors(step)
        if starts_last:
            self._start_unit(step)
        self._do(self._unit.waits[1])
        given |= {value: product.finish() for value, product in self._products.items()}
        terms, factors = self._totals.step(first, given)
        self._finish_mixes()
        for mix, own in zip(self._mixes, terms, strict=True):
            mix.hold(own, factors)

    def _take(self, steps: Steps) -> None:
        """At least one step. The first has no mixes before it, so it multiplies zeros."""
        builder = self._builder

        def place_of(step: Value) -> Value:
            return steps.place_of(builder.minimum(step, steps.length - 1))

        # Shared memory is slow to answer while the unit reads it, so the walk's list is read well ahead.
        places = Variables(place_of(builder.index(step)) for step in range(_AHEAD + 1))
        for number, place in enumerate(places.values[:_AHEAD]):
            self._rings.fetch(builder.index(number), steps.first_at(place), steps.length > number)
        self._rings.fetch(builder.index(-1), ZERO, builder.constant(False, BOOL))
        for mix in self._mixes:
            mix.clear_terms()
        self._rings.finish_copies()
        builder.barrier()
        with builder.loop(0, steps.length, runs=True) as step:
            own, *coming = *places.values, place_of(step + (_AHEAD + 1))
            self._step(step, steps.first_at(own), steps.first_at(coming[-2]), steps.length)
            places.set(coming)
        self._do(self._unit.begin)
        self._start_batch(self._mixes, steps.length - 1)
        self._rings.finish_copies()
        self._finish_mixes()

    def emit(self) -> None:
        with Walk(self._tile).batches(self._totals.lowest_peak) as steps, self._builder.if_(steps.length > 0):
            self._take(steps)
        self._totals.store()
        for mix in self._mixes:
            mix.store()
