"""The pass. It gathers the folds that do not wait for one another into ops, if that pays."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite, substitute
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.pairwise.digits import SIDES, Unsuited, volume
from xla_backend.passes.pairwise.folds import Folds, Request
from xla_backend.passes.pairwise.passes import FoldPasses
from xla_backend.passes.pairwise.planes import Plane, find_planes
from xla_backend.passes.pairwise.terms import Terms
from xla_backend.passes.pairwise.worth import is_worthwhile

Needs = Mapping[Instruction, Sequence[Instruction]]
"""What some values are computed from, in place of their operands."""


def _stages(computation: Computation, counted: set[Instruction], needs: Needs) -> dict[Instruction, int]:
    """For each value, the most `counted` ones on a path to it. They come in an order of computation."""
    stages: dict[Instruction, int] = {}
    pending = [*computation.effects, *computation.results]
    while pending:
        x = pending[-1]
        operands = needs.get(x, x.operands)
        if missing := [y for y in operands if y not in stages]:
            pending += missing
        else:
            stages.setdefault(pending.pop(), max((stages[y] for y in operands), default=0) + (x in counted))
    return stages


def _latest_stages(
    stages: Mapping[Instruction, int], counted: set[Instruction], needs: Needs
) -> dict[Instruction, float]:
    """For each value, the latest stage at which it delays no `counted` one."""
    latest: dict[Instruction, float] = dict.fromkeys(stages, math.inf)
    for x in reversed(list(stages)):
        limit = stages[x] - 1 if x in counted else latest[x]
        for operand in needs.get(x, x.operands):
            latest[operand] = min(latest[operand], limit)
    return latest


def _groups(
    folds: Folds, stages: Mapping[Instruction, int], latest: Mapping[Instruction, float], may_cross: bool
) -> list[list[Request]]:
    """The requests that share a pass. Those of one stage do, and others join later ones if they can wait."""
    groups: dict[Instruction | None, dict[int, list[Request]]] = collections.defaultdict(dict)
    live = {x: totals.instruction for x, totals in folds.requests.items() if totals.instruction in stages}
    for request in sorted(live, key=lambda x: -stages[live[x]]):
        alike = groups[request.score]
        earliest = stages[live[request]]
        stage = next((x for x in alike if earliest <= x <= latest[live[request]]), earliest)
        alike.setdefault(stage, []).append(request)
    return [
        x for alike in groups.values() for group in alike.values() for x in _by_side(folds, group, may_cross)
    ]


def _by_side(folds: Folds, requests: Sequence[Request], may_cross: bool) -> list[list[Request]]:
    """One group for each side, or one for both if those of one side are plain mixes."""
    sides = [own for side in SIDES if (own := [x for x in requests if x.kept == side])]
    # The longer side is better kept, since it is shared among threads, and so is that with more to fold.
    sides.sort(key=lambda own: (folds.terms.extents(own[0].kept)[-2], len(own)), reverse=True)
    for kept, crossed in itertools.permutations(sides, 2) if may_cross else ():
        if all(x.matrix and x.score is None for x in crossed):
            return [kept + crossed]
    return sides


def _folds_of(computation: Computation, planes: Sequence[Plane]) -> Iterator[Folds]:
    stages = _stages(computation, {x.op for plane in planes for x in plane.consumers}, {})
    for plane in planes:
        with contextlib.suppress(Unsuited):
            yield Folds(Terms(plane), stages)


@dataclass(frozen=True)
class PairwiseFolding(ComputationPass):
    """Replaces each plane, with its consumers, by `pairwise_fold` ops."""

    costs: PassCosts
    is_for_grid: bool = False

    def _planes(self, computation: Computation) -> list[Plane]:
        """On a grid, those with few lines have a least size of their own."""
        costs = self.costs
        if not self.is_for_grid:
            return list(find_planes(computation, costs))

        def fewest_pairs(plane: Plane) -> int:
            lines = min(volume(digit for digit in plane.layout if digit.side == side) for side in SIDES)
            return (
                costs.fewest_pairs if lines > costs.most_streamed_lines else costs.fewest_grid_streamed_pairs
            )

        planes = find_planes(computation, costs.for_finding_grid_planes)
        return [x for x in planes if volume(x.layout) >= fewest_pairs(x)]

    def run_on(self, computation: Computation) -> Computation:
        planes = self._planes(computation)
        if not planes:
            return computation
        candidates = [FoldPasses(folds, self.is_for_grid) for folds in _folds_of(computation, planes)]
        needs: dict[Instruction, Sequence[Instruction]] = {}
        counted = set()
        for passes in candidates:
            needs |= {consumer: [new] for consumer, new in passes.folds.replaced.items()}
            for request, totals in passes.folds.requests.items():
                needs[totals.instruction] = passes.operands([request])
                counted.add(totals.instruction)
        stages = _stages(computation, counted, needs)
        latest = _latest_stages(stages, counted, needs)
        replaced: dict[Instruction, Instruction] = {}
        for passes in candidates:
            groups = _groups(passes.folds, stages, latest, may_cross=not self.is_for_grid)
            if groups and is_worthwhile(passes, groups):
                replaced |= passes.folds.replaced
                for group in groups:
                    replaced |= passes.build(group)
        if not replaced:
            return computation
        order = [x for x in computation.instructions[len(computation.parameters) :] if x in stages]
        return rewrite(substitute(computation, replaced, order=order), lambda _: None)
