"""Links objects into this process."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from codegen.ir.nodes import Function
from codegen.ir.record import ctype
from codegen.llvm.machine_code import target_machine
from codegen.targets.host import host_target

_ALIGNMENT = 64
_LIBRARIES_PER_ENGINE = 16
"""An engine takes longer to make than a small library takes to link. But it keeps some kilobytes of each
library that it has held, until it ends with the last of them."""

_free_places: list[tuple[llvm.LLJIT, str]] = []


def _take_engine() -> tuple[llvm.LLJIT, str]:
    """An engine, and a library's name that is new to it."""
    try:
        return _free_places.pop()
    except IndexError:
        # JITLink keeps an object in one mapping. The default linker maps each section wherever there is
        # room, and aborts if large arrays put code and its constants more than 2 GiB apart.
        with target_machine(host_target()) as machine:
            engine = llvm.create_lljit_compiler(machine, use_jit_link=True, suppress_errors=True)
        _free_places.extend((engine, f"library{number}") for number in range(1, _LIBRARIES_PER_ENGINE))
        return engine, "library0"


def _aligned(content: Any) -> np.ndarray[Any, Any]:
    """The buffer's bytes at an address that suits any vector, copied only if need be."""
    source = np.frombuffer(content, np.uint8)
    if source.ctypes.data % _ALIGNMENT == 0:
        return source
    storage = np.empty(source.size + _ALIGNMENT, np.uint8)
    aligned = storage[-storage.ctypes.data % _ALIGNMENT :][: source.size]
    aligned[:] = source
    return aligned


class LoadedCode:
    """Machine code in executable memory. Its addresses are valid for as long as this object lives.

    Undefined symbols resolve to `data`, then to `symbols`, then to the process's own.
    """

    def __init__(
        self,
        objects: Sequence[bytes],
        exports: Iterable[str],
        data: Mapping[str, Any] | None = None,
        symbols: Mapping[str, int] | None = None,
    ) -> None:
        self.objects = objects
        self.data = {name: _aligned(content) for name, content in (data or {}).items()}
        linker = llvm.JITLibraryBuilder().add_current_process()
        for object_code in objects:
            linker.add_object_img(object_code)
        addresses = {**(symbols or {}), **{name: array.ctypes.data for name, array in self.data.items()}}
        for name, address in addresses.items():
            linker.import_symbol(name, address)
        for name in exports:
            linker.export_symbol(name)
        self._engine, library_name = _take_engine()
        self._tracker = linker.link(self._engine, library_name)

    def address(self, name: str) -> int:
        return self._tracker[name]

    def function(self, function: Function, holds_gil: bool = False) -> Any:
        """An exported function as a Python callable, which keeps this library alive."""
        prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
        signature = prototype(ctype(function.result_type), *map(ctype, function.parameter_types))
        callable_: Any = signature(self.address(function.name))
        callable_.library = self
        return callable_
