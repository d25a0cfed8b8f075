"""The HLO passes of the CPU compiler, in order."""

from __future__ import annotations

from codegen.targets.target import Target
from xla_backend.backends.native.algorithm_picker import AlgorithmPicker
from xla_backend.backends.native.filter_folding import ConstantFilterFolding
from xla_backend.backends.native.in_place_weights import InPlaceWeightLayout
from xla_backend.backends.native.weight_packing import WeightPacking
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import HloPass, OnlyWith
from xla_backend.passes.batch_last import BatchLastLayout
from xla_backend.passes.call_aliasing import CallAliasing
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.constant_narrowing import ConstantNarrowing
from xla_backend.passes.convolutions import if_convolutions
from xla_backend.passes.convolutions.fused_rewriter import FusedConvolutionRewriter
from xla_backend.passes.convolutions.layout_assignment import (
    ConvolutionLayoutAssignment,
    PoolingGradientLayoutAssignment,
)
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.convolutions.zero_points import ConvolutionZeroPoints
from xla_backend.passes.counter_ranges import CounterRanges
from xla_backend.passes.expanders.expansion import Expansion, prefers_lapack
from xla_backend.passes.fusion.planner import Fusion
from xla_backend.passes.lookahead import Lookahead
from xla_backend.passes.loop_invariant_motion import TableHoisting
from xla_backend.passes.pairwise import PairwiseFusion
from xla_backend.passes.product_transposition import ProductTransposition
from xla_backend.passes.reinterpret_expander import ReinterpretExpander
from xla_backend.passes.scans import LoopTiling, ScanProductGathering, StackAllocation, StackRemaking
from xla_backend.passes.scheduler import Scheduler
from xla_backend.passes.standard import cleanup_passes, simplification_passes
from xla_backend.passes.tiling.regions import RowTiling
from xla_backend.passes.tiny_operand_marking import TinyOperandMarking


def cpu_passes(
    target: Target,
    is_freestanding: bool = False,
    picker: AlgorithmPicker | None = None,
    shares_constants: bool = False,
) -> list[HloPass]:
    """The passes for a target. A freestanding program has no LAPACK, and its memory may be less aligned.

    One that `shares_constants` with others leaves them as they are, so that they are stored once.
    """
    costs = target.costs.passes

    def calls_lapack(instruction: Instruction) -> bool:
        return not is_freestanding and prefers_lapack(instruction, costs)

    avoids_subnormals = target.has_slow_subnormals and not target.saves_code
    fewest_pairs = costs.fewest_pairs_to_save_memory if target.saves_memory else costs.fewest_pairs
    convolutions = [
        ConvolutionZeroPoints(),
        ConvolutionRewriter(costs),
        ConvolutionPaddingLegalization(),
        ConvolutionLayoutAssignment(costs),
        # They cancel the transposes and reshapes that the passes above leave.
        *cleanup_passes(costs, target.saves_memory),
        ConstantFilterFolding(target, widens=not target.saves_memory),
        FusedConvolutionRewriter(),
        picker or AlgorithmPicker(target),
    ]
    return [
        CallInliner(target.costs.steps),
        *if_convolutions(PoolingGradientLayoutAssignment(costs)),
        Expansion(costs, keep=calls_lapack, has_dft=not target.saves_memory),
        *([ReinterpretExpander()] if is_freestanding or target.byte_order != "little" else []),
        *([] if target.saves_memory else [TableHoisting(costs)]),
        PairwiseFusion(costs._replace(fewest_pairs=fewest_pairs)),
        *([] if target.saves_memory else [ScanProductGathering(costs)]),
        *simplification_passes(costs, target.saves_memory),
        ProductTransposition(),
        StackRemaking(costs),
        *([] if target.saves_memory else [LoopTiling(costs, target.l2_bytes)]),
        *([] if target.saves_memory else [BatchLastLayout(costs)]),
        *if_convolutions(*convolutions),
        *([TinyOperandMarking(costs)] if avoids_subnormals else []),
        *([InPlaceWeightLayout(target)] if target.saves_memory else []),
        *([ConstantNarrowing()] if target.pointer_bits == 32 else []),
        RowTiling(costs, target.l2_bytes),
        *([] if target.saves_memory else [WeightPacking(target, packs_constants=not shares_constants)]),
        OnlyWith(("while",), CounterRanges()),
        StackAllocation(),
        *([] if target.saves_memory or target.saves_code else [Lookahead(costs)]),
        Fusion(costs, saves_memory=target.saves_memory),
        CallAliasing(),
        Scheduler(),
    ]
