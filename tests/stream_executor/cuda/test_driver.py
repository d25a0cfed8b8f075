"""The errors of a driver that is missing, old or out of memory. Functions stand in for its calls."""

import contextlib

import pytest

import xla_backend as xb
from tests.support.process import run_python
from xla_backend.runtime import registry

cu = pytest.importorskip("cuda.bindings.driver")
Status = cu.CUresult
OK = Status.CUDA_SUCCESS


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


@pytest.mark.parametrize("is_integrated", [False, True])
def test_only_an_integrated_gpu_is_asked_for_more_than_it_reports_as_free(answer, monkeypatch, is_integrated):
    from stream_executor.cuda import CudaExecutor

    integrated = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED
    monkeypatch.setattr(
        cu, "cuDeviceGetAttribute", lambda x, _: (OK, is_integrated if x == integrated else 8)
    )
    answer("cuMemAlloc", OK, 512)
    answer("cuMemGetInfo", OK, 1 << 28, 1 << 36)
    with contextlib.nullcontext() if is_integrated else pytest.raises(MemoryError):
        assert CudaExecutor(0).allocate(1 << 32).handle == 512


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
