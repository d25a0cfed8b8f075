"""Turns the text form of a protocol buffer into its binary form. A mistake is a `ValueError`."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable

import numpy as np

from xla_backend.importer.proto_schema import Field, FieldType, Schema
from xla_backend.support.protobuf import fixed_field, integer_field, message_field

_TOKEN = re.compile(
    rb"""(?:\s|\#[^\n]*+)*+("(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'|[\w.+/-]++|.|\Z)""", re.DOTALL
)
_CLOSING = {b"{": b"}", b"<": b">"}
_BOOLEANS = dict.fromkeys([b"true", b"True", b"t", b"1"], 1) | dict.fromkeys(
    [b"false", b"False", b"f", b"0"], 0
)
_DEEPEST_NESTING = 100
"""As in the readers of the binary form."""


def _is_string(token: bytes) -> bool:
    return len(token) > 1 and token.startswith((b'"', b"'"))


def _integer(number: int, token: bytes) -> bytes:
    value = int(token, 8 if re.fullmatch(rb"-?0\d+", token) else 0)
    if not -(2**63) <= value < 2**64:
        raise ValueError
    return integer_field(number, value)


def _float(dtype: str) -> Callable[[int, bytes], bytes]:
    def encode(number: int, token: bytes) -> bytes:
        with np.errstate(over="ignore"):
            return fixed_field(
                number, np.array(float(re.sub(rb"(?<=[\d.])[fF]$", b"", token)), dtype).tobytes()
            )

    return encode


_SCALARS: dict[int, Callable[[int, bytes], bytes]] = {
    FieldType.BOOL: lambda number, token: integer_field(number, _BOOLEANS[token]),
    FieldType.DOUBLE: _float("<f8"),
    FieldType.FLOAT: _float("<f4"),
    FieldType.ENUM: _integer,
    FieldType.INT32: _integer,
    FieldType.INT64: _integer,
    FieldType.UINT32: _integer,
    FieldType.UINT64: _integer,
}


class _Parser:
    """A field of None stands for one whose values are passed over."""

    def __init__(self, text: bytes, schema: Schema) -> None:
        self._schema = schema
        self._matches = _TOKEN.finditer(text)
        self._match = next(self._matches)
        self._taken = self._match

    def _take(self) -> bytes:
        self._taken = self._match
        if not self._taken[1]:
            raise self._mistake("the text ends too early")
        self._match = next(self._matches)
        return self._taken[1]

    def _accept(self, *tokens: bytes) -> bool:
        return self._match[1] in tokens and bool(self._take())

    def _mistake(self, complaint: str) -> ValueError:
        line = self._taken.string.count(b"\n", 0, self._taken.start(1)) + 1
        return ValueError(f"line {line} of the text proto: {complaint}")

    def message(self, type_name: str, closing: bytes = b"", depth: int = 0) -> bytes:
        """One that the schema lacks, such as a profile, has no bearing on the program and stays empty."""
        if depth > _DEEPEST_NESTING:
            raise self._mistake("messages nest too deeply")
        pieces = []
        while self._match[1] != closing:
            field = self._field(type_name)
            self._accept(b":")
            if self._accept(b"["):
                while not self._accept(b"]"):
                    pieces.append(self._value(field, depth))
                    self._accept(b",")
            else:
                pieces.append(self._value(field, depth))
            self._accept(b",", b";")
        self._accept(*_CLOSING.values())
        return b"".join(pieces)

    def _field(self, type_name: str) -> Field | None:
        if self._accept(b"["):  # It names the type of what an `Any` holds.
            self._take()
            self._accept(b"]")
            return None
        name, fields = self._take().decode(errors="replace"), self._schema.messages.get(type_name)
        # A printer gives the number of a field that it does not know.
        if fields is None or name.isdigit():
            return None
        if name not in fields:
            raise self._mistake(f"this jaxlib's {type_name[1:]} has no field {name!r}")
        return fields[name]

    def _value(self, field: Field | None, depth: int) -> bytes:
        token = self._take()
        if token in _CLOSING and (field is None or field.type == FieldType.MESSAGE):
            message = self.message(field.type_name if field else "", _CLOSING[token], depth + 1)
            return message_field(field.number, message) if field else b""
        strings = [token] if _is_string(token) else []
        while strings and _is_string(self._match[1]):
            strings.append(self._take())
        if field is None:
            return b""
        try:
            if strings and field.type in (FieldType.STRING, FieldType.BYTES):
                return message_field(
                    field.number, b"".join(codecs.escape_decode(x[1:-1])[0] for x in strings)
                )
            if token.decode() in (cases := self._schema.enums.get(field.type_name, {})):
                return integer_field(field.number, cases[token.decode()])
            return _SCALARS[field.type](field.number, token)
        except (KeyError, ValueError):
            raise self._mistake(f"{token[:40].decode(errors='replace')} is no value for its field") from None


def as_binary(text: bytes, type_name: str, schema: Schema) -> bytes:
    return _Parser(text, schema).message(type_name)
