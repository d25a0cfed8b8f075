"""Loads kernel modules into this process."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from codegen.ir.nodes import Function, KernelModule
from codegen.ir.record import ctype
from codegen.llvm.machine_code import target_machine
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.targets.host import host_target

_ALIGNMENT = 64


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
        # An engine of its own gives all its memory back; a shared one keeps some per library.
        # JITLink keeps an object in one mapping. The default linker maps each section wherever there is
        # room, and aborts if large arrays put code and its constants more than 2 GiB apart.
        with target_machine(host_target()) as machine:
            self._engine = llvm.create_lljit_compiler(machine, use_jit_link=True, suppress_errors=True)
        self._tracker = linker.link(self._engine, "kernels")

    def address(self, name: str) -> int:
        return self._tracker[name]

    def function(self, function: Function) -> Any:
        """An exported function as a Python callable, which releases the GIL and keeps this library alive."""
        signature = ctypes.CFUNCTYPE(ctype(function.result_type), *map(ctype, function.parameter_types))
        callable_: Any = signature(self.address(function.name))
        callable_.library = self
        return callable_


def load_module(module: KernelModule, symbols: Mapping[str, int] | None = None) -> LoadedCode:
    """Compile a module for this machine and load it. Its data is linked by address, and never printed."""
    exports = [function.name for function in module.functions if function.exported]
    data = {data.name: data.content for data in module.data}
    with ParallelCompiler(module) as compiler:
        return LoadedCode(compiler.finish(), exports, data, symbols)
