"""Times the stages of the compile that this thread is doing."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_current = threading.local()


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Add the time that the block takes to this stage's."""
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds = vars(_current)
        seconds[name] = seconds.get(name, 0) + time.perf_counter() - start


def take_stage_seconds() -> dict[str, float]:
    """The time in each stage since the last call on this thread."""
    seconds = dict(vars(_current))
    vars(_current).clear()
    return seconds
