"""A compiled program before it is on a GPU, which is also what a saved executable holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stream_executor import dnn
from stream_executor.cuda.assembler import Binary
from stream_executor.cuda.blas import Gemm, Matrix
from stream_executor.cuda.fft import Transform
from stream_executor.cuda.solver import Routine
from xla_backend.backends.cuda.library_calls import DnnCall, is_library_call
from xla_backend.backends.grid.program import PROGRAM_RECORDS, Branch, Call, DeviceStep, KernelProgram, Loop
from xla_backend.hlo.ir import Instruction


@dataclass(frozen=True, kw_only=True)
class CudaCode:
    """A program's steps, with its kernels assembled for one architecture."""

    program: KernelProgram
    architecture: int
    binaries: Sequence[Binary]
    algorithms: Mapping[DnnCall, str] = field(default_factory=dict)
    """The one picked for each convolution, if the code has been on a GPU."""

    def with_targets(self, bind: Callable[[Instruction], Any]) -> CudaCode:
        """The same code, unprofiled, in which `bind` gives each call on the host its target."""

        def rebound(step: DeviceStep) -> DeviceStep:
            if isinstance(step, Loop):
                return replace(step, condition=each(step.condition), body=each(step.body))
            if isinstance(step, Branch):
                return replace(step, branches=list(map(each, step.branches)))
            if isinstance(step, Call) and not is_library_call(step.instruction):
                return replace(step, target=bind(step.instruction))
            return step

        def each(steps: Sequence[DeviceStep]) -> list[DeviceStep]:
            return list(map(rebound, steps))

        return replace(self, program=replace(self.program, steps=each(self.program.steps), sites=None))


_DNN_RECORDS = dnn.ActivationDescriptor, dnn.ConvolutionDescriptor, dnn.Operation, dnn.TensorDescriptor
CODE_RECORDS = CudaCode, Binary, DnnCall, Gemm, Matrix, Routine, Transform, *_DNN_RECORDS, *PROGRAM_RECORDS


def nested_steps(steps: Sequence[DeviceStep]) -> Iterator[DeviceStep]:
    """Every step, those inside loops and branches included."""
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from nested_steps([*step.condition, *step.body])
        elif isinstance(step, Branch):
            for branch in step.branches:
                yield from nested_steps(branch)
