"""What a profiled executable reports, whatever its platform."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.units import MatrixUnit
from xla_backend.hlo.ir import Instruction


@dataclass(frozen=True, kw_only=True)
class Site:
    """A place in a profiled program that runs a kernel, a call, a copy or a loop."""

    instruction: Instruction | None
    """None for a copy."""
    copied_bytes: int = 0
    parent: int | None = None
    """The number of the loop's site that this one lies in."""
    is_timed: bool = True
    """Whether it has a clock of its own. If not, its time is part of the loop's own."""
    unit: MatrixUnit | None = None
    """What its kernel multiplies on. A product with none uses plain multiply-adds, or is a library's."""


@dataclass(frozen=True, kw_only=True)
class Timings:
    """The calls and seconds of each site, over all runs so far. A loop's time includes its body's."""

    sites: Sequence[Site]
    calls: Sequence[int]
    seconds: Sequence[float]
    events: Sequence[tuple[int, float, float]]
    """Some or all of the calls: the site's number, and the start and end in seconds."""
