"""What may happen to a whole process while calls on the CPU are pending.

test_long_calls.py runs this module, which prints the name of each situation that it survives.
"""

import atexit
import faulthandler
import os
import signal
import threading
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.gate import Gate
from tests.xla_backend.pjrt.interruptions import interrupted
from xla_backend.pjrt.long_calls import drain_queue
from xla_backend.pjrt.native.background import STATE

VECTOR = np.arange(8, dtype=np.float32)
double = jax.jit(lambda x: 2 * x)
increment = jax.jit(lambda x: x + 1, donate_argnums=0)
_read_at_exit = []


def ctrl_c_during(function):
    interrupted(lambda: (threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start(), function()))


def check_was_ended(array):
    with pytest.raises(jax.errors.JaxRuntimeError, match="interrupted"):
        array.block_until_ready()


def only_long_calls_build_the_queue():
    assert_array_equal(increment(double(VECTOR)), 2 * VECTOR + 1)
    assert not STATE.route
    count = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda _, x: jax.numpy.sin(x), 1.0))
    for _ in range(2):  # A program's first run counts only if it is very long.
        count(10_000_000)
    assert STATE.route


def a_second_ctrl_c_ends_an_endless_loop_that_numpy_awaits():
    endless = Gate(VECTOR)(VECTOR)
    later = double(endless)
    threading.Timer(1.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    ctrl_c_during(lambda: np.asarray(later))
    check_was_ended(later)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="interrupted"):
        double(endless)


def ctrl_c_ends_an_endless_loop_whose_result_is_dropped():
    echo = jax.jit(lambda x: jax.pure_callback(np.asarray, x, x))
    echo(jax.device_put(VECTOR))
    gate = Gate(VECTOR)
    ctrl_c_during(lambda: echo(gate(VECTOR)))
    drain_queue()


def ctrl_c_spares_calls_that_end():
    gate, weights, steps = Gate(VECTOR), [jax.device_put(VECTOR)], [0]

    def train():
        while True:
            weights[0], steps[0] = gate.pass_through(weights[0]), steps[0] + 1

    ctrl_c_during(train)
    assert_array_equal(weights[0], VECTOR + steps[0])


def one_ctrl_c_loses_no_result_and_blocks_no_other_call():
    gate, other = Gate(VECTOR), Gate(VECTOR)
    weights = gate(VECTOR)
    ctrl_c_during(weights.block_until_ready)
    assert_array_equal(other.pass_through(VECTOR), VECTOR + 1)
    threading.Event().wait(1.1)
    gate.open_soon()
    assert_array_equal(weights, VECTOR + 1)


def several_devices_wait_for_their_arguments():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
    double(jax.device_put(np.tile(VECTOR, 2), sharding))
    gate = Gate(VECTOR)
    shards = [gate(7 * VECTOR), jax.device_put(VECTOR, jax.devices()[1])]
    whole = jax.make_array_from_single_device_arrays((16,), sharding, shards)
    gate.open_soon()
    assert_array_equal(double(whole), 2 * np.concatenate([7 * VECTOR + 1, VECTOR]))


def a_forked_child_has_the_results_and_a_queue():
    gate = Gate(VECTOR)
    pending = gate(VECTOR)
    gate.open_soon()
    with warnings.catch_warnings(action="ignore"):  # JAX warns of its own threads.
        child = os.fork()
    if not child:
        signal.alarm(30)
        os._exit(int(not np.array_equal(gate.pass_through(pending), VECTOR + 2)))
    assert os.waitpid(child, 0)[1] == 0


def exit_with_calls_pending():
    last, endless = Gate(VECTOR), Gate(VECTOR)
    _read_at_exit.extend([last, last(VECTOR)])
    double(endless(VECTOR))


def read_at_exit():
    gate, array = _read_at_exit
    gate.open()
    assert_array_equal(array, VECTOR + 1)
    print(read_at_exit.__name__, flush=True)


SITUATIONS = [
    only_long_calls_build_the_queue,
    a_second_ctrl_c_ends_an_endless_loop_that_numpy_awaits,
    ctrl_c_ends_an_endless_loop_whose_result_is_dropped,
    ctrl_c_spares_calls_that_end,
    one_ctrl_c_loses_no_result_and_blocks_no_other_call,
    several_devices_wait_for_their_arguments,
    a_forked_child_has_the_results_and_a_queue,
    exit_with_calls_pending,
]

if __name__ == "__main__":
    faulthandler.dump_traceback_later(60, exit=True)
    atexit.register(read_at_exit)
    for situation in SITUATIONS:
        situation()
        print(situation.__name__, flush=True)
