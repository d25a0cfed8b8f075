"""Fetches the next block of an operand from memory while this one is multiplied, a few lines at a time."""

from __future__ import annotations

from codegen.ir import I64, POINTER, U8, Builder, Operand, Value
from codegen.ir.record import Record

CACHE_LINE = 64
"""The bytes in a line of the cache."""

_FETCH = Record(run=POINTER, done=I64, run_bytes=I64, pitch=I64, runs=I64, burst=I64)
"""What is left to fetch: `runs` runs of memory `pitch` apart, less the bytes that are `done` of the first."""


def start_fetch(first: Value, run_bytes: Operand, pitch: int, runs: Operand, burst: int) -> Value:
    """A record for `continue_fetch`, which fetches `burst` lines each time. The memory need not exist."""
    builder = first.builder
    record = builder.local(I64, len(_FETCH.fields))
    fields: dict[str, Operand] = {
        "run": first,
        "done": 0,
        "run_bytes": run_bytes,
        "pitch": pitch,
        "runs": runs,
        "burst": burst,
    }
    for name, value in fields.items():
        _FETCH.store(record, name, value)
    return record


def continue_fetch(builder: Builder, record: Value) -> None:
    """Fetch the next burst into L2."""
    with builder.if_(_FETCH.load(record, "runs") > 0):
        run, done, runs = (builder.variable(_FETCH.load(record, x)) for x in ("run", "done", "runs"))
        run_bytes, pitch, burst = (_FETCH.load(record, x) for x in ("run_bytes", "pitch", "burst"))
        with builder.loop(0, burst, runs=True):
            builder.prefetch(run.value, done.value, U8, level=2)
            is_finished = done.value + CACHE_LINE >= run_bytes
            done.set(builder.select(is_finished, 0, done.value + CACHE_LINE))
            run.set(builder.select(is_finished, builder.offset(run.value, pitch), run.value))
            runs.set(runs.value - is_finished.convert(I64))
        for name, variable in {"run": run, "done": done, "runs": runs}.items():
            _FETCH.store(record, name, variable.value)
