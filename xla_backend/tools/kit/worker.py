"""The parent's handle on a worker process, which turns its crashes and hangs into failures."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

from xla_backend.support.child_process import ChildLost, ChildProcess, ChildTimedOut
from xla_backend.support.errors import ExecutionError
from xla_backend.tools.kit import probes, serving
from xla_backend.tools.testing.differential import Failure

CRASH, HANG = "crash", "hang"
LOSSES = (CRASH, HANG)
"""The kinds of failure that cost a worker its process."""
_START_SECONDS = 120
_LINES_SHOWN = 40


class CannotStart(ExecutionError):
    """The platform did not open in a new process."""


def _failure_of(loss: ChildLost, timeout: float) -> Failure:
    if isinstance(loss, ChildTimedOut):
        kind, summary = HANG, f"no answer within {timeout:g} s"
    elif loss.status < 0:
        kind, summary = CRASH, str(signal.strsignal(-loss.status))
    else:
        kind, summary = CRASH, f"exit status {loss.status}"
    lines = loss.log.partition("\nExtension modules:")[0].strip().splitlines()
    return Failure(kind, "\n".join([summary, *lines[-_LINES_SHOWN:]]))


class Worker:
    """Runs functions on a platform's devices in a child process, for one thread.

    The process starts when it is needed, and again after it has been lost.
    """

    def __init__(self, platform: str, timeout: float) -> None:
        self._platform = platform
        self._timeout = timeout
        self._child: ChildProcess | None = None
        self._is_closed = False

    def start(self) -> ChildProcess:
        """Start the process and open the platform there, or raise `CannotStart`."""
        if self._is_closed:
            raise CannotStart("the check has ended")
        self._child = child = ChildProcess([*sys.path, os.getcwd()], leads_session=True)
        timeout = max(self._timeout, _START_SECONDS)
        try:
            reason = child.call(serving.start_worker, self._platform, raises=(), timeout=timeout)
        except ChildLost as loss:
            reason = _failure_of(loss, timeout).detail
        if reason is not None:
            self.stop()
            raise CannotStart(f"cannot start {self._platform} in a new process: {reason}")
        return child

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(devices, *arguments)` returns there, or the `Failure` that ended it."""
        answer = self._ask(function, *arguments)
        # Some drivers refuse all work after one error, which must not count against later cases.
        is_suspect = isinstance(answer, Failure) and answer.kind == serving.RUN_ERROR
        if is_suspect and self._ask(serving.run_probe, probes.order_of_copies, [1]) is not None:
            self.stop()
        return answer

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        child = self._child or self.start()
        request = serving.encode((function, arguments))
        try:
            return pickle.loads(child.call(serving.answer, request, raises=(), timeout=self._timeout))
        except ChildLost as loss:
            self.stop()
            return _failure_of(loss, self._timeout)

    def stop(self) -> None:
        """End the process, and any that it started."""
        if self._child is not None:
            self._child.stop()
            self._child = None

    def close(self) -> None:
        """End the worker from any thread. A call in progress ends as a crash, and no process starts again."""
        self._is_closed = True
        if (child := self._child) is not None:
            child.kill()
