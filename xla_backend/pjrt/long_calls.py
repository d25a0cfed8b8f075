"""Python's side of calls in the background: which programs may make them, and the life of their queue."""

from __future__ import annotations

import ctypes
import logging
import os
from typing import Any

from stream_executor.host import system
from stream_executor.host.native import once
from xla_backend.backends.native.executable import NativeExecutable
from xla_backend.hlo.ir import Computation
from xla_backend.pjrt.core import core
from xla_backend.pjrt.native.background import STATE, VERY_LONG
from xla_backend.pjrt.native.library import NativeLibrary
from xla_backend.pjrt.native.records import EVENT, READY
from xla_backend.runtime.jax_internals.dispatch import is_dispatch_asynchronous
from xla_backend.support.errors import ExecutionError

_FLOPS_PER_NANOSECOND, _BYTES_PER_NANOSECOND = 100, 10
"""Rough speeds, which matter only until a program has run."""
_TINY_BYTES = 16 << 10
"""A program without loops whose arrays have no more bytes than this is never long, so it is not timed."""


def plan_calls(record: Any, executable: NativeExecutable) -> None:
    """Fill in the times of an `EXECUTABLE` for one device, unless its calls must stay on the caller's thread.

    They must if it is profiled, or calls anything but LAPACK, since that may need Python or have effects.
    """
    code = executable.code
    if code.is_profiled or not is_dispatch_asynchronous():
        return
    if not all(call.name.startswith("lapack_") for call in code.custom_calls):
        return
    record.is_timed = True
    if code.has_loops:
        return  # Only a first run tells how long they take, and so later whether they are overdue.
    record.expected_time = 1
    if executable.recover_module is not None:
        return
    entry = executable.module.entry
    if not code.custom_calls and sum(x.shape.byte_size for x in entry.instructions) <= _TINY_BYTES:
        record.is_timed = any(x.opcode == "case" for x in entry.instructions)
        return
    record.expected_time = min(_estimate_time(entry) + 1, 1 << 48)
    if record.expected_time >= VERY_LONG:
        _queue()


def _estimate_time(entry: Computation) -> int:
    """Nanoseconds for the arithmetic of the products and the like, and for the stores."""
    # Lazy, as a process that only loads executables needs neither.
    from xla_backend.hlo.cost_analysis import flops_of
    from xla_backend.hlo.traits import hero_of

    kernels = [x for x in entry.instructions if x.opcode == "fusion"]
    flops = sum(map(flops_of, filter(None, map(hero_of, kernels))))
    return flops // _FLOPS_PER_NANOSECOND + sum(x.shape.byte_size for x in kernels) // _BYTES_PER_NANOSECOND


class _Queue:
    """The queue's code and threads. A forked child gets its own threads, and finds every array complete."""

    def __init__(self) -> None:
        from xla_backend.pjrt.native import call_queue, execute_queued  # Lazy, like the code that they build.

        library = NativeLibrary(is_cold=True)
        call_queue.define_queue(library)
        execute_queued.define_routing(library)
        self._addresses = library.load(core().symbols)
        self.drain = library.function("drain_queue")
        self._start()
        os.register_at_fork(before=self.drain, after_in_child=self._start)
        # This comes after all of Python's `atexit` functions, which may still want their results.
        ctypes.pythonapi.Py_AtExit(ctypes.c_void_p(self._addresses["close_queue"]))

    def _start(self) -> None:
        from xla_backend.pjrt.native.call_queue import ADDRESS, ARRIVAL, CALL, DEPARTURE, MUTEX, QUEUE

        # Another thread may have added calls just before a fork.
        address = QUEUE.structure.from_address(ADDRESS).first
        while address:
            call = CALL.structure.from_address(address)
            if EVENT.structure.from_address(call.event).waiters != READY:
                core().complete(call.event, ExecutionError("the process forked before this array was made"))
            address = call.next
        ctypes.memset(ADDRESS, 0, QUEUE.byte_size)
        STATE.pending = STATE.route = 0
        system.function("pthread_mutex_init")(MUTEX, None)
        for condition in (ARRIVAL, DEPARTURE):
            system.function("pthread_cond_init")(condition, None)
        if not all(system.start_lasting_thread(self._addresses[x]) for x in ("serve_calls", "watch_calls")):
            logging.getLogger("xla_backend").warning("The system refuses a thread, so long calls will block.")
            return
        STATE.await_event, STATE.route = self._addresses["await_event"], self._addresses["route_call"]


_queue = once(_Queue)


def start_queue(call: Any, interrupted: bool) -> None:
    _queue()


def drain_queue() -> None:
    """Wait for the calls that are pending."""
    if STATE.pending:
        _queue().drain()
