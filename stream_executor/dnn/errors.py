"""The library's log, its errors, and the checks that raise them.

The logger `stream_executor.dnn` gets calls at INFO, replaced algorithms at WARNING and refusals at ERROR.
"""

from __future__ import annotations

import functools
import logging
import numbers
import os
import sys
import warnings
from collections.abc import Collection
from typing import Any

_LEVEL, _DESTINATION = "XLA_BACKEND_DNN_LOG_LEVEL", "XLA_BACKEND_DNN_LOG_DESTINATION"
_LEVELS = {"error": logging.ERROR, "warning": logging.WARNING, "info": logging.INFO}


def _handler(destination: str) -> logging.Handler:
    if destination in ("stdout", "stderr"):
        return logging.StreamHandler(getattr(sys, destination))
    try:
        return logging.FileHandler(destination, encoding="utf-8")
    except OSError as error:
        warnings.warn(f"{_DESTINATION} cannot be opened, so stderr is used: {error}", stacklevel=1)
        return logging.StreamHandler(sys.stderr)


@functools.cache
def logger() -> logging.Logger:
    """The logger, which is silent unless the application or the variables, read once, configure it."""
    result = logging.getLogger("stream_executor.dnn")
    result.addHandler(logging.NullHandler())
    level = os.environ.get(_LEVEL, "").lower()
    if level in _LEVELS:
        handler = _handler(os.environ.get(_DESTINATION) or "stderr")
        handler.setFormatter(logging.Formatter("%(asctime)s dnn %(levelname)s %(message)s"))
        result.addHandler(handler)
        result.setLevel(_LEVELS[level])
    elif level:
        warnings.warn(f"{_LEVEL} must be one of {', '.join(_LEVELS)}, not {level!r}", stacklevel=1)
    return result


class DnnError(Exception):
    """The base of the library's errors, and by itself a misuse of a handle. Each is logged as it is made."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        logger().error("%s: %s", type(self).__name__, message)


class BadParameterError(DnnError, ValueError):
    """An argument is malformed or disagrees with another. The message starts with its name."""


class NotSupportedError(DnnError, NotImplementedError):
    """The arguments are valid, but the device or the algorithm cannot do that."""


def require(holds: object, field: str, problem: str) -> None:
    if not holds:
        raise BadParameterError(f"{field}: {problem}")


def require_type(value: object, expected: type, field: str) -> None:
    require(isinstance(value, expected), field, f"expected {expected.__name__}, got {type(value).__name__}")


def require_choice(value: object, choices: Collection[str], field: str) -> None:
    is_choice = isinstance(value, str) and value in choices
    require(is_choice, field, f"{value!r} is not one of {', '.join(choices)}")


def real_number(value: Any, field: str) -> float:
    require(isinstance(value, numbers.Real), field, f"expected a number, got {value!r}")
    return float(value)
