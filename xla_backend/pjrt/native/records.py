"""What the API's opaque pointers point at."""

from __future__ import annotations

from codegen.ir import I32, I64, POINTER
from codegen.ir.record import Record

ERROR = Record(function_table=POINTER, code=I64, size=I64)
"""The message follows. The API wants the first word of an error or a memory to be a table or null."""

OBJECT = Record(function_table=POINTER, answers=POINTER, python_object=POINTER)
"""A client, device, memory or executable. `answers` is an array of `ANSWER`: see `pjrt.answers`."""
ANSWER = Record(data=POINTER, size=I64)

MEMORY = Record(**OBJECT.fields, device=POINTER, is_host=I64)
"""`is_host`: whether arrays in it are blocks of the host heap, rather than Python objects."""

EXECUTABLE = Record(
    **OBJECT.fields,
    references=I64,
    program=POINTER,
    parameter_count=I64,
    parameters=POINTER,
    result_count=I64,
    results=POINTER,
    out_of_memory_message=POINTER,
    execute_donating=POINTER,
    execute_team=POINTER,
    device_count=I64,
    job=POINTER,
)
"""`parameters` and `results` are arrays of `SLOT`, those of one device after those of another.

With a native entry, a program for one device has a `program`. One for several has `execute_team`, which
takes the place of the API's function, and the `JOB` from which each call's is copied. If the program has
aliases, `execute_donating` comes before all that.
"""

ARRAY = Record(type=I32, rank=I64, dimensions=POINTER, byte_size=I64, memory=POINTER)
SLOT = Record(**ARRAY.fields, alias=I64)
"""`alias` is the parameter whose memory a result takes, or -1."""

BUFFER = Record(
    **ARRAY.fields, references=I64, state=I64, data=POINTER, owner=POINTER, event=POINTER, hold=I64
)
"""The dimensions follow.

references  keep this record.
state       keeps the contents: `ALIVE` until deleted or donated, plus `USE` for each call, transfer or
            NumPy view that reads them.
data        the contents on the host heap, or else null, and
owner       a reference to their `DeviceArray`.
event       the work that defines the contents; on the host heap, null if that has succeeded.
hold        the hold on signals during which it was donated, or 0.
"""
ALIVE, USE = 1, 2

EVENT = Record(references=I64, waiters=POINTER, error=POINTER)
"""`waiters` is a list of `NODE`, or `READY` once the event is complete."""
READY = 1

NODE = Record(next=POINTER, callback=POINTER, data=POINTER)
"""A malloc'd element of a lock-free list."""

READ = Record(buffer=POINTER, destination=POINTER, event=POINTER)
"""A malloc'd request to copy a buffer to the host. It holds a use, and references to buffer and event."""

FRAME = Record(arguments=POINTER, handler=I64, attempt=I64, error=POINTER)
"""One call through the trampoline."""
