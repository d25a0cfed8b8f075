"""Values on a device, and their way there and back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stream_executor import DeviceMemory, Stream, StreamExecutor
from stream_executor.stream import InlineStream
from transfer.layout import ROW_MAJOR, Layout
from transfer.literal import Literal
from transfer.shape import Shape

_NO_MEMORY = DeviceMemory(handle=None, size=0)


@dataclass(eq=False, kw_only=True, slots=True)
class ShapedBuffer:
    """An array in a device's memory, or a tuple of such buffers, which has no memory of its own.

    Treat it as immutable. It is not frozen only because that would slow down every call.
    """

    shape: Shape
    memory: DeviceMemory = _NO_MEMORY
    layout: Layout = ROW_MAJOR
    elements: tuple[ShapedBuffer, ...] = ()


class TransferManager:
    """Decides how arrays lie on a device, and converts them on the way. Any thread may call it.

    The default keeps arrays dense and row-major; most devices that differ override only `choose_layout`.
    """

    def choose_layout(self, shape: Shape) -> Layout:
        """The layout of every array of this shape, as executables receive and must produce it."""
        return ROW_MAJOR

    def allocate(self, executor: StreamExecutor, shape: Shape) -> ShapedBuffer:
        """An uninitialised buffer."""
        if shape.is_tuple:
            elements = tuple(self.allocate(executor, element) for element in shape.tuple_shapes)
            return ShapedBuffer(shape=shape, elements=elements)
        layout = self.choose_layout(shape)
        return ShapedBuffer(shape=shape, memory=executor.allocate(layout.byte_size(shape)), layout=layout)

    def transfer_to_device(self, stream: Stream, destination: ShapedBuffer, literal: Literal) -> None:
        """Enqueue a copy. The caller may change the literal as soon as this returns."""
        if literal.shape != destination.shape:
            raise ValueError(f"a value of shape {literal.shape} does not fit a buffer of {destination.shape}")
        if literal.shape.is_tuple:
            for buffer, element in zip(destination.elements, literal.elements, strict=True):
                self.transfer_to_device(stream, buffer, element)
        elif destination.memory.size:
            data = destination.layout.pack(literal.value)
            if isinstance(stream, InlineStream):
                stream.copy_to_device(destination.memory, data)
                return
            if np.may_share_memory(data, literal.value):
                data = data.copy()
            stream.copy_to_device(destination.memory, data)
            stream.enqueue(lambda: data)  # keeps the bytes alive until the copy has ended

    def transfer_from_device(self, stream: Stream, source: ShapedBuffer) -> Callable[[], Literal]:
        """Enqueue a copy. Call the result, which does not block, once a later event is ready."""
        shape = source.shape
        if shape.is_tuple:
            parts = [self.transfer_from_device(stream, element) for element in source.elements]
            return lambda: Literal(shape=shape, value=tuple(part().value for part in parts))
        data = np.empty(source.memory.size, np.uint8)
        if data.size:
            stream.copy_to_host(data, source.memory)
        return lambda: Literal(shape=shape, value=source.layout.unpack(data, shape))
