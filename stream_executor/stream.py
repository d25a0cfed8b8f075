"""Ordered queues of work, and the events that mark its end."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from stream_executor.memory import DeviceMemory

if TYPE_CHECKING:
    from stream_executor.executor import StreamExecutor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
"""A flat, contiguous array of bytes on the host."""


class Event:
    """The end of some work. It becomes ready once, with or without an error. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A bare lock, because Ctrl-C cannot leave one in a broken state as it can a Condition.
        self._pending = threading.Lock()
        self._pending.acquire()
        self._callbacks: list[Callable[[BaseException | None], object]] | None = []
        self._error: BaseException | None = None
        self._kept: list[object] = []

    @property
    def is_ready(self) -> bool:
        return self._callbacks is None

    @property
    def error(self) -> BaseException | None:
        """Why the work failed; None if it succeeded or has not ended."""
        return self._error

    def complete(self, error: BaseException | None = None) -> None:
        """Mark the work as ended, and run the callbacks on this thread."""
        with self._lock:
            if self._callbacks is None:
                raise RuntimeError("an event can be completed only once")
            self._error = error
            callbacks, self._callbacks = self._callbacks, None
        try:
            self._kept.clear()  # First, so that whoever waits for memory finds it free.
        finally:
            self._pending.release()
        for callback in callbacks:
            callback(error)

    def on_ready(self, callback: Callable[[BaseException | None], object]) -> None:
        """Call `callback(error)` once ready, at once if so already. It must neither block nor raise."""
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback(self._error)

    def keep_alive(self, *objects: object) -> None:
        """Internal. Hold references, such as to the memory that the work uses, until ready."""
        with self._lock:
            if self._callbacks is not None:
                self._kept.append(objects)

    def wait(self) -> None:
        """Block until ready, and raise the error if there is one."""
        with self._pending:
            pass
        if self._error is not None:
            raise self._error


class Stream(ABC):
    """Work on one device, which runs in the order in which it was enqueued.

    Any thread may call any method, and none needs to block. A failure is either raised at once or
    carried by the next event that the same thread records. Callers keep the memory and host bytes that
    work uses alive, and the bytes unchanged, until a later event is ready.

    A device whose driver has queues of its own subclasses this and overrides the copies and `wait_for` too.
    """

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

    def copy_to_device(self, destination: DeviceMemory, source: Bytes) -> None:
        self.enqueue(lambda: self.executor.copy_to_device(destination, source))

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
