"""Reads and writes the wire format of protocol buffers, for a few messages of XLA's."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from xla_backend.support.errors import InvalidArgumentError

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_FIXED_KINDS = {size: kind for kind, size in _FIXED_BYTES.items()}
_LONGEST_VARINT = 10


def _malformed() -> InvalidArgumentError:
    return InvalidArgumentError("a protocol buffer is truncated or malformed")


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise _malformed()


def read_fields(message: bytes) -> Iterator[tuple[int, int | bytes, int]]:
    """Each field's number, its value, and the position at which it ends."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        kind = key & 7
        value: int | bytes
        if kind == _VARINT:
            value, position = _varint(message, position)
        else:
            size = _FIXED_BYTES.get(kind)
            if kind == _LENGTH_DELIMITED:
                size, position = _varint(message, position)
            if size is None or position + size > len(message):
                raise _malformed()
            value = message[position : position + size]
            position += size
        yield key >> 3, value, position


def _values(message: bytes, number: int) -> Iterator[int | bytes]:
    return (value for found, value, _ in read_fields(message) if found == number)


def read_messages(message: bytes, number: int) -> list[bytes]:
    """The values of a repeated field of messages or strings."""
    return [value for value in _values(message, number) if isinstance(value, bytes)]


def read_message(message: bytes, number: int) -> bytes:
    """The value of a field that holds one message or string, which is empty if it is absent."""
    return b"".join(read_messages(message, number))


def read_integers(message: bytes, number: int) -> list[int]:
    """The values of a field, packed or not."""
    integers = []
    for value in _values(message, number):
        if isinstance(value, int):
            integers.append(value)
            continue
        position = 0
        while position < len(value):
            integer, position = _varint(value, position)
            integers.append(integer)
    return integers


def read_integer(message: bytes, number: int) -> int:
    """The value of a field that holds one integer, which is 0 if it is absent."""
    return [0, *read_integers(message, number)][-1]


def _as_varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


def integer_field(number: int, value: int) -> bytes:
    """A message of one field, as each writer here gives. Messages are merged by joining them."""
    return _as_varint(number << 3 | _VARINT) + _as_varint(value % 2**64)


def fixed_field(number: int, value: bytes) -> bytes:
    """A field of four or eight bytes, such as a float."""
    return _as_varint(number << 3 | _FIXED_KINDS[len(value)]) + value


def message_field(number: int, value: bytes) -> bytes:
    return _as_varint(number << 3 | _LENGTH_DELIMITED) + _as_varint(len(value)) + value


def map_messages(message: bytes, number: int, change: Callable[[bytes], bytes]) -> bytes:
    """The message with each value of one field changed."""
    pieces = []
    start = 0
    for found, value, end in read_fields(message):
        if found == number and isinstance(value, bytes):
            pieces.append(message_field(number, change(value)))
        else:
            pieces.append(message[start:end])
        start = end
    return b"".join(pieces)
