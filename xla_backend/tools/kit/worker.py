"""The parent's handle on a worker process, which turns its crashes and hangs into failures."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from xla_backend.support.errors import ExecutionError
from xla_backend.tools.kit import probes, serving
from xla_backend.tools.kit.trials import RUN_ERROR
from xla_backend.tools.testing.differential import Failure

CRASH, HANG = "crash", "hang"
LOSSES = (CRASH, HANG)
"""The kinds of failure that cost a worker its process."""
_START_SECONDS = 120
_GRACE_SECONDS = 5
"""For a worker to report its own hang."""
_LINES_SHOWN = 40
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {serving.__name__} import main; main()"


class CannotStart(ExecutionError):
    """The platform did not open in a new process."""


class Worker:
    """For one thread. Its process starts when needed, and again after it has been lost."""

    def __init__(self, platform: str, timeout: float) -> None:
        self._platform, self._timeout = platform, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def start(self) -> None:
        if self._is_closed:
            raise CannotStart("the check has ended")
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._connection, other_end = multiprocessing.Pipe()
        arguments = str(other_end.fileno()), self._platform, *sys.path, os.getcwd()
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *arguments],
                pass_fds=[other_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,
            )
        answer = self._answer(max(self._timeout, _START_SECONDS))
        if answer is not None:
            self.stop()
            reason = answer.detail if isinstance(answer, Failure) else answer
            raise CannotStart(f"cannot start {self._platform} in a new process: {reason}")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(devices, *arguments)` returns there, or the `Failure` that ended it."""
        answer = self._ask(function, *arguments)
        # Some drivers refuse all work after one error, which must not count against later cases.
        is_suspect = isinstance(answer, Failure) and answer.kind == RUN_ERROR
        if is_suspect and self._ask(serving.run_probe, probes.order_of_copies, [1]) is not None:
            self.stop()
        return answer

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._process is None:
            self.start()
        self._output.seek(0)  # The process writes at the same position.
        self._output.truncate()
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(serving.encode((function, arguments, self._timeout)))
        return self._answer(self._timeout)

    def _answer(self, timeout: float) -> Any:
        process, start = self._process, time.monotonic()
        assert process is not None
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll(timeout + _GRACE_SECONDS):
                return pickle.loads(self._connection.recv_bytes())
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").partition("\nExtension modules:")[0]
        self.stop()
        # The worker's own timer, which says so when it runs out, may have begun before ours.
        if time.monotonic() - start >= timeout or "Timeout (" in output:
            kind, summary = HANG, f"no answer within {timeout:g} s"
        else:
            code = process.returncode
            kind, summary = CRASH, str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"
        return Failure(kind, "\n".join([summary, *output.strip().splitlines()[-_LINES_SHOWN:]]))

    def stop(self) -> None:
        """End the process, and any that it started."""
        if self._process is not None:
            self._kill()
            self._process.wait()
            self._process = None
            self._connection.close()
            self._output.close()

    def close(self) -> None:
        """From any thread: a call in progress ends as a crash, and no process starts again."""
        self._is_closed = True
        self._kill()

    def _kill(self) -> None:
        if (process := self._process) is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
