"""The library's errors, and the checks that raise them."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any

from stream_executor.dnn.log import logger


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
