"""Lays out a process's memory as large arrays can: with its free pages few, and gigabytes apart."""

import contextlib
import ctypes
import mmap

_GAP = 8 << 30
_HOLES = 64
_MOST_MAPPINGS_OF_A_SIZE = 1000

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t] * 2


@contextlib.contextmanager
def scattered_holes(page_count):
    """Meanwhile, small mappings go to holes that are too far apart for a 32-bit offset. It takes no RAM."""
    mappings, hole_bytes = [], page_count * mmap.PAGESIZE

    def reserve(size):
        address = _libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        assert address != -1
        return address

    start = reserve(_HOLES * _GAP)
    # Linux hands out the highest free pages first, so those above are used up.
    for size in (mmap.PAGESIZE << shift for shift in reversed(range(26))):
        for _ in range(_MOST_MAPPINGS_OF_A_SIZE):
            address = reserve(size)
            if address < start:
                _libc.munmap(address, size)
                break
            mappings.append((address, size))
    for hole in range(start, start + _HOLES * _GAP, _GAP):
        _libc.munmap(hole, hole_bytes)
        mappings.append((hole + hole_bytes, _GAP - hole_bytes))
    try:
        yield
    finally:
        for mapping in mappings:
            _libc.munmap(*mapping)
