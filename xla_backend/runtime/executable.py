"""The base class of compiled programs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from stream_executor import DeviceMemory, Event, Stream, StreamExecutor
from stream_executor.stream import Follower
from transfer import ShapedBuffer
from xla_backend.hlo.ir import Module
from xla_backend.runtime.timings import Timings
from xla_backend.support.errors import UnsupportedError

Launcher = Callable[[Sequence[Event], Sequence[DeviceMemory], Follower], Event | None]
"""Starts a call after some events, on the memories of its arguments and results, which it keeps alive.

It gives the call's end, or None if it cannot start at once.
"""


def try_room(executor: StreamExecutor, byte_count: int) -> None:
    """Raise MemoryError unless so many more bytes fit on the device, or have fitted before."""
    stats = executor.memory_stats()
    if stats.bytes_in_use + byte_count > stats.peak_bytes_in_use:
        executor.allocate(byte_count)


class Executable(ABC):
    """A program compiled for one device, as `Compiler.run_backend` returns it.

    It is immutable, so any thread may run it.
    """

    workspace_bytes: int = 0
    """The temporary memory of one call, as `memory_analysis()` reports it."""
    code_bytes: int = 0
    recover_module: Callable[[], Module] | None = None
    """Internal. Optimises the source again, where restored machine code left `module` a mere signature."""
    compile_seconds: Mapping[str, float] = MappingProxyType({})
    """Internal. The time that each stage of its compile took."""

    def __init__(self, module: Module) -> None:
        self.module = module
        """The optimised program, whose parameters and results are those of `execute`."""

    @abstractmethod
    def execute(
        self, stream: Stream, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        """Enqueue the work that fills `results`, preferably without waiting for it.

        The caller has checked the shapes, allocated the results, and keeps all buffers and this object
        alive until the work ends. Where `module.aliases` pairs a result with a parameter the two have the
        same memory; every other argument is read-only.
        """

    def reserve(self, stream: Stream) -> object:
        """Internal. Raise MemoryError now if a call on the stream would find no room for its temporaries.

        Once the call has begun that would cost its donated arguments. The caller keeps what this returns
        until the call ends. An executable that allocates as it goes can only try whether there is room.
        """
        if self.module.aliases:
            try_room(stream.executor, self.workspace_bytes)
        return None

    def launcher(self, stream: Stream) -> Launcher | None:
        """Internal. A cheaper way to `execute`, if a call only puts work into the device's own queue."""
        return None

    def timings(self, reset: bool = False) -> Timings | None:
        """Internal. The times of its kernels, if it was compiled to be profiled. No run may be pending."""
        return None

    def text(self, stage: str) -> str:
        """The program for people to read. Every executable has the stage `optimized`."""
        from xla_backend.hlo.printer import print_module  # Few processes print, so start-up skips it.

        if stage != "optimized":
            raise UnsupportedError(f"{type(self).__name__} has no stage {stage!r}")
        return print_module(self.whole_module())

    def whole_module(self) -> Module:
        """Internal. The optimised program, even if it has to be worked out again."""
        return self.module if self.recover_module is None else self.recover_module()

    def machine_code(self) -> Any:
        """Internal. What `Compiler.restore` needs, in a form that `saved.codec` can store; or None."""
        return None
