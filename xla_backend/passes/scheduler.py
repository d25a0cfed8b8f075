"""Orders a fused computation so that memory is freed early and updates in place need no copy."""

from __future__ import annotations

from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.base import ComputationPass


def _is_view(instruction: Instruction) -> bool:
    return instruction.opcode in traits.VIEWS or instruction.opcode == "get_tuple_element"


class _Scheduler:
    """Keeps the program's order, but runs a kernel as soon as it can if that frees as much as it takes."""

    def __init__(self, computation: Computation) -> None:
        self.users = computation.users()
        self.waiting = {x: len(set(x.operands)) for x in computation.instructions}
        """How many of each instruction's operands have yet to run."""
        self.order: dict[Instruction, None] = {}
        self.arrays: dict[Instruction, Instruction] = {}
        self.readers: dict[Instruction, dict[Instruction, None]] = {}
        """The instructions yet to read each array."""
        for x in computation.instructions:
            self.arrays[x] = self.arrays[x.operands[0]] if x.opcode in traits.VIEWS else x
            self.readers[x] = {}
            for operand in () if _is_view(x) else x.operands:
                self.readers[self.arrays[operand]][x] = None
        self.lasting = {*computation.parameters, *(self.arrays[result] for result in computation.results)}
        for x in computation.instructions:
            for _, number in x.attributes.aliases:
                for reader in list(self.readers[self.arrays[x.operands[number]]]):
                    if reader is not x and self._may_move(reader):
                        self._run(reader)
            self._run(x)

    def _may_move(self, instruction: Instruction) -> bool:
        is_kernel = instruction.opcode in ("fusion", "tiled_call")
        return is_kernel and not instruction.attributes.aliases and not self.waiting[instruction]

    def _frees_memory(self, instruction: Instruction) -> bool:
        read = {self.arrays[operand] for operand in instruction.operands} - self.lasting
        freed = sum(x.shape.byte_size for x in read if len(self.readers[x]) == 1 and x.opcode != "constant")
        taken = (x.shape.byte_size for x in self.users[instruction] if x not in self.lasting)
        return freed > 0 and freed >= sum(taken)

    def _run(self, first: Instruction) -> None:
        """Appends an instruction to the order, and then its views and each kernel that now frees memory."""
        pending = [first]
        while pending:
            instruction = pending.pop()
            if instruction in self.order:
                continue
            self.order[instruction] = None
            candidates = list(self.users[instruction])
            for user in candidates:
                self.waiting[user] -= 1
            for operand in instruction.operands:
                readers = self.readers[self.arrays[operand]]
                readers.pop(instruction, None)
                candidates += readers if len(readers) == 1 else ()
            pending += [x for x in reversed(candidates) if self._may_move(x) and self._frees_memory(x)]
            pending += [x for x in reversed(self.users[instruction]) if _is_view(x)]


class Scheduler(ComputationPass):
    """Reorders each computation's kernels, after fusion."""

    def run_on(self, computation: Computation) -> Computation:
        return Computation(computation.parameters, computation.results, _Scheduler(computation).order)
