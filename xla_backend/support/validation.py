"""Checks of the values that users pass."""

from __future__ import annotations

import numbers
import os
import reprlib
from pathlib import Path
from typing import Any

from xla_backend.support.errors import InvalidArgumentError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120


def require(is_valid: object, name: str, expected: str, value: object) -> None:
    """Unless `is_valid`, raise "NAME must be EXPECTED, not VALUE"."""
    if not is_valid:
        raise InvalidArgumentError(f"{name} must be {expected}, not {_BRIEF.repr(value)}")


def as_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    bounds = f"from {least}" if most is None else f"from {least} to {most}"
    is_valid = is_whole and least <= value and (most is None or value <= most)
    require(is_valid, name, f"a whole number {bounds}", value)
    return int(value)


def as_switch(name: str, value: Any) -> bool:
    """The value as a bool. A string is refused, since "0" would count as true."""
    require(value in (False, True), name, "True or False", value)
    return bool(value)


def as_path(name: str, value: Any) -> Path:
    text = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    require(text and "\0" not in text, name, "a path", value)
    return Path(text)
