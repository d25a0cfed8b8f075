"""Ends the compiles that nobody waits for any more, before the interpreter does.

jaxlib 0.10 compiles on a thread of its own, which it leaves running on Ctrl-C. Python's shutdown would kill
that thread in mid-call, and jaxlib would then wait for it for ever.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Iterator

from xla_backend.pjrt.table import Interrupted

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 10
_threads: set[int] = set()


@contextlib.contextmanager
def ended_at_exit() -> Iterator[None]:
    _threads.add(threading.get_ident())
    try:
        yield
    finally:
        _threads.discard(threading.get_ident())


@atexit.register
def _end_all() -> None:
    """Interrupt the threads, and wait until each has left Python, which is later than it leaves the block."""
    threads = list(_threads)
    for thread in threads:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not sys._current_frames().keys().isdisjoint(threads) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
