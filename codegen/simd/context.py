"""The calling convention of a whole program on a CPU.

    int32 entry(void *const arguments[], void *const results[], void *workspace, Context *context)

Arrays are dense, row-major and aligned to their element; an empty one may have any address. The
workspace is aligned to 64 and keeps nothing between calls. The entry returns a `Status`.
"""

from __future__ import annotations

import enum

from codegen.ir.record import Record
from codegen.ir.types import I32, I64, POINTER

ENTRY_PARAMETERS = (POINTER,) * 4


class Status(enum.IntEnum):
    """How a call of the entry ended."""

    OK = 0
    CANCELLED = 1
    CUSTOM_CALL_FAILED = 2


CONTEXT = Record(
    parallel_for=POINTER,
    pool=POINTER,
    custom_calls=POINTER,
    cancel=POINTER,
    error=POINTER,
    profile=POINTER,
    device_id=I32,
    member=POINTER,
    run_id=I64,
    step_start=I64,
    loop_events=I64,
)
"""What a program needs from the runtime. Each running call has its own.

parallel_for  `void (void *pool, task, void *closure, intptr count)` calls
              `void task(void *closure, intptr index, intptr worker)` once for each index below `count`, and
              returns when all are done. Tasks that run at the same time get different workers, each below
              the thread count for which the workspace was sized.
custom_calls  an array of `CUSTOM_CALL`, in the order in which the compiler listed the calls.
cancel        an int32 that loops poll; once it is not zero the entry returns `CANCELLED`.
error         where a failing custom call may leave something for the caller; the program never reads it.
profile       a `probes.PROFILE`, if the program has probes.
member        for collectives: this device's record in the team that runs the program, or null.
run_id        for custom calls: a number that only the devices of this one execution share.
step_start    for the probes: when the current step began. It is 0 until a probe has recorded.
loop_events   for the probes: how many more events the current loop may record. It starts as 0.
"""

CUSTOM_CALL = Record(function=POINTER, data=POINTER)
"""A custom call's target, which returns 0 on success:
`int32 function(void *data, void *const operands[], void *const results[], Context *)`."""
