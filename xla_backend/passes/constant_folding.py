"""Computes small values whose operands are constants, for ops that have exactly one right result."""

from __future__ import annotations

from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES
from xla_backend.hlo.ir import Computation, Instruction

_EXACT = (opcodes.ELEMENTWISE - APPROXIMATE_OPCODES) | {"concatenate", "pad", "reverse", "slice", "transpose"}


def fold_constants(instruction: Instruction, most_elements: int) -> Instruction | None:
    """The op's value as a constant. Broadcasts stay, since they cost nothing in a kernel, and no memory."""
    operands = instruction.operands
    if not operands or any(operand.opcode != "constant" for operand in operands):
        return None
    if instruction.opcode == "reshape":
        return ops.constant(operands[0].attributes.value.reshape(instruction.dimensions))
    if instruction.opcode not in _EXACT or instruction.shape.element_count > most_elements:
        return None
    return ops.constant(evaluate(Computation([], [instruction]), [])[0])
