"""Programs on our platforms, through JAX."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.donation import check_donation_without_room

VECTOR = np.arange(8, dtype=np.float32)
increment = jax.jit(lambda x: x + 1, donate_argnums=0)


def test_jit_and_eager_ops(device):
    result = jax.jit(lambda x, y: {"sum": x + y, "same": x, "none": x[:0]})(VECTOR, 2.0)
    assert result["sum"].devices() == {device}
    assert_array_equal(result["sum"], VECTOR + 2)
    assert_array_equal(result["same"], VECTOR)
    assert result["none"].shape == (0,)
    assert_array_equal(jnp.arange(8) * 2 - 1, np.arange(8) * 2 - 1)


def test_grad_and_vmap(device):
    gradient = jax.vmap(jax.grad(lambda x: jnp.sum(jnp.sin(x) * x)))(VECTOR.reshape(2, 4))
    assert_allclose(gradient.ravel(), np.sin(VECTOR) + VECTOR * np.cos(VECTOR), rtol=1e-5)


def test_many_arguments_and_results(device):
    results = jax.jit(lambda xs: [2 * x for x in xs])([VECTOR + n for n in range(100)])
    assert_array_equal(jax.device_get(results), 2 * (VECTOR + np.arange(100)[:, None]))


def test_donation_deletes_the_argument_and_reuses_its_memory(device):
    array = jax.device_put(VECTOR, device)
    increment(jax.device_put(VECTOR, device)).block_until_ready()
    allocations = device.memory_stats()["num_allocs"]
    address = array.unsafe_buffer_pointer() if device.platform == "xb_cpu" else None
    result = increment(array).block_until_ready()
    assert array.is_deleted()
    if address is None:
        assert device.memory_stats()["num_allocs"] == allocations
    else:
        assert result.unsafe_buffer_pointer() == address
    assert_array_equal(result, VECTOR + 1)


def test_donation_leaves_a_numpy_view_alone(device):
    array = jax.device_put(VECTOR, device)
    view = np.asarray(array)
    assert_array_equal(increment(increment(array)), VECTOR + 2)
    assert_array_equal(view, VECTOR)


def test_donation_leaves_a_pending_read_alone(device):
    for _ in range(20):
        array = jax.device_put(VECTOR, device) * 1
        array.copy_to_host_async()
        assert_array_equal(increment(array), VECTOR + 1)
        assert array.is_deleted() or np.array_equal(array, VECTOR)


def test_donated_arguments_may_swap(device):
    swap = jax.jit(lambda x, y: (y + 1, x + y), donate_argnums=(0, 1))
    first, second = swap(jnp.asarray(VECTOR), jnp.asarray(10 * VECTOR))
    assert_array_equal(first, 10 * VECTOR + 1)
    assert_array_equal(second, 11 * VECTOR)


def test_a_donated_array_cannot_be_passed_twice(device):
    array = jax.device_put(VECTOR, device)
    with pytest.raises((RuntimeError, ValueError), match="argument 0 is donated"):
        jax.jit(lambda x, y: x + y, donate_argnums=0)(array, array)
    assert_array_equal(array, VECTOR)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([VECTOR[:7]], r"argument 0 of .* must be f32\[8\], not f32\[7\]"),
        ([VECTOR.astype(np.int32)], r"must be f32\[8\], not s32\[8\]"),
        ([VECTOR, VECTOR], "takes 1 arguments, not 2"),
    ],
)
def test_the_runtime_checks_arguments_itself(device, arguments, message):
    executable = jax.jit(lambda x: -x).lower(VECTOR).compile().runtime_executable()
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        executable.execute([jax.device_put(argument, device) for argument in arguments])
    assert_array_equal(executable.execute([jax.device_put(VECTOR, device)])[0], -VECTOR)


def test_an_array_of_another_platform_is_refused(device):
    executable = jax.jit(lambda x: -x).lower(VECTOR).compile().runtime_executable()
    other = jax.devices("xb_interpreter" if device.platform == "xb_cpu" else "xb_cpu")[0]
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"argument 0 of .* is on another device"):
        executable.execute([jax.device_put(VECTOR, other)])


def test_an_unknown_custom_call_is_an_error_that_names_it(device):
    call = jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct((8,), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"UNIMPLEMENTED.*no_such_target.*test_execution.py"):
        call(VECTOR)
    assert_array_equal(jnp.negative(VECTOR), -VECTOR)


def test_running_out_of_memory_is_an_error(device):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*out of memory"):
        jax.jit(lambda x: jnp.broadcast_to(x, (1 << 25, 1 << 25, 8)))(VECTOR).block_until_ready()
    assert_array_equal(jnp.negative(VECTOR), -VECTOR)


@pytest.mark.parametrize("lack", ["result", "workspace"])
def test_a_cpu_call_that_finds_no_room_takes_no_donation(lack):
    def step(x):
        huge = jax.lax.optimization_barrier(jnp.broadcast_to(x, (1 << 25, 1 << 20, 8)))
        return x + 1, huge if lack == "result" else huge[5, 7]

    device = jax.devices("xb_cpu")[0]
    array = jax.device_put(VECTOR, device)
    address = array.unsafe_buffer_pointer()
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of memory"):
        jax.jit(step, donate_argnums=0)(array)
    others = [jax.device_put(-VECTOR, device) for _ in range(4)]
    result = increment(array)
    assert result.unsafe_buffer_pointer() == address
    assert_array_equal(result - others[0], 2 * VECTOR + 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="deleted or donated"):
        array.unsafe_buffer_pointer()


@pytest.mark.parametrize("lack", ["result", "workspace"])
def test_the_interpreter_takes_no_donation_without_room(lack):
    check_donation_without_room(jax.devices("xb_interpreter")[0], lack)


def test_a_failure_reaches_the_caller_through_later_calls(device):
    def fail(x):
        raise KeyError("the cause")

    with pytest.raises(jax.errors.JaxRuntimeError, match="the cause"):
        failed = jax.jit(lambda x: jax.pure_callback(fail, x, x))(VECTOR)
        np.asarray(failed * 2 + 1)
    assert_array_equal(jnp.negative(VECTOR), -VECTOR)


def test_tokens_order_effects(device):
    seen = []
    record = jax.jit(lambda x: io_callback(lambda value: seen.append(int(value)), None, x, ordered=True))
    for number in range(50):
        record(number)
    jax.effects_barrier()
    assert seen == list(range(50))


def test_a_callback_may_use_its_own_device(device):
    weights = jax.device_put(VECTOR, device)

    def callback(x):
        return np.asarray(weights * 2) + np.asarray(weights) + np.asarray(x)

    weights.block_until_ready()
    assert_array_equal(jax.jit(lambda x: jax.pure_callback(callback, x, x))(VECTOR), 4 * VECTOR)


def test_the_interpreter_is_asynchronous_and_keeps_what_pending_work_uses():
    device = jax.devices("xb_interpreter")[0]
    gate = threading.Event()

    def wait(x):
        assert gate.wait(60)
        return x

    try:
        held = jax.jit(lambda x: jax.pure_callback(wait, x, x))(jax.device_put(VECTOR, device))
        addend = jax.device_put(VECTOR, device)
        total = held + addend
        addend.delete()
        others = [jax.device_put(-VECTOR, device) for _ in range(4)]
        total.copy_to_host_async()
        assert not held.is_ready() and not total.is_ready()
    finally:
        gate.set()
    assert_array_equal(total, 2 * VECTOR)
    assert total.is_ready()
    assert_array_equal(others[0], -VECTOR)


def test_threads_share_executables_and_arrays(device):
    shared = jax.device_put(VECTOR, device)
    step = jax.jit(lambda state, x: state + x, donate_argnums=0)

    def work(number):
        state = jax.device_put(np.full(8, number, np.float32), device)
        for _ in range(200):
            state = step(state, shared)
        return np.asarray(state)

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(work, range(4))), 200 * VECTOR + np.arange(4)[:, None])


def test_what_a_compiled_function_says_about_itself(device):
    left, right = np.ones((4, 8), np.float32), np.ones((8, 8), np.float32)
    compiled = jax.jit(lambda x, y: jnp.tanh(x @ y), donate_argnums=0).lower(left, right).compile()
    assert "tanh" in compiled.as_text()
    assert ("fusion" in compiled.as_text()) == (device.platform == "xb_cpu")
    cost, memory = compiled.cost_analysis(), compiled.memory_analysis()
    assert (cost["flops"], cost["transcendentals"]) == (2 * 4 * 8 * 8, 4 * 8)
    assert cost["bytes accessed"] >= 2 * left.nbytes + right.nbytes
    assert memory.argument_size_in_bytes == left.nbytes + right.nbytes
    assert memory.output_size_in_bytes == memory.alias_size_in_bytes == left.nbytes
