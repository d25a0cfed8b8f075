"""Computes small values whose operands are constants, for ops that have exactly one right result."""

from __future__ import annotations

from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES
from xla_backend.hlo.ir import Computation, Instruction

_LARGEST_RESULT = 1 << 10

_EXACT = (opcodes.ELEMENTWISE - APPROXIMATE_OPCODES) | {"concatenate", "pad", "reverse", "slice", "transpose"}


def fold_constants(instruction: Instruction, keeps_weights: bool = False) -> Instruction | None:
    """Broadcasts stay, since they cost nothing in a kernel and a constant would cost memory.

    With `keeps_weights` no array is copied either, as the copy might be wider and the original stay in use.
    """
    operands = instruction.operands
    if not operands or any(operand.opcode != "constant" for operand in operands):
        return None
    count = instruction.shape.element_count
    if instruction.opcode == "reshape":
        return ops.constant(operands[0].attributes.value.reshape(instruction.dimensions))
    if instruction.opcode not in _EXACT or count > (1 if keeps_weights else _LARGEST_RESULT):
        return None
    return ops.constant(evaluate(Computation([], [instruction]), [])[0])
