"""All that the runtime asks of the C library and the kernel, from Python and from native code.

Other modules use only the plain functions of `c_library.POSIX`. Whatever needs a flag, a structure's layout
or an extension has a name here, and what differs between systems comes from `linux` or `macos`.
Functions that take a builder or its values build native code, and the others act at once.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

from codegen.ir import I64, POINTER, Builder, Function, Operand, Value
from codegen.ir.record import ctype
from stream_executor.host.system.c_library import OPAQUE_WORDS as OPAQUE_WORDS
from stream_executor.host.system.c_library import libc

if sys.platform == "darwin":
    from stream_executor.host.system import macos as _side
else:
    from stream_executor.host.system import linux as _side

PAGE_BYTES = 4096
"""The smallest page of any system. Nothing may need the true size, which is often 16 KB on Arm."""
HUGE_PAGE_BYTES = 2 << 20
LINE_BYTES = 128
"""Data this far apart shares no cache line. It also holds any system's mutex, condition or semaphore."""
STACK_BYTES = 8 << 20
"""The least that a thread of ours should have."""
DEFAULT_FLOAT_ENVIRONMENT = -1
"""`FE_DFL_ENV` in glibc and musl. It is for processors that no Mac has."""
_SIGACTION_WORDS = 32
"""More than any system's `struct sigaction` takes."""

declare = _side.library.declare
call = _side.library.call
function = _side.library.function
free = function("free")

# Libraries


class _Origin(ctypes.Structure):
    """A `Dl_info`."""

    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("symbol", ctypes.c_void_p * 2))


def library_at(address: int) -> tuple[bytes, int] | None:
    """The file of the shared library that an address lies in, and where that is loaded."""
    origin = _Origin()
    return (origin.path, origin.base) if libc.dladdr(ctypes.c_void_p(address), ctypes.byref(origin)) else None


# Memory


def map_pages(byte_count: Value) -> tuple[Value, Value]:
    """The address of new private pages, which `munmap` frees, and whether the system refused them."""
    modes = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    base = call(byte_count.builder, "mmap", 0, byte_count, *modes, -1, 0)
    return base, base.eq(-1)


ask_for_huge_pages = _side.ask_for_huge_pages
available_memory = _side.available_memory
"""The bytes that this process may use."""

# Processors

available_threads = _side.available_threads
"""How many processors this process may use."""
obtain_permission = _side.obtain_permission
"""Ask to use a matrix unit's registers, in all threads and for good. Returns whether that is granted."""

# Time


def _read_clock(builder: Builder, clock: int) -> Value:
    """The address of a `timespec`, whose two words are seconds and nanoseconds."""
    timespec = builder.local(I64, 2)
    call(builder, "clock_gettime", clock, timespec)
    return timespec


def monotonic_nanoseconds(builder: Builder) -> Value:
    """What `time.monotonic_ns` would give."""
    timespec = _read_clock(builder, _side.MONOTONIC_CLOCK)
    return builder.load(I64, timespec) * 10**9 + builder.load(I64, timespec, 1)


def deadline_after(seconds: Value) -> Value:
    """The time limit for a `pthread_cond_timedwait` on a condition from `init_timed_condition`."""
    builder = seconds.builder
    timespec = _read_clock(builder, _side.CONDITION_CLOCK)
    builder.store(builder.load(I64, timespec) + seconds, timespec)
    return timespec


init_timed_condition = _side.init_timed_condition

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


init_semaphore = _side.init_semaphore
"""Make a semaphore at zero in a ctypes object of `LINE_BYTES`. A forked child has to do so again."""
post_semaphore = _side.post_semaphore
"""Build a post, given that object's address. It is safe in a signal's handler."""
wait_for_semaphore = _side.wait_for_semaphore
"""Wait for a post or a signal, without the GIL."""
call_around_forks = _side.call_around_forks
"""Have `fork` itself call three native functions: before it, in the parent and in the child."""

# Threads


def start_thread(thread: Value, routine: Function, argument: Operand) -> Value:
    """Build the start of a thread, which is stored at the address `thread`. Gives whether it started."""
    builder = thread.builder
    attributes = _side.thread_attributes(STACK_BYTES)
    return call(builder, "pthread_create", thread, attributes, builder.address_of(routine), argument).eq(0)


def start_lasting_thread(routine: int, argument: int = 0) -> bool:
    """Start a thread that nobody joins, in the native function at that address. Returns whether it did."""
    thread = ctypes.byref(ctypes.c_void_p())
    return function("pthread_create")(thread, _side.thread_attributes(STACK_BYTES), routine, argument) == 0


def new_thread_key() -> int:
    """A key for `pthread_getspecific`, under which each thread has a pointer of its own, at first null."""
    key = ctype(_side.THREAD_KEY)()
    libc.pthread_key_create(ctypes.byref(key), None)
    return key.value


stack_bytes = _side.stack_bytes
"""Build the size of the calling thread's stack. Asking can mean reading a file."""
raise_default_stack_bytes = _side.raise_default_stack_bytes
"""Give all later threads at least this much, as far as the system has a way."""
