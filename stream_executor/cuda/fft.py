"""Fourier transforms through cuFFT."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_int64
from dataclasses import dataclass
from typing import Any

from stream_executor.cuda.driver import Context
from stream_executor.cuda.library import NvidiaLibrary

_CACHED_PLANS = 256

# The numbers of cufft.h.
_TYPES = {"FFT": 0x29, "IFFT": 0x29, "RFFT": 0x2A, "IRFFT": 0x2C}
_DOUBLE_PRECISION = 0x40
_FORWARD, _INVERSE = -1, 1


@dataclass(frozen=True, kw_only=True)
class Transform:
    """Dense, row-major, unscaled transforms. `IRFFT` needs a Hermitian operand, and destroys it."""

    kind: str
    """StableHLO's name."""
    lengths: tuple[int, ...]
    batch: int
    is_double: bool


class Fft(NvidiaLibrary):
    """The library on one GPU. Any thread may use it."""

    name = "cufft"
    out_of_memory = (2,)
    badly_installed = (0x11,)
    signatures = {  # noqa: RUF012
        "cufftCreate": "p",
        "cufftMakePlanMany64": "iippllpllilp",
        "cufftSetAutoAllocation": "ii",
        "cufftSetStream": "ip",
        "cufftSetWorkArea": "ip",
        "cufftXtExec": "ippi",
    }

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.plan = functools.lru_cache(_CACHED_PLANS)(functools.partial(TransformPlan, self, context))


class TransformPlan:
    """Launches a `Transform`."""

    def __init__(self, library: Fft, context: Context, transform: Transform) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._direction = _INVERSE if transform.kind.startswith("I") else _FORWARD
        self._handle = c_int()
        workspace_bytes = ctypes.c_size_t()
        lengths = (c_int64 * len(transform.lengths))(*transform.lengths)
        type = _TYPES[transform.kind] | (_DOUBLE_PRECISION if transform.is_double else 0)
        dense = None, 1, 0
        with context:
            library.cufftCreate(byref(self._handle))
            context.release_with(self, library.raw.cufftDestroy, self._handle)
            library.cufftSetAutoAllocation(self._handle, 0)
            library.cufftMakePlanMany64(
                *(self._handle, len(lengths), lengths, *dense, *dense),
                *(type, transform.batch, byref(workspace_bytes)),
            )
        self.workspace_bytes = workspace_bytes.value

    def launch(self, stream: Any, addresses: Sequence[int], workspace: int) -> None:
        """Call it inside the context. The first addresses are those of the operand and the result."""
        with self._lock:
            self._library.cufftSetStream(self._handle, int(stream))
            if self.workspace_bytes:
                self._library.cufftSetWorkArea(self._handle, workspace)
            self._library.cufftXtExec(self._handle, *addresses[:2], self._direction)
