"""Tuning of the schedules for grids."""

from typing import NamedTuple


class GridCosts(NamedTuple):
    """The defaults suit a CPU."""
