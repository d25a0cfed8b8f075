"""A simulated device, which stands in for the driver of a real one. Any thread may call it."""

import ctypes
import itertools
from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

TRIPLE = llvm.get_process_triple()
CPU = llvm.get_host_cpu_name()
FEATURES = llvm.get_host_cpu_features().flatten()

_ALIGNMENT = 16


class Code:
    """An object file, loaded for as long as this lives."""

    def __init__(self, object_code: bytes, names: Sequence[str]) -> None:
        linker = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name in names:
            linker.export_symbol(name)
        self._engine = llvm.create_lljit_compiler(use_jit_link=True)  # Keeps code near its constants.
        self.addresses = linker.link(self._engine, "kernels")


class Device:
    """Its memory is known outside only by integer handles."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}
        self._handles = itertools.count(1)

    def allocate(self, size: int) -> int:
        handle, block = next(self._handles), np.empty(size + _ALIGNMENT, np.uint8)
        self._blocks[handle] = block[-block.ctypes.data % _ALIGNMENT :][:size]
        return handle

    def free(self, handle: int) -> None:
        del self._blocks[handle]

    def write(self, handle: int, data: np.ndarray) -> None:
        self._blocks[handle][: data.size] = data

    def read(self, handle: int, data: np.ndarray) -> None:
        data[:] = self._blocks[handle][: data.size]

    def run(self, code: Code, name: str, handles: Sequence[int]) -> None:
        """Call a function on the addresses of some allocations, and wait for it."""
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(handles))(code.addresses[name])
        function(*[self._blocks[handle].ctypes.data for handle in handles])
