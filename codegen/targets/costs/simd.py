"""Tuning of the schedules for CPUs."""

from typing import NamedTuple


class SimdCosts(NamedTuple):
    """The defaults suit a CPU."""
