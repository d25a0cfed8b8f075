"""Kernels on a GPU: their limits, loading them, and launching them."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

from codegen import ir
from codegen.llvm.grid import emit_grid_llvm
from codegen.llvm.ptx import QUICK_MATH, ptx_spelling
from codegen.targets.costs import TENSOR_CORE_COSTS
from codegen.targets.grid import Atomics, Grid
from codegen.targets.tensor_cores import TENSOR_CORES, TF32_TENSOR_CORE
from codegen.targets.warpgroups import WARPGROUPS
from stream_executor.cuda.assembler import Binary, assemble, nearest_architecture, needs_ptx
from stream_executor.cuda.driver import Context, check, cu
from stream_executor.cuda.library import allows_tf32

GRID = Grid(
    group_size=256,
    largest_group_size=1024,
    shared_bytes=48 << 10,
    subgroup_size=32,
    parallel_items=1 << 17,
    matrix_units=TENSOR_CORES,
    quick_math=QUICK_MATH,
    atomics=Atomics(),
    costs=TENSOR_CORE_COSTS,
)
"""What kernels are made for. Every GPU has it, so that all of them sum products and arrays in one order."""
_ASYNC_UNITS = {90: WARPGROUPS}
MOST_KERNEL_ARGUMENTS = 500
"""Their addresses may take 4096 bytes."""


def grid_of(architecture: int) -> Grid:
    """`GRID`, with the units that depend on the architecture, or on NVIDIA's switch for TF32."""
    units = (*GRID.matrix_units, TF32_TENSOR_CORE) if allows_tf32() else GRID.matrix_units
    return dataclasses.replace(GRID, matrix_units=units, async_unit=_ASYNC_UNITS.get(architecture))


class _Module:
    def __init__(self, image: bytes, context: Context) -> None:
        self.handle = check(cu.cuModuleLoadData(image))
        context.release_with(self, cu.cuModuleUnload, self.handle)


class LoadedKernel:
    """A kernel whose arguments have 64 bits each. It must outlive its launches."""

    def __init__(self, module: _Module, name: str, group_size: int) -> None:
        self._module = module
        self._group_size = group_size
        self._handle = check(cu.cuModuleGetFunction(module.handle, name.encode()))

    def launch_from(self, stream: Any, group_count: int, places: int) -> None:
        """Call it inside the context. `places` is the address of an array of the arguments' addresses."""
        check(
            cu.cuLaunchKernel(self._handle, group_count, 1, 1, self._group_size, 1, 1, 0, stream, places, 0)
        )

    def launch_early(self, stream: Any, group_count: int, places: int) -> None:
        """As `launch_from`, for a kernel that waits by itself for the kernel just before it in the stream."""
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = group_count, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._group_size, 1, 1
        config.hStream = stream
        config.attrs, config.numAttrs = [early], 1
        check(cu.cuLaunchKernelEx(config, self._handle, places, 0))

    def launch(self, stream: Any, group_count: int, arguments: Sequence[int]) -> None:
        values = (ctypes.c_uint64 * len(arguments))(*arguments)
        places = places_in(values, range(len(arguments)))
        self.launch_from(stream, group_count, ctypes.addressof(places))


def places_in(table: ctypes.Array[ctypes.c_uint64], numbers: Sequence[int]) -> ctypes.Array[ctypes.c_uint64]:
    """The addresses of some of a table's entries."""
    start = ctypes.addressof(table)
    return (ctypes.c_uint64 * len(numbers))(*[start + 8 * number for number in numbers])


def load_kernels(
    binaries: Sequence[Binary], group_sizes: dict[str, int], context: Context, from_ptx: bool
) -> dict[str, LoadedKernel]:
    """Put kernels on a GPU, and return them by name. With `from_ptx` the driver makes the machine code."""
    functions: dict[str, LoadedKernel] = {}
    with context:
        for binary in binaries:
            module = _Module(binary.ptx + b"\0" if from_ptx else binary.machine_code, context)
            functions |= {name: LoadedKernel(module, name, group_sizes[name]) for name in binary.names}
    return functions


def compile_kernels(code: ir.KernelModule, context: Context) -> dict[str, LoadedKernel]:
    architecture = nearest_architecture(context.architecture)
    binaries = assemble(emit_grid_llvm(code, ptx_spelling(architecture)), architecture)
    group_sizes = {function.name: function.group_size for function in code.functions}
    return load_kernels(binaries, group_sizes, context, needs_ptx(architecture, context.architecture))
