"""Copies between ordinary host memory and a GPU, in pieces that pass through pinned blocks."""

from __future__ import annotations

import collections
import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from stream_executor.cuda.driver import Context, check, cu, new_event
from stream_executor.stream import Bytes

_BLOCK_BYTES = 4 << 20
_MOST_BLOCKS = 16
LARGEST_DIRECT_COPY = 64 << 10
"""The driver stages this much itself, without waiting for the stream."""


class _Block(NamedTuple):
    address: int
    used: Any
    """The event after the last copy from or to it."""


class Staging:
    """Pinned blocks: the host fills or empties one while the GPU copies others. Use it inside the context."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._blocks: collections.deque[_Block] = collections.deque()
        """The one used longest ago comes first."""
        self._lock = threading.Lock()

    def _new_block(self) -> _Block:
        block = _Block(int(check(cu.cuMemHostAlloc(_BLOCK_BYTES, 0))), new_event())
        self._context.release_with(self, cu.cuMemFreeHost, block.address)
        return block

    def _free_block(self, besides: _Block | None = None) -> _Block:
        blocks = self._blocks
        is_taken = not blocks or blocks[0] is besides
        if is_taken or (len(blocks) < _MOST_BLOCKS and cu.cuEventQuery(blocks[0].used)[0]):
            blocks.appendleft(self._new_block())
        blocks.rotate(-1)
        check(cu.cuEventSynchronize(blocks[-1].used))
        return blocks[-1]

    def upload(self, stream: Any, destination: int, source: Bytes, hold: Callable[[Bytes], object]) -> None:
        """Enqueue the copy. `source` has been read on return.

        `hold` must keep what it is given alive until the stream has got this far.
        """
        size = source.size
        if size <= LARGEST_DIRECT_COPY:
            # The driver may read after it has returned, whether or not the memory is pinned.
            private = source.copy()
            hold(private)
            check(cu.cuMemcpyHtoDAsync(destination, private.ctypes.data, size, stream))
            return
        address = source.ctypes.data
        with self._lock:
            for start in range(0, size, _BLOCK_BYTES):
                block = self._free_block()
                count = min(_BLOCK_BYTES, size - start)
                ctypes.memmove(block.address, address + start, count)
                check(cu.cuMemcpyHtoDAsync(destination + start, block.address, count, stream))
                check(cu.cuEventRecord(block.used, stream))

    def download(self, stream: Any, destination: Bytes, source: int) -> None:
        """Copy to the host, and wait until that has ended."""
        address, size = destination.ctypes.data, destination.size
        if size <= LARGEST_DIRECT_COPY:
            try:
                check(cu.cuMemcpyDtoHAsync(address, source, size, stream))
            finally:
                check(cu.cuStreamSynchronize(stream))
            return

        def fetch(start: int, besides: _Block | None) -> _Block:
            block = self._free_block(besides)
            count = min(_BLOCK_BYTES, size - start)
            check(cu.cuMemcpyDtoHAsync(block.address, source + start, count, stream))
            check(cu.cuEventRecord(block.used, stream))
            return block

        with self._lock:
            following = fetch(0, None)
            for start in range(0, size, _BLOCK_BYTES):
                block = following
                if start + _BLOCK_BYTES < size:
                    following = fetch(start + _BLOCK_BYTES, block)
                check(cu.cuEventSynchronize(block.used))
                ctypes.memmove(address + start, block.address, min(_BLOCK_BYTES, size - start))
