"""The two places where a partitioned program keeps arrays and computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stream_executor import StreamExecutor
from transfer import Literal, Shape, ShapedBuffer, TransferManager
from xla_backend.hlo.ir import Module
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.nested_work import nested_work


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

    def run(
        self, executable: Executable, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        with nested_work(self.executor) as stream:
            executable.execute(stream, arguments, results)
