"""NVIDIA's libraries, through ctypes."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from stream_executor.cuda.driver import INSTALL_HINT, CudaError

_ARGUMENT_TYPES: dict[str, Any] = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64}


class LibraryError(CudaError):
    """A library that works has refused a call."""


def not_loadable(name: str, error: Exception) -> CudaError:
    reason = str(error).partition("\n")[0][:200]
    return CudaError(f"the library {name} cannot be loaded: {INSTALL_HINT} ({reason})")


class NvidiaLibrary:
    """A loaded library. Its functions are attributes, which raise unless their status is 0."""

    name: ClassVar[str]
    """As cuda-pathfinder knows it."""
    signatures: ClassVar[Mapping[str, str]]
    """A letter for each argument: p for a pointer, i for 32 bits and l for 64."""
    status_text: ClassVar[str | None] = None
    """The function that puts a status into words, if there is one."""
    out_of_memory: ClassVar[tuple[int, ...]] = ()
    badly_installed: ClassVar[tuple[int, ...]] = ()
    """The statuses for a part that is missing, or from another release."""

    def __init__(self) -> None:
        from cuda import pathfinder  # Lazy, to keep start-up short.

        try:
            self.raw = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(self.name).abs_path)
        except (RuntimeError, OSError) as error:
            raise not_loadable(self.name, error) from None

    def __getattr__(self, name: str) -> Any:
        if name not in self.signatures:
            raise AttributeError(name)
        function = self.raw[name]
        function.argtypes = [_ARGUMENT_TYPES[letter] for letter in self.signatures[name]]
        function.errcheck = self._check  # type: ignore[assignment]
        setattr(self, name, function)
        return function

    def _describe(self, status: int) -> str:
        if self.status_text is None:
            return f"status {status}"
        function = self.raw[self.status_text]
        function.restype = ctypes.c_char_p
        return function(status).decode()

    def _check(self, status: int, function: Any, _: object) -> None:
        if status:
            message = f"{function.__name__} reports {self._describe(status)}"
            if status in self.out_of_memory:
                raise MemoryError(f"out of memory: {message}")
            if status in self.badly_installed:
                raise CudaError(
                    f"the library {self.name} is incomplete or of mixed releases: {INSTALL_HINT} again, "
                    f"and keep other copies out of LD_LIBRARY_PATH ({message})"
                )
            raise LibraryError(message)

    def number(self, name: str) -> int:
        """The answer of a function that takes nothing and gives a size_t, such as a version."""
        function = self.raw[name]
        function.restype = ctypes.c_size_t
        return function()


def created(create: Callable[..., object], *arguments: int) -> ctypes.c_void_p:
    """The handle that a library's function returns through its first argument."""
    handle = ctypes.c_void_p()
    create(ctypes.byref(handle), *arguments)
    return handle


def allows_tf32() -> bool:
    """Whether NVIDIA's own switch lets products of f32 use TF32."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
