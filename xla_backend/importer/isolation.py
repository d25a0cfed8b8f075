"""Parses a module in another process.

XLA's reader of HLO text aborts on many mistakes, and MLIR's reader of bytecode can crash on a damaged
file. The other process hands back verified bytecode, so that this one never reads the original.
"""

from __future__ import annotations

import os
import subprocess
import sys

from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_ERRORS_BY_EXIT_CODE = {64: InvalidArgumentError, 65: UnsupportedError}
_MOST_CHARACTERS_SHOWN = 1000


def child_command(module_name: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module as a script, with the packages of this process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return [sys.executable, "-P", "-m", module_name], environment


def parse_elsewhere(source: bytes) -> bytes:
    """The module as MLIR bytecode."""
    command, environment = child_command(__name__)
    try:
        child = subprocess.run(command, input=source, capture_output=True, env=environment)
    except OSError as error:
        raise UnsupportedError(f"cannot start the process that reads the module: {error}") from None
    if child.returncode in _ERRORS_BY_EXIT_CODE:
        raise _ERRORS_BY_EXIT_CODE[child.returncode](child.stdout.decode(errors="replace"))
    if child.returncode:
        log = child.stderr.decode(errors="replace").partition("*** Check failure")[0].strip()
        cause = f"jaxlib's reader ended with status {child.returncode}"
        raise InvalidArgumentError(f"malformed module: {cause}\n{log[-_MOST_CHARACTERS_SHOWN:]}".strip())
    return child.stdout


def _main() -> int:
    import resource

    from xla_backend.importer import parsing

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with parsing.borrowed_context(0):
        try:
            sys.stdout.buffer.write(parsing.bytecode_of(parsing.parse_here(sys.stdin.buffer.read())))
        except (InvalidArgumentError, UnsupportedError) as error:
            sys.stdout.buffer.write(str(error).encode(errors="replace"))
            return next(code for code, kind in _ERRORS_BY_EXIT_CODE.items() if isinstance(error, kind))
    return 0


if __name__ == "__main__":
    sys.exit(_main())
