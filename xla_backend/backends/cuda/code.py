"""A compiled program before it is on a GPU, and its form in a saved executable."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stream_executor import dnn
from stream_executor.cuda.assembler import Binary
from stream_executor.cuda.fft import Transform
from stream_executor.cuda.gemm import Gemm, Matrix
from stream_executor.cuda.solver import Routine
from transfer.element_type import ElementType
from xla_backend.backends.cuda.library_calls import DnnCall, library_call_of, native_form
from xla_backend.backends.grid.program import (
    Branch,
    Call,
    DeviceStep,
    Kernel,
    KernelProgram,
    Launch,
    Loop,
    Swap,
)
from xla_backend.hlo.ir import Module

_RECORDS = {
    record.__name__: record
    for record in (
        *(Branch, Kernel, Launch, Loop, Swap, DnnCall, Gemm, Matrix, Routine, Transform),
        *(dnn.ActivationDescriptor, dnn.ConvolutionDescriptor, dnn.Operation, dnn.TensorDescriptor),
    )
}


@dataclass(frozen=True, kw_only=True)
class CudaCode:
    program: KernelProgram
    architecture: int
    binaries: Sequence[Binary]
    algorithms: Mapping[DnnCall, str] = dataclasses.field(default_factory=dict)
    """Those that were picked, if the code has been on a GPU."""


def nested_steps(steps: Sequence[DeviceStep]) -> Iterator[DeviceStep]:
    for step in steps:
        yield step
        if isinstance(step, Loop):
            yield from nested_steps([*step.condition, *step.body])
        elif isinstance(step, Branch):
            for branch in step.branches:
                yield from nested_steps(branch)


def _plain(value: Any) -> Any:
    """A record becomes a mapping that names its class."""
    if isinstance(value, Call):
        op, numbers = value.instruction, [value.site, value.operands, value.results]
        if value.target is not None:
            return {"class": "host call", "numbers": numbers, "op": op}
        form = op.attributes.call_target_name, library_call_of(op), [x.shape for x in op.operands]
        return {"class": "library call", "numbers": numbers, "op": _plain([*form, op.shape.tuple_shapes])}
    if type(value) in _RECORDS.values():
        return {"class": type(value).__name__} | {name: _plain(x) for name, x in vars(value).items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.dtype):
        return ElementType.from_dtype(value)
    return np.float64(value) if isinstance(value, float) else value


def _rebuilt(value: Any, platform: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_rebuilt(item, platform) for item in value)
    if isinstance(value, np.float64):
        return float(value)
    if not isinstance(value, dict):
        return value.dtype if isinstance(value, ElementType) else value
    fields = {name: _rebuilt(item, platform) for name, item in value.items()}
    kind = fields.pop("class")
    if kind in _RECORDS:
        return _RECORDS[kind](**fields)
    site, operands, results = fields["numbers"]
    if kind == "library call":
        return Call(site, native_form(*fields["op"]), operands, results, None)
    from xla_backend.runtime.call_registry import bind

    return Call(site, fields["op"], operands, results, bind(fields["op"], platform))


def as_plain_data(code: CudaCode) -> dict[str, Any]:
    """What `aot.plain_data` can store."""
    program = code.program
    return {
        "architecture": code.architecture,
        "binaries": [tuple(binary) for binary in code.binaries],
        "algorithms": _plain(list(code.algorithms.items())),
        "source": program.source.encode(),
        "kernels": _plain(program.kernels),
        "steps": _plain(program.steps),
        "constants": {
            n: np.ascontiguousarray(x).reshape(-1).view(np.uint8) for n, x in program.constants.items()
        },
        "temporaries": program.temporaries,
    }


def from_plain_data(stored: Mapping[str, Any], signature: Module, platform: str) -> CudaCode:
    program = KernelProgram(
        module=signature,
        source=stored["source"].decode(),
        kernels=_rebuilt(stored["kernels"], platform),
        steps=_rebuilt(stored["steps"], platform),
        constants={number: np.frombuffer(data, np.uint8) for number, data in stored["constants"].items()},
        temporaries=stored["temporaries"],
        sites=None,
    )
    return CudaCode(
        program=program,
        architecture=stored["architecture"],
        binaries=[Binary(*binary) for binary in stored["binaries"]],
        algorithms=dict(_rebuilt(stored["algorithms"], platform)),
    )
