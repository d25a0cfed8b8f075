"""Calls into NVIDIA's libraries, in HLO: a `native_call` around a `custom_call` that holds `library_call`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stream_executor import dnn
from stream_executor.cuda.blas import Gemm, Matrix
from stream_executor.cuda.fft import Transform
from stream_executor.cuda.solver import Routine
from transfer import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction


@dataclass(frozen=True, kw_only=True)
class DnnCall:
    """An operation for cuDNN, with the scales of its result and of any side input."""

    operation: dnn.Operation
    names: tuple[str, ...]
    """The tensor that each operand is, and then each result."""
    offsets: tuple[int, ...] = ()
    """For the first operands, the bytes that come before the tensor."""
    alpha: float = 1.0
    beta: float = 0.0


LibraryCall = Gemm | DnnCall | Transform | Routine
_DESCRIPTORS = (
    dnn.ActivationDescriptor,
    dnn.AttentionDescriptor,
    dnn.ConvolutionDescriptor,
    dnn.TensorDescriptor,
)
LIBRARY_RECORDS = Gemm, Matrix, DnnCall, Transform, Routine, dnn.Operation, *_DESCRIPTORS


def call_library(
    target: str,
    call: LibraryCall,
    operands: Sequence[Instruction],
    shapes: Sequence[Shape],
    flops: int,
    aliases: Sequence[tuple[int, int]] = (),
    location: str = "",
) -> list[Instruction]:
    """Make a call, and return its results. `aliases` pairs those that overwrite an operand with it."""
    attributes = {"call_target_name": target, "library_call": call, "aliases": tuple(aliases)}
    op = Instruction("custom_call", Shape.tuple_of(shapes), operands, attributes)
    return ops.unpack(ops.native_call(op, flops).changed(location=location))


def is_library_call(op: Instruction) -> bool:
    return "library_call" in op.attributes


def library_call_of(op: Instruction) -> LibraryCall:
    return op.attributes["library_call"]
