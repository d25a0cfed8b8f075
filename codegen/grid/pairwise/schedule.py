"""The schedule of a pairwise fold. A group keeps a tile of lines, and steps along the folded side."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from codegen.grid.pairwise.plain import PlainMix, PlainProduct, borrowed_bytes
from codegen.grid.pairwise.tile import PairLayout, PairTile
from codegen.grid.pairwise.totals import LineTotals
from codegen.grid.pairwise.walk import Walk, list_bytes
from codegen.grid.scope import GridScope, aligned
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.targets.grid import Grid
from codegen.tensor.expression import specialize
from codegen.tensor.integers import ceil_divide, power_above, power_below
from codegen.tensor.pairwise import Mix, PairProduct, PairwiseFold


def _needed(problem: PairwiseFold) -> PairwiseFold:
    """The problem without the totals that nothing stores, and the products that only they read."""
    folds, mixes = [x for x in problem.folds if x.stores], [x for x in problem.mixes if x.stores]
    roots = [*(x.term for x in folds), *(x.term for x in mixes)]
    roots += [problem.softmax.score] if problem.softmax else []
    read = {node for node, _, _ in specialize(roots, {})}
    products = [x for x in problem.products if x.value in read]
    return dataclasses.replace(problem, products=products, folds=folds, mixes=mixes)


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


def _shared_bytes(problem: PairwiseFold, layout: PairLayout, grid: Grid) -> int:
    exchanged = layout.item_lines * aligned(layout.group_size * problem.type.element_bytes)
    users: list[PairProduct | Mix] = [*problem.products, *problem.mixes]
    borrowed = [borrowed_bytes(problem, x, layout, grid.costs.grid) for x in users]
    return list_bytes(problem, layout.group_size) + max([exchanged, *borrowed])


def schedule_pairwise(problem: PairwiseFold, grid: Grid) -> GridSchedule:
    problem = _needed(problem)
    layouts = _plain_layouts(problem, grid)
    layout = next(x for x in layouts if _shared_bytes(problem, x, grid) <= grid.shared_bytes)

    def emit(scope: GridScope) -> None:
        tile = PairTile(scope, problem, layout)
        totals = LineTotals(tile)
        products = {x.value: PlainProduct(tile, x) for x in problem.products}
        mixes = [PlainMix(tile, x) for x in problem.mixes]
        with Walk(tile).batches(totals.lowest_peak) as steps, scope.builder.loop(0, steps.length) as step:
            first = steps.first_column(step)
            terms, factors = totals.step(first, {value: x.values(first) for value, x in products.items()})
            for mix, own in zip(mixes, terms, strict=True):
                mix.add(first, own, factors)
        totals.store()
        for mix in mixes:
            mix.store()

    return GridSchedule([GridSweep(layout.group_count(problem), emit, group_size=layout.group_size)])
