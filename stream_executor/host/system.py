"""All that the runtime asks of the C library and the kernel, from Python and from native code.

A port to another operating system starts here. Other modules use only the plain POSIX functions of the table
below; whatever needs a flag, a structure's layout or an extension of glibc or Linux has a function here.
Those that take a builder or its values build native code, and the others act at once.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import re
import sys
import time
from pathlib import Path, PurePosixPath
from typing import Any

from codegen.ir import I32, I64, POINTER, U64, VOID, Builder, Function, Operand, Type, Value
from codegen.ir.record import ctype

_SIGNATURES: dict[str, tuple[list[Type], Type]] = {
    "malloc": ([I64], POINTER),
    "calloc": ([I64, I64], POINTER),
    "posix_memalign": ([POINTER, I64, I64], I32),
    "free": ([POINTER], VOID),
    "mmap": ([POINTER, U64, I32, I32, I32, I64], POINTER),
    "madvise": ([POINTER, U64, I32], I32),
    "munmap": ([POINTER, U64], I32),
    "memset": ([POINTER, I32, I64], POINTER),
    "strlen": ([POINTER], I64),
    "strdup": ([POINTER], POINTER),
    "strndup": ([POINTER, I64], POINTER),
    "clock_gettime": ([I32, POINTER], I32),
    "sched_yield": ([], I32),
    "usleep": ([I32], I32),
    "sigaction": ([I32, POINTER, POINTER], I32),
    "sem_init": ([POINTER, I32, I32], I32),
    "sem_post": ([POINTER], I32),
    "sem_wait": ([POINTER], I32),
    "fegetenv": ([POINTER], I32),
    "fesetenv": ([POINTER], I32),
    "pthread_self": ([], POINTER),
    "pthread_create": ([POINTER] * 4, I32),
    "pthread_join": ([POINTER] * 2, I32),
    "pthread_detach": ([POINTER], I32),
    "pthread_kill": ([POINTER, I32], I32),
    "pthread_getspecific": ([I32], POINTER),
    "pthread_setspecific": ([I32, POINTER], I32),
    "pthread_getattr_np": ([POINTER] * 2, I32),
    "pthread_attr_getstacksize": ([POINTER] * 2, I32),
    "pthread_attr_destroy": ([POINTER], I32),
    "pthread_mutex_init": ([POINTER] * 2, I32),
    "pthread_mutex_lock": ([POINTER], I32),
    "pthread_mutex_unlock": ([POINTER], I32),
    "pthread_cond_init": ([POINTER] * 2, I32),
    "pthread_cond_wait": ([POINTER] * 2, I32),
    "pthread_cond_timedwait": ([POINTER] * 3, I32),
    "pthread_cond_signal": ([POINTER], I32),
    "pthread_cond_broadcast": ([POINTER], I32),
}
"""The parameter types and the result type of each C function."""

PAGE_BYTES = 4096
HUGE_PAGE_BYTES = 2 << 20
LINE_BYTES = 128
"""Data this far apart shares no cache line. It also holds any system's mutex, condition or semaphore."""
OPAQUE_WORDS = 16
"""More than any system's `pthread_attr_t`, `pthread_condattr_t` or `fenv_t` takes."""
DEFAULT_FLOAT_ENVIRONMENT = -1
"""`FE_DFL_ENV` in glibc and musl."""
_SIGACTION_WORDS = 32
"""More than any system's `struct sigaction` takes."""
_CONDITION_CLOCK = time.CLOCK_MONOTONIC if sys.platform == "linux" else time.CLOCK_REALTIME
"""Where a condition can use it, the clock that neither a new date nor a suspended machine moves on."""

_libc = ctypes.CDLL(None)


def declare(builder: Builder, name: str) -> Function:
    return builder.module.external(name, *_SIGNATURES[name])


def call(builder: Builder, name: str, *arguments: Operand) -> Value:
    """Build a call of a C function."""
    return builder.call(declare(builder, name), *arguments)


@functools.cache
def function(name: str) -> Any:
    """A C function for Python to call. It releases the GIL."""
    parameter_types, result_type = _SIGNATURES[name]
    return ctypes.CFUNCTYPE(ctype(result_type), *map(ctype, parameter_types))((name, _libc))


free = function("free")

# Memory


def map_pages(byte_count: Value) -> tuple[Value, Value]:
    """The address of new private pages, which `munmap` frees, and whether the system refused them."""
    modes = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    base = call(byte_count.builder, "mmap", 0, byte_count, *modes, -1, 0)
    return base, base.eq(-1)


def ask_for_huge_pages(start: Value, byte_count: Value) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        call(start.builder, "madvise", start, byte_count, mmap.MADV_HUGEPAGE)


# Processors

_PERMISSION_REQUESTS = {"amx": (158, 0x1023, 18)}
"""System calls of Linux on x86-64. This is `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`."""


def obtain_permission(name: str) -> bool:
    """Ask to use a matrix unit's registers, in all threads and for good. Returns whether that is granted."""
    return sys.platform == "linux" and _libc.syscall(*map(ctypes.c_long, _PERMISSION_REQUESTS[name])) == 0


# Time


def _read_clock(builder: Builder, clock: int) -> Value:
    """The address of a `timespec`, whose two words are seconds and nanoseconds."""
    timespec = builder.local(I64, 2)
    call(builder, "clock_gettime", clock, timespec)
    return timespec


def monotonic_nanoseconds(builder: Builder) -> Value:
    """What `time.monotonic_ns` would give."""
    timespec = _read_clock(builder, time.CLOCK_MONOTONIC)
    return builder.load(I64, timespec) * 10**9 + builder.load(I64, timespec, 1)


def deadline_after(seconds: Value) -> Value:
    """The time limit for a `pthread_cond_timedwait` on a condition from `init_timed_condition`."""
    builder = seconds.builder
    timespec = _read_clock(builder, _CONDITION_CLOCK)
    builder.store(builder.load(I64, timespec) + seconds, timespec)
    return timespec


def init_timed_condition(address: int) -> None:
    attributes = (ctypes.c_int64 * OPAQUE_WORDS)()
    _libc.pthread_condattr_init(attributes)
    if _CONDITION_CLOCK != time.CLOCK_REALTIME:
        _libc.pthread_condattr_setclock(attributes, _CONDITION_CLOCK)
    function("pthread_cond_init")(address, attributes)


# Signals and forks


def signal_action(number: Value) -> Value:
    """The address of a copy of a signal's `struct sigaction`, whose first word is the handler."""
    action = number.builder.local(POINTER, _SIGACTION_WORDS)
    call(number.builder, "sigaction", number, 0, action)
    return action


def signal_handler(action: Value) -> Value:
    return action.builder.load(POINTER, action)


def set_signal_handler(number: Value, action: Value, handler: Function) -> None:
    """Install an action with only its handler changed, as the handler behind it may depend on its flags."""
    builder = number.builder
    builder.store(builder.address_of(handler), action)
    call(builder, "sigaction", number, action, 0)


def call_around_forks(before: Any, in_parent: Any, in_child: Any) -> None:
    """Have `fork` itself call three native functions."""
    register = getattr(_libc, "__register_atfork", None) or _libc.pthread_atfork
    register(before, in_parent, in_child, None)


# Threads


def new_thread_key() -> int:
    """A key for `pthread_getspecific`, under which each thread has a pointer of its own, at first null."""
    key = ctypes.c_uint()
    _libc.pthread_key_create(ctypes.byref(key), None)
    return key.value


def stack_bytes(builder: Builder, if_unknown: int) -> Value:
    """The size of the calling thread's stack. Asking can mean reading a file."""
    attributes = builder.local(I64, OPAQUE_WORDS)
    size = builder.local(I64, 1)
    builder.store(builder.index(if_unknown), size)
    with builder.if_(call(builder, "pthread_getattr_np", call(builder, "pthread_self"), attributes).eq(0)):
        call(builder, "pthread_attr_getstacksize", attributes, size)
        call(builder, "pthread_attr_destroy", attributes)
    return builder.load(I64, size)


def raise_default_stack_bytes(least: int) -> None:
    """Give all later threads at least this much. glibc follows `ulimit -s`, but takes `unlimited` as 2 MB."""
    attributes = (ctypes.c_int64 * OPAQUE_WORDS)()
    size = ctypes.c_size_t()
    _libc.pthread_getattr_default_np(attributes)
    _libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    if size.value < least:
        _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(least))
        _libc.pthread_setattr_default_np(attributes)
    _libc.pthread_attr_destroy(attributes)


# How much of the machine this process may use. Each `root` is the folder that holds `proc` and `sys`.

_ROOT = Path("/")
_UNKNOWN_BYTES = 1 << 56
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)
"""Matches a mount of cgroups, and gives the cgroup that is mounted, where, the version and the options."""


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _unescaped(field: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


@functools.cache
def _cgroups(controller: str, root: Path) -> list[Path]:
    """The folders of the process's cgroup and of all around it, since the limits of each apply."""
    memberships = {
        name: PurePosixPath(path)
        for names, path in re.findall(r"^\d+:(.*?):(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE)
        for name in names.split(",")
    }
    folders = []
    for mounted, place, version, options in _MOUNT.findall(_read(root / "proc/self/mountinfo")):
        if version == "cgroup" and controller not in options.split(","):
            continue
        own = memberships.get(controller if version == "cgroup" else "", PurePosixPath("/"))
        top = _unescaped(mounted)
        # A container may be shown its own cgroup alone, under another name than the process has for it.
        is_inside = own.is_relative_to(top) and ".." not in own.relative_to(top).parts
        inner = own.relative_to(top) if is_inside else PurePosixPath()
        folders += [root / _unescaped(place).relative_to("/") / x for x in (inner, *inner.parents)]
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in some files of a cgroup, or none if a file says that there is no limit."""
    words = [word for name in names for word in _read(folder / name).split()]
    return list(map(int, words)) if all(word.isdecimal() for word in words) else []


def available_threads(root: Path = _ROOT) -> int:
    """The processors that this process may use, by its affinity and the quotas of its cgroups."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu", root):
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota and period:
                count = min(count, math.ceil(quota / period))
    return count


def available_memory(root: Path = _ROOT) -> int:
    """The bytes of RAM and of swap, within the limits of the process's cgroups.

    A system that overcommits would grant more, and then kill the process for using it.
    """
    meminfo = _read(root / "proc/meminfo")
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+): *(\d+) kB", meminfo)}
    ram = [sizes.get("MemTotal", _UNKNOWN_BYTES)]
    swap = [sizes.get("SwapTotal", 0)]
    both = []
    for folder in _cgroups("memory", root):
        ram += _numbers(folder, "memory.max") + _numbers(folder, "memory.limit_in_bytes")
        swap += _numbers(folder, "memory.swap.max")
        both += _numbers(folder, "memory.memsw.limit_in_bytes")
        # Version 1 also tells of the cgroups that a container cannot see.
        statistics = _read(folder / "memory.stat")
        ram += map(int, re.findall(r"hierarchical_memory_limit (\d+)", statistics))
        both += map(int, re.findall(r"hierarchical_memsw_limit (\d+)", statistics))
    return min([min(ram) + min(swap), *both])
