"""Ordered queues of work."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from stream_executor.event import Event
from stream_executor.memory import DeviceMemory

if TYPE_CHECKING:
    from stream_executor.executor import StreamExecutor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
"""A flat, contiguous array of bytes on the host."""
Follower = tuple[int, int]
"""A native `function(data, message)` for the end of some work, and its data. Only a failure has a message."""
Uploader = Callable[[DeviceMemory, bytes, Follower], Event | None]
"""Starts a copy, keeps both sides alive, and gives its end; or None if it cannot start at once."""


class Stream(ABC):
    """Work on one device, which runs in the order in which it was enqueued.

    Any thread may call any method, and none needs to block. A failure is either raised at once or
    carried by the next event that the same thread records. Callers keep the memory and host bytes that
    work uses alive, and the bytes unchanged, until a later event is ready.

    A device whose driver has queues of its own subclasses this and overrides the copies and `wait_for` too.
    """

    default_foreign_stream: ClassVar[int | None] = None
    """The driver's queue behind which other libraries are asked to put their work, as DLPack numbers it."""

    def __init__(self, executor: StreamExecutor) -> None:
        self.executor = executor

    @abstractmethod
    def enqueue(self, work: Callable[[], object]) -> None:
        """Call `work` on the host after all earlier work, and before all later work."""

    @abstractmethod
    def record_event(self) -> Event:
        """An event that becomes ready when all work enqueued so far has ended."""

    def wait_for(self, event: Event) -> None:
        """Hold later work back until the event is ready. If the event fails, so does that work."""
        self.enqueue(event.wait)

    def follow_foreign(self, foreign_stream: int) -> None:
        """Hold later work back until the work that is now in another library's queue has ended."""
        raise NotImplementedError(f"{type(self).__name__} cannot wait for another library's stream")

    def precede_foreign(self, event: Event, foreign_stream: int) -> None:
        """Hold the later work in another library's queue back until the event is ready."""
        event.wait()

    def copy_to_device(self, destination: DeviceMemory, source: Bytes) -> None:
        self.enqueue(lambda: self.executor.copy_to_device(destination, source))

    def uploader(self, byte_count: int) -> Uploader | None:
        """Internal. A cheaper way to copy so many bytes to the device, if there is one."""
        return None

    def copy_to_host(self, destination: Bytes, source: DeviceMemory) -> None:
        self.enqueue(lambda: self.executor.copy_to_host(destination, source))

    def copy_on_device(self, destination: DeviceMemory, source: DeviceMemory) -> None:
        self.enqueue(lambda: self.executor.copy_on_device(destination, source))


class InlineStream(Stream):
    """Does each piece of work at once, on the caller's thread."""

    def enqueue(self, work: Callable[[], object]) -> None:
        work()

    def record_event(self) -> Event:
        event = Event()
        event.complete()
        return event


class _Batch:
    """What one thread enqueues between two events. After a failure the rest of it is skipped."""

    error: BaseException | None = None

    def run(self, work: Callable[[], object]) -> None:
        if self.error is None:
            try:
                work()
            except BaseException as error:
                self.error = error


class ThreadStream(Stream):
    """Does the work on a thread of its own, which makes any blocking driver asynchronous."""

    def __init__(self, executor: StreamExecutor) -> None:
        # Lazy, as they load LLVM.
        from stream_executor.host.float_mode import float_mode_resetter
        from stream_executor.host.stacks import enlarge_new_stacks

        super().__init__(executor)
        self._reset_float_mode = float_mode_resetter()
        enlarge_new_stacks()
        self._start()
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._callers = threading.local()
        self._thread = threading.Thread(target=self._serve, name="xla-backend stream", daemon=True)
        self._thread.start()

    def enqueue(self, work: Callable[[], object]) -> None:
        batch = vars(self._callers).setdefault("batch", _Batch())
        self._submit(lambda: batch.run(work))

    def record_event(self) -> Event:
        batch = vars(self._callers).pop("batch", None) or _Batch()
        event = Event()
        self._submit(lambda: event.complete(batch.error))
        return event

    def is_current_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def _submit(self, task: Callable[[], object]) -> None:
        if self.is_current_thread():
            # A host callback that uses its own device would otherwise wait for itself.
            task()
        else:
            self._queue.put(task)

    def _serve(self) -> None:
        self._reset_float_mode()
        while True:
            self._queue.get()()

    def _finish(self) -> None:
        """At exit, wait for the work, except on Ctrl-C. Libraries may crash if torn down under it."""
        if self._thread.is_alive() and getattr(sys, "last_type", None) is not KeyboardInterrupt:
            with contextlib.suppress(Exception):
                self.record_event().wait()
