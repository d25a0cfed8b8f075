"""The little that every process knows of calls in the background.

A long call on the host is put in a queue (`call_queue`, `execute_queued`) and returns at once. That code is
built only for a process that makes long calls, and until then nothing is ever pending.
"""

from __future__ import annotations

from codegen.ir import I32, I64, POINTER, VOID, Builder, Value
from codegen.ir.record import Record
from stream_executor.host import system
from stream_executor.host.native import call_c, static
from xla_backend.pjrt.native.library import free
from xla_backend.pjrt.native.records import BUFFER, EXECUTABLE

LONG = 250_000
"""The nanoseconds from which a call is long. Handing it over and back wakes two threads, which takes less."""
WORTH_A_QUEUE = 20_000_000
"""The queue is built once long calls have taken this many nanoseconds, about as many as building takes."""
VERY_LONG = 20 * WORTH_A_QUEUE
"""Beside a call of this many nanoseconds, the building goes unnoticed."""

BACKGROUND = Record(
    pending=I64, route=POINTER, await_event=POINTER, latest_event=POINTER, awaited_at=I64, long_time=I64
)
"""Times are nanoseconds of the monotonic clock.

pending       the calls in the queue, with the one that runs.
route         takes the place of `execute_now` for a long call, and for any while some are pending.
await_event   waits for the event of a queued call. Both are null until there is a queue.
latest_event  that of the latest queued call, and
awaited_at    when a thread last began to wait for it.
long_time     what long calls have taken while there was no queue.
"""
STATE = BACKGROUND.structure()


def shared(builder: Builder, name: str) -> Value:
    return builder.atomic_load(BACKGROUND.fields[name], BACKGROUND.address(static(builder, STATE), name))


def _lacks_gil(builder: Builder) -> Value:
    return call_c(builder, "PyGILState_Check", I32).eq(0)


def note_wait(builder: Builder) -> None:
    BACKGROUND.store(static(builder, STATE), "awaited_at", system.monotonic_nanoseconds(builder))


def note_interest(event: Value) -> None:
    """Builds what follows when jaxlib asks for an array's event. To wait, it gives up the GIL first."""
    builder = event.builder
    with builder.if_(event.eq(shared(builder, "latest_event"))):
        with builder.if_(_lacks_gil(builder)):
            note_wait(builder)


def settle(buffer: Value) -> None:
    """Builds a wait for a host buffer's contents. No queued call needs the GIL, so the waiter may hold it."""
    builder = buffer.builder
    event, await_event = BUFFER.load(buffer, "event"), shared(builder, "await_event")
    with builder.if_(event.ne(0) & await_event.ne(0)):
        builder.call_indirect(await_event, VOID, event)


def note_duration(executable: Value, duration: Value) -> None:
    """Builds the record of a run that has succeeded."""
    builder = executable.builder
    EXECUTABLE.store(executable, "expected_time", builder.maximum(duration, 1))
    longest = EXECUTABLE.load(executable, "longest_time")
    EXECUTABLE.store(executable, "longest_time", builder.maximum(duration, longest))


def consider_queue(executable: Value, duration: Value) -> None:
    """Builds the count of a call's time, which may have Python build the queue.

    Another thread does that, or signal handlers would run in the middle of this call. A program's first run
    counts only if it is very long, since many programs never have a second.
    """
    builder = executable.builder
    has_run = EXECUTABLE.load(executable, "longest_time").ne(0)
    counts = duration >= builder.select(has_run, builder.index(LONG), VERY_LONG)
    with builder.if_(counts & shared(builder, "route").eq(0)), builder.if_(_lacks_gil(builder)):
        before = builder.atomic_update(
            "add", BACKGROUND.address(static(builder, STATE), "long_time"), duration
        )
        with builder.if_((before < WORTH_A_QUEUE) & (before + duration >= WORTH_A_QUEUE)):
            start = builder.module.external("start_queue", [POINTER], POINTER)
            thread, failure = builder.local(POINTER, 1), builder.local(POINTER, 1)
            with builder.if_(system.start_thread(thread, start, executable)):
                system.call(builder, "pthread_join", builder.load(POINTER, thread), failure)
                free(builder.load(POINTER, failure))
