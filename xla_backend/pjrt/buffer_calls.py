"""The calls that make buffers and that Python serves. Each may be repeated."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from transfer import Literal, Shape, ShapedBuffer
from transfer.element_type import TOKEN
from xla_backend.pjrt.arena import Arena, read_words
from xla_backend.pjrt.client import Memory
from xla_backend.pjrt.core import (
    SUCCEEDED,
    Uses,
    core,
    describe,
    host_buffer,
    layout_of,
    memory_of,
    shape_of,
)
from xla_backend.pjrt.long_calls import drain_queue
from xla_backend.pjrt.quick_uploads import upload_quickly
from xla_backend.pjrt.table import object_at
from xla_backend.runtime.device import DeviceArray


def new_buffer(
    shape: Shape, memory: Memory, fill: Callable[[ShapedBuffer], DeviceArray], layout: str | None = None
) -> int:
    arena = Arena()
    slot = arena.keep(describe(arena, shape, memory, layout=layout))
    if not memory.record.is_host:
        return core().wrap_one(fill(memory.device.allocate(shape)), slot)
    executor = memory.device.executor
    try:
        data = executor.allocate_raw(shape.byte_size)
    except MemoryError:
        drain_queue()  # Pending calls hold arrays that their caller has dropped.
        data = executor.allocate_raw(shape.byte_size)
    try:
        fill(host_buffer(shape, data))
    except BaseException:
        executor.free_raw(data)
        raise
    return core().adopt(data, slot)


def host_array(address: int, shape: Shape, strides: Sequence[int] = ()) -> np.ndarray[Any, Any]:
    """A view of the caller's array, whose strides may be zero or negative."""
    type, dimensions = shape.element_type, shape.dimensions
    if type is TOKEN or 0 in dimensions:
        return np.empty(dimensions or [0], type.dtype)
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": dimensions,
        "strides": tuple(strides) or None,
        "typestr": f"|V{type.byte_size}",  # The interface cannot spell types such as bfloat16.
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(type.dtype)


def destination_of(call: Any) -> Memory:
    return object_at(call.memory) if call.memory else object_at(call.device).memories["device"]


def from_host(call: Any, interrupted: bool) -> None:
    if upload_quickly(call):
        return
    memory = destination_of(call)
    core().check_layout(call.layout, call.dimensions)
    literal = Literal.of(host_array(call.data, shape_of(call), read_words(call.strides, call.stride_count)))
    call.buffer = new_buffer(literal.shape, memory, lambda buffer: memory.device.put(literal, buffer))
    call.done = SUCCEEDED


def _copy(source: int, memory: Memory) -> int:
    origin = memory_of(source).device
    with Uses([source]) as uses:
        (array,) = uses.arrays

        def fill(buffer: ShapedBuffer) -> DeviceArray:
            if origin is memory.device or memory.record.is_host:
                return memory.device.copy(array, buffer)
            return memory.device.put(origin.read(array), buffer)

        return new_buffer(array.buffer.shape, memory, fill, layout_of(source))


def copy_to_memory(call: Any, interrupted: bool) -> None:
    call.result = _copy(call.buffer, object_at(call.destination))


def copy_to_device(call: Any, interrupted: bool) -> None:
    call.result = _copy(call.buffer, object_at(call.destination).memories["device"])
