"""The native thread pool behind a program's `parallel_for`.

Each thread has a range of the tasks, so that consecutive kernels find their data in the same core's cache,
and takes from the others' ranges once its own is done. The caller works too, and so never waits for a
thread that has not started. Several callers each get a place for their job, and the threads spread over the
places. A caller that finds them all taken runs its tasks alone.
"""

from __future__ import annotations

import ctypes
import os
import threading

from codegen.ir import I64, POINTER, VOID, Builder, Function, KernelModule, Value, Variable
from codegen.ir.record import Record
from codegen.llvm.jit import LoadedCode, load_module
from codegen.targets.host import host_target
from stream_executor.host import system
from stream_executor.host.float_mode import set_default_float_mode
from stream_executor.host.native import fill, once, static_lines
from stream_executor.host.system import LINE_BYTES, available_threads

_FIELDS = ("thread_count", "jobs", "sleepers", "started", "mutex", "condition", "places")
"""A pool's memory, in which each field has cache lines of its own."""
_PLACE_FIELDS = ("is_busy", "remaining", "ranges")
"""Likewise for each place. Each thread's range is one word, with its end above its next task."""
_PLACES = 7
_JOB = Record(function=POINTER, closure=POINTER)
"""`jobs` is a count of all jobs and then one of these for each place, which so many fit in its line."""
_SIZES = Record(thread_count=I64, last_place=I64)
"""The pool's first line. No place after `last_place` has ever been taken."""

_SPINS_PER_YIELD = 128
_SPINS_BEFORE_SLEEP = 64 * _SPINS_PER_YIELD


def _field(pool: Value, name: str, number: Value | int = 0) -> Value:
    return pool.builder.offset(pool, (number + _FIELDS.index(name)) * LINE_BYTES)


def _place_field(pool: Value, place: Value, name: str, number: Value | int = 0) -> Value:
    lines = _SIZES.load(pool, "thread_count") + _PLACE_FIELDS.index("ranges")
    return _field(pool, "places", place * lines + _PLACE_FIELDS.index(name) + number)


def _job(pool: Value, place: Value) -> Value:
    return pool.builder.offset(_field(pool, "jobs"), place * _JOB.byte_size + 8)


def _relax(spins: Variable) -> None:
    """Build one more turn of a spin. Yielding now and then lets a thread that shares our core go on."""
    builder = spins.builder
    builder.pause()
    with builder.if_((spins.value % _SPINS_PER_YIELD).eq(_SPINS_PER_YIELD - 1)):
        system.call(builder, "sched_yield")
    spins.set(spins.value + 1)


def _build_work(module: KernelModule) -> Function:
    """`work(pool, place, worker)` runs the tasks left. A claim keeps the job alive, so it is read after."""
    builder = Builder(module, "work", [POINTER, I64, I64])
    pool, place, worker = builder.parameters
    threads = _SIZES.load(pool, "thread_count")
    job, ranges = _job(pool, place), _place_field(pool, place, "ranges")
    with builder.loop(worker, worker + threads) as turn:
        done = builder.variable(0)
        tasks = builder.offset(ranges, builder.select(turn < threads, turn, turn - threads) * LINE_BYTES)
        with builder.forever():
            word = builder.atomic_load(I64, tasks)
            task = word & 0xFFFFFFFF
            builder.break_if(task >= word >> 32)
            with builder.if_(builder.compare_exchange(tasks, word, word + 1)):
                function, closure = (_JOB.load(job, name) for name in ("function", "closure"))
                builder.call_indirect(function, VOID, closure, task, worker)
                done.set(done.value + 1)
        # The caller need not wait while this thread looks through all the other ranges.
        with builder.if_(done.value > 0):
            builder.atomic_update("add", _place_field(pool, place, "remaining"), -done.value)
    return builder.function


def _take_place(pool: Value) -> Value:
    """Builds the claim of the first free place, and gives its number, or `_PLACES` if there is none."""
    builder = pool.builder
    place = builder.variable(0)
    with builder.forever():
        is_busy = _place_field(pool, place.value, "is_busy")
        builder.break_if(builder.compare_exchange(is_busy, builder.index(0), builder.index(1)))
        place.set(place.value + 1)
        builder.break_if(place.value.eq(_PLACES))
        # It rises only from the place before, and so never falls.
        builder.compare_exchange(_SIZES.address(pool, "last_place"), place.value - 1, place.value)
    return place.value


def _build_parallel_for(module: KernelModule, work: Function) -> None:
    builder = Builder(module, "parallel_for", [POINTER, POINTER, POINTER, I64], exported=True)
    pool, function, closure, count = builder.parameters
    place = _take_place(pool)
    with builder.if_(place.eq(_PLACES)):
        with builder.loop(0, count) as task:
            builder.call_indirect(function, VOID, closure, task, builder.index(0))
        builder.return_()
    is_busy, remaining, ranges = (_place_field(pool, place, name) for name in _PLACE_FIELDS)
    fill(_JOB, _job(pool, place), function=function, closure=closure)
    builder.store(count, remaining)
    threads, mutex = _SIZES.load(pool, "thread_count"), _field(pool, "mutex")
    with builder.loop(0, threads) as worker:
        start, stop = ((count * x + threads - 1) // threads for x in (worker, worker + 1))
        builder.atomic_store(stop << 32 | start, builder.offset(ranges, worker * LINE_BYTES))
    builder.atomic_update("add", _field(pool, "jobs"), builder.index(1))
    with builder.if_(builder.atomic_load(I64, _field(pool, "sleepers")) > 0):
        system.call(builder, "pthread_mutex_lock", mutex)
        system.call(builder, "pthread_mutex_unlock", mutex)
        system.call(builder, "pthread_cond_broadcast", _field(pool, "condition"))
    builder.call(work, pool, place, 0)
    spins = builder.variable(0)
    with builder.forever():
        builder.break_if(builder.atomic_load(I64, remaining).eq(0))
        _relax(spins)
    builder.atomic_store(builder.index(0), is_busy)


def _build_worker(module: KernelModule, work: Function) -> Function:
    builder = Builder(module, "worker", [POINTER], POINTER)
    (pool,) = builder.parameters
    job, sleepers, mutex = (_field(pool, name) for name in ("jobs", "sleepers", "mutex"))
    set_default_float_mode(builder)
    worker = builder.atomic_update("add", _field(pool, "started"), builder.index(1)) + 1
    with builder.forever():
        seen = builder.atomic_load(I64, job)
        places = builder.atomic_load(I64, _SIZES.address(pool, "last_place")) + 1
        with builder.loop(worker, worker + places) as turn:
            builder.call(work, pool, turn % places, worker)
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
    with builder.loop(1, _SIZES.load(pool, "thread_count")):
        system.start_thread(thread, worker, pool)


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
        place_lines = _PLACE_FIELDS.index("ranges") + thread_count
        self._byte_count = (_FIELDS.index("places") + _PLACES * place_lines) * LINE_BYTES
        self.address = static_lines(self._byte_count)
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        ctypes.memset(self.address, 0, self._byte_count)
        _SIZES.structure.from_address(self.address).thread_count = self.thread_count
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
