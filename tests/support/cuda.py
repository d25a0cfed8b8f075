"""Programs on an NVIDIA GPU, and programs compiled for one that is absent."""

import functools

import jax
import pytest

import xla_backend as xb
from tests.support.programs import module_of
from xla_backend.runtime.registry import absent_device, get_devices


@functools.cache
def _why_no_gpu():
    try:
        get_devices("cuda")
    except xb.UnsupportedError as error:
        return str(error)
    return None


def gpu():
    """The first GPU's `Device`. Without one, the test is skipped."""
    if reason := _why_no_gpu():
        pytest.skip(reason)
    return get_devices("cuda")[0]


@functools.cache
def absent_gpu(architecture="sm_90"):
    pytest.importorskip("cuda.bindings")
    return absent_device("cuda", architecture)


def library_calls(module):
    return [
        x.attributes.native_op.attributes["library_call"]
        for x in module.entry.walk()
        if x.opcode == "native_call"
    ]


def optimized(function, *arguments, lower=module_of):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    device = absent_gpu()
    return device.compiler.run_hlo_passes(lower(function, *shapes), device.executor, xb.Options(verify=True))
