"""The end of some work on a device."""

from __future__ import annotations

import threading
from collections.abc import Callable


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
