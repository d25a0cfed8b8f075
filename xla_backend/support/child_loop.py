"""The child's side of `child_process`. It is a file apart so that a child imports little, and starts fast."""

from __future__ import annotations

import faulthandler
import os
import pickle
from collections.abc import Callable
from typing import Any


def send(message: tuple[Any, ...], stream: Any) -> None:
    pickle.dump(message, stream)
    stream.flush()


def _answer(function: Callable[..., Any], arguments: Any, raises: Any, timeout: Any) -> tuple[Any, Any]:
    """The function's result and its exception, one of which is None."""
    if timeout is not None:
        # It needs no GIL, shows where each thread is stuck, and works even if the parent is gone.
        faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        answer = function(*arguments), None
    except raises as error:
        answer = None, error
    faulthandler.cancel_dump_traceback_later()
    return answer


def serve() -> None:
    """Answer calls until the parent closes the socket."""
    channel = os.dup(0)
    # The socket arrives as standard input, where a called function might read from it.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # It stays open to the very end, so that once it closes the parent finds the exit status.
    with open(channel, "rb", closefd=False) as requests, open(channel, "wb", closefd=False) as answers:
        while requests.peek():
            send(_answer(*pickle.load(requests)), answers)
    os._exit(0)
