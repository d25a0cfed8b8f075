"""The short way of a small array to a device, which each Python number in an un-jitted op takes."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from transfer import Shape
from transfer.element_type import PRED
from xla_backend.pjrt.arena import Arena, read_words
from xla_backend.pjrt.client import Memory
from xla_backend.pjrt.core import SUCCEEDED, describe, element_type
from xla_backend.pjrt.table import object_at
from xla_backend.runtime.device import QuickPut

_MOST_KINDS = 256


class _Upload(Arena):
    """Uploads dense arrays of one shape to one memory."""

    def __init__(self, shape: Shape, memory: Memory, start: QuickPut) -> None:
        from xla_backend.pjrt.quick_calls import quick_code  # Lazy, as no CPU has such uploads.

        super().__init__()
        self._code = quick_code()
        self._start = start
        self._byte_size = shape.byte_size
        self._slot = self.keep(describe(self, shape, memory))

    def buffer_of(self, address: int) -> int:
        """A new buffer with the array at that address, or 0 if the copy cannot start at once."""
        event = self._code.new_event()
        array = self._start(ctypes.string_at(address, self._byte_size), (self._code.end, event))
        return self._code.wrap(0 if array is None else id(array), self._slot, event) or 0


@functools.lru_cache(_MOST_KINDS)
def _uploader(
    memory_address: int, type: int, dimensions: tuple[int, ...], strides: tuple[int, ...]
) -> _Upload | None:
    memory, shape = object_at(memory_address), Shape(element_type(type), dimensions)
    start = memory.device.quick_put(shape)
    if start is None or not (shape.element_type.bits >= 8 or shape.element_type is PRED):
        return None
    if strides and strides != np.empty(dimensions, shape.element_type.dtype).strides:
        return None
    return _Upload(shape, memory, start)


def upload_quickly(call: Any) -> bool:
    """Serve a `Client_BufferFromHostBuffer` if this way suits it, and return whether it did."""
    if call.layout or not call.memory:
        return False
    dimensions: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    if call.rank:
        dimensions = tuple(read_words(call.dimensions, call.rank))
        strides = tuple(read_words(call.strides, call.stride_count))
    upload = _uploader(call.memory, call.type, dimensions, strides)
    call.buffer, call.done = upload.buffer_of(call.data) if upload else 0, SUCCEEDED
    return bool(call.buffer)
