"""The stretches of the HLO pipeline that every compiler of kernels has, between expansion and fusion."""

from __future__ import annotations

from codegen.targets.costs.passes import PassCosts
from xla_backend.passes.accumulation_widening import AccumulationWidening
from xla_backend.passes.algebraic_simplifier import AlgebraicSimplifier
from xla_backend.passes.base import HloPass
from xla_backend.passes.bodies import BodyExpansion
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination
from xla_backend.passes.convolutions.pooling_gradient import PoolingGradientRewriter
from xla_backend.passes.dead_results import DeadResultElimination
from xla_backend.passes.empty_array_elimination import EmptyArrayElimination
from xla_backend.passes.indexing import SparseIndexing
from xla_backend.passes.loop_invariant_motion import LoopInvariantMotion
from xla_backend.passes.sort_rewriter import SortRewriter
from xla_backend.passes.window_sharing import WindowSharing
from xla_backend.passes.zero_points import ZeroPointExtraction


def cleanup_passes(costs: PassCosts, saves_memory: bool = False) -> list[HloPass]:
    return [AlgebraicSimplifier(costs, keeps_weights=saves_memory), CommonSubexpressionElimination()]


def simplification_passes(costs: PassCosts, saves_memory: bool = False) -> list[HloPass]:
    """The passes that take an expanded module, and leave only ops that fusion and lowering know."""
    passes = [
        EmptyArrayElimination(),
        DeadResultElimination(),
        SortRewriter(),
        PoolingGradientRewriter(),
        ZeroPointExtraction(costs),
        AccumulationWidening(costs),
        *([] if saves_memory else [WindowSharing(costs)]),
        LoopInvariantMotion(costs, hoists=not saves_memory),
        *cleanup_passes(costs, saves_memory),
        SparseIndexing(AlgebraicSimplifier(costs, keeps_weights=saves_memory)),
    ]
    return [*passes, BodyExpansion(costs, passes)]
