"""The logger `stream_executor.dnn`: calls at INFO, replaced algorithms at WARNING and refusals at ERROR."""

from __future__ import annotations

import functools
import logging
import os
import sys
import warnings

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
