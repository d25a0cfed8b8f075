"""The names, numbers and types of the fields of XLA's messages, which their text form needs.

jaxlib has no reader of that form, but its library holds the descriptors of the messages that it was
built with. Reading those keeps us in step with the jaxlib that goes on to read the message.
"""

from __future__ import annotations

import enum
import mmap
from dataclasses import dataclass, field
from pathlib import Path

import jaxlib

from xla_backend.support.errors import UnsupportedError
from xla_backend.support.protobuf import message_field, read_fields, read_integer, read_message, read_messages

_FILES = (b"xla/service/hlo.proto", b"xla/xla_data.proto")
_MOST_DESCRIPTOR_BYTES = 1 << 20

# The numbers of fields in google/protobuf/descriptor.proto.
_NAME = 1
_FILE_PACKAGE, _FILE_MESSAGES, _FILE_ENUMS, _FILE_SYNTAX = 2, 4, 5, 12
_MESSAGE_FIELDS, _MESSAGE_MESSAGES, _MESSAGE_ENUMS, _MESSAGE_RESERVED_NAMES = 2, 3, 4, 10
_FIELD_NUMBER, _FIELD_TYPE, _FIELD_TYPE_NAME = 3, 5, 6
_ENUM_VALUES, _VALUE_NUMBER = 2, 2


class FieldType(enum.IntEnum):
    """The types of fields that XLA's messages have, by protobuf's numbers for them."""

    DOUBLE = 1
    FLOAT = 2
    INT64 = 3
    UINT64 = 4
    INT32 = 5
    BOOL = 8
    STRING = 9
    MESSAGE = 11
    BYTES = 12
    UINT32 = 13
    ENUM = 14


@dataclass(frozen=True)
class Field:
    """One field of a message."""

    number: int
    type: int
    type_name: str
    """The full name of its type, if that is a message or an enum."""


@dataclass(frozen=True)
class Schema:
    """XLA's messages and enums, by their full names, such as `.xla.HloProto`."""

    messages: dict[str, dict[str, Field | None]] = field(default_factory=dict)
    """The fields of each by name, with None for those that it once had."""
    enums: dict[str, dict[str, int]] = field(default_factory=dict)


def _name(descriptor: bytes) -> str:
    return read_message(descriptor, _NAME).decode()


def _add_types(schema: Schema, scope: str, messages: list[bytes], enums: list[bytes]) -> None:
    for descriptor in enums:
        cases = {_name(x): read_integer(x, _VALUE_NUMBER) for x in read_messages(descriptor, _ENUM_VALUES)}
        schema.enums[f"{scope}.{_name(descriptor)}"] = cases
    for descriptor in messages:
        name = f"{scope}.{_name(descriptor)}"
        reserved = read_messages(descriptor, _MESSAGE_RESERVED_NAMES)
        fields = schema.messages[name] = dict.fromkeys(map(bytes.decode, reserved))
        for x in read_messages(descriptor, _MESSAGE_FIELDS):
            type_name = read_message(x, _FIELD_TYPE_NAME).decode()
            fields[_name(x)] = Field(read_integer(x, _FIELD_NUMBER), read_integer(x, _FIELD_TYPE), type_name)
        nested = (read_messages(descriptor, number) for number in (_MESSAGE_MESSAGES, _MESSAGE_ENUMS))
        _add_types(schema, name, *nested)


def _file_descriptor(name: bytes) -> bytes:
    """Find a file's descriptor in jaxlib. It starts with its name and package, and ends with its syntax."""
    beginning = message_field(_NAME, name) + message_field(_FILE_PACKAGE, b"xla")
    for path in Path(jaxlib.__file__).parent.glob("*jax_common*"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
            if (start := library.find(beginning)) >= 0:
                data = library[start : start + _MOST_DESCRIPTOR_BYTES]
                return next(data[:end] for number, _, end in read_fields(data) if number == _FILE_SYNTAX)
    raise UnsupportedError("this jaxlib does not describe XLA's protos: save the module as a binary one")


def xla_schema() -> Schema:
    schema = Schema()
    for file in map(_file_descriptor, _FILES):
        _add_types(schema, ".xla", read_messages(file, _FILE_MESSAGES), read_messages(file, _FILE_ENUMS))
    # In text this snapshot starts as a dump does. Its other fields hold the inputs, which are passed over.
    for name in schema.messages[".xla.HloUnoptimizedSnapshot"]:
        schema.messages[".xla.HloProto"].setdefault(name, None)
    return schema
