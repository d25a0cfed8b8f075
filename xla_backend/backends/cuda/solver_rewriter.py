"""Expands linear algebra, with cuSOLVER and cuBLAS for large matrices."""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs import Costs
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass
from xla_backend.passes.expanders.expansion import is_linear_algebra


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
