"""Loops, branches and calls, both inside one kernel and driven by the host."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.opencl_devices import check, device_with, execute, kernel_kinds
from tests.support.opencl_devices import whole_numbers as numbers
from tests.support.programs import module_of, run
from transfer import Literal
from xla_backend.backends.grid.program import Loop
from xla_backend.backends.opencl import OpenClCompiler, OpenClExecutable


def _nested(x, trips):
    def body(step, x):
        x = lax.fori_loop(0, 3, lambda _, y: jnp.roll(y, 1) - step, x)
        branches = [lambda y: y[::-1] + 1, lambda y: y - y.max(), lambda y: y]
        return lax.switch(step - 1, branches, x)

    return lax.fori_loop(0, trips, body, x)


@pytest.mark.parametrize(
    ("length", "has_cheap_barriers", "is_one_kernel"),
    [(3, True, True), (700, False, True), (700, True, True), (20000, True, False)],
)
def test_nested_control_flow_with_swapped_carries(length, has_cheap_barriers, is_one_kernel):
    device, x = device_with(has_cheap_barriers=has_cheap_barriers), numbers(length, dtype=np.int32)
    executable = check(device, _nested, x, np.int32(5))
    assert (kernel_kinds(executable) == ["steps"]) == is_one_kernel
    module = module_of(_nested, x, np.int32(5))
    for trips in map(np.int32, (0, 2)):
        np.testing.assert_array_equal(execute(device, executable, [x, trips])[0], run(module, x, trips)[0])


@pytest.mark.parametrize(
    ("start", "stop", "step", "trips"), [(0, 5, 2, 3), (-3, 3, 3, 2), (7, 2, 1, 0), (100, 127, 100, None)]
)
def test_the_host_counts_trips_unless_the_counter_may_wrap(start, stop, step, trips):
    def program(x):
        def body(state):
            return state[0] + np.int8(step), state[1][::-1] + 1

        return lax.while_loop(lambda state: state[0] < np.int8(stop), body, (np.int8(start), x))[1]

    x = numbers(40000)
    if trips is None:
        executable = device_with().compile(module_of(program, x), xb.Options())
    else:
        executable = check(device_with(), program, x)
    assert [x.trip_count for x in executable.program.steps if isinstance(x, Loop)] == [trips]


def test_more_operands_than_a_kernel_has_arguments():
    pieces = [numbers(300 + number, dtype=np.int8) for number in range(16)]
    executable = check(device_with(max_kernel_arguments=16), lambda x: lax.concatenate(x, 0), pieces)
    assert "pack" in kernel_kinds(executable)
    assert max(kernel.argument_count for kernel in executable.program.kernels) <= 16


def test_temporaries_share_allocations():
    def program(x):
        for _ in range(8):
            x = lax.cummax(x, 0)[::-1] - 1
        return x

    x = numbers(50, 100)
    assert check(device_with(), program, x).workspace_bytes < 3 * x.nbytes


def test_custom_calls_go_by_way_of_the_host_and_fail_their_waiter():
    def halve(x):
        if x[0] < 2:
            raise ValueError("too small to halve")
        return x / 2

    def program(x, trips):
        call = jax.ffi.ffi_call("halve", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return lax.fori_loop(0, trips, lambda _, y: call(y) - 1, x)

    xb.register_custom_call("halve", halve, platform="opencl")
    x = np.float32([22, 6])
    executable = xb.compile(program, x, 1, platform="opencl")
    with pytest.raises(xb.ExecutionError, match="too small to halve"):
        executable(x, 4)
    assert executable(x, 2).tolist() == [4, 0]


class _LibraryExecutable(OpenClExecutable):
    def run_native(self, instruction, operands, results):
        self.synchronize()
        x, y = (np.empty(buffer.shape.dimensions, np.float32) for buffer in operands)
        for array, buffer in zip((x, y), operands, strict=True):
            self.executor.copy_to_host(array.reshape(-1).view(np.uint8), buffer.memory)
        axes = [instruction.attributes[f"{side}_contracting_dimensions"] for side in ("lhs", "rhs")]
        self.executor.copy_to_device(results[0].memory, np.tensordot(x, y, axes).reshape(-1).view(np.uint8))


class _LibraryCompiler(OpenClCompiler):
    def build(self, program, executor):
        executable = super().build(program, executor)
        executable.__class__ = _LibraryExecutable
        return executable


def test_native_ops_reach_the_executable_unfused():
    def program(x):
        return [lax.dot_general(x + 1, x, (([axis], [0]), ([], []))) * 2 for axis in (0, 1)]

    native_ops, x = frozenset({"dot_general"}), numbers(80, 80)
    assert set(kernel_kinds(check(device_with(_LibraryCompiler, native_ops=native_ops), program, x))) == {
        "map"
    }
    with pytest.raises(xb.UnsupportedError, match=r"lacks run_native.*dot_general"):
        check(device_with(native_ops=native_ops), program, x)


def test_a_call_returns_at_once_and_keeps_its_memory_until_it_ends():
    device, gate, x = device_with(), threading.Event(), numbers(5000)
    executable = device.compile(module_of(lambda x: x + 1, x), xb.Options())
    argument = device.put(Literal.of(x))
    argument.ready.wait()
    device.stream.enqueue(gate.wait)
    (result,), done = device.run(executable, [argument])
    in_use = device.executor.memory_stats().bytes_in_use
    del argument, executable
    try:
        assert not done.is_ready
        assert device.executor.memory_stats().bytes_in_use > in_use - x.nbytes
    finally:
        gate.set()
    np.testing.assert_array_equal(device.read(result).value, x + 1)


def test_a_failure_of_the_device_reaches_the_waiter_and_the_next_call_works(monkeypatch):
    def fail():
        raise RuntimeError("the device fell over")

    x = numbers(5000)
    executable = xb.compile(lambda x: x + 1, x, platform="opencl")
    with monkeypatch.context() as patch:
        patch.setattr(OpenClExecutable, "launch", lambda *_: fail())
        with pytest.raises(xb.ExecutionError, match="the device fell over"):
            executable(x)
    np.testing.assert_array_equal(executable(x), x + 1)
