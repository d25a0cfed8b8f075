"""Turns the text form of one of XLA's protos into its binary form. A mistake is a `ValueError`."""

from __future__ import annotations

import codecs
import re

import numpy as np

from xla_backend.importer.proto_schema import Field, FieldType, xla_schema
from xla_backend.support.protobuf import fixed_field, integer_field, message_field

_TOKEN = re.compile(
    r"""(?as)(?:\s|\#[^\n]*+)*+("(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'|[\w.+/-]++|.|\Z)"""
)
_CLOSING = {"{": "}", "<": ">"}
_BOOLEANS = {"true": 1, "True": 1, "t": 1, "1": 1, "false": 0, "False": 0, "f": 0, "0": 0}
_FLOAT_TYPES: dict[int, str] = {FieldType.DOUBLE: "<f8", FieldType.FLOAT: "<f4"}
_INTEGER_TYPES = (FieldType.ENUM, FieldType.INT32, FieldType.INT64, FieldType.UINT32, FieldType.UINT64)
_DEEPEST_NESTING = 100
"""As in the readers of the binary form."""


def _is_string(token: str) -> bool:
    return len(token) > 1 and token.startswith(('"', "'"))


def _number_field(field: Field, token: str) -> bytes:
    """Encode a number or a flag. A token that does not fit the field is a `KeyError` or a `ValueError`."""
    if field.type == FieldType.BOOL:
        return integer_field(field.number, _BOOLEANS[token])
    if field.type in _FLOAT_TYPES:
        with np.errstate(over="ignore"):
            array = np.array(float(re.sub(r"(?<=[\d.])[fF]$", "", token)), _FLOAT_TYPES[field.type])
        return fixed_field(field.number, array.tobytes())
    value = int(token, 8 if re.fullmatch(r"-?0\d+", token) else 0)
    if field.type not in _INTEGER_TYPES or not -(2**63) <= value < 2**64:
        raise ValueError
    return integer_field(field.number, value)


class _Parser:
    """Encodes the text as it reads it. A field of None stands for one whose values are passed over."""

    def __init__(self, text: str) -> None:
        self._schema = xla_schema()
        self._matches = _TOKEN.finditer(text)
        self._match = next(self._matches)
        self._taken = self._match

    def _take(self) -> str:
        self._taken = self._match
        if not self._taken[1]:
            raise self._mistake("the text ends too early")
        self._match = next(self._matches)
        return self._taken[1]

    def _accept(self, *tokens: str) -> bool:
        return self._match[1] in tokens and bool(self._take())

    def _mistake(self, complaint: str) -> ValueError:
        line = self._taken.string.count("\n", 0, self._taken.start(1)) + 1
        return ValueError(f"line {line} of the text proto: {complaint}")

    def message(self, type_name: str, closing: str = "", depth: int = 0) -> bytes:
        """Encode a message. One that the schema lacks, such as a profile, does not matter and stays empty."""
        if depth > _DEEPEST_NESTING:
            raise self._mistake("messages nest too deeply")
        pieces = []
        while self._match[1] != closing:
            field = self._field(type_name)
            self._accept(":")
            if self._accept("["):
                while not self._accept("]"):
                    pieces.append(self._value(field, depth))
                    self._accept(",")
            else:
                pieces.append(self._value(field, depth))
            self._accept(",", ";")
        self._accept(*_CLOSING.values())
        return b"".join(pieces)

    def _field(self, type_name: str) -> Field | None:
        if self._accept("["):  # It names the type of what an `Any` holds.
            self._take()
            self._accept("]")
            return None
        name = self._take()
        fields = self._schema.messages.get(type_name)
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
                unescaped = (codecs.escape_decode(string[1:-1])[0] for string in strings)
                return message_field(field.number, b"".join(unescaped))
            if token in (cases := self._schema.enums.get(field.type_name, {})):
                return integer_field(field.number, cases[token])
            return _number_field(field, token)
        except (KeyError, ValueError):
            raise self._mistake(f"{token[:40]} is no value for its field") from None


def first_field(text: str) -> str:
    """The first token of any text, which in a proto is the name of a field."""
    return next(_TOKEN.finditer(text))[1]


def as_binary(text: str, type_name: str) -> bytes:
    return _Parser(text).message(type_name)
