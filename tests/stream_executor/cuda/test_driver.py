"""The errors of a driver that is missing, old or out of memory. Functions stand in for its calls."""

import pytest

import xla_backend as xb
from tests.support.process import run_python
from xla_backend import registry

cu = pytest.importorskip("cuda.bindings.driver")
Status = cu.CUresult
OK = Status.CUDA_SUCCESS


@pytest.fixture
def answer(monkeypatch):
    """Sets what a call returns. To begin with there is one GPU of sm_90."""
    from stream_executor.cuda.driver import device_count

    def answer(name, *values):
        monkeypatch.setattr(cu, name, lambda *_: values)

    for name in ("cuInit", "cuCtxPushCurrent", "cuCtxPopCurrent"):
        answer(name, OK)
    for name in ("cuDeviceGet", "cuDeviceGetCount", "cuDevicePrimaryCtxRetain"):
        answer(name, OK, 1)
    answer("cuDriverGetVersion", OK, 13000)
    answer("cuDeviceGetName", OK, b"Card\0  ")
    answer("cuDeviceGetAttribute", OK, 9)
    answer("cuGetErrorString", OK, b"meaning")
    monkeypatch.setattr(registry, "_devices", {})
    device_count.cache_clear()
    yield answer
    device_count.cache_clear()


@pytest.mark.parametrize(
    ("call", "values", "message"),
    [
        ("cuInit", [Status.CUDA_ERROR_NO_DEVICE], "no NVIDIA GPU is visible.*CUDA_VISIBLE_DEVICES"),
        ("cuInit", [Status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH], "DRIVER_MISMATCH.*restart the machine"),
        ("cuDriverGetVersion", [OK, 12080], r"for CUDA 12\.8, not 13: install version 580 or later"),
        ("cuDeviceGetAttribute", [OK, 7], "Card is sm_77, and sm_80 or later is needed: hide it"),
        ("cuDevicePrimaryCtxRetain", [Status.CUDA_ERROR_DEVICE_UNAVAILABLE], "DEVICE_UNAVAILABLE: meaning"),
        (
            "cuDevicePrimaryCtxRetain",
            [Status.CUDA_ERROR_OUT_OF_MEMORY],
            "Card has no free memory.*nvidia-smi",
        ),
    ],
)
def test_a_platform_that_cannot_start_says_why(answer, call, values, message):
    answer(call, *values)
    with pytest.raises(xb.UnsupportedError, match=message):
        registry.get_devices("cuda")


def test_an_allocation_works_after_one_that_did_not(answer):
    from stream_executor.cuda import CudaExecutor

    executor = CudaExecutor(0)
    answer("cuMemAlloc", Status.CUDA_ERROR_OUT_OF_MEMORY, 0)
    answer("cuMemGetInfo", OK, 4096, 1 << 36)
    with pytest.raises(MemoryError, match=r"out of memory on Card.*smaller batches"):
        executor.allocate(1 << 40)
    answer("cuMemAlloc", OK, 512)
    answer("cuMemGetInfo", OK, 1 << 35, 1 << 36)
    memory = executor.allocate(256)
    assert (memory.handle, executor.memory_stats().bytes_in_use) == (512, 256)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("import sys; sys.modules['cuda'] = None", "needs cuda-bindings"),
        (
            "from cuda.bindings import driver; driver.CUDA_VERSION = 12090",
            "12 is installed, and 13 is needed",
        ),
    ],
)
def test_bindings_that_are_missing_or_old(fault, message):
    finished = run_python("-c", f"{fault}; import stream_executor.cuda")
    assert f"{message}: install xla-backend[cuda]" in finished.stderr
