"""The kernel problem behind each step of a buffer plan."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from codegen.grid.schedule import point_count
from codegen.tensor.expression import Buffer
from codegen.tensor.problems import Problem, RowChain
from transfer.element_type import ELEMENT_TYPES
from transfer.shape import Shape
from xla_backend.buffers.plan import Compute, Copy, Slot
from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation
from xla_backend.lowering.fusion import FusionLowering, copy_problem
from xla_backend.lowering.row_chain import origin, row_chain


@dataclass(frozen=True, eq=False)
class Work:
    problem: Problem | RowChain
    positions: Mapping[Buffer, int]
    """Which of the step's slots each buffer is."""

    @property
    def name(self) -> str:
        return type(self.problem).__name__.lower()

    @property
    def points(self) -> int:
        return point_count(self.problem)


def arguments_of(step: Compute | Copy) -> list[Slot]:
    return [step.source, step.destination] if isinstance(step, Copy) else [*step.operands, *step.results]


def _in_order(problem: Problem, buffers: Sequence[Buffer]) -> Work:
    return Work(problem, {buffer: position for position, buffer in enumerate(buffers)})


def copy_work(byte_count: int) -> Work:
    """It moves integers that every device has."""
    word = math.gcd(byte_count, 4)
    return _in_order(*copy_problem(Shape(ELEMENT_TYPES[f"u{8 * word}"], (byte_count // word,))))


def _chain_work(body: Computation) -> Work:
    lowerings = [FusionLowering(x) for x in body.instructions if x.opcode == "fusion"]
    chain = row_chain(lowerings, body.results)
    positions = {buffer: position for position, buffer in enumerate(chain.outputs, len(body.parameters))}
    for lowering in lowerings:
        for buffer, operand in zip(lowering.operands, lowering.fusion.operands, strict=True):
            if buffer not in chain.sources:
                positions[buffer] = body.parameters.index(origin(operand)[0])
    return Work(chain, positions)


class Works:
    """Equal steps get the same work."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Work] = {}

    def of(self, step: Compute | Copy) -> Work:
        if isinstance(step, Copy):
            size = step.source.shape.byte_size
            return self._known.get(size) or self._known.setdefault(size, copy_work(size))
        instruction = step.instruction
        if instruction not in self._known:
            key = traits.attribute_key(instruction)
            if key not in self._known and instruction.opcode == "call":
                self._known[key] = _chain_work(instruction.computations[0])
            elif key not in self._known:
                lowering = FusionLowering(instruction)
                self._known[key] = _in_order(lowering.problem, lowering.operands + lowering.results)
            self._known[instruction] = self._known[key]
        return self._known[instruction]
