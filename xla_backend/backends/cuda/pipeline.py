"""The passes that hand work to NVIDIA's libraries."""

from __future__ import annotations

from transfer.element_type import BF16, F16, F32, F64
from xla_backend.backends.cuda.convolution_swapper import ConvolutionSwapper
from xla_backend.backends.cuda.cudnn_rewriter import CudnnRewriter
from xla_backend.backends.cuda.fft_rewriter import FftRewriter
from xla_backend.backends.cuda.gemm_rewriter import GemmRewriter
from xla_backend.backends.cuda.solver_rewriter import SolverRewriter
from xla_backend.passes.base import HloPass, OnlyWith
from xla_backend.passes.convolutions import if_convolutions
from xla_backend.passes.convolutions.fused_rewriter import FusedConvolutionRewriter
from xla_backend.passes.convolutions.layout_assignment import (
    ConvolutionLayoutAssignment,
    PoolingGradientLayoutAssignment,
)
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.standard import cleanup_passes

_FEWEST_CONVOLUTION_TERMS = 1 << 18
"""Smaller convolutions, and thin ones, gain more from fusing with their neighbours."""


def early_passes() -> list[HloPass]:
    """They take ops that would otherwise be expanded."""
    return [*if_convolutions(PoolingGradientLayoutAssignment()), FftRewriter(), SolverRewriter()]


def library_passes() -> list[HloPass]:
    """They come before simplification widens the operands of products."""
    convolutions = [
        ConvolutionSwapper(),
        ConvolutionRewriter(
            types=(BF16, F16, F32, F64), fewest_terms=_FEWEST_CONVOLUTION_TERMS, takes_thin=False
        ),
        ConvolutionPaddingLegalization(even_for_gradients=True),
        ConvolutionLayoutAssignment(),
        *cleanup_passes(),
        # Our own kernels take other activations, together with whatever follows those.
        FusedConvolutionRewriter(activations=("relu",), fuses_groups=False),
        CudnnRewriter(),
    ]
    cleanup = [OnlyWith(("convolution", "dot_general"), x) for x in cleanup_passes()]
    return [*cleanup, *if_convolutions(*convolutions), GemmRewriter()]
