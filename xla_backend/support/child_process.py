"""Calls functions in a child Python, so that native code which aborts or hangs cannot take us with it.

A call and its answer are each one pickle on a socket. Untrusted data must travel inside them, as `bytes`.
Whatever the child prints goes to a log instead.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

from xla_backend.support import child_loop

T = TypeVar("T")

_MAIN = f"import sys; sys.path[:0] = sys.argv[1:]; from {child_loop.__name__} import serve; serve()"
_GRACE_SECONDS = 5
"""The time that a child gets, after a timeout, to report where it hangs."""


class ChildLost(Exception):
    """The child ended without an answer. Its `status` is negative for a signal, as in `subprocess`."""

    def __init__(self, status: int, log: str) -> None:
        super().__init__(status, log)
        self.status = status
        self.log = log


class ChildCrashed(ChildLost):
    """The child died, or raised an exception that the caller did not expect."""


class ChildTimedOut(ChildLost):
    """The call took too long. The log shows where each thread was."""


def _new_log() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # It needs no writable folder.
        return open(os.memfd_create("log"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class ChildProcess:
    """A child Python that takes any number of calls, from one thread at a time. A `with` block stops it.

    It starts at once, in the background. Ctrl-C does not reach it, but the interrupted call stops it.
    It looks for modules in `path`, by default ours. One that `skips_site` starts faster, and finds nothing
    else but the standard library. With one that `leads_session`, the processes that it started end too.
    """

    def __init__(
        self, path: Sequence[Any] | None = None, *, skips_site: bool = False, leads_session: bool = False
    ) -> None:
        self.log = ""
        """What the child printed up to the end of the last call, and since the one before."""
        self._leads_session = leads_session
        command = [sys.executable, "-uPS" if skips_site else "-uP", "-c", _MAIN, *map(str, path or sys.path)]
        with contextlib.ExitStack() as files:
            self._log_file = files.enter_context(_new_log())
            self._socket, other_end = map(files.enter_context, socket.socketpair())
            for end in (self._socket, other_end):
                end.setblocking(True)  # In spite of `socket.setdefaulttimeout`.
            self._stream = files.enter_context(self._socket.makefile("rwb"))
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            try:
                if not leads_session:  # A session of its own is out of the terminal's reach anyway.
                    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # The child inherits this.
                self._process = subprocess.Popen(
                    command,
                    stdin=other_end.fileno(),
                    stdout=self._log_file,
                    stderr=self._log_file,
                    start_new_session=leads_session,
                )
                _children.add(self)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            other_end.close()
            self._files = files.pop_all()

    def __enter__(self) -> ChildProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        raises: tuple[type[Exception], ...] = (Exception,),
        timeout: float | None = None,
    ) -> T:
        """Call a function in the child, which imports it by its name. `timeout` is in seconds.

        An exception among `raises` is raised here, and the child lives on. Any other one is a crash.
        """
        try:
            result, error = self._exchange((function, arguments, raises, timeout), timeout)
        except BaseException:
            self.stop()
            raise
        if error is not None:
            raise error
        return result

    def _exchange(self, request: tuple[Any, ...], timeout: float | None) -> tuple[Any, Exception | None]:
        start = time.monotonic()
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
            child_loop.send(request, self._stream)
            if timeout is None or poller.poll(1000 * (timeout + _GRACE_SECONDS)):
                answer = pickle.load(self._stream)
                self._take_log()
                return answer
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status = self._process.wait()
        self._take_log()
        # The child's own timer, which says so when it runs out, need not agree with our clock.
        is_late = timeout is not None and (time.monotonic() - start >= timeout or "Timeout (" in self.log)
        raise (ChildTimedOut if is_late else ChildCrashed)(status, self.log)

    def _take_log(self) -> None:
        self._log_file.seek(0)
        self.log = self._log_file.read().decode(errors="replace")
        self._log_file.seek(0)  # The child writes at the same position.
        self._log_file.truncate()

    def kill(self) -> None:
        """End the child from any thread. A call in progress ends as a crash."""
        if self in _children:
            if self._leads_session:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            else:
                self._process.kill()

    def stop(self) -> None:
        """End the child, wait for it, and close its files."""
        self.kill()
        self._process.wait()
        _children.discard(self)
        with contextlib.suppress(OSError):  # A part of a request may be unsent.
            self._files.close()


_children: set[ChildProcess] = set()
"""Those that this process has started and not yet stopped."""
os.register_at_fork(after_in_child=_children.clear)


@atexit.register
def _end_children() -> None:
    for child in list(_children):
        child.kill()
        child._process.wait()


class ChildPool:
    """Children that stay for later calls, since starting one takes longer than most calls. Thread-safe."""

    def __init__(self, start: Callable[[], ChildProcess]) -> None:
        self._start = start
        self._idle: list[ChildProcess] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    def _take(self) -> ChildProcess:
        with contextlib.suppress(IndexError):
            while not (child := self._idle.pop()).is_running:
                child.stop()
            return child
        return self._start()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[ChildProcess]:
        """A child that no other thread has. It goes back to the pool unless it has been stopped."""
        child = self._take()
        try:
            yield child
        finally:
            if child in _children:
                self._idle.append(child)


def forbid_core_dump() -> None:
    """For a function in a child whose crash is an ordinary outcome."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
