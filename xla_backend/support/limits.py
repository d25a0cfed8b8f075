"""Bounds on a program, far above real use, so that one beyond them is refused at once."""

from __future__ import annotations

import re

import numpy as np

from xla_backend.support.errors import UnsupportedError

MOST_FILE_BYTES = 4 << 30
DEEPEST_BRACKETS = 1000
"""How deep brackets may nest. MLIR's parser recurses on them, and a stack overflow ends the process."""
DEEPEST_NESTING = 100
"""How deep calls, loops, branches and reductions' bodies may nest. Passes recurse on these."""
MOST_INSTRUCTIONS = 5_000_000
"""The size of a program once every call is inlined."""

QUOTED_STRING = rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
"""The pattern of a string in a module's text."""

_NO_BRACKETS = re.compile(QUOTED_STRING + rb"|//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)|->")
_OPENING, _CLOSING = b"([{<", b")]}>"
_OTHER_BYTES = bytes(set(range(256)) - {*_OPENING, *_CLOSING})
_AS_STEPS = bytes.maketrans(_OPENING + _CLOSING, b"\x01" * 4 + b"\xff" * 4)


def without_strings(text: bytes) -> bytes:
    """A module's text with no strings, comments and arrows, which may hold what looks like syntax."""
    return _NO_BRACKETS.sub(b"", text)


def check_brackets(syntax: bytes) -> None:
    """Refuse text, given `without_strings`, whose brackets nest too deeply."""
    depths = np.frombuffer(syntax.translate(_AS_STEPS, _OTHER_BYTES), np.int8).cumsum()
    if depths.max(initial=0) - depths.min(initial=0) > DEEPEST_BRACKETS:
        raise UnsupportedError(f"the module's brackets nest too deeply: the limit is {DEEPEST_BRACKETS}")


def too_deep() -> UnsupportedError:
    return UnsupportedError(f"the module's calls or regions nest too deeply: the limit is {DEEPEST_NESTING}")
