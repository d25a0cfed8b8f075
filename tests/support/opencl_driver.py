"""Skips the tests that need an OpenCL driver where none works."""

import functools

import pytest

from tests.support.process import run_python

_PROBE = """
from stream_executor.opencl.executor import OpenClExecutor, cl

executor = OpenClExecutor(0)
program = cl.Program(executor.context, "__kernel void one(__global int *x) { *x = 1; }").build()
executor.launch(cl.Kernel(program, "one"), 1, 1, [executor.allocate(4)])
executor.synchronize()
"""


@functools.cache
def why_no_opencl():
    """It tries a kernel, as PoCL lists a device even without `ld` or on a processor that it does not know."""
    finished = run_python("-c", _PROBE, POCL_KERNEL_CACHE="0")
    if finished.returncode == 0:
        return None
    lines = finished.stderr.splitlines() or [f"status {finished.returncode}"]
    cause = next((line for line in lines if line.startswith("error:")), lines[-1])
    return f"no OpenCL driver runs kernels here; install your device's, or PoCL and ld ({cause})"


def require_opencl():
    """Opening a device in the tests' own process calls this. A test that does so in another has to."""
    if reason := why_no_opencl():
        pytest.skip(reason)
