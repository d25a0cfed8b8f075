"""The running softmax and the folds of an item's lines, and the terms that it makes for the mixes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from codegen.grid.pairwise.tile import PairTile, Rows
from codegen.grid.teams import Teams, fold
from codegen.ir import Value
from codegen.tensor.expression import Expression, Step, specialize
from codegen.tensor.index import Index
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
    return functools.reduce(functools.partial(values[0].builder.binary, op), values)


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

    def __init__(self, tile: PairTile, exp: Callable[[Value], Value]) -> None:
        self._tile = tile
        self._problem = problem = tile.problem
        self._builder = tile.scope.builder
        self._exp = exp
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

    def _weigh(self, softmax: Softmax, first: Index, known: _Known) -> list[Value]:
        """Raise the peaks, and note the weights. Returns the factors that rescale each line's totals."""
        tile, before = self._tile, self._peaks.values
        scores = tile.masked(tile.evaluate(softmax.score, first, known), first, -math.inf)
        highest = tile.join([_folded("maximum", row) for row in scores], joining("maximum"))
        peaks = joining("maximum")(before, highest)
        self._peaks.set(peaks)
        shifts = list(map(nearest_finite, peaks))
        factors = [self._exp(nearest_finite(x) - shift) for x, shift in zip(before, shifts, strict=True)]
        weights = [[self._exp(x - shift) for x in row] for row, shift in zip(scores, shifts, strict=True)]
        self._add("add", self._masses, weights, factors)
        _note(known, softmax.weight, weights)
        return factors

    def _terms(self, term: Expression, first: Index, known: _Known, identity: float) -> Rows:
        rows = self._tile.evaluate(term, first, known)
        is_weight = self._problem.softmax and term is self._problem.softmax.weight
        return rows if is_weight else self._tile.masked(rows, first, identity)

    def step(self, first: Index, given: Mapping[Expression, Rows]) -> tuple[list[Rows], list[Value]]:
        """Take a step's pairs, given at least the products' values.

        Returns each mix's terms, and any factors by which its totals shrink first.
        """
        problem, layout = self._problem, self._tile.layout
        known: _Known = [[{} for _ in range(layout.item_columns)] for _ in range(layout.item_lines)]
        for expression, rows in given.items():
            _note(known, expression, rows)
        factors = self._weigh(problem.softmax, first, known) if problem.softmax else []
        for x, totals in zip(problem.folds, self._folds, strict=True):
            self._add(x.kind, totals, self._terms(x.term, first, known, IDENTITIES[x.kind]), factors)
        return [self._terms(mix.term, first, known, 0) for mix in problem.mixes], factors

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
