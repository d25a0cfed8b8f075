"""An OpenCL device: its buffers, and its queues for copies and for kernels."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stream_executor import DeviceMemory, StreamExecutor

try:
    import pyopencl as cl
except ImportError as error:
    raise ImportError(f"the opencl platform needs pyopencl: install xla-backend[opencl] ({error})") from None

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


@functools.cache
def _devices() -> list[cl.Device]:
    """The GPUs and accelerators of all drivers, or where there is none, the other devices."""
    # PoCL 7 would otherwise repeat a load after a barrier, when another item has changed the memory.
    os.environ.setdefault("POCL_PREGION_VALUE_REMAT", "0")
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise RuntimeError(f"no OpenCL driver answers: install your device's, or PoCL ({error})") from None
    devices = [x for x in devices if x.available and x.compiler_available and x.endian_little]
    return [device for device in devices if not device.type & cl.device_type.CPU] or devices


class OpenClExecutor(StreamExecutor):
    """An OpenCL device, whose handles are buffers. Copies have their own queue, and await no kernel."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.device = _devices()[ordinal]
        self.context = cl.Context([self.device])
        self._copies = cl.CommandQueue(self.context)
        self._kernels = cl.CommandQueue(self.context)
        self._launched: list[cl.Event] = []
        self._lock = threading.Lock()

    @classmethod
    def device_count(cls) -> int:
        return len(_devices())

    @property
    def device_kind(self) -> str:
        return self.device.name.strip()

    @contextmanager
    def _reporting_exhaustion(self) -> Iterator[None]:
        """Turn a lack of room into MemoryError, which can happen wherever a buffer is first used."""
        try:
            yield
        except cl.Error as error:
            if error.code in _OUT_OF_MEMORY:
                raise MemoryError(f"out of memory on {self.device_kind}: {error}") from None
            raise

    def allocate_raw(self, size: int) -> cl.Buffer:
        largest = self.device.max_mem_alloc_size
        if size > largest:
            raise MemoryError(
                f"out of memory: {self.device_kind} allocates at most {largest} bytes, not {size}"
            )
        with self._reporting_exhaustion():
            buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
        # A lack of room has to show now, and not in the middle of a call that was given donated arrays.
        self._copy(buffer, np.zeros(1, np.uint8))
        return buffer

    def free_raw(self, handle: cl.Buffer) -> None:
        handle.release()

    def _copy(self, destination: Any, source: Any, **options: Any) -> None:
        with self._reporting_exhaustion():
            cl.enqueue_copy(self._copies, destination, source, **options).wait()

    def copy_to_device(self, destination: DeviceMemory, source: np.ndarray) -> None:
        self._copy(destination.handle, source)

    def copy_to_host(self, destination: np.ndarray, source: DeviceMemory) -> None:
        self._copy(destination, source.handle)

    def copy_on_device(self, destination: DeviceMemory, source: DeviceMemory) -> None:
        self._copy(destination.handle, source.handle, byte_count=source.size)

    def launch(
        self, kernel: cl.Kernel, items: int, group_size: int, arguments: Sequence[DeviceMemory]
    ) -> None:
        """Queue a kernel. Its arguments are part of it until then, hence the lock."""
        with self._lock:
            for number, memory in enumerate(arguments):
                kernel.set_arg(number, memory.handle)
            with self._reporting_exhaustion():
                self._launched.append(
                    cl.enqueue_nd_range_kernel(self._kernels, kernel, (items,), (group_size,))
                )

    def synchronize(self) -> None:
        """Wait for the queued kernels. A failed one shows in its event."""
        with self._lock, self._reporting_exhaustion():
            events, self._launched = self._launched, []
            if events:
                self._kernels.finish()
                cl.wait_for_events(events)
