"""What the API's opaque pointers point at."""

from __future__ import annotations

import ctypes

from codegen.ir import I32, I64, POINTER
from codegen.ir.record import Record

ERROR = Record(function_table=POINTER, code=I64, size=I64)
"""An error, whose message follows. The API wants its first word, and a memory's, to be a table or null."""

OBJECT = Record(function_table=POINTER, answers=POINTER, python_object=POINTER)
"""A client, device, memory or executable. `answers` is an array of `ANSWER`: see `table.ApiObject`."""
ANSWER = Record(data=POINTER, size=I64)

MEMORY = Record(**OBJECT.fields, device=POINTER, is_host=I64)
"""A device's memory. If it `is_host`, its arrays are blocks of the host heap, and else Python objects."""

EXECUTABLE = Record(
    **OBJECT.fields,
    references=I64,
    program=POINTER,
    parameter_count=I64,
    parameters=POINTER,
    result_count=I64,
    results=POINTER,
    out_of_memory_message=POINTER,
    own_execute=POINTER,
    execute_team=POINTER,
    execute_quickly=POINTER,
    device_count=I64,
    job=POINTER,
    is_timed=I64,
    expected_time=I64,
    longest_time=I64,
    awaited_streak=I64,
)
"""A loaded program. `parameters` and `results` are arrays of `SLOT`, one device's after another's.

With a native entry, a program for one device has a `program`. One for several has `execute_team`, which
takes the place of the API's function, and the `JOB` from which each call's is copied. Without one, it may
have the `execute_quickly` of `quick_calls`. With aliases, its `own_execute` comes before all that.

expected_time   the nanoseconds of its latest run if it `is_timed`, and at first an estimate. While that is 0,
                its calls never join the queue of `background`.
awaited_streak  how many of its calls in a row were awaited at once, or are taken to have been.
"""

ARRAY = Record(type=I32, rank=I64, dimensions=POINTER, byte_size=I64, memory=POINTER, layout=POINTER)
"""`dimensions` are in JAX's order, and `layout` is a handle from `pjrt.layouts`."""
SLOT = Record(**ARRAY.fields, alias=I64)
"""A parameter or a result. `alias` is the parameter whose memory a result takes, or -1."""

BUFFER = Record(
    **ARRAY.fields,
    references=I64,
    state=I64,
    data=POINTER,
    owner=POINTER,
    borrowed=POINTER,
    event=POINTER,
    hold=I64,
)
"""An array on a device. Its dimensions follow.

references  keep this record.
state       keeps the contents: `ALIVE` until deleted or donated, plus `USE` for each call, transfer or
            NumPy view that reads them, plus `QUEUED_USE` for each queued call that reads or fills them.
data        the contents on the host heap, or else null, and
owner       a reference to their `DeviceArray`.
borrowed    if the contents are another library's, a reference to what keeps them. They are never donated.
event       the work that defines the contents; on the host heap, null if that succeeded before the
            buffer was made.
hold        the hold on signals during which it was donated, or 0.
"""
ALIVE, USE, QUEUED_USE = 1, 2, 1 << 32

EVENT = Record(references=I64, waiters=POINTER, error=POINTER)
"""The end of some work. `waiters` is a list of `NODE`, or `READY` once the event is complete."""
READY = 1

NODE = Record(next=POINTER, callback=POINTER, data=POINTER)
"""A malloc'd element of a lock-free list."""

READ = Record(buffer=POINTER, destination=POINTER, event=POINTER, rank=I64)
"""A malloc'd request to copy a buffer to the host. It holds a use, and references to buffer and event.

`rank` dimensions follow, from the fastest varying in the destination. With none, that is row-major.
"""

LAUNCH = Record(job=POINTER, executable=POINTER, status=I32)
"""Asks Python to do a `JOB` that has no team, or finds its team busy."""

FRAME = Record(arguments=POINTER, handler=I64, attempt=I64, error=POINTER)
"""One call through the trampoline."""

VALUE_READER_GLOBALS = ctypes.c_void_p()
"""The address of `value_reader_globals`. A client sets it, as code may be built before JAX is there."""
