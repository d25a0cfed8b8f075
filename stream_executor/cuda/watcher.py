"""Notices how far a GPU has got in a queue, on a thread that seldom needs the GIL.

A thread that took the GIL after each small launch would double the launch's cost. So this one counts the
marks that the GPU has passed in native code. It only returns to Python for a callback, or when it is idle.
"""

from __future__ import annotations

import collections
import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from codegen.ir import I32, I64, POINTER, VOID, Builder, KernelModule, Value
from codegen.ir.record import Record
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target
from stream_executor.cuda.driver import OLDEST_CUDA, Context, Status, check, cu, driver_error
from stream_executor.event import Event
from stream_executor.host import system
from stream_executor.host.float_mode import float_mode_resetter
from stream_executor.host.native import call_c, fill, never_free, once, pointer, return_if
from stream_executor.stream import Follower

NO_FOLLOWER = 0, 0

_MOST_MARKS = 1024
"""About as many launches fill the driver's own queue."""
_LINGERING_NANOSECONDS = 300_000
"""The thread polls this long for another mark, since waking it costs the caller a system call."""
_FULL_POLLING_SECONDS = 1e-4

_STATE = Record(
    stream=POINTER,
    marks=POINTER,
    wake_up=POINTER,
    made=I64,
    passed=I64,
    is_awaited=I64,
    is_asleep=I64,
    failed_at=I64,
    status=I32,
)
"""Marks count from 1. `failed_at` is the first whose work failed, with `status`, or else 0."""
_MARK = Record(marker=POINTER, function=POINTER, data=POINTER)
_DRIVER_CALLS = "cuEventCreate", "cuEventRecord", "cuEventSynchronize", "cuGetErrorString"


def _get(state: Value, name: str) -> Value:
    return state.builder.atomic_load(I64, _STATE.address(state, name))


def _exchange(state: Value, name: str, value: Value | int) -> Value:
    return state.builder.atomic_update("exchange", _STATE.address(state, name), state.builder.index(value))


def _mark_after(state: Value, count: Value) -> Value:
    return state.builder.offset(_STATE.load(state, "marks"), count % _MOST_MARKS * _MARK.byte_size)


def _build_mark(module: KernelModule) -> Builder:
    """`mark(state, function, data)` gives the driver's status. The ring must have room."""
    builder = Builder(module, "mark", [POINTER] * 3, I32, exported=True)
    state, function, data = builder.parameters
    made = _get(state, "made")
    mark = _mark_after(state, made)
    with builder.if_(_MARK.load(mark, "marker").eq(0)):
        flags = builder.constant(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), I32)
        status = call_c(builder, "cuEventCreate", I32, _MARK.address(mark, "marker"), flags)
        return_if(status.ne(0), status)
    status = call_c(builder, "cuEventRecord", I32, _MARK.load(mark, "marker"), _STATE.load(state, "stream"))
    return_if(status.ne(0), status)
    fill(_MARK, mark, function=function, data=data)
    _exchange(state, "made", made + 1)
    with builder.if_(_exchange(state, "is_asleep", 0).ne(0)):
        system.post_semaphore(_STATE.load(state, "wake_up"))
    builder.return_(0)
    return builder


def _await_mark(state: Value, passed: Value) -> None:
    """Builds a wait for another mark. If none comes soon the function returns, as `is_asleep`."""
    builder = state.builder
    deadline = system.monotonic_nanoseconds(builder) + _LINGERING_NANOSECONDS
    with builder.forever():
        builder.break_if(_get(state, "made") > passed)
        return_if(_get(state, "is_asleep").ne(0))
        with builder.if_(system.monotonic_nanoseconds(builder) > deadline):
            _exchange(state, "is_asleep", 1)
        system.call(builder, "sched_yield")


def _build_watch(module: KernelModule) -> Builder:
    builder = Builder(module, "watch", [POINTER], exported=True)
    (state,) = builder.parameters
    message = builder.local(I64, 1)
    with builder.forever():
        passed = _get(state, "passed")
        _exchange(state, "is_asleep", 0)
        _await_mark(state, passed)
        mark = _mark_after(state, passed)
        marker, function, data = (_MARK.load(mark, name) for name in _MARK.fields)
        status = call_c(builder, "cuEventSynchronize", I32, marker)
        builder.store(pointer(builder, 0), message)
        with builder.if_(status.ne(0)):
            call_c(builder, "cuGetErrorString", I32, status, message)
            with builder.if_(_get(state, "failed_at").eq(0)):
                fill(_STATE, state, status=status, failed_at=passed + 1)
        _exchange(state, "passed", passed + 1)
        with builder.if_(function.ne(0)):
            builder.call_indirect(function, VOID, data, builder.load(POINTER, message))
        builder.break_if(_get(state, "is_awaited").ne(0))
    return builder


class _Code(NamedTuple):
    mark: Callable[[int, int, int], int]
    watch: Callable[[int], None]


@once
def _code() -> _Code:
    module = KernelModule(host_target())
    builders = _build_mark(module), _build_watch(module)
    calls = {name: int(check(cu.cuGetProcAddress(name.encode(), OLDEST_CUDA, 0))) for name in _DRIVER_CALLS}
    library = never_free(load_module(module, calls))
    return _Code(*(library.function(builder.function) for builder in builders))


class Mark(Event):
    """An event that follows only work in a GPU's queue, which fails only if all later work does."""

    def __init__(self, watcher: Watcher, number: int, kept: list[object]) -> None:
        """It has no locks of its own, as one is made for every launch."""
        self.watcher = watcher
        self.number = number
        self._kept = kept

    @property
    def is_ready(self) -> bool:
        return self.watcher.state.passed >= self.number

    @property
    def error(self) -> BaseException | None:
        state = self.watcher.state
        return (
            driver_error(Status(state.status)) if 0 < state.failed_at <= self.number <= state.passed else None
        )

    def on_ready(self, callback: Callable[[BaseException | None], object]) -> None:
        if self.is_ready:
            callback(self.error)
        else:
            self.watcher.call_after(self, callback)

    def keep_alive(self, *objects: object) -> None:
        self._kept.append(objects)
        if self.is_ready:
            self._kept.clear()

    def wait(self) -> None:
        if not self.is_ready:
            pending = threading.Lock()
            pending.acquire()
            self.watcher.call_after(self, lambda _: pending.release())
            pending.acquire()
        self.watcher.release_passed()
        if (error := self.error) is not None:
            raise error


class Watcher:
    """The marks in one queue. Its thread starts with the first."""

    def __init__(self, context: Context, stream: Any) -> None:
        self._context = context
        self._wake_up = never_free(ctypes.create_string_buffer(system.LINE_BYTES))
        self.state = never_free(_STATE.structure(stream=int(stream), wake_up=ctypes.addressof(self._wake_up)))
        self._address = ctypes.addressof(self.state)
        self._mark: Callable[[int, int, int], int] | None = None
        self._lock = threading.RLock()
        self._serving = threading.Lock()
        self._unreleased = collections.deque[Mark]()
        self._callbacks: list[tuple[Mark, Callable[[BaseException | None], object]]] = []

    def _start(self) -> Callable[[int, int, int], int]:
        code = _code()
        if not self.state.marks:
            system.init_semaphore(self._wake_up)
            self.state.marks = ctypes.addressof(never_free((_MARK.structure * _MOST_MARKS)()))
        threading.Thread(target=self._serve, args=[code], name="xla-backend watcher", daemon=True).start()
        self._mark = code.mark
        return code.mark

    def mark(self, kept: list[object], follower: Follower = NO_FOLLOWER) -> Mark:
        """Mark the end of the queue, and keep some objects until then. Call it alone, inside the context."""
        state = self.state
        while state.made - state.passed >= _MOST_MARKS:
            time.sleep(_FULL_POLLING_SECONDS)
        mark = Mark(self, state.made + 1, kept)
        self._unreleased.append(mark)
        if status := (self._mark or self._start())(self._address, *follower):
            raise driver_error(Status(status))
        return mark

    def release_passed(self) -> None:
        """Drop what the marks that are ready keep alive."""
        marks, passed = self._unreleased, self.state.passed
        with self._lock:
            while marks and marks[0].number <= passed:
                marks.popleft()._kept.clear()

    def call_after(self, mark: Mark, callback: Callable[[BaseException | None], object]) -> None:
        with self._lock:
            self._callbacks.append((mark, callback))
            self.state.is_awaited = 1
        if mark.is_ready:  # The thread may have passed it before it saw the request.
            self._call_back()

    def _call_back(self) -> None:
        with self._lock:
            passed = self.state.passed
            due = [x for x in self._callbacks if x[0].number <= passed]
            self._callbacks = [x for x in self._callbacks if x[0].number > passed]
            self.state.is_awaited = bool(self._callbacks)
        self.release_passed()
        for mark, callback in due:
            callback(mark.error)

    def _serve(self, code: _Code) -> None:
        if not self._serving.acquire(blocking=False):
            return  # Ctrl-C made `_start` run twice.
        float_mode_resetter()()
        with self._context:
            while True:
                code.watch(self._address)
                self._call_back()
                if self.state.is_asleep:
                    system.wait_for_semaphore(self._wake_up)
