"""The CUDA driver, with every status checked."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from stream_executor.executor import StreamExecutor
from stream_executor.memory import DeviceMemory, MemoryStats

INSTALL_HINT = "install xla-backend[cuda]"
OLDEST_ARCHITECTURE = 80
ALIGNMENT = 256
"""The driver aligns its allocations to this many bytes, and so do we each array in a workspace."""

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise ImportError(f"the cuda platform needs cuda-bindings: {INSTALL_HINT} ({error})") from None

OLDEST_CUDA = 13000
"""The CUDA of NVIDIA's library wheels, as the driver numbers versions."""

if cu.CUDA_VERSION < OLDEST_CUDA:
    # PyTorch's wheels for CUDA 12 install such bindings, in which calls for graphs take other arguments.
    raise ImportError(
        f"cuda-bindings {cu.CUDA_VERSION // 1000} is installed, and 13 is needed: {INSTALL_HINT}"
    )

Status = cu.CUresult
THREAD_STREAM = cu.CUstream(cu.CU_STREAM_PER_THREAD)
"""Stands for a stream that belongs to the calling thread."""


class CudaError(RuntimeError):
    """The driver or one of NVIDIA's libraries is missing, or has refused a call."""


def driver_error(status: Any) -> Exception:
    meaning = (cu.cuGetErrorString(status)[1] or b"unknown").decode()
    kind = MemoryError if status == Status.CUDA_ERROR_OUT_OF_MEMORY else CudaError
    return kind(f"the CUDA driver reports {status.name}: {meaning}")


def check(answer: tuple[Any, ...]) -> Any:
    """Raise if a driver call failed, or else return the first value after its status, if any."""
    if answer[0]:
        raise driver_error(answer[0])
    return answer[1] if len(answer) > 1 else None


@functools.cache
def device_count() -> int:
    """Start the driver, and count its GPUs."""
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise CudaError(f"no NVIDIA driver was found: install version 580 or later ({error})") from None
    if status == Status.CUDA_ERROR_NO_DEVICE:
        raise CudaError("no NVIDIA GPU is visible: see what nvidia-smi lists, and CUDA_VISIBLE_DEVICES")
    if status:
        raise CudaError(
            f"the NVIDIA driver cannot start ({status.name}): see whether nvidia-smi works, "
            "and restart the machine if the driver was updated"
        )
    version = check(cu.cuDriverGetVersion())
    if version < OLDEST_CUDA:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise CudaError(f"the NVIDIA driver is for CUDA {found}, not 13: install version 580 or later")
    return check(cu.cuDeviceGetCount())


def ordinal_of(address: int) -> int:
    """The number of the GPU that has this address."""
    return check(
        cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    )


class Context:
    """A GPU's primary context, which PyTorch and XLA share. Driver calls go inside `with context`, which
    leaves the thread's current context as it was."""

    def __init__(self, ordinal: int) -> None:
        device_count()
        self._device = device = check(cu.cuDeviceGet(ordinal))
        self.name: str = check(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        """The number in a name such as sm_90."""
        self.is_integrated = bool(self.attribute("INTEGRATED"))
        """Whether its memory is the host's."""
        try:
            self.handle = check(cu.cuDevicePrimaryCtxRetain(device))
        except MemoryError:
            raise CudaError(
                f"{self.name} has no free memory: see which processes nvidia-smi lists, "
                "or hide it with CUDA_VISIBLE_DEVICES"
            ) from None

    @functools.cached_property
    def memory_bytes(self) -> int:
        return check(cu.cuDeviceTotalMem(self._device))

    def attribute(self, name: str) -> int:
        """The driver's `CU_DEVICE_ATTRIBUTE_NAME`."""
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(attribute, self._device))

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.handle))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def release_with(self, owner: object, destroy: Callable[[Any], object], handle: Any) -> None:
        """Destroy the handle when its owner goes. At exit, when the driver may have gone first, do not."""
        weakref.finalize(owner, self._destroy, destroy, handle).atexit = False

    def _destroy(self, destroy: Callable[[Any], object], handle: Any) -> None:
        # Nobody could catch an error here. One that has broken the context shows again at the next call.
        if not cu.cuCtxPushCurrent(self.handle)[0]:
            destroy(handle)
            cu.cuCtxPopCurrent()


class ContextExecutor(StreamExecutor):
    """The base of `CudaExecutor`: all that its streams and libraries need of it."""

    context: Context

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal)
        self.releasers: list[Callable[[], None]] = []
        """Each drops the memory that a stream still holds for work which has ended."""

    def allocate(self, size: int) -> DeviceMemory:
        for release in self.releasers:
            release()
        return self._pool.allocate(size)

    def memory_stats(self) -> MemoryStats:
        for release in self.releasers:
            release()
        return super().memory_stats()

    def synchronize(self) -> None:
        """Wait for the work on this thread's own stream."""
        with self.context:
            check(cu.cuStreamSynchronize(THREAD_STREAM))


def new_stream() -> Any:
    """A stream that does not wait for the default one, which other libraries use."""
    return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def new_event() -> Any:
    return check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
