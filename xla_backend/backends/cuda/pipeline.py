"""The passes that hand work to NVIDIA's libraries."""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs import Costs
from stream_executor.cuda.blas import OLDEST_FP8_ARCHITECTURE
from transfer.element_type import BF16, F16, F32, F64
from xla_backend.backends.cuda.attention import CudnnAttention
from xla_backend.backends.cuda.convolution_swapper import ConvolutionSwapper
from xla_backend.backends.cuda.cudnn_rewriter import CudnnRewriter
from xla_backend.backends.cuda.fft_rewriter import FftRewriter
from xla_backend.backends.cuda.gemm_rewriter import GemmRewriter
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import HloPass, OnlyWith, RewritePass
from xla_backend.passes.convolutions import if_convolutions
from xla_backend.passes.convolutions.fused_rewriter import FusedConvolutionRewriter
from xla_backend.passes.convolutions.layout_assignment import (
    ConvolutionLayoutAssignment,
    PoolingGradientLayoutAssignment,
)
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.expanders.expansion import is_linear_algebra
from xla_backend.passes.standard import cleanup_passes


@dataclass(frozen=True)
class SolverRewriter(RewritePass):
    """Expands factorisations and solves. To keep start-up short, it imports the algorithms on first use."""

    opcodes = ("cholesky", "custom_call", "triangular_solve")

    costs: Costs

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if not is_linear_algebra(instruction):
            return None
        from xla_backend.backends.cuda.factorisations import library_algorithms
        from xla_backend.passes.expanders.linear_algebra_calls import expand

        return expand(instruction, self.costs.passes, library_algorithms(self.costs))


def early_passes(costs: Costs) -> list[HloPass]:
    """The passes that take ops which would otherwise be expanded."""
    return [
        *if_convolutions(PoolingGradientLayoutAssignment(costs.passes)),
        FftRewriter(costs.libraries),
        SolverRewriter(costs),
    ]


def library_passes(costs: Costs, architecture: int) -> list[HloPass]:
    """The passes that take attention, convolutions and products, before simplification widens operands."""
    fewest_terms = costs.libraries.fewest_convolution_terms
    convolutions = [
        ConvolutionSwapper(),
        ConvolutionRewriter(
            costs.passes, (BF16, F16, F32, F64), fewest_terms, takes_thin=False, takes_narrow=False
        ),
        ConvolutionPaddingLegalization(even_for_gradients=True),
        ConvolutionLayoutAssignment(costs.passes),
        *cleanup_passes(costs.passes),
        # Our own kernels take other activations, together with whatever follows those.
        FusedConvolutionRewriter(activations=("relu",), fuses_groups=False),
        CudnnRewriter(),
    ]
    taken = "convolution", "dot_general", "pairwise_fold"
    return [
        *(OnlyWith(taken, x) for x in cleanup_passes(costs.passes)),
        CudnnAttention(costs.libraries),
        *if_convolutions(*convolutions),
        GemmRewriter(costs, architecture >= OLDEST_FP8_ARCHITECTURE),
    ]
