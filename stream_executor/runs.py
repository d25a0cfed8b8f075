"""Tells the custom calls of a program that Python steers which execution they belong to."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Run(NamedTuple):
    """One execution of a program, as one device sees it."""

    id: int
    """The same on all devices of one execution, and on no other. Native launches count theirs from 1."""
    device_ordinal: int


new_run_id = itertools.count(1 << 62).__next__

_current: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


def current_run() -> Run:
    """The execution that the caller is part of. Outside any, each call is one of its own."""
    return _current.get() or Run(new_run_id(), 0)


def within(run: Run, work: Callable[..., Result], *arguments: Any) -> Result:
    token = _current.set(run)
    try:
        return work(*arguments)
    finally:
        _current.reset(token)


def in_current_run(work: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
    """The work in a form for another thread, such as a stream's."""
    return functools.partial(within, current_run(), work, *arguments)
