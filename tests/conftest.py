"""Starts both of our platforms beside JAX's own `cpu`, which stays the default and serves as a reference."""

import importlib.util
import os
import signal

os.environ["XLA_BACKEND_VERIFY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu,xb_cpu,xb_interpreter"

import jax
import pytest

from tests.support.opencl_driver import require_opencl

jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])

# A shell starts a background job with Ctrl-C ignored, which the processes that test it would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["cpu", "interpreter"])
def platform(request):
    """The name of each of our platforms in turn."""
    return request.param


@pytest.fixture
def device(platform):
    """The platform's first device, which is JAX's default during the test."""
    device = jax.devices(f"xb_{platform}")[0]
    with jax.default_device(device):
        yield device


@pytest.fixture(autouse=True, scope="session")
def _skip_without_opencl():
    """Any test that opens an OpenCL device in this process skips if no driver works."""
    if importlib.util.find_spec("pyopencl"):
        from stream_executor.opencl import executor

        devices = executor._devices
        executor._devices = lambda: require_opencl() or devices()
