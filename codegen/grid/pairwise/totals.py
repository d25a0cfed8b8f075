"""The running softmax and the folds of an item's lines, and the terms that it makes for the mixes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from codegen.grid.pairwise.clear_steps import ClearSteps
from codegen.grid.pairwise.tile import PairTile, Rows, as_rows
from codegen.grid.teams import Teams, fold
from codegen.ir import Value
from codegen.tensor.analysis import reads
from codegen.tensor.expression import Expression, Step, specialize
from codegen.tensor.index import ZERO, Index
from codegen.tensor.pairwise import IDENTITIES, PairwiseFold, Softmax, nearest_finite
from codegen.tensor.problems import joining
from codegen.tensor.totals import Variables

_Known = Sequence[Sequence[dict[Expression, Value]]]
"""For each of an item's pairs, the values of some expressions."""


def pair_work(problem: PairwiseFold) -> list[Step]:
    """What is evaluated at each pair: the score and the terms."""
    scores = [problem.softmax.score] if problem.softmax else []
    return specialize([*scores, *(x.term for x in problem.folds), *(x.term for x in problem.mixes)], {})


def _folded(op: str, values: Sequence[Value]) -> Value:
    """As a tree, whose branches do not wait for each other."""
    half = len(values) // 2
    return (
        values[0].builder.binary(op, _folded(op, values[:half]), _folded(op, values[half:]))
        if half
        else values[0]
    )


def accumulate(totals: Variables, kind: str, values: Sequence[Value], factors: Sequence[Value]) -> None:
    """Fold a value into each total. If there are factors, the totals are sums, and are first rescaled."""
    if factors:
        totals.set(list(map(values[0].builder.multiply_add, totals.values, factors, values)))
    else:
        totals.set(joining(kind)(totals.values, values))


def _note(known: _Known, expression: Expression, rows: Rows) -> None:
    for pairs, row in zip(known, rows, strict=True):
        for pair, value in zip(pairs, row, strict=True):
            pair[expression] = value


class LineTotals:
    """A team's members agree on their lines' peaks at each step. They join their other totals at the end."""

    def __init__(self, tile: PairTile, exp: Callable[[Value], Value], has_unit: bool) -> None:
        """Only beside a unit does the work on each pair repay a second form for clear steps."""
        self._tile = tile
        self._problem = problem = tile.problem
        self._builder = tile.scope.builder
        self._exp = exp
        work = pair_work(problem)
        # Loads do not leave a loop by themselves if they are in a branch.
        tile.start_reads([x for x, offset in reads(work) if problem.folded not in offset.axes()], ZERO)
        clear_steps = ClearSteps(tile, work) if has_unit else None
        self._clear_steps = clear_steps if clear_steps and clear_steps.spare_work else None
        self._folds = [self._start(x.kind) for x in problem.folds]
        if problem.softmax:
            self._peaks, self._masses = self._start("maximum"), self._start("add")

    def _start(self, kind: str) -> Variables:
        identity = self._builder.constant(IDENTITIES[kind], self._problem.type)
        return Variables([identity] * self._tile.layout.item_lines)

    def lowest_peak(self) -> Value:
        """That of the whole tile, as a weight takes it. All items of the group must come here."""
        if not self._problem.softmax:
            return self._builder.constant(0, self._problem.type)
        scope, own = self._tile.scope, _folded("minimum", self._peaks.values)
        (lowest,) = fold(scope, Teams(1, scope.grid.group_size), [own], joining("minimum"))
        return nearest_finite(lowest)

    def _add(self, kind: str, totals: Variables, terms: Rows, factors: Sequence[Value]) -> None:
        accumulate(totals, kind, [_folded(kind, row) for row in terms], factors)

    def _evaluate(self, roots: Sequence[tuple[Expression, float]], first: Index, known: _Known) -> list[Rows]:
        """Some expressions at the item's pairs. Each comes with its number for columns past the end."""
        tile, layout = self._tile, self._tile.layout

        def masked() -> list[Rows]:
            return [tile.masked(tile.evaluate(root, first, known), first, outside) for root, outside in roots]

        if not (roots and self._clear_steps):
            return masked()
        is_clear, shared = self._clear_steps.test(first)
        zeros = [self._builder.constant(0, self._problem.type)] * (layout.item_lines * layout.item_columns)
        results = [Variables(zeros) for _ in roots]
        with self._builder.if_(is_clear):
            simpler = [[pair | shared for pair in pairs] for pairs in known]
            for result, (root, _) in zip(results, roots, strict=True):
                result.set(itertools.chain(*tile.evaluate(root, first, simpler)))
        with self._builder.else_():
            for result, rows in zip(results, masked(), strict=True):
                result.set(itertools.chain(*rows))
        return [as_rows(result.values, layout.item_columns) for result in results]

    def _weigh(self, softmax: Softmax, first: Index, known: _Known) -> list[Value]:
        """Raise the peaks, and note the weights. Returns the factors that rescale each line's totals."""
        tile, before = self._tile, self._peaks.values
        (scores,) = self._evaluate([(softmax.score, -math.inf)], first, known)
        highest = tile.join([_folded("maximum", row) for row in scores], joining("maximum"))
        peaks = joining("maximum")(before, highest)
        self._peaks.set(peaks)
        shifts = list(map(nearest_finite, peaks))
        factors = [self._exp(nearest_finite(x) - shift) for x, shift in zip(before, shifts, strict=True)]
        weights = [[self._exp(x - shift) for x in row] for row, shift in zip(scores, shifts, strict=True)]
        self._add("add", self._masses, weights, factors)
        _note(known, softmax.weight, weights)
        return factors

    def step(self, first: Index, given: Mapping[Expression, Rows]) -> tuple[list[Rows], list[Value]]:
        """Take a step's pairs, given at least the products' values.

        Returns each mix's terms, and any factors by which its totals shrink first.
        """
        problem, tile, layout = self._problem, self._tile, self._tile.layout
        known: _Known = [[{} for _ in range(layout.item_columns)] for _ in range(layout.item_lines)]
        for expression, rows in given.items():
            _note(known, expression, rows)
        factors = self._weigh(problem.softmax, first, known) if problem.softmax else []
        roots = [
            *((x.term, IDENTITIES[x.kind]) for x in problem.folds),
            *((x.term, 0.0) for x in problem.mixes),
        ]
        weight = problem.softmax and problem.softmax.weight
        made = iter(self._evaluate([root for root in roots if root[0] is not weight], first, known))
        terms = [tile.evaluate(x, first, known) if x is weight else next(made) for x, _ in roots]
        for x, totals, rows in zip(problem.folds, self._folds, terms, strict=False):
            self._add(x.kind, totals, rows, factors)
        return terms[len(problem.folds) :], factors

    def store(self) -> None:
        """The first member of each team does the stores of the softmax and the folds."""
        tile, problem, scope = self._tile, self._problem, self._tile.scope
        stores = [store for x in problem.folds for store in x.stores]
        pairs = zip(problem.folds, self._folds, strict=True)
        totals = {x.total: tile.join(own.values, joining(x.kind)) for x, own in pairs}
        if (softmax := problem.softmax) and softmax.stores:
            stores += softmax.stores
            totals[softmax.peak] = self._peaks.values
            totals[softmax.mass] = tile.join(self._masses.values, joining("add"))
        if not stores:
            return
        with scope.when(scope.is_below(tile.member, 1)):
            for number, line in enumerate(tile.lines):
                with scope.within(line, problem.kept.extent) as line:
                    given = {total: values[number] for total, values in totals.items()}
                    scope.perform(stores, {**tile.at, problem.kept: line}, given)
