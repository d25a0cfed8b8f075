"""A call has its temporaries before it takes any donation, and calls that wait share them."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.opencl_devices import device_with, execute
from tests.support.programs import module_of
from transfer import Literal

X = np.arange(6000, dtype=np.float32)


def donating(function):
    return dataclasses.replace(module_of(function, X), aliases={0: 0})


def test_a_lack_of_room_shows_before_the_call_starts():
    def step(x):
        return x + lax.optimization_barrier(jnp.broadcast_to(x, (1 << 14, 1 << 14, x.size)) + 1)[5, 7]

    device = device_with()
    executable = device.compile(donating(step), xb.Options())
    with pytest.raises(MemoryError, match="out of memory"):
        device.prepare(executable, [device.put(Literal.of(X))], donated=[0])


def test_calls_that_wait_share_their_temporaries():
    device, gate = device_with(), threading.Event()
    module = donating(lambda x: x + lax.optimization_barrier(x + 1)[::-1])
    executable, x = device.compile(module, xb.Options()), device.put(Literal.of(X))
    device.stream.enqueue(gate.wait)
    try:
        (x,), _ = device.run(executable, [x], donated=[0])
        allocations = device.executor.memory_stats().allocation_count
        for _ in range(3):
            (x,), _ = device.run(executable, [x], donated=[0])
    finally:
        gate.set()
    np.testing.assert_array_equal(device.read(x).value, 8 * X.size + 7)
    assert executable.workspace_bytes and device.executor.memory_stats().allocation_count == allocations


def test_a_callback_that_calls_its_own_program_gets_other_temporaries():
    def recurse(first):
        first = np.asarray(first)
        return execute(device, executable, [X + first - 1])[0][0] if first else first

    def function(x):
        kept = lax.optimization_barrier(2 * x)
        return kept + jax.pure_callback(recurse, jax.ShapeDtypeStruct((), x.dtype), kept[0] / 2)

    compiled = xb.compile(function, X, platform="opencl")
    device, executable = compiled._device, compiled._executable
    np.testing.assert_array_equal(compiled(X + 3), 2 * (X + 3) + 4 + 2)
