"""Runs kernels from a table, so that the code for any number of them is one small loop.

A table is a list of records, one for each sweep. It holds no address, but refers to a *frame*, an array of
pointers that its caller fills: `FRAME_FIELDS`, and then the symbols that the table names.

A round of several strands is a record like any other, whose task runs one *share*: some of the records that
follow it. While the program is watched the walker runs those itself, in turn, so that each has its own time.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from codegen.ir import I64, POINTER, VOID, Builder, Function, KernelModule, Value
from codegen.ir.record import Record
from codegen.simd.context import CONTEXT
from codegen.simd.probes import call_probe
from xla_backend.backends.native.nodes import Kernel, Round
from xla_backend.backends.native.rounds import most_tasks

MOST_POINTERS = 64
"""The size of the walker's closure."""
FRAME_FIELDS = ("frame", "arguments", "results", "workspace", "table")
"""The first three are arrays of pointers, in which a `Place` finds its base."""

_RECORD = Record(following=I64, function=I64, task_count=I64, site=I64, stride=I64, pointer_count=I64)
"""A `Place` follows for each pointer. Positions count bytes from the start of the table.

following  the position of the next record that the same walk runs.
function   the task's number in the frame.
site       what its probe reports, or one of the two values below.
stride     what each worker of a round adds to the last pointer, so that all use the same part of the scratch.
"""
NO_SITE = -1
_ROUND = -2
_SHARE = Record(first=I64, stop=I64, task=I64)
"""One task of a round: that task of each record from one position up to another."""
_WORD_BYTES = 8


class Place(NamedTuple):
    """The address `frame[array][number] + offset`."""

    array: int
    number: int
    offset: int = 0


_PLACE = Record(**dict.fromkeys(Place._fields, I64))
_ROUND_BYTES = _RECORD.byte_size + 2 * _PLACE.byte_size


def in_frame(name: str, offset: int = 0) -> Place:
    """A place that lies so far beyond one of the `FRAME_FIELDS`."""
    return Place(0, FRAME_FIELDS.index(name), offset)


class TableWriter:
    """Lists kernels. `places` gives each one's pointers, and `site` its number for the probes."""

    def __init__(
        self,
        module: KernelModule,
        places: Callable[[TableWriter, Kernel], Sequence[Place]],
        site: Callable[[Kernel], int],
    ) -> None:
        self.symbols: dict[Hashable, int] = {}
        """Whatever else the frame must point to, with its number there."""
        self._module = module
        self._places = places
        self._site = site
        self._words: list[int] = []

    @property
    def position(self) -> int:
        return len(self._words) * _WORD_BYTES

    def content(self) -> np.ndarray:
        # Offsets that wrap belong to a workspace that can never be allocated.
        return np.array([word % (1 << 64) for word in self._words], np.uint64)

    def symbol(self, key: Hashable) -> Place:
        return Place(0, self.symbols.setdefault(key, len(FRAME_FIELDS) + len(self.symbols)))

    def _add_record(
        self, function: Function, task_count: int, site: int, stride: int, places: Sequence[Place]
    ) -> None:
        following = self.position + _RECORD.byte_size + len(places) * _PLACE.byte_size
        self._words += following, self.symbol(function).number, task_count, site, stride, len(places)
        for place in places:
            self._words += place

    def _add_kernel(self, kernel: Kernel, stride: int = 0) -> None:
        sweeps = kernel.code.sweeps
        places = self._places(self, kernel)
        sites = [NO_SITE] * (len(sweeps) - 1) + [self._site(kernel)]
        for sweep, function, site in zip(sweeps, kernel.functions, sites, strict=True):
            self._add_record(function, sweep.task_count, site, stride, places)

    def add(self, strands: Round) -> None:
        if len(strands) == 1:
            for kernel in strands[0]:
                self._add_kernel(kernel)
            return
        start = len(self._words)
        task_count = sum(most_tasks(strand[0]) for strand in strands)
        pointers = [in_frame("frame"), in_frame("table", self.position + _ROUND_BYTES)]
        self._add_record(self._module.once(_build_share), task_count, _ROUND, 0, pointers)
        shares_start = len(self._words)
        self._words += [0] * (task_count * len(_SHARE.fields))
        codes = (kernel.code for strand in strands for kernel in strand)
        private = {code: code.private_bytes for code in codes if code.private_bytes and not code.shared_bytes}
        widest = max(private.values(), default=0)
        shares: list[int] = []
        for strand in strands:
            first = self.position
            for kernel in strand:
                self._add_kernel(kernel, widest - private.get(kernel.code, widest))
            for task in range(most_tasks(strand[0])):
                shares += first, self.position, task
        self._words[shares_start : shares_start + len(shares)] = shares
        self._words[start] = self.position


def _field(frame: Value, name: str) -> Value:
    return frame.builder.load(POINTER, frame, FRAME_FIELDS.index(name))


def _resolve(frame: Value, record: Value, closure: Value) -> Value:
    """Fill a closure with a record's pointers, and give its task."""
    builder = frame.builder
    with builder.loop(0, _RECORD.load(record, "pointer_count"), runs=True) as number:
        place = builder.offset(record, number * _PLACE.byte_size + _RECORD.byte_size)
        array = builder.load(POINTER, frame, _PLACE.load(place, "array"))
        base = builder.load(POINTER, array, _PLACE.load(place, "number"))
        builder.store(builder.offset(base, _PLACE.load(place, "offset")), closure, number)
    return builder.load(POINTER, frame, _RECORD.load(record, "function"))


def _build_share(module: KernelModule) -> Function:
    """The task of a round. Its closure holds the frame and the round's shares."""
    builder = Builder(module, "share", [POINTER, module.index_type, module.index_type])
    pointers, number, worker = builder.parameters
    frame, shares = (builder.load(POINTER, pointers, position) for position in range(2))
    share = builder.offset(shares, number * _SHARE.byte_size)
    closure = builder.local(POINTER, MOST_POINTERS)
    position = builder.variable(_SHARE.load(share, "first"))
    with builder.forever():
        record = builder.offset(_field(frame, "table"), position.value)
        function = _resolve(frame, record, closure)
        last = _RECORD.load(record, "pointer_count") - 1
        distance = worker * builder.index(_RECORD.load(record, "stride"))
        builder.store(builder.offset(builder.load(POINTER, closure, last), distance), closure, last)
        builder.call_indirect(function, VOID, closure, builder.index(_SHARE.load(share, "task")), worker)
        position.set(_RECORD.load(record, "following"))
        builder.break_if(position.value.eq(_SHARE.load(share, "stop")))
    return builder.function


def build_walker(module: KernelModule) -> Function:
    """`walk(frame, table_bytes, Context *, int64 *watch)` runs a table, with probes while `*watch > 0`."""
    builder = Builder(module, "walk", [POINTER, I64, POINTER, POINTER])
    frame, stop, context, watch = builder.parameters
    closure = builder.local(POINTER, MOST_POINTERS)
    position = builder.variable(0, I64)
    with builder.forever():
        record = builder.offset(_field(frame, "table"), position.value)
        position.set(_RECORD.load(record, "following"))
        site = builder.select(builder.load(I64, watch) > 0, _RECORD.load(record, "site"), NO_SITE)
        with builder.if_(site.eq(_ROUND)):
            position.set(_SHARE.load(builder.offset(record, _ROUND_BYTES), "first"))
        with builder.else_():
            function = _resolve(frame, record, closure)
            task_count = builder.index(_RECORD.load(record, "task_count"))
            _run_tasks(context, function, closure, task_count)
            with builder.if_(site.ne(NO_SITE)):
                call_probe(context, site)
        builder.break_if(position.value.eq(stop))
    return builder.function


def _run_tasks(context: Value, function: Value, closure: Value, task_count: Value) -> None:
    builder = context.builder
    with builder.if_(task_count.eq(1)):
        builder.call_indirect(function, VOID, closure, builder.index(0), builder.index(0))
    with builder.else_():
        run, pool = (CONTEXT.load(context, name) for name in ("parallel_for", "pool"))
        builder.call_indirect(run, VOID, pool, function, closure, task_count)
