"""The HLO passes of a device that runs grid kernels, in order."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.targets.grid import Grid
from stream_executor import StreamExecutor
from xla_backend.backends.grid.capabilities import Capabilities
from xla_backend.backends.grid.dnn_calls import DnnCalls
from xla_backend.backends.grid.row_chaining import RowChaining
from xla_backend.backends.grid.scatter_sorting import ScatterSorting
from xla_backend.backends.grid.top_k_narrowing import TopKNarrowing
from xla_backend.passes.base import HloPass
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.expanders.expansion import Expansion
from xla_backend.passes.f64_demotion import F64Demotion
from xla_backend.passes.fusion.planner import Fusion
from xla_backend.passes.native_ops import NativeOps
from xla_backend.passes.own_passes import OwnPass
from xla_backend.passes.pairwise import PairwiseFusion
from xla_backend.passes.ragged_dot_expander import RaggedDotExpander
from xla_backend.passes.scheduler import Scheduler
from xla_backend.passes.standard import simplification_passes
from xla_backend.passes.tridiagonal_rewriter import TridiagonalRewriter
from xla_backend.passes.trip_counting import TripCounting
from xla_backend.support.options import Options


def kernel_passes(
    capabilities: Capabilities,
    grid: Grid,
    executor: StreamExecutor,
    own: Sequence[HloPass],
    libraries: Sequence[HloPass],
    options: Options,
) -> list[HloPass]:
    """The passes for a grid, with the backend's `own` and those for its `libraries` among them."""
    costs = grid.costs.passes
    # Expansions make ops of their own, such as products, that the device may want too.
    native = [NativeOps(capabilities.native_ops)] if capabilities.native_ops or own else []
    # A device that has its own way with products, or whose passes may look for them, gets the ones it knows.
    wants_plain_dots = "dot_general" in capabilities.native_ops or any(isinstance(x, OwnPass) for x in own)
    return [
        CallInliner(),
        *([RaggedDotExpander()] if wants_plain_dots else []),
        *own,
        *native,
        TridiagonalRewriter(),
        Expansion(costs),
        *([] if capabilities.has_f64 else [F64Demotion(is_allowed=options.demote_f64)]),
        *native,
        PairwiseFusion(costs, is_for_grid=True),
        *libraries,
        *simplification_passes(costs),
        TopKNarrowing(grid.costs.grid),
        ScatterSorting(grid),
        *([] if libraries else [DnnCalls(executor, costs)]),
        TripCounting(),
        Fusion(costs),
        Scheduler(),
        RowChaining(grid),
    ]
