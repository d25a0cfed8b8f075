"""Bounds on a program, far above real use, so that one beyond them is refused at once."""

from __future__ import annotations

import numpy as np

from xla_backend.support.errors import UnsupportedError

MOST_FILE_BYTES = 4 << 30
DEEPEST_BRACKETS = 1000
"""How deep brackets may nest. MLIR's parser recurses on them, and a stack overflow ends the process."""
DEEPEST_NESTING = 100
"""How deep calls, loops, branches and reductions' bodies may nest. Passes recurse on these."""
MOST_INSTRUCTIONS = 5_000_000
"""The size of a program once every call is inlined, for a backend that has to inline them."""
MOST_CALLED_INSTRUCTIONS = 1 << 32
"""The same size for a backend that need not."""

_OPENING, _CLOSING = b"([{<", b")]}>"
_OTHER_BYTES = bytes(set(range(256)) - {*_OPENING, *_CLOSING})
_AS_STEPS = bytes.maketrans(_OPENING + _CLOSING, b"\x01" * 4 + b"\xff" * 4)


def check_brackets(syntax: bytes) -> None:
    """Refuse text whose brackets nest too deeply. It must be without its strings, comments and arrows."""
    depths = np.frombuffer(syntax.translate(_AS_STEPS, _OTHER_BYTES), np.int8).cumsum()
    if depths.max(initial=0) - depths.min(initial=0) > DEEPEST_BRACKETS:
        raise UnsupportedError(f"the module's brackets nest too deeply: the limit is {DEEPEST_BRACKETS}")


def too_deep() -> UnsupportedError:
    return UnsupportedError(f"the module's calls or regions nest too deeply: the limit is {DEEPEST_NESTING}")
