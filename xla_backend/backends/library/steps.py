"""What a partitioned program does, in order. No step changes a buffer that another has filled."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from transfer import ShapedBuffer
from xla_backend.backends.library.sides import Side
from xla_backend.hlo.ir import Instruction
from xla_backend.runtime.executable import Executable

Slot = tuple[Instruction, str]
"""A value on one side."""
Port = tuple[int, str]
"""A computation's parameter, by number, on one side."""


@dataclass(frozen=True, kw_only=True)
class SideWork:
    """Fills new buffers on `side`."""

    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    side: Side

    def fill(self, inputs: Sequence[ShapedBuffer], outputs: Sequence[ShapedBuffer]) -> None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Part(SideWork):
    ops: Sequence[Instruction]
    executable: Executable

    def fill(self, inputs: Sequence[ShapedBuffer], outputs: Sequence[ShapedBuffer]) -> None:
        self.side.run(self.executable, inputs, outputs)


@dataclass(frozen=True, kw_only=True)
class Transfer(SideWork):
    source: Side

    def fill(self, inputs: Sequence[ShapedBuffer], outputs: Sequence[ShapedBuffer]) -> None:
        self.side.write(outputs, self.source.read(inputs))


@dataclass(frozen=True, kw_only=True)
class Steering:
    """A loop, a branch or a barrier, which passes on buffers that exist already."""

    op: Instruction
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    picks: Sequence[int]
    """Which of the op's results each output is."""
    ports: Sequence[Port]
    """What the inputs are to the blocks. A loop's carries come first, and a branch's index last."""
    blocks: Sequence[StepBlock]
    cpu: Side

    def run(self, inputs: Sequence[ShapedBuffer]) -> list[ShapedBuffer]:
        arguments = dict(zip(self.ports, inputs, strict=False))
        if self.op.opcode == "while":
            condition, body = self.blocks
            while self._number(condition.run(arguments)[0]):
                arguments.update(zip(self.ports, body.run(arguments), strict=False))
        elif self.op.opcode == "case":
            index = self._number(inputs[-1])
            results = self.blocks[index if 0 <= index < len(self.blocks) else -1].run(arguments)
            return [results[number] for number in self.picks]
        return [arguments[self.ports[number]] for number in self.picks]

    def _number(self, buffer: ShapedBuffer) -> int:
        return int(self.cpu.read([buffer])[0].value)


@dataclass(kw_only=True)
class StepBlock:
    """The steps of one computation."""

    parameters: dict[Slot, Port] = field(default_factory=dict)
    constants: dict[Slot, ShapedBuffer] = field(default_factory=dict)
    steps: list[SideWork | Steering] = field(default_factory=list)
    results: list[Slot] = field(default_factory=list)
    dying: list[list[Slot]] = field(default_factory=list)
    """For each step, what no later one needs."""

    def run(
        self,
        arguments: Mapping[Port, ShapedBuffer],
        destinations: Mapping[Slot, ShapedBuffer] = MappingProxyType({}),
    ) -> list[ShapedBuffer]:
        """A value is made in its destination, unless that still holds another, such as a donated argument."""
        buffers = self.constants | {slot: arguments[port] for slot, port in self.parameters.items()}
        for step, dying in zip(self.steps, self.dying, strict=True):
            inputs = [buffers[slot] for slot in step.inputs]
            if isinstance(step, Steering):
                outputs = step.run(inputs)
            else:
                outputs = list(_new_buffers(step, destinations, buffers))
                step.fill(inputs, outputs)
            buffers.update(zip(step.outputs, outputs, strict=True))
            for slot in dying:
                del buffers[slot]
        return [buffers[slot] for slot in self.results]

    def walk(self, depth: int = 0) -> Iterator[tuple[int, SideWork | Steering]]:
        """Each step with its depth, those of loops and branches too."""
        for step in self.steps:
            yield depth, step
            for block in step.blocks if isinstance(step, Steering) else ():
                yield from block.walk(depth + 1)


def _new_buffers(
    work: SideWork, destinations: Mapping[Slot, ShapedBuffer], live: Mapping[Slot, ShapedBuffer]
) -> Iterator[ShapedBuffer]:
    has_destination = any(slot in destinations for slot in work.outputs)
    taken = {buffer.memory for buffer in live.values()} if has_destination else set()
    for slot in work.outputs:
        is_free = slot in destinations and destinations[slot].memory not in taken
        yield destinations[slot] if is_free else work.side.allocate(slot[0].shape)
