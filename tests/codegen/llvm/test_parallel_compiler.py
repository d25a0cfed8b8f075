"""Cold functions compile for every host, whichever runs the test. A failure ends the process."""

import dataclasses
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codegen.ir import F32, F64, I16, I64, POINTER, Builder, KernelModule
from codegen.llvm import job_queue, object_cache
from codegen.llvm.jit import LoadedCode
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.targets.host import host_target
from tests.support.cpu import check
from tests.support.elf import undefined_symbols
from tests.support.hosts import HOSTS

CONVERSIONS = [(I64, F32), (I64, F64), (I16, F64), (F64, I64), (I16, I16), (F32, F32)]
NUMPY_TYPES = {I16: np.int16, I64: np.int64, F32: np.float32, F64: np.float64}
PICKS = {
    "each lane six times": [lane // 6 * 3 for lane in range(24)],
    "each lane twice": [lane // 2 for lane in range(12)],
    "three lanes six times": [0, 1, 2] * 6,
    "three lanes eight times": [0, 1, 2] * 8,
}
ROWS = 3


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(object_cache, "CACHE", object_cache.ObjectCache())


def spreads(target, picks):
    """The objects and functions that convert these lanes of overlapping rows, for each of `CONVERSIONS`."""
    module = KernelModule(target)
    for number, (source, result) in enumerate(CONVERSIONS):
        builder = Builder(module, f"spread{number}", [POINTER, POINTER], exported=True)
        builder.function.is_cold = True
        for row in range(ROWS):
            loaded = builder.load(source.with_lanes(max(picks) + 1), builder.parameters[0], row)
            spread = builder.shuffle(loaded, picks).convert(result)
            builder.store(spread, builder.parameters[1], row * len(picks))
    with ParallelCompiler(module) as compiler:
        return compiler.finish(), module.functions


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize("host", HOSTS)
def test_repeated_lanes_of_a_load_compile(host, name):
    objects, _ = spreads(HOSTS[host], PICKS[name])
    assert objects and not any(map(undefined_symbols, objects))


@pytest.mark.parametrize("name", PICKS)
def test_repeated_lanes_of_a_load_keep_their_values(name):
    objects, functions = spreads(host_target(), PICKS[name])
    library = LoadedCode(objects, [function.name for function in functions], {})
    offsets = np.add.outer(range(ROWS), PICKS[name])
    for function, (source, result) in zip(functions, CONVERSIONS, strict=True):
        numbers = np.arange(-5, 15).astype(NUMPY_TYPES[source])
        actual = np.zeros(offsets.shape, NUMPY_TYPES[result])
        library.function(function)(numbers.ctypes.data, actual.ctypes.data)
        np.testing.assert_array_equal(actual, numbers[offsets])


def chain(thread_count, length):
    """A module whose functions each add their number to the result of the one before, through a local."""
    module = KernelModule(dataclasses.replace(host_target(), thread_count=thread_count))
    previous = None
    for number in range(length):
        builder = Builder(module, f"add{number}", [I64], I64, exported=True)
        builder.function.is_cold = number % 5 == 4
        total = builder.parameters[0] if previous is None else builder.call(previous, *builder.parameters)
        local = builder.local(I64, 1)
        builder.store(total + number, local)
        builder.return_(builder.load(I64, local))
        previous = builder.function
    return module


@pytest.mark.parametrize("thread_count", [1, 2, 5])
@pytest.mark.parametrize("offered", [0, 13, 30])
def test_each_function_is_compiled_once_however_it_is_shared_out(thread_count, offered):
    module = chain(thread_count, 30)
    with ParallelCompiler(module) as compiler:
        for number, function in enumerate(module.functions[:offered]):
            compiler.offer([function], promote_locals=number % 2 == 1)
        objects = compiler.finish(promote_locals=True)
    assert LoadedCode(objects, ["add29"]).function(module.functions[-1])(1000) == 1000 + sum(range(30))


def test_a_fault_on_another_thread_is_raised_with_llvms_message():
    module = chain(2, 30)
    builder = Builder(module, "faulty", [], exported=True)
    builder.spelled("%result = no_such_instruction", I64)
    with pytest.raises(RuntimeError, match="no_such_instruction"), ParallelCompiler(module) as compiler:
        compiler.finish()


def test_an_error_while_jobs_run_leaves_no_queue_open():
    module = chain(3, 30)
    with pytest.raises(KeyboardInterrupt), ParallelCompiler(module) as compiler:
        compiler.offer(module.functions)
        assert job_queue._open_queues
        raise KeyboardInterrupt
    assert not job_queue._open_queues


def test_code_that_two_threads_load_at_once_is_kept(monkeypatch):
    """A helper may still be returning from it when its queue has closed."""
    both_load = threading.Barrier(2, timeout=60)
    copies = weakref.WeakSet()

    class Code:
        def __init__(self):
            copies.add(self)
            both_load.wait()

    monkeypatch.setattr(job_queue, "_NativeCode", Code)
    monkeypatch.setattr(job_queue, "_loaded", [])
    other = threading.Thread(target=job_queue._native_code)
    other.start()
    job_queue._native_code()
    other.join()
    assert len(copies) == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_choice_of_one_float_reads_nothing_beyond_it(dtype):
    with jax.enable_x64():
        check(lambda flag, x: jnp.where(flag != 0, x, 0), np.ones(1, dtype), np.ones(1, dtype))
