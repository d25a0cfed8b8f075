"""Never stores a large array over pairs that is cheap to remake, such as attention's scores.

`planes` finds such arrays and the folds that consume them, and `terms` states their elements as scalars.
`folds` frees the folds of a softmax from waiting for one another, `ceilings` works out which blocks add
nothing, and `passes` makes the `pairwise_fold` ops. `rewriter` drives all that, where `worth` says it pays.
Before it, `loops` brings the arrays into the computations that fold them.
"""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo.ir import Module
from xla_backend.passes.base import HloPass
from xla_backend.passes.pairwise.seeds import BOUNDARIES, seeds_of


@dataclass(frozen=True)
class PairwiseFusion(HloPass):
    """Runs the passes of this package. To keep start-up short, it imports each only where it may apply."""

    costs: PassCosts
    is_for_grid: bool = False
    """A grid's schedules do not fold both sides in one pass, and they split a streamed side themselves."""

    def run(self, module: Module) -> Module:
        costs = self.costs.for_finding_grid_planes if self.is_for_grid else self.costs
        if not any(seeds_of(x, costs) for x in module.entry.distinct_computations()):
            return module
        from xla_backend.passes.pairwise.planes import find_planes

        has_boundaries = any(x.opcode in BOUNDARIES for x in module.entry.instructions)
        if (
            not has_boundaries
            and "call" not in module.entry.opcodes
            and not any(find_planes(module.entry, costs))
        ):
            return module
        from xla_backend.passes.pairwise.rewriter import PairwiseFolding

        folding = PairwiseFolding(self.costs, self.is_for_grid)
        if not has_boundaries:
            return folding.run(module)
        from xla_backend.passes.pairwise.caches import FiniteCacheTracking
        from xla_backend.passes.pairwise.loops import PairwiseRemaking

        return FiniteCacheTracking().run(folding.run(PairwiseRemaking(folding).run(module)))
