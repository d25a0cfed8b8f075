"""The probes by which a program on a CPU tells when its steps run, so that it can be traced at any time.

A probe is a call of `void probe(Context *, int64 site)`, which does nothing unless the program is watched.
If it is, the probe notes that the site has run since the context's `step_start`, and moves that to now.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from codegen.ir import I64, POINTER, VOID, Value
from codegen.ir.record import Record
from codegen.simd.context import CONTEXT

PROFILE = Record(probe=POINTER, program=I64, totals=POINTER, log=POINTER)
"""What a context's `profile` points to.

probe    the address of a word that holds the address of the probe.
program  a number for the program's events.
totals   in a profiled program, two int64 for each site: its calls and nanoseconds. Otherwise null.
log      in a profiled program, where it keeps its own events. Otherwise null.
"""

STEP_BEGINS = -1
"""In place of a site: the time since the last probe belongs to no step."""
LOOP_BEGINS = -2
"""Likewise, before an outermost loop. The probe also sets the context's `loop_events`."""


def call_probe(context: Value, site: Value) -> None:
    """Call the probe from code that has no `Probes`, and has found from their `watch` that it should."""
    builder = context.builder
    probe = builder.load(POINTER, PROFILE.load(CONTEXT.load(context, "profile"), "probe"))
    builder.call_indirect(probe, VOID, context, site)


class Probes:
    """Emits the probes of one function. Steps that follow one another share the probe between them.

    Inside loops a probe is called only while `loop_events` is positive, and so costs one test otherwise.
    A program that `is_profiled` calls them all, and also times its inner loops and counts inlined kernels.
    """

    def __init__(self, context: Value, is_profiled: bool) -> None:
        self.is_profiled = is_profiled
        self._context = context
        self._builder = builder = context.builder
        self._profile = CONTEXT.load(context, "profile")
        self._probe = builder.load(POINTER, PROFILE.load(self._profile, "probe"))
        self.follows_probe = False
        """Whether next to no time has passed here since a probe. Whoever emits other code keeps it right."""

    def _call(self, site: int, in_loop: bool) -> None:
        builder = self._builder
        is_guarded = in_loop and not self.is_profiled
        with builder.if_(CONTEXT.load(self._context, "loop_events") > 0) if is_guarded else nullcontext():
            builder.call_indirect(self._probe, VOID, self._context, builder.constant(site, I64))
        self.follows_probe = True

    def _begin_step(self, in_loop: bool) -> None:
        if not self.follows_probe:
            self._call(STEP_BEGINS, in_loop)

    def watch(self, in_loop: bool) -> Value:
        """Begin steps that call their own probes, for as long as the int64 at this address is positive."""
        self._begin_step(in_loop)
        is_guarded = in_loop and not self.is_profiled
        return CONTEXT.address(self._context, "loop_events" if is_guarded else "step_start")

    @contextmanager
    def timed(self, site: int, in_loop: bool) -> Iterator[None]:
        """Time the kernel or call that is built inside."""
        self._begin_step(in_loop)
        yield
        self._call(site, in_loop)

    @contextmanager
    def timed_loop(self, site: int, in_loop: bool) -> Iterator[None]:
        """Time the loop that is built inside."""
        self._call(STEP_BEGINS if in_loop else LOOP_BEGINS, in_loop)
        start = CONTEXT.load(self._context, "step_start")
        yield
        CONTEXT.store(self._context, "step_start", start)
        self._call(site, in_loop)

    @contextmanager
    def counted(self, site: int) -> Iterator[None]:
        """Count code that is too short to time. Concurrent calls of the program may lose counts."""
        yield
        totals = PROFILE.load(self._profile, "totals")
        self._builder.store(self._builder.load(I64, totals, 2 * site) + 1, totals, 2 * site)
        self.follows_probe = False
