"""Lets work that is running on a stream enqueue more on its device, and wait for it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from stream_executor import Stream, StreamExecutor
from stream_executor.stream import InlineStream, ThreadStream


@functools.cache
def _nested_stream(executor: StreamExecutor) -> Stream:
    """A second queue, as a driver's first would wait for itself; for a blocking driver, this thread."""
    is_blocking = executor.stream_class is ThreadStream
    return InlineStream(executor) if is_blocking else executor.stream_class(executor)


@contextlib.contextmanager
def nested_work(executor: StreamExecutor) -> Iterator[Stream]:
    """A stream whose work has ended, or raised its error, when the block ends."""
    stream = _nested_stream(executor)
    try:
        yield stream
    finally:
        stream.record_event().wait()
