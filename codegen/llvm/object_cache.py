"""Keeps the objects of recent parts, since a process's programs have many kernels in common.

A part is known by its text. The names of its functions and data hold their numbers in one module, so it is
compiled under placeholders, and each user gets a copy of the object with its own names in their place.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

_NUMBERED_NAME = re.compile(r"@([a-z][a-z_]{0,31}_\d{1,9}|data\d{1,9})(?![\w.$])")
_PLACEHOLDER = re.compile(rb"placeholder\.(\d{36})\.")
_MOST_OBJECTS = 512
_MOST_BYTES = 4 << 20
_MOST_SIGHTINGS = 4096


class Anonymous(NamedTuple):
    """LLVM IR with placeholders, and the names that they stand for."""

    text: str
    names: Sequence[str]

    @staticmethod
    def of(text: str) -> Anonymous:
        numbers: dict[str, int] = {}
        # It is longer than any such name, and ends in a dot lest a symbol table share its end with another.
        text = _NUMBERED_NAME.sub(
            lambda x: f"@placeholder.{numbers.setdefault(x[1], len(numbers)):036}.", text
        )
        return Anonymous(text, list(numbers))

    def key(self, *settings: Hashable) -> Hashable:
        return hashlib.sha256(self.text.encode()).digest(), *settings


def with_names(image: bytes, names: Sequence[str]) -> bytes:
    """An object of an `Anonymous` text, with the names back. A name in an object ends at its first zero."""
    return _PLACEHOLDER.sub(lambda x: names[int(x[1])].encode().ljust(len(x[0]), b"\0"), image)


class ObjectCache:
    """Objects by key, of which those go first that were used longest ago."""

    def __init__(self) -> None:
        self._objects: dict[Hashable, bytes] = {}
        self._sightings: set[int] = set()

    def is_recurring(self, function_text: str) -> bool:
        """Whether this was asked lately about the same function, whatever its name."""
        sighting = hash(_NUMBERED_NAME.sub("", function_text))
        if sighting in self._sightings:
            return True
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings.add(sighting)
        return False

    def get(self, key: Hashable) -> bytes | None:
        image = self._objects.pop(key, None)
        if image is not None:
            self._objects[key] = image
        return image

    def update(self, objects: Mapping[Hashable, bytes]) -> None:
        """Add objects. Threads need no lock, as each step is atomic and at worst an object is lost."""
        self._objects.update(objects)
        kept = self._objects.copy()
        count, byte_count = len(kept), sum(map(len, kept.values()))
        for key, image in kept.items():
            if count <= _MOST_OBJECTS and byte_count <= _MOST_BYTES:
                break
            self._objects.pop(key, None)
            count -= 1
            byte_count -= len(image)


CACHE = ObjectCache()
