"""Run with the library of tests/support/idle_cuda.c. It prints the name of each check that passes."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

SIZE = 1 << 18


def _variable(name, type=ctypes.c_int):
    return type.in_dll(DRIVER, name)


def _bytes_in_use():
    return jax.devices()[0].memory_stats()["bytes_in_use"]


def ops_and_their_numbers_take_the_short_way(x):
    x * 2.0
    launches = _variable("launch_count", ctypes.c_int64)
    before = launches.value
    with mock.patch("xla_backend.runtime.device.Device._work", side_effect=AssertionError):
        (x * 2.0 * 3.0).block_until_ready()
    assert launches.value == before + 2


def small_arrays_arrive_whole_and_may_change_at_once(_):
    table = np.arange(24, dtype=np.int32).reshape(4, 6)
    for array in (
        table,
        table.T,
        table[::2],
        table[:0],
        table > 9,
        table.astype(jnp.int4),
        np.array(1.5, "f"),
    ):
        expected, sent = array.copy(), jax.device_put(array)
        array += array
        np.testing.assert_array_equal(sent, expected, strict=True)


def a_result_is_ready_only_once_its_launch_has_ended(x):
    earlier = (x * x).block_until_ready()
    before = _bytes_in_use()
    DRIVER.close_gate()
    later = x * x * x
    time.sleep(0.01)
    assert earlier.is_ready() and not later.is_ready()
    assert _bytes_in_use() == before + 2 * x.nbytes
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(np.asarray, later)
        time.sleep(0.01)
        assert not read.done()
        _variable("gate_is_closed").value = 0
        assert read.result().shape == x.shape
    later.block_until_ready()
    assert _bytes_in_use() == before + x.nbytes


def threads_that_run_ahead_are_held_back(x):
    def chain(y):
        for _ in range(400):
            y = y * y
        return y.block_until_ready()

    _variable("launch_nanoseconds", ctypes.c_int64).value = 100_000
    with ThreadPoolExecutor(3) as pool:
        assert all(y.is_ready() for y in pool.map(chain, [x] * 3))
    assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] < 50 * x.nbytes


def a_donation_is_taken_whole_or_not_at_all(_):
    step = jax.jit(lambda a, b: (a * a, b + 1), donate_argnums=(0, 1))
    values = np.arange(9, dtype=np.float32)
    step(*jax.device_put([values, values + 1]))
    a, b = jax.device_put([values, values + 1])
    with pytest.raises(Exception, match="is donated, so the same array"):
        step(a, a)
    addresses = [array.unsafe_buffer_pointer() for array in (a, b)]
    with mock.patch("xla_backend.runtime.device.Device._work", side_effect=AssertionError):
        results = step(a, b)
    assert a.is_deleted() and b.is_deleted()
    assert [array.unsafe_buffer_pointer() for array in results] == addresses
    spread = jax.jit(lambda a: (a + 1, jnp.broadcast_to(a, (SIZE, SIZE, 9))), donate_argnums=0)
    with pytest.raises(Exception, match="out of memory"):
        spread(results[0])
    np.testing.assert_array_equal(results[0], values)


def refusals_take_the_usual_way(x):
    y = x * x
    y.delete()
    with pytest.raises(Exception, match="deleted"):
        y * x
    failing = jax.jit(lambda x: jax.pure_callback(lambda x: 1 / 0, x, x))
    with pytest.raises(Exception, match="division by zero"):
        (failing(x) * x).block_until_ready()
    with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*out of memory"):
        jnp.broadcast_to(x, (SIZE, SIZE)).block_until_ready()


def an_exception_in_a_launch_reaches_the_caller(x):
    (x * x).block_until_ready()
    for error, raised in [(KeyboardInterrupt("late"), KeyboardInterrupt), (TimeoutError("late"), Exception)]:
        with mock.patch("xla_backend.backends.cuda.replay.Replay.launch", side_effect=[error, None]):
            with pytest.raises(raised, match="late"):
                x * x
                time.sleep(1)
        assert (x * x).block_until_ready().is_ready()


def a_fault_on_the_gpu_is_an_error_for_every_way_to_wait(x):
    DRIVER.close_gate()
    first, second = x * x, x * x
    _variable("has_fault").value, _variable("gate_is_closed").value = 1, 0
    for wait in (first.block_until_ready, lambda: np.asarray(second)):
        with pytest.raises(Exception, match="the launch failed"):
            wait()


CHECKS = [
    ops_and_their_numbers_take_the_short_way,
    small_arrays_arrive_whole_and_may_change_at_once,
    a_result_is_ready_only_once_its_launch_has_ended,
    threads_that_run_ahead_are_held_back,
    a_donation_is_taken_whole_or_not_at_all,
    refusals_take_the_usual_way,
    an_exception_in_a_launch_reaches_the_caller,
    a_fault_on_the_gpu_is_an_error_for_every_way_to_wait,
]

if __name__ == "__main__":
    DRIVER = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    operand = jax.device_put(np.ones(SIZE, np.float32))
    for check in CHECKS:
        check(operand)
        print(check.__name__, flush=True)
