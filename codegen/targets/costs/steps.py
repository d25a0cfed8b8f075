"""Tuning of how backends join kernels into a program."""

from typing import NamedTuple


class StepCosts(NamedTuple):
    """The defaults suit a CPU."""
