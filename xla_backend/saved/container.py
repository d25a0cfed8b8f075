"""The layout that saved executables and cache entries share: a JSON manifest, sections and a checksum.

docs/aot.md specifies it. Every release must read what any earlier one wrote.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from xla_backend.support.errors import Error, InvalidArgumentError, UnsupportedError

MAGIC = b"\x89XBX\r\n\x1a\n"
FORMAT_VERSION = 1
_CHECKED_FROM = len(MAGIC) + 32
_FIELDS = struct.Struct("<IIQ")
"""After the checksum: the format's version, the manifest's size and the file's size."""
_HEADER_BYTES = _CHECKED_FROM + _FIELDS.size
_ALIGNMENT = 64
_CHUNK_BYTES = 1 << 22
_MOST_THREADS = 8


@dataclass(frozen=True)
class Container:
    """A file's content: a manifest that JSON can hold, and the byte strings that it names by number."""

    manifest: dict[str, Any]
    sections: list[memoryview]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _for_each_chunk(size: int, work: Callable[[int], Any]) -> list[Any]:
    """Call `work` on each chunk's start. Hashing and reading release the GIL, so large files use threads."""
    starts = range(0, size, _CHUNK_BYTES)
    if len(starts) >= 3:
        from concurrent import futures  # Few files are this large.

        thread_count = min(_MOST_THREADS, os.cpu_count() or 1)
        # An interpreter that is shutting down starts no threads.
        with suppress(RuntimeError), futures.ThreadPoolExecutor(thread_count) as threads:
            return list(threads.map(work, starts))
    return list(map(work, starts))


def checksum(content: memoryview) -> bytes:
    """The SHA-256 of the SHA-256 digests of the chunks."""
    digests = _for_each_chunk(len(content), lambda at: hashlib.sha256(content[at:][:_CHUNK_BYTES]).digest())
    return hashlib.sha256(b"".join(digests)).digest()


def _aligned_buffer(size: int) -> memoryview:
    storage = np.empty(size + _ALIGNMENT, np.uint8)
    return storage[-storage.ctypes.data % _ALIGNMENT :][:size].data


def pack(container: Container) -> memoryview:
    sizes = [len(section) for section in container.sections]
    manifest = json.dumps({**container.manifest, "sections": sizes}, allow_nan=False).encode()
    position = _aligned(_HEADER_BYTES + len(manifest))
    image = _aligned_buffer(position + sum(map(_aligned, sizes)))
    np.asarray(image).fill(0)
    start = _FIELDS.pack(FORMAT_VERSION, len(manifest), len(image)) + manifest
    image[_CHECKED_FROM : _CHECKED_FROM + len(start)] = start
    for section in container.sections:
        np.asarray(image)[position : position + len(section)] = section
        position += _aligned(len(section))
    image[:_CHECKED_FROM] = MAGIC + checksum(image[_CHECKED_FROM:])
    return image


def read_image(descriptor: int) -> memoryview:
    """A whole file, in memory where its sections are aligned."""
    image = _aligned_buffer(os.fstat(descriptor).st_size)
    _for_each_chunk(len(image), lambda start: os.preadv(descriptor, [image[start:][:_CHUNK_BYTES]], start))
    return image


@contextmanager
def reading_manifest(name: str) -> Iterator[None]:
    """Report whatever goes wrong inside as a fault of the file `name`."""
    try:
        yield
    except Error:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} has a malformed manifest: {error!r}") from None


def unpack(image: memoryview, name: str) -> Container:
    """Check a file's bytes, and return a container of views of them. Errors call the file `name`."""
    if image[: len(MAGIC)] != MAGIC:
        raise InvalidArgumentError(f"{name} is not a saved executable")
    if len(image) < _HEADER_BYTES:
        raise InvalidArgumentError(f"{name} is truncated: it has only {len(image)} bytes")
    version, manifest_bytes, size = _FIELDS.unpack_from(image, _CHECKED_FROM)
    if len(image) < size:
        raise InvalidArgumentError(f"{name} is truncated or damaged: it has {len(image)} of {size} bytes")
    if image[len(MAGIC) : _CHECKED_FROM] != checksum(image[_CHECKED_FROM:]):
        raise InvalidArgumentError(f"{name} is damaged: its checksum does not match its content")
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}: upgrade xla-backend"
        )
    position = _aligned(_HEADER_BYTES + manifest_bytes)
    sections = []
    with reading_manifest(name):
        manifest = json.loads(bytes(image[_HEADER_BYTES : _HEADER_BYTES + manifest_bytes]))
        for section_bytes in manifest["sections"]:
            sections.append(image[position : position + section_bytes])
            position += _aligned(section_bytes)
    if position != len(image):
        raise InvalidArgumentError(f"{name} has a malformed manifest: its sections do not fill the file")
    return Container(manifest, sections)
