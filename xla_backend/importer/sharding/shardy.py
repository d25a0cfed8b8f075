"""Partitions a module with Shardy's passes, in another process, since they abort on what they do not expect.

That process stays for later modules. A request and each part of its answer are a length and that many bytes.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from typing import IO

import jaxlib.version

from xla_backend.importer.isolation import child_command

OLDEST_JAXLIB = (0, 12, 1)
"""In earlier versions the passes give wrong answers."""
IS_USABLE = jaxlib.version.__version_info__ >= OLDEST_JAXLIB

_MOST_CHARACTERS_SHOWN = 300


class PartitioningError(Exception):
    """Shardy cannot partition the module."""


@dataclass(frozen=True, kw_only=True)
class Partitioned:
    bytecode: bytes
    """The module of each device."""
    parameter_shardings: tuple[bytes, ...]
    result_shardings: tuple[bytes, ...]


def _write(stream: IO[bytes], data: bytes) -> None:
    stream.write(len(data).to_bytes(8))
    stream.write(data)
    stream.flush()


def _read(stream: IO[bytes]) -> bytes:
    size = int.from_bytes(header := stream.read(8))
    if len(header) < 8 or len(data := stream.read(size)) < size:
        raise EOFError
    return data


class _Partitioner:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command, environment = child_command(__name__)
        pipe = subprocess.PIPE
        # In a session of its own, it does not get the terminal's Ctrl-C.
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment, start_new_session=True
        )

    def ask(self, bytecode: bytes, device_count: int) -> tuple[dict, bytes]:
        assert self.process.stdin and self.process.stdout
        try:
            for part in (b"%d" % device_count, bytecode):
                _write(self.process.stdin, part)
            return json.loads(_read(self.process.stdout)), _read(self.process.stdout)
        except (EOFError, BrokenPipeError):
            status = self.process.wait()
            self._log.seek(0)
            log = self._log.read().decode(errors="replace").partition("*** Check failure")[0].strip()
            cause = f"its passes ended with status {status}: {log[-_MOST_CHARACTERS_SHOWN:]}"
            raise PartitioningError(cause) from None

    def stop(self) -> None:
        with contextlib.suppress(OSError), self._log, self.process:
            self.process.kill()


_idle: list[_Partitioner] = []
_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _stop_idle() -> None:
    for partitioner in _idle:
        partitioner.stop()


def partition(bytecode: bytes, device_count: int) -> Partitioned:
    with _lock:
        while _idle and _idle[-1].process.poll() is not None:
            _idle.pop().stop()
        try:
            partitioner = _idle.pop() if _idle else _Partitioner()
        except OSError as error:
            raise PartitioningError(f"its process cannot start: {error}") from None
    try:
        answer, local = partitioner.ask(bytecode, device_count)
    except BaseException:
        partitioner.stop()
        raise
    _idle.append(partitioner)
    if "error" in answer:
        raise PartitioningError(answer["error"][:_MOST_CHARACTERS_SHOWN])
    parameters, results = (tuple(map(bytes.fromhex, answer[key])) for key in ("parameters", "results"))
    return Partitioned(bytecode=local, parameter_shardings=parameters, result_shardings=results)


def _serve() -> None:
    import resource

    from xla_backend.importer import parsing
    from xla_backend.importer.sharding.shardy_passes import run_passes
    from xla_backend.support.errors import Error

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while True:
        device_count, bytecode = int(_read(sys.stdin.buffer)), _read(sys.stdin.buffer)
        with parsing.borrowed_context(len(bytecode)):
            try:
                module, parameters, results = run_passes(parsing.parse_here(bytecode), device_count)
                answer: dict = {
                    "parameters": [x.hex() for x in parameters],
                    "results": [x.hex() for x in results],
                }
                bytecode = parsing.bytecode_of(module)
            except Error as error:
                answer, bytecode = {"error": str(error)}, b""
        for part in (json.dumps(answer).encode(), bytecode):
            _write(sys.stdout.buffer, part)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve()
