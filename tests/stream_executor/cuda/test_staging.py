"""Uploads through a driver that reads their bytes as late as it may. The GPU's memory is the host's."""

import collections
import ctypes
import gc
import inspect

import numpy as np
import pytest

from stream_executor import DeviceMemory

cu = pytest.importorskip("cuda.bindings.driver")
OK = cu.CUresult.CUDA_SUCCESS


@pytest.fixture
def executor(answer, monkeypatch):
    from stream_executor.cuda import CudaExecutor, watcher

    pending, litter = [], []

    def copy_later(destination, source, size, _):
        pending.append((destination, source, size))
        return (OK,)

    def finish(_):
        for destination, source, size in pending:
            gc.collect(0)
            litter.extend(np.zeros(size, np.uint8) + 255 for _ in range(16))  # They take any freed memory.
            ctypes.memmove(destination, source, size)
        pending.clear()
        return (OK,)

    # Native code calls these.
    as_native = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    natives = collections.defaultdict(lambda: as_native(lambda _: 0))
    natives[b"cuEventSynchronize"] = as_native(lambda event: int(*finish(event)))
    monkeypatch.setattr(
        cu, "cuGetProcAddress", lambda x, *_: (OK, ctypes.cast(natives[x], ctypes.c_void_p).value)
    )
    monkeypatch.setattr(watcher, "_code", inspect.unwrap(watcher._code))
    answer("cuStreamCreate", OK, 1)
    answer("cuStreamQuery", cu.CUresult.CUDA_ERROR_NOT_READY)
    monkeypatch.setattr(cu, "cuMemcpyHtoDAsync", copy_later)
    monkeypatch.setattr(cu, "cuStreamSynchronize", finish)
    monkeypatch.setattr("atexit.register", lambda _: None)  # A stream would then wait on the real driver.
    return CudaExecutor(0)


@pytest.mark.parametrize("size", [64, 4096])
@pytest.mark.parametrize("is_blocking", [False, True])
def test_the_bytes_of_a_small_upload_last_until_it_has_ended(executor, size, is_blocking):
    source, on_device = np.ones(size, np.uint8), np.zeros(size, np.uint8)
    destination = DeviceMemory(handle=on_device.ctypes.data, size=size)
    if is_blocking:
        executor.copy_to_device(destination, source)
    else:
        stream = executor.stream_class(executor)
        stream.copy_to_device(destination, source)
        source[:] = 2
        stream.record_event().wait()
    assert (on_device == 1).all()
