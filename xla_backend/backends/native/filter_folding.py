"""Lays constant filters out at compile time, so that kernels read them where they are."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from codegen.simd.convolution.direct import vectorizes_terms
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.targets.units import WIDE
from xla_backend.backends.native.algorithm_picker import unit_of_call
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass

_REARRANGEMENTS = ("reshape", "reverse", "transpose")


def _has_inputs_last(call: Instruction, costs: SimdCosts) -> bool:
    """Whether vectors run along the filter's input channels. Groups count among its outputs."""
    outputs, inputs = calls.sizes(call)["w"][:2]
    outputs //= call.attributes.convolution.groups
    if call.name == calls.BACKWARD_INPUT:
        return inputs > 1 and not vectorizes_terms(inputs, outputs, costs)
    return vectorizes_terms(outputs, inputs, costs)


def _laid_out(w: Instruction, permutation: tuple[int, ...]) -> Instruction:
    return ops.constant(evaluate_constant(ops.transpose(w, permutation)))


@dataclass(frozen=True)
class ConstantFilterFolding(ComputationPass):
    """Stores each constant filter so that the dimension along which the CPU's vectors run comes last."""

    target: Target
    widens: bool = True
    """Whether a filter of a narrow type is stored in the type of the sums, unless a unit takes it."""

    def run_on(self, computation: Computation) -> Computation:
        lay_out = functools.cache(_laid_out)  # Calls that share a filter go on sharing it.

        def fold(instruction: Instruction) -> Instruction | None:
            if instruction.opcode != "convolution_call" or calls.roles(instruction)[1] != "w":
                return None
            data, w, *extras = instruction.operands
            widens = self.widens and unit_of_call(instruction, self.target).formats == WIDE
            w = source = ops.convert(w, calls.result_type(instruction)) if widens else w
            while source.opcode in _REARRANGEMENTS or (self.widens and source.opcode == "convert"):
                source = source.operands[0]
            if source.opcode != "constant":
                return None
            outputs, inputs, *taps = order = instruction.attributes.convolution.w_order
            has_inputs_last = _has_inputs_last(instruction, self.target.costs.simd)
            permutation = (*taps, outputs, inputs) if has_inputs_last else (*taps, inputs, outputs)
            if ops.transpose(w, permutation) is source:
                return None
            operands = [data, lay_out(w, permutation), *extras]
            return calls.changed(instruction, operands, w_order=tuple(map(permutation.index, order)))

        return rewrite(computation, fold)
