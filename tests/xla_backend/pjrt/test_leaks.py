"""Calls and compiles, failing ones included, leave nothing behind."""

import contextlib
import ctypes
import gc
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xla_backend as xb
from codegen.llvm.jit import LoadedCode
from xla_backend.runtime.executable import Executable

VECTOR = np.arange(8, dtype=np.float32)
REPEATS = 100
BLOCK_BYTES = 32
"""The least that malloc takes, and the size of our arrays."""


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def usage(device):
    """What malloc, Python and the device have handed out, each in about the count of its smallest blocks."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc's mallinfo2")
    mallinfo.restype = MallocInfo
    jnp.zeros(()).block_until_ready()  # lets the stream finish with what came before
    gc.collect()
    device_bytes = device.memory_stats()["bytes_in_use"]
    return np.array([mallinfo().in_use / BLOCK_BYTES, sys.getallocatedblocks(), device_bytes / BLOCK_BYTES])


def test_calls_leave_nothing_behind(device):
    pair, update = jax.jit(lambda x: (x + 1, x.sum())), jax.jit(lambda x: x + 1, donate_argnums=0)
    huge = jax.jit(lambda x: (x + 1, jnp.broadcast_to(x, (1 << 25, 1 << 25, 8))), donate_argnums=0)
    executable = pair.lower(VECTOR).compile().runtime_executable()

    def use():
        array = update(pair(VECTOR[::-1])[0])
        view = np.asarray(array)
        jax.device_put(update(array), jax.devices("cpu")[0]).block_until_ready()
        for fail in (lambda: huge(jnp.asarray(view)), lambda: executable.execute([pair(VECTOR)[1]])):
            with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
                jax.block_until_ready(fail())
                raise AssertionError("it did not fail")

    def growth():
        before = usage(device)
        for _ in range(REPEATS):
            use()
        return (usage(device) - before).max()

    # Caches fill and come to rest, whereas a leak takes at least a block for each use in every round.
    assert any(growth() < REPEATS / 2 for _ in range(50))


def test_dropped_programs_take_their_code_with_them(device, platform):
    def programs_after(numbers):
        for number in numbers:
            assert jax.jit(lambda x, n=number: x * n)(VECTOR)[1] == number
            assert xb.compile(lambda x, n=number: x + n, VECTOR, platform=platform)(VECTOR)[0] == number
        usage(device)  # which also releases what jaxlib has destroyed
        gc.collect()
        return sum(issubclass(type(x), Executable | LoadedCode) for x in gc.get_objects())

    before = programs_after(range(2, 5))
    assert programs_after(range(5, 15)) <= before
