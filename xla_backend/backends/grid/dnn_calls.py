"""Hands a kernel device's convolutions to its `DnnSupport`."""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from stream_executor import StreamExecutor
from xla_backend.backends.dnn_operations import operation_of
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import HloPass, RewritePass
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.native_ops import NativeOps

DNN_OPCODE = "dnn.run"
"""The native op that `KernelExecutable` gives to the device's DNN library."""


@dataclass(frozen=True)
class _AlgorithmChoice(RewritePass):
    """A call becomes a native op, or where the library has no plain sum for it, a convolution again."""

    executor: StreamExecutor

    def _native(self, call: Instruction) -> Instruction | None:
        support = self.executor.dnn_support()
        if support is None or not call.operands[0].element_type.is_float:
            return None
        operation = operation_of(call)
        is_full_precision = call.attributes.convolution.precision != "DEFAULT"
        for entry in support.algorithms(operation):
            is_plain = entry.is_deterministic and entry.notes <= {"tensor_core"}
            if is_plain and (entry.math_type == "fma" or not is_full_precision):
                attributes = {"operation": operation, "algorithm": entry.algorithm}
                return Instruction(DNN_OPCODE, call.shape, call.operands, attributes)
        return None

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode != "convolution_call":
            return None
        return self._native(instruction) or ops.make_tuple(
            [calls.decompose(instruction, instruction.operands)]
        )


@dataclass(frozen=True)
class DnnCalls(HloPass):
    """It follows simplification. The library is not even loaded for a program without convolutions."""

    executor: StreamExecutor
    costs: PassCosts

    def run(self, module: Module) -> Module:
        has_convolution = any(x.opcode == "convolution" for x in module.entry.walk())
        if not has_convolution or self.executor.dnn_support() is None:
            return module
        steps = (
            ConvolutionRewriter(self.costs),
            ConvolutionPaddingLegalization(),
            _AlgorithmChoice(self.executor),
        )
        for step in (*steps, NativeOps(frozenset())):
            module = step.run(module)
        return module
