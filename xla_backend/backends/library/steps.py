"""What a partitioned program does, in order. No step changes a buffer that another has filled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stream_executor import StreamExecutor
from transfer import Literal, Shape, ShapedBuffer, TransferManager
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.nested_work import nested_work

Placed = tuple[Instruction, str]
"""A value on one side."""
Port = tuple[int, str]
"""A computation's parameter, by number, on one side."""
Buffers = Mapping[Placed, ShapedBuffer]


@dataclass(frozen=True, kw_only=True)
class Side:
    """The device or the cpu, with what steps do there. Its methods block until their work has ended."""

    name: str
    executor: StreamExecutor
    transfers: TransferManager
    build: Callable[[Module], Executable]

    def allocate(self, shape: Shape) -> ShapedBuffer:
        return self.transfers.allocate(self.executor, shape)

    def read(self, buffers: Sequence[ShapedBuffer]) -> list[Literal]:
        with nested_work(self.executor) as stream:
            finishers = [self.transfers.transfer_from_device(stream, buffer) for buffer in buffers]
        return [finish() for finish in finishers]

    def write(self, buffers: Sequence[ShapedBuffer], literals: Sequence[Literal]) -> None:
        with nested_work(self.executor) as stream:
            for buffer, literal in zip(buffers, literals, strict=True):
                if buffer.shape.byte_size:
                    self.transfers.transfer_to_device(stream, buffer, literal)

    def copy(self, destinations: Sequence[ShapedBuffer], sources: Sequence[ShapedBuffer]) -> None:
        with nested_work(self.executor) as stream:
            for destination, source in zip(destinations, sources, strict=True):
                if source.shape.byte_size:
                    stream.copy_on_device(destination.memory, source.memory)


@dataclass(frozen=True)
class SideWork:
    """A step that fills new buffers on `side`."""

    inputs: Sequence[Placed]
    outputs: Sequence[Placed]
    side: Side


@dataclass(frozen=True)
class Part(SideWork):
    """Ops that were compiled together for one side."""

    ops: Sequence[Instruction]
    executable: Executable

    def fill(self, inputs: Sequence[ShapedBuffer], outputs: Sequence[ShapedBuffer]) -> None:
        with nested_work(self.side.executor) as stream:
            self.executable.execute(stream, inputs, outputs)


@dataclass(frozen=True)
class Transfer(SideWork):
    """Copies values from the other side."""

    source: Side

    def fill(self, inputs: Sequence[ShapedBuffer], outputs: Sequence[ShapedBuffer]) -> None:
        self.side.write(outputs, self.source.read(inputs))


@dataclass(frozen=True)
class Steering:
    """A loop, a branch or a barrier, which passes on buffers that exist already."""

    op: Instruction
    inputs: Sequence[Placed]
    outputs: Sequence[Placed]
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
            while self._number(condition.run(arguments, {})[0]):
                arguments.update(zip(self.ports, body.run(arguments, {}), strict=False))
        elif self.op.opcode == "case":
            index = self._number(inputs[-1])
            results = self.blocks[index if 0 <= index < len(self.blocks) else -1].run(arguments, {})
            return [results[number] for number in self.picks]
        return [arguments[self.ports[number]] for number in self.picks]

    def _number(self, buffer: ShapedBuffer) -> int:
        return int(self.cpu.read([buffer])[0].value)


@dataclass(kw_only=True)
class StepBlock:
    """The steps of one computation."""

    parameters: dict[Placed, Port] = field(default_factory=dict)
    constants: dict[Placed, ShapedBuffer] = field(default_factory=dict)
    steps: list[Part | Transfer | Steering] = field(default_factory=list)
    results: list[Placed] = field(default_factory=list)
    dying: list[list[Placed]] = field(default_factory=list)
    """For each step, what no later one needs."""

    def run(self, arguments: Mapping[Port, ShapedBuffer], destinations: Buffers) -> list[ShapedBuffer]:
        """The results. Each is made in its destination, unless that still holds, say, a donated argument."""
        buffers = self.constants | {placed: arguments[port] for placed, port in self.parameters.items()}
        for step, dying in zip(self.steps, self.dying, strict=True):
            inputs = [buffers[placed] for placed in step.inputs]
            if isinstance(step, Steering):
                outputs = step.run(inputs)
            else:
                outputs = list(_new_buffers(step, destinations, buffers))
                step.fill(inputs, outputs)
            buffers.update(zip(step.outputs, outputs, strict=True))
            for placed in dying:
                del buffers[placed]
        return [buffers[placed] for placed in self.results]

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Part | Transfer | Steering]]:
        """Each step with its depth, those of loops and branches too."""
        for step in self.steps:
            yield depth, step
            for block in step.blocks if isinstance(step, Steering) else ():
                yield from block.walk(depth + 1)


def _new_buffers(work: SideWork, destinations: Buffers, live: Buffers) -> Iterator[ShapedBuffer]:
    has_destination = any(placed in destinations for placed in work.outputs)
    taken = {buffer.memory for buffer in live.values()} if has_destination else set()
    for placed in work.outputs:
        is_free = placed in destinations and destinations[placed].memory not in taken
        yield destinations[placed] if is_free else work.side.allocate(placed[0].shape)
