"""Hands large, ordinary attentions to cuDNN, and keeps our own kernels for operands that are not ordinary.

`scores` reads a fold's score as a scale and a band of visible pairs, and `outputs` finds the value that
cuDNN's output can stand for. `strides` lets cuDNN read arrays where they lie. `rewriter` makes the call, and
`guard` checks its results at run time.
"""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs.libraries import LibraryCosts
from xla_backend.hlo.ir import Module
from xla_backend.passes.base import HloPass


@dataclass(frozen=True)
class CudnnAttention(HloPass):
    """Runs the pass of this package. To keep start-up short, it imports that only where it may apply."""

    costs: LibraryCosts

    def run(self, module: Module) -> Module:
        folds = [x for x in module.entry.walk() if x.opcode == "pairwise_fold"]
        if not folds:
            return module
        from xla_backend.backends.cuda.attention.rewriter import AttentionRewriter, has_steps

        return AttentionRewriter(self.costs, any(map(has_steps, folds))).run(module)
