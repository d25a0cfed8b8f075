"""Runs one program on several host devices at once, a thread for each, with no Python on the way."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable

import numpy as np

from codegen.ir import BOOL, I32, I64, POINTER, U8, VOID, Builder, Function, KernelModule, Value
from codegen.ir.record import Record
from codegen.llvm.jit import LoadedCode, load_module
from codegen.simd.context import Status
from codegen.targets.host import host_target
from stream_executor.host.heap import host_heap
from stream_executor.host.launch import OUT_OF_MEMORY, PROGRAM, launcher, take_run_id
from stream_executor.host.native import call_c, never_free, once, pointer
from stream_executor.host.signals import cancel_flag
from stream_executor.host.system import available_threads
from stream_executor.host.thread_pool import ThreadPool

BUSY = -2
"""The status of a launch that finds its team in use, and has done nothing."""

JOB = Record(
    team=POINTER,
    programs=POINTER,
    arguments=POINTER,
    argument_count=I64,
    results=POINTER,
    result_count=I64,
    timeout_seconds=I64,
    error=POINTER,
)
"""`programs` has a `PROGRAM` for each member. Their arguments follow one another, as do their results."""

TEAM = Record(
    size=I64,
    member_bytes=I64,
    spins=I64,
    is_claimed=I64,
    job=POINTER,
    culprit=POINTER,
    cancel=POINTER,
    run_id=I64,
    is_cancelled=I32,
)
"""The members follow. `culprit` is the one that failed first; `cancel` is the flag that their loops poll.
A member that waits for another spins this often before it sleeps."""

MEMBER = Record(
    team=POINTER,
    number=I64,
    status=I32,
    error=POINTER,
    workspace=POINTER,
    purpose=I64,
    source=POINTER,
    destination=POINTER,
    is_reading=I64,
    has_work=I64,
    has_ended=I64,
    misses=I64,
    is_asleep=I64,
    mutex=POINTER,
    condition=POINTER,
)
"""It is followed by a word for each member, which counts the signals that this one has sent it."""

_LINE = 128
_SPINS = 8192
"""Some hundred microseconds. Devices that have to share cores do not spin at all."""
_MISSES_TOLERATED, _MISSES_PER_RETRY = 3, 32
_CLOCK = time.CLOCK_MONOTONIC if sys.platform == "linux" else time.CLOCK_REALTIME
"""Where a condition can use it, the clock that neither a new date nor a suspended machine moves on."""


def member_of(team: Value, number: Value) -> Value:
    return team.builder.offset(team, _LINE + number * TEAM.load(team, "member_bytes"))


def wake(member: Value) -> None:
    """Call it after changing anything for which the member may be waiting."""
    builder, mutex = member.builder, MEMBER.load(member, "mutex")
    with builder.if_(is_set(member, "is_asleep")):
        call_c(builder, "pthread_mutex_lock", I32, mutex)
        call_c(builder, "pthread_mutex_unlock", I32, mutex)
        call_c(builder, "pthread_cond_signal", I32, MEMBER.load(member, "condition"))


def _wake_all(team: Value) -> None:
    with team.builder.loop(0, TEAM.load(team, "size")) as number:
        wake(member_of(team, number))


def _spin(member: Value, is_done: Callable[[], Value]) -> Value:
    """Whether spinning was enough. It is futile while the other thread has no core, so it backs off."""
    builder, misses = member.builder, MEMBER.load(member, "misses")
    is_worth_trying = (misses < _MISSES_TOLERATED) | (misses % _MISSES_PER_RETRY).eq(0)
    spins, done = TEAM.load(MEMBER.load(member, "team"), "spins"), builder.variable(is_done())
    with builder.if_(~done.value):
        remaining = builder.variable(builder.select(is_worth_trying, spins, 0))
        with builder.forever():
            builder.break_if(done.value | remaining.value.eq(0))
            builder.pause()
            remaining.set(remaining.value - 1)
            done.set(is_done())
        MEMBER.store(member, "misses", builder.select(done.value, builder.index(0), misses + 1))
    return done.value


def wait_until(member: Value, is_done: Callable[[], Value], seconds: Value | None = None) -> None:
    """Builds a wait, which may run out. It never yields: on a busy machine that costs a whole time slice."""
    builder = member.builder
    with builder.if_(~_spin(member, is_done)):
        condition, mutex = (MEMBER.load(member, name) for name in ("condition", "mutex"))
        if seconds is not None:
            deadline = builder.local(I64, 2)
            call_c(builder, "clock_gettime", I32, builder.constant(_CLOCK, I32), deadline)
            builder.store(builder.load(I64, deadline) + seconds, deadline)
        call_c(builder, "pthread_mutex_lock", I32, mutex)
        builder.atomic_store(builder.index(1), MEMBER.address(member, "is_asleep"))
        with builder.forever():
            builder.break_if(is_done())
            if seconds is None:
                call_c(builder, "pthread_cond_wait", I32, condition, mutex)
            else:
                builder.break_if(
                    call_c(builder, "pthread_cond_timedwait", I32, condition, mutex, deadline).ne(0)
                )
        builder.atomic_store(builder.index(0), MEMBER.address(member, "is_asleep"))
        call_c(builder, "pthread_mutex_unlock", I32, mutex)


def is_set(member: Value, flag: str) -> Value:
    return member.builder.atomic_load(I64, MEMBER.address(member, flag)).ne(0)


def blame(member: Value) -> None:
    """Note that the member has failed, which ends the others' collectives and loops."""
    builder, team = member.builder, MEMBER.load(member, "team")
    builder.compare_exchange(TEAM.address(team, "culprit"), pointer(builder, 0), member)
    builder.atomic_store(builder.constant(1, I32), TEAM.load(team, "cancel"))
    _wake_all(team)


def _build_run(module: KernelModule) -> Function:
    builder = Builder(module, "run_member", [POINTER])
    (member,) = builder.parameters
    team, number = (MEMBER.load(member, name) for name in ("team", "number"))
    job = TEAM.load(team, "job")
    program = builder.local(U8, PROGRAM.byte_size)
    given = builder.offset(JOB.load(job, "programs"), number * PROGRAM.byte_size)
    builder.copy(program, given, PROGRAM.byte_size)
    PROGRAM.store(program, "member", member)
    PROGRAM.store(program, "workspace", MEMBER.load(member, "workspace"))
    for name in ("cancel", "run_id"):
        PROGRAM.store(program, name, TEAM.load(team, name))
    arrays = [
        builder.offset(JOB.load(job, f"{name}s"), number * JOB.load(job, f"{name}_count"), POINTER)
        for name in ("argument", "result")
    ]
    status = call_c(builder, "launch", I32, program, *arrays, MEMBER.address(member, "error"))
    MEMBER.store(member, "status", status)
    with builder.if_(status.ne(Status.OK)):
        blame(member)
    builder.atomic_store(builder.index(1), MEMBER.address(member, "has_ended"))
    _wake_all(team)
    return builder.function


def _build_serve(module: KernelModule, run: Function) -> None:
    """The thread of each member but the first, which is the caller."""
    builder = Builder(module, "serve", [POINTER], POINTER, exported=True)
    (member,) = builder.parameters
    with builder.forever():
        wait_until(member, lambda: is_set(member, "has_work"))
        MEMBER.store(member, "has_work", 0)
        builder.call(run, member)


def _reset(team: Value, job: Value, cancel: Value) -> None:
    builder, size = team.builder, TEAM.load(team, "size")
    TEAM.store(team, "job", job)
    TEAM.store(team, "culprit", 0)
    TEAM.store(team, "is_cancelled", 0)
    TEAM.store(team, "cancel", cancel)
    TEAM.store(team, "run_id", take_run_id(builder))
    with builder.loop(0, size) as number:
        member = member_of(team, number)
        MEMBER.store(member, "has_ended", 0)
        with builder.loop(0, size) as peer:
            builder.store(builder.index(0), builder.offset(member, MEMBER.byte_size), peer)


def _allocate_workspaces(team: Value, job: Value) -> Value:
    """Returns whether all members got theirs. None starts otherwise, so no donated argument is lost."""
    builder = team.builder
    has_room = builder.variable(True, BOOL)
    with builder.loop(0, TEAM.load(team, "size")) as number:
        program = builder.offset(JOB.load(job, "programs"), number * PROGRAM.byte_size)
        byte_count, workspace = PROGRAM.load(program, "workspace_bytes"), builder.variable(0, POINTER)
        with builder.if_(byte_count.ne(0)):
            workspace.set(call_c(builder, "heap_allocate", POINTER, byte_count))
            has_room.set(has_room.value & workspace.value.ne(0))
        MEMBER.store(member_of(team, number), "workspace", workspace.value)
    return has_room.value


def _release(team: Value) -> None:
    builder = team.builder
    with builder.loop(0, TEAM.load(team, "size")) as number:
        call_c(builder, "heap_free", VOID, MEMBER.load(member_of(team, number), "workspace"))
    builder.atomic_store(builder.index(0), TEAM.address(team, "is_claimed"))


def _build_launch(module: KernelModule, run: Function) -> None:
    builder = Builder(module, "launch_team", [POINTER], I32, exported=True)
    (job,) = builder.parameters
    team = JOB.load(job, "team")
    claim, size = TEAM.address(team, "is_claimed"), TEAM.load(team, "size")
    with builder.if_(~builder.compare_exchange(claim, builder.index(0), builder.index(1))):
        builder.return_(BUSY)
    with builder.if_(~_allocate_workspaces(team, job)):
        _release(team)
        builder.return_(OUT_OF_MEMORY)
    with cancel_flag(TEAM.address(team, "is_cancelled")) as cancel:
        _reset(team, job, cancel)
        with builder.loop(1, size) as number:
            builder.atomic_store(builder.index(1), MEMBER.address(member_of(team, number), "has_work"))
            wake(member_of(team, number))
        first = member_of(team, builder.index(0))
        builder.call(run, first)
        with builder.loop(1, size) as number:
            wait_until(first, lambda: is_set(member_of(team, number), "has_ended"))
    status, culprit = builder.variable(Status.OK, I32), TEAM.load(team, "culprit")
    with builder.if_(culprit.ne(0)):
        status.set(MEMBER.load(culprit, "status"))
        JOB.store(job, "error", MEMBER.load(culprit, "error"))
        MEMBER.store(culprit, "error", 0)
        with builder.loop(0, size) as number:
            call_c(builder, "free", VOID, MEMBER.load(member_of(team, number), "error"))
    _release(team)
    builder.return_(status.value)


@once
def _library() -> LoadedCode:
    module = KernelModule(host_target())
    run = _build_run(module)
    _build_serve(module, run)
    _build_launch(module, run)
    return load_module(module, launcher().symbols | host_heap().symbols)


def team_symbols() -> dict[str, int]:
    """`int32 launch_team(JOB *)` returns the status of the member that failed first, and leaves its error."""
    return {"launch_team": _library().address("launch_team")}


_lock = threading.Lock()


def shared_team(size: int) -> int:
    """The address of the process's `TEAM` of that size."""
    with _lock:
        return _team(size)


@functools.cache
def _team(size: int) -> int:
    """Its threads last as long as the process, and a forked child gets its own."""
    member_bytes = MEMBER.byte_size + 8 * size
    member_bytes += -member_bytes % _LINE + 2 * _LINE  # The last two lines hold the mutex and the condition.
    memory = never_free(np.zeros(2 * _LINE + size * member_bytes, np.uint8))
    address = memory.ctypes.data + -memory.ctypes.data % _LINE
    start = functools.partial(_start, address, size, member_bytes)
    start()
    os.register_at_fork(after_in_child=start)
    return address


def _start(team: int, size: int, member_bytes: int) -> None:
    ctypes.memset(team, 0, _LINE + size * member_bytes)
    record, libc, at = TEAM.structure.from_address(team), ctypes.CDLL(None), ctypes.c_void_p
    record.size, record.member_bytes = size, member_bytes
    record.spins = _SPINS if size <= available_threads() else 0
    attributes = ctypes.create_string_buffer(_LINE)
    libc.pthread_condattr_init(attributes)
    if _CLOCK != time.CLOCK_REALTIME:
        libc.pthread_condattr_setclock(attributes, _CLOCK)
    for number in range(size):
        address = team + _LINE + number * member_bytes
        member = MEMBER.structure.from_address(address)
        member.team, member.number = team, number
        member.mutex, member.condition = (address + member_bytes - lines * _LINE for lines in (1, 2))
        libc.pthread_mutex_init(at(member.mutex), None)
        libc.pthread_cond_init(at(member.condition), attributes)
        if number and libc.pthread_create(
            ctypes.byref(at()), None, at(_library().address("serve")), at(address)
        ):
            raise MemoryError(f"the system refuses a thread for each of {size} devices")


@functools.cache
def _twin_pool(pool: int, member: int) -> int:
    thread_count = ctypes.c_int64.from_address(pool).value
    return ThreadPool(thread_count).address if member and thread_count > 1 else pool


def member_pool(pool: int, member: int) -> int:
    """The address of a pool like the given one, for one member's kernels alone."""
    with _lock:
        return _twin_pool(pool, member)
