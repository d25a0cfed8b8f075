"""Counters that a profiled program keeps in the memory that its context's `profile` points to.

That memory is an array of int64. First comes the number of events so far, then room for `MOST_EVENTS` events,
each a site with its start and end, and then the calls and nanoseconds of each site.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from codegen.ir import I32, I64, POINTER, Builder, Function, KernelModule, Value

MOST_EVENTS = 1 << 15
FIRST_SITE = 1 + 3 * MOST_EVENTS


def _clock(module: KernelModule) -> Function:
    """`f()` is the time in nanoseconds."""
    builder = Builder(module, "clock", [], I64)
    now = builder.local(I64, 2)
    builder.call(module.external("clock_gettime", [I32, POINTER], I32), time.CLOCK_MONOTONIC, now)
    builder.return_(builder.load(I64, now) * 10**9 + builder.load(I64, now, 1))
    return builder.function


def _recorder(module: KernelModule) -> Function:
    """`f(profile, site, start)` counts a call that ends now, and adds its event if there is room."""
    builder = Builder(module, "record", [POINTER, I64, I64])
    profile, site, start = builder.parameters
    end = builder.call(module.once(_clock))
    one = builder.constant(1, I64)
    builder.atomic_update("add", builder.offset(profile, site * 2 + FIRST_SITE, I64), one)
    builder.atomic_update("add", builder.offset(profile, site * 2 + FIRST_SITE + 1, I64), end - start)
    event = builder.atomic_update("add", profile, one)
    with builder.if_(event < MOST_EVENTS):
        builder.store(builder.pack([site, start, end]), profile, event * 3 + 1)
    return builder.function


@contextmanager
def timed(profile: Value, site: int) -> Iterator[None]:
    """Count and time the code built inside."""
    builder = profile.builder
    start = builder.call(builder.module.once(_clock))
    yield
    builder.call(builder.module.once(_recorder), profile, site, start)


@contextmanager
def counted(profile: Value, site: int) -> Iterator[None]:
    """Count code that is too short to time. Concurrent calls of the program may lose counts."""
    yield
    place = FIRST_SITE + 2 * site
    profile.builder.store(profile.builder.load(I64, profile, place) + 1, profile, place)
