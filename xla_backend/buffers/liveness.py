"""Which values share memory, and until when that memory is needed."""

from __future__ import annotations

import math

from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction

Array = tuple[Instruction, int]
"""An instruction that makes memory, and the number of its result."""


class Liveness:
    """The alias analysis of one computation."""

    def __init__(self, computation: Computation) -> None:
        self.updates = {x: _updated_operands(x) for x in computation.instructions if x.shape.is_tuple}
        """For each op, the operand in whose memory each result is computed, by number, where there is one."""
        self.arrays: dict[Instruction, Array] = {}
        """The array behind each instruction that is not a tuple."""
        self.last_use: dict[Array, float] = {}
        """The position of an array's last reader; infinite for a result."""
        for position, instruction in enumerate(computation.instructions):
            if instruction.opcode in traits.VIEWS:
                self.arrays[instruction] = self.arrays[instruction.operands[0]]
            elif instruction.opcode == "get_tuple_element":
                (source,) = instruction.operands
                index = instruction.attributes.index
                if source.opcode == "optimization_barrier":
                    self.arrays[instruction] = self.arrays[source.operands[index]]
                else:
                    self.arrays[instruction] = source, index
            else:
                self.arrays[instruction] = instruction, 0
                self.last_use.update((self.arrays[operand], position) for operand in instruction.operands)
        self.last_use.update((self.arrays[result], math.inf) for result in computation.results)

    def origin(self, array: Array) -> Array:
        """The array whose updates in place lead to this one."""
        while (number := self.updates.get(array[0], {}).get(array[1])) is not None:
            array = self.arrays[array[0].operands[number]]
        return array


def _updated_operands(instruction: Instruction) -> dict[int, int]:
    if instruction.opcode == "while":
        return {number: number for number in range(len(instruction.shape.tuple_shapes))}
    if instruction.opcode != "case":
        return dict(instruction.attributes.aliases)
    pairs: dict[int, int] = {}
    for branch in instruction.computations:
        liveness = Liveness(branch)
        operands = {(parameter, 0): number for number, parameter in enumerate(branch.parameters, 1)}
        for result, value in enumerate(branch.results):
            operand = operands.get(liveness.origin(liveness.arrays[value]))
            if operand is not None and result not in pairs and operand not in pairs.values():
                pairs[result] = operand
    return pairs
