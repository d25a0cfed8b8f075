"""The custom calls into NVIDIA's libraries. Other passes see them as opaque native ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stream_executor import dnn
from stream_executor.cuda.fft import Transform
from stream_executor.cuda.gemm import Gemm
from stream_executor.cuda.solver import Routine
from transfer import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction

MATMUL = "__cublas$lt$matmul"


@dataclass(frozen=True, kw_only=True)
class DnnCall:
    operation: dnn.Operation
    names: tuple[str, ...]
    """The tensor that each operand is, and then the result."""
    alpha: float = 1.0
    beta: float = 0.0


LibraryCall = Gemm | DnnCall | Transform | Routine


def native_form(
    target: str, call: LibraryCall, operands: Sequence[Shape], results: Sequence[Shape]
) -> Instruction:
    """What a step holds. Its operands only give their shapes."""
    attributes = {"call_target_name": target, "library_call": call}
    return Instruction("custom_call", Shape.tuple_of(results), map(ops.parameter, operands), attributes)


def call_library(
    target: str,
    call: LibraryCall,
    operands: Sequence[Instruction],
    shapes: Sequence[Shape],
    flops: int,
    aliases: Sequence[tuple[int, int]] = (),
) -> list[Instruction]:
    """The call's results. `aliases` pairs those that overwrite an operand with it."""
    attributes = {"call_target_name": target, "library_call": call, "aliases": tuple(aliases)}
    op = Instruction("custom_call", Shape.tuple_of(shapes), operands, attributes)
    return ops.unpack(ops.native_call(op, flops))


def library_call_of(instruction: Instruction) -> LibraryCall:
    return instruction.attributes["library_call"]
