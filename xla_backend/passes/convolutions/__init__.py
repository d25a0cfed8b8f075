"""The passes that turn convolutions into calls of a DNN library."""

from __future__ import annotations

from xla_backend.passes.base import HloPass, OnlyWith


def if_convolutions(*passes: HloPass) -> list[HloPass]:
    """The passes, which a program with no convolution then skips."""
    return [OnlyWith(("convolution", "convolution_call"), x) for x in passes]
