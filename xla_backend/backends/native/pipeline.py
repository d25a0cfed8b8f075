"""The HLO passes of the CPU compiler, in order."""

from __future__ import annotations

from codegen.targets.target import Target
from xla_backend.backends.native.algorithm_picker import AlgorithmPicker
from xla_backend.backends.native.filter_folding import ConstantFilterFolding
from xla_backend.passes.base import HloPass
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.convolutions import if_convolutions
from xla_backend.passes.convolutions.fused_rewriter import FusedConvolutionRewriter
from xla_backend.passes.convolutions.layout_assignment import (
    ConvolutionLayoutAssignment,
    PoolingGradientLayoutAssignment,
)
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.expanders import expansion_passes, prefers_lapack
from xla_backend.passes.fusion import Fusion
from xla_backend.passes.reinterpret_expander import ReinterpretExpander
from xla_backend.passes.scheduler import Scheduler
from xla_backend.passes.standard import cleanup_passes, simplification_passes
from xla_backend.passes.tiling import RowTiling


def _convolution_passes(target: Target, picker: AlgorithmPicker) -> list[HloPass]:
    return [
        ConvolutionRewriter(),
        ConvolutionPaddingLegalization(),
        ConvolutionLayoutAssignment(),
        # They cancel the transposes and reshapes that the passes above leave.
        *cleanup_passes(target.saves_memory),
        ConstantFilterFolding(widens=not target.saves_memory),
        FusedConvolutionRewriter(),
        picker,
    ]


def cpu_passes(
    target: Target, is_freestanding: bool = False, picker: AlgorithmPicker | None = None
) -> list[HloPass]:
    return [
        CallInliner(),
        *if_convolutions(PoolingGradientLayoutAssignment()),
        *expansion_passes(
            keep=lambda instruction: not is_freestanding and prefers_lapack(instruction),
            has_dft=not target.saves_memory,
        ),
        *([ReinterpretExpander()] if is_freestanding or target.byte_order != "little" else []),
        *simplification_passes(target.saves_memory),
        *if_convolutions(*_convolution_passes(target, picker or AlgorithmPicker(target))),
        RowTiling(target.l2_bytes),
        Fusion(saves_memory=target.saves_memory),
        Scheduler(),
    ]
