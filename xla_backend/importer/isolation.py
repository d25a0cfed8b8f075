"""Parses a module in a child process, which may crash without harm.

XLA's reader of HLO text aborts on many mistakes, and MLIR's reader of bytecode can crash on a damaged
file. The child hands back verified bytecode, so that this process never reads the original.
Each module gets a new child, since a damaged one may have corrupted the last.
"""

from __future__ import annotations

import sys

from xla_backend.importer import parsing
from xla_backend.importer.bindings import bytecode_of
from xla_backend.support.child_process import ChildCrashed, ChildProcess, forbid_core_dump
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_MOST_CHARACTERS_SHOWN = 1000


def describe_crash(crash: ChildCrashed, most_characters: int) -> str:
    """The end of what jaxlib printed before it crashed, without the native stack."""
    return crash.log.partition("*** Check failure")[0].strip()[-most_characters:]


def _verified_bytecode(source: str | bytes) -> bytes:
    forbid_core_dump()
    # This size retires the context, so that a heap too corrupt to free it crashes before we answer.
    with parsing.borrowed_context(sys.maxsize):
        return bytecode_of(parsing.parse_here(source))


def parse_elsewhere(source: str | bytes) -> bytes:
    """The module as MLIR bytecode."""
    try:
        child = ChildProcess()
    except OSError as error:
        raise UnsupportedError(f"cannot start the process that reads the module: {error}") from None
    try:
        with child:
            return child.call(_verified_bytecode, source, raises=(InvalidArgumentError, UnsupportedError))
    except ChildCrashed as crash:
        cause = f"jaxlib's reader ended with status {crash.status}"
        log = describe_crash(crash, _MOST_CHARACTERS_SHOWN)
        raise InvalidArgumentError(f"malformed module: {cause}\n{log}".strip()) from None
