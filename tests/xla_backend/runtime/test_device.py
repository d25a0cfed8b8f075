"""A caller that runs ahead of its device must not fill the device's memory."""

import time

import numpy as np
import pytest

import xla_backend as xb
from tests.support.programs import module_of
from transfer import Literal, TransferManager
from xla_backend.backends.interpreter import InterpreterCompiler, InterpreterExecutor
from xla_backend.runtime.device import Device

X = np.zeros(256, np.float32)


class Small(InterpreterExecutor):
    def __init__(self, arrays):
        super().__init__(0)
        self.room = arrays

    def allocate_raw(self, size):
        if not self.room:
            raise MemoryError("no room")
        self.room -= 1
        return super().allocate_raw(size)

    def free_raw(self, handle):
        self.room += 1


def count_to(trips, executor, keep=None):
    device = Device("small", executor, InterpreterCompiler(), TransferManager())
    executable = device.compile(module_of(lambda x: x + 1, X), xb.Options())
    x = device.put(Literal.of(X))
    for _ in range(trips):
        device.stream.enqueue(lambda: time.sleep(0.002))
        device.throttle()
        (x,), _ = device.run(executable, [x])
        if keep is not None:
            keep.append(x)
    return device.read(x).value


def test_a_full_memory_waits_for_pending_calls():
    assert (count_to(20, Small(arrays=2)) == 20).all()


def test_arrays_that_are_kept_still_exhaust_it():
    with pytest.raises(MemoryError, match="no room"):
        count_to(20, Small(arrays=5), keep=[])


@pytest.mark.parametrize(("arrays_in_flight", "most_arrays"), [(0, 3), (5, 7), (1000, 33)])
def test_pending_results_are_bounded(arrays_in_flight, most_arrays, monkeypatch):
    monkeypatch.setattr("xla_backend.runtime.device._MOST_BYTES_IN_FLIGHT", arrays_in_flight * X.nbytes)
    executor = InterpreterExecutor(0)
    assert (count_to(60, executor) == 60).all()
    assert executor.memory_stats().peak_bytes_in_use <= most_arrays * X.nbytes
