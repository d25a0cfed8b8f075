import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from codegen.ir import I64, POINTER, Builder, KernelModule
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target
from stream_executor.host.thread_pool import shared_thread_pool


@pytest.fixture(scope="module")
def counter():
    builder = Builder(KernelModule(host_target()), "count", [POINTER, I64, I64], exported=True)
    counts, task, _ = builder.parameters
    builder.atomic_update("add", builder.offset(counts, task, I64), builder.constant(1, I64))
    return load_module(builder.module)


@pytest.mark.parametrize("callers", [1, 4])
def test_each_task_runs_once(counter, callers):
    pool = shared_thread_pool(3)
    parallel_for = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)(pool.parallel_for)

    def run_jobs(_):
        counts = np.zeros(300, np.int64)
        for size in range(300):
            parallel_for(pool.address, counter.address("count"), counts.ctypes.data, size)
        return counts

    with ThreadPoolExecutor(callers) as threads:
        for counts in threads.map(run_jobs, range(callers)):
            np.testing.assert_array_equal(counts, np.arange(300)[::-1])
