"""Hands a kernel device's convolutions to its `DnnSupport`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from stream_executor import StreamExecutor, dnn
from transfer import ShapedBuffer
from xla_backend.backends.dnn_operations import operation_of
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import HloPass, RewritePass
from xla_backend.passes.convolutions.padding_legalization import ConvolutionPaddingLegalization
from xla_backend.passes.convolutions.rewriter import ConvolutionRewriter
from xla_backend.passes.native_ops import NativeOps
from xla_backend.runtime.nested_work import nested_work

DNN_OPCODE = "dnn.run"
"""The native op that `KernelExecutable` gives to the device's DNN library."""


@dataclass(frozen=True)
class _AlgorithmChoice(RewritePass):
    """A call becomes a native op, or where the library has no plain sum for it, a convolution again."""

    opcodes = ("convolution_call",)

    support: dnn.DnnSupport

    def rewrite(self, call: Instruction) -> Instruction | None:
        sums = calls.result_type(call)
        if sums.is_float:
            operands = [ops.convert(operand, sums) for operand in call.operands]
            operation = operation_of(call)
            is_full_precision = call.attributes.convolution.precision != "DEFAULT"
            for entry in self.support.algorithms(operation):
                is_plain = entry.is_deterministic and entry.notes <= {"tensor_core"}
                if is_plain and (entry.math_type == "fma" or not is_full_precision):
                    attributes = {"operation": operation, "algorithm": entry.algorithm}
                    return Instruction(DNN_OPCODE, call.shape, operands, attributes)
        return ops.make_tuple([calls.decompose(call, call.operands)])


@dataclass(frozen=True)
class DnnCalls(HloPass):
    """Makes native ops of a simplified program's convolutions. Without any, it does not load the library."""

    executor: StreamExecutor
    costs: PassCosts

    def run(self, module: Module) -> Module:
        has_convolution = any(x.opcode == "convolution" for x in module.entry.walk())
        support = self.executor.dnn_support() if has_convolution else None
        if support is None:
            return module
        to_calls = ConvolutionRewriter(self.costs), ConvolutionPaddingLegalization()
        for step in (*to_calls, _AlgorithmChoice(support), NativeOps(frozenset())):
            module = step.run(module)
        return module


def run_dnn_call(executor: StreamExecutor, op: Instruction, buffers: Sequence[ShapedBuffer]) -> None:
    """Run a native op that `DnnCalls` made, on its operands and result, and wait."""
    operation = op.attributes["operation"]
    memories = {name: buffer.memory for name, buffer in zip(operation.tensors, buffers, strict=True)}
    with nested_work(executor) as stream, dnn.Handle(stream) as handle:
        handle.run(operation, alpha=1.0, beta=0.0, algorithm=op.attributes["algorithm"], **memories)
