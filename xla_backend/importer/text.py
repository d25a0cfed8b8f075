"""Turns a module's bytes into text, and refuses text that jaxlib would crash on or misread."""

from __future__ import annotations

import codecs
import re

from xla_backend.support import limits
from xla_backend.support.errors import InvalidArgumentError

QUOTED_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
ELIDED_TARGET = "xb.elided_constant"
"""The custom call that stands for an elided constant of HLO, whose values XLA's reader would make up."""

_NO_SYNTAX = re.compile(QUOTED_STRING + r"|//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)|->|,[-+0-9.e, ]{16,}+(?<!-)")
"""Strings, comments and arrows, which may look like syntax; and lists of numbers, which are large to copy."""
_ELIDED_HLO = "constant({...})"
_ELIDED_MLIR = "dense_resource<__elided__>"
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x19]")
_SAMPLE_CHARACTERS = 256


def _not_text(cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        "malformed module: it is not text, MLIR's bytecode, an HLO proto, an export or a saved executable. "
        f"Text is UTF-8, or UTF-16 with a byte-order mark, but {cause}"
    )


def _decoded(data: bytes) -> str:
    is_utf_16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        offset = error.start + len(data) - len(error.object)  # A codec may not count the mark.
        raise _not_text(f"byte {offset} is not valid {error.encoding}: {error.reason}") from None


def checked_text(source: str | bytes, allows_elided: bool) -> str:
    """The module as text that jaxlib's readers can be given, without a byte-order mark."""
    text = (_decoded(source) if isinstance(source, bytes) else source).removeprefix("\ufeff")
    if isinstance(source, str) and not text.isascii():
        text = re.sub("[\ud800-\udfff]", "?", text)  # jaxlib cannot take lone surrogates.
    if control := _CONTROL_CHARACTER.search(text, 0, _SAMPLE_CHARACTERS):
        raise _not_text(f"this holds the control character {control[0]!r}")
    syntax = _NO_SYNTAX.sub("", text)
    limits.check_brackets(syntax.encode())
    if _ELIDED_HLO not in syntax and _ELIDED_MLIR not in syntax:
        return text
    if not allows_elided:
        raise InvalidArgumentError(
            "the module was printed with its large constants elided, so their values are lost: dump it with "
            "--xla_dump_large_constants or --xla_dump_hlo_as_proto, or print it without eliding"
        )
    call = f'custom-call(), custom_call_target="{ELIDED_TARGET}"'
    return re.sub(f"({QUOTED_STRING})|{re.escape(_ELIDED_HLO)}", lambda match: match[1] or call, text)
