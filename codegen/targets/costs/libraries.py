"""Tuning of which work goes to a device's libraries."""

from typing import NamedTuple


class LibraryCosts(NamedTuple):
    """The defaults suit a CPU."""
