"""Which values share memory, and until when that memory is needed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction

Array = tuple[Instruction, int]
"""An instruction that makes memory, and the number of its result."""


class Liveness:
    """The alias analysis of one computation."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        cases = (x for x in computation.instructions if x.opcode == "case")
        self.branches: dict[Computation, Liveness] = {y: Liveness(y) for x in cases for y in x.computations}
        """The analysis of each branch of its cases."""
        self.updates = {x: self._updated_operands(x) for x in computation.instructions if x.shape.is_tuple}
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

    def origins(self) -> dict[int, int]:
        """For each result that is a parameter, or follows from one by updates in place, its number."""
        numbers = {(parameter, 0): number for number, parameter in enumerate(self.computation.parameters)}
        for instruction, updates in self.updates.items():
            for result, operand in updates.items():
                source = self.arrays[instruction.operands[operand]]
                if source in numbers:
                    numbers[instruction, result] = numbers[source]
        arrays = enumerate(self.arrays[result] for result in self.computation.results)
        return {result: numbers[array] for result, array in arrays if array in numbers}

    def _updated_operands(self, instruction: Instruction) -> dict[int, int]:
        if instruction.opcode == "while":
            return {number: number for number in range(len(instruction.shape.tuple_shapes))}
        if instruction.opcode != "case":
            return dict(instruction.attributes.aliases)
        pairs = in_place_pairs(self.branches[branch] for branch in instruction.computations)
        return {result: parameter + 1 for result, parameter in pairs.items()}


def in_place_pairs(alternatives: Iterable[Liveness]) -> dict[int, int]:
    """The parameter in whose memory each result is best computed, where any of the computations has one."""
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for liveness in alternatives:
        for result, parameter in liveness.origins().items():
            if result not in pairs and parameter not in taken:
                pairs[result] = parameter
                taken.add(parameter)
    return pairs
