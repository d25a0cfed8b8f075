"""Makes the threads of SciPy's OpenBLAS sleep soon after a call, so that they leave the cores to our pool.

By default they spin for 2^26 cycles or more without yielding, and the kernels that follow a LAPACK call run
at half their speed. OpenBLAS reads `OPENBLAS_THREAD_TIMEOUT` only as it loads, which is often before we do,
and restarting its threads is unsafe while another may use them. So we set the word that it keeps the value
in. The library does not export that word, and where it cannot be found for certain, nothing is changed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Sequence

import numpy as np

from stream_executor.host import system

SPIN_CYCLES = 1 << 19
"""About as long as our own threads spin. The gaps within one LAPACK call are shorter."""
_DEFAULT_CYCLES = (1 << 26, 1 << 28)
_GETTER, _WORD = "openblas_thread_timeout", "thread_timeout"

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SYMBOL_TABLE = 2
_SECTION = np.dtype("<u4,<u4,<u8,<u8,<u8,<u8,<u4,<u4,<u8,<u8")
_SECTION.names = ("name", "type", "flags", "address", "offset", "size", "link", "info", "align", "entry")
_SYMBOL = np.dtype([("name", "<u4"), ("kind", "<u4"), ("value", "<u8"), ("size", "<u8")])


def _symbol_offsets(path: bytes, names: Sequence[str]) -> list[int]:
    """Where some symbols lie in a shared library. Raises ValueError unless each is there exactly once."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        if image[: len(_ELF_64_LITTLE_ENDIAN)] != _ELF_64_LITTLE_ENDIAN:
            raise ValueError("not a 64-bit ELF file")
        start, count = struct.unpack_from("<Q12xH", image, 0x28)
        sections = np.frombuffer(image[start : start + count * _SECTION.itemsize], _SECTION)
        (table,) = sections[sections["type"] == _SYMBOL_TABLE]
        entries, texts = (
            image[x["offset"] : x["offset"] + x["size"]] for x in (table, sections[table["link"]])
        )
    symbols = np.frombuffer(entries, _SYMBOL)
    offsets = []
    for name in names:
        # A name may be stored as the end of a longer one.
        places = [texts.index(f"{name}\0".encode())]
        while (following := texts.find(f"{name}\0".encode(), places[-1] + 1)) > 0:
            places.append(following)
        (offset,) = symbols["value"][np.isin(symbols["name"], places)]
        offsets.append(int(offset))
    return offsets


def spin_limit() -> ctypes.c_uint32 | None:
    """The cycles for which the threads spin, in place. None if that is unknown, or the user chose them."""
    lapack = sys.modules.get("scipy.linalg.cython_lapack")
    with contextlib.suppress(AttributeError, OSError, ValueError):
        getter = getattr(ctypes.CDLL(lapack.__file__), _GETTER)  # type: ignore[union-attr]
        address = ctypes.cast(getter, ctypes.c_void_p).value or 0
        if getter() or not (library := system.library_at(address)):
            return None
        path, base = library
        getter_offset, word_offset = _symbol_offsets(path, (_GETTER, _WORD))
        # The file may have been replaced since it was loaded.
        if base + getter_offset == address:
            return ctypes.c_uint32.from_address(base + word_offset)
    return None


@functools.cache
def shorten_spinning() -> None:
    """To be called once LAPACK is loaded."""
    limit = spin_limit()
    if limit is not None and limit.value in _DEFAULT_CYCLES:
        limit.value = SPIN_CYCLES
