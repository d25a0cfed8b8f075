"""The native thread pool behind a program's `parallel_for`.

Each thread has a range of the tasks, so that consecutive kernels find their data in the same core's cache,
and takes from the others' ranges once its own is done. The caller works too, and so never waits for a
thread that has not started. A caller that finds the pool in use runs its tasks alone.
"""

from __future__ import annotations

import ctypes
import os
import threading

from codegen.ir import I64, POINTER, VOID, Builder, Function, KernelModule, Value, Variable
from codegen.llvm.jit import LoadedCode, load_module
from codegen.targets.host import host_target
from stream_executor.host import system
from stream_executor.host.float_mode import set_default_float_mode
from stream_executor.host.native import once, static_lines
from stream_executor.host.system import LINE_BYTES, available_threads

_FIELDS = (
    "thread_count",
    "is_busy",
    "job",
    "remaining",
    "sleepers",
    "started",
    "mutex",
    "condition",
    "ranges",
)
"""A pool's memory, in which each field and each thread's range has cache lines of its own."""
_FUNCTION, _CLOSURE = 1, 2
"""The words of `job` after its count of jobs. A range is one word, with its end above its next task."""

_SPINS_PER_YIELD = 128
_SPINS_BEFORE_SLEEP = 64 * _SPINS_PER_YIELD


def _field(pool: Value, name: str, number: Value | int = 0) -> Value:
    return pool.builder.offset(pool, (number + _FIELDS.index(name)) * LINE_BYTES)


def _relax(spins: Variable) -> None:
    """Build one more turn of a spin. Yielding now and then lets a thread that shares our core go on."""
    builder = spins.builder
    builder.pause()
    with builder.if_((spins.value % _SPINS_PER_YIELD).eq(_SPINS_PER_YIELD - 1)):
        system.call(builder, "sched_yield")
    spins.set(spins.value + 1)


def _build_work(module: KernelModule) -> Function:
    """`work(pool, worker)` runs all tasks left. A claim keeps the job alive, so the job is read after it."""
    builder = Builder(module, "work", [POINTER, I64])
    pool, worker = builder.parameters
    threads = builder.load(I64, pool)
    job = _field(pool, "job")
    done = builder.variable(0)
    with builder.loop(worker, worker + threads) as turn:
        tasks = _field(pool, "ranges", builder.select(turn < threads, turn, turn - threads))
        with builder.forever():
            word = builder.atomic_load(I64, tasks)
            task = word & 0xFFFFFFFF
            builder.break_if(task >= word >> 32)
            with builder.if_(builder.compare_exchange(tasks, word, word + 1)):
                function, closure = (builder.load(POINTER, job, x) for x in (_FUNCTION, _CLOSURE))
                builder.call_indirect(function, VOID, closure, task, worker)
                done.set(done.value + 1)
    with builder.if_(done.value > 0):
        builder.atomic_update("add", _field(pool, "remaining"), -done.value)
    return builder.function


def _build_parallel_for(module: KernelModule, work: Function) -> None:
    builder = Builder(module, "parallel_for", [POINTER, POINTER, POINTER, I64], exported=True)
    pool, function, closure, count = builder.parameters
    job, remaining, mutex = (_field(pool, name) for name in ("job", "remaining", "mutex"))
    with builder.if_(~builder.compare_exchange(_field(pool, "is_busy"), builder.index(0), builder.index(1))):
        with builder.loop(0, count) as task:
            builder.call_indirect(function, VOID, closure, task, builder.index(0))
        builder.return_()
    builder.store(function, job, _FUNCTION)
    builder.store(closure, job, _CLOSURE)
    builder.store(count, remaining)
    threads = builder.load(I64, pool)
    with builder.loop(0, threads) as worker:
        start, stop = ((count * x + threads - 1) // threads for x in (worker, worker + 1))
        builder.atomic_store(stop << 32 | start, _field(pool, "ranges", worker))
    builder.atomic_update("add", job, builder.index(1))
    with builder.if_(builder.atomic_load(I64, _field(pool, "sleepers")) > 0):
        system.call(builder, "pthread_mutex_lock", mutex)
        system.call(builder, "pthread_mutex_unlock", mutex)
        system.call(builder, "pthread_cond_broadcast", _field(pool, "condition"))
    builder.call(work, pool, 0)
    spins = builder.variable(0)
    with builder.forever():
        builder.break_if(builder.atomic_load(I64, remaining).eq(0))
        _relax(spins)
    builder.atomic_store(builder.index(0), _field(pool, "is_busy"))


def _build_worker(module: KernelModule, work: Function) -> Function:
    builder = Builder(module, "worker", [POINTER], POINTER)
    (pool,) = builder.parameters
    job, sleepers, mutex = (_field(pool, name) for name in ("job", "sleepers", "mutex"))
    set_default_float_mode(builder)
    worker = builder.atomic_update("add", _field(pool, "started"), builder.index(1)) + 1
    with builder.forever():
        seen = builder.atomic_load(I64, job)
        builder.call(work, pool, worker)
        spins = builder.variable(0)
        with builder.forever():
            builder.break_if(builder.atomic_load(I64, job).ne(seen))
            _relax(spins)
            with builder.if_(spins.value > _SPINS_BEFORE_SLEEP):
                system.call(builder, "pthread_mutex_lock", mutex)
                builder.atomic_update("add", sleepers, builder.index(1))
                with builder.if_(builder.atomic_load(I64, job).eq(seen)):
                    system.call(builder, "pthread_cond_wait", _field(pool, "condition"), mutex)
                builder.atomic_update("add", sleepers, builder.index(-1))
                system.call(builder, "pthread_mutex_unlock", mutex)
    return builder.function


def _build_start(module: KernelModule, worker: Function) -> None:
    """`start(pool)` starts the workers. If the system refuses one, the others take its tasks."""
    builder = Builder(module, "start", [POINTER], exported=True)
    (pool,) = builder.parameters
    thread = builder.local(POINTER, 1)
    system.call(builder, "pthread_mutex_init", _field(pool, "mutex"), 0)
    system.call(builder, "pthread_cond_init", _field(pool, "condition"), 0)
    with builder.loop(1, builder.load(I64, pool)):
        system.call(builder, "pthread_create", thread, 0, builder.address_of(worker), pool)


@once
def _library() -> LoadedCode:
    module = KernelModule(host_target())
    work = _build_work(module)
    _build_parallel_for(module, work)
    _build_start(module, _build_worker(module, work))
    return load_module(module)


class ThreadPool:
    """Native threads that last as long as the process. A forked child gets its own."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.parallel_for = _library().address("parallel_for")
        self._byte_count = (len(_FIELDS) + thread_count) * LINE_BYTES
        self.address = static_lines(self._byte_count)
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        ctypes.memset(self.address, 0, self._byte_count)
        ctypes.c_int64.from_address(self.address).value = self.thread_count
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_library().address("start"))(self.address)


_pools: dict[int | None, ThreadPool] = {}
_pools_lock = threading.Lock()


def shared_thread_pool(thread_count: int | None = None) -> ThreadPool:
    """The process's pool of that size; by default, of all the threads available at the first call."""
    with _pools_lock:
        if thread_count not in _pools:
            count = thread_count or available_threads()
            _pools[thread_count] = _pools[count] = _pools.get(count) or ThreadPool(count)
        return _pools[thread_count]
