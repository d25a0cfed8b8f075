"""Tuning of the HLO passes."""

from typing import NamedTuple


class PassCosts(NamedTuple):
    """The defaults suit a CPU."""

    storing: int = 0
