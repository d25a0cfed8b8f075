"""Tries an engine before it is trusted. Some of cuDNN's accept an operation, and then give wrong values."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from codegen import ir
from codegen.ir import F32, I64, U8, U32, Value
from codegen.ir.grid import GridBuilder
from codegen.llvm.ptx import ptx_target
from codegen.tensor.integers import ceil_divide
from stream_executor.cuda.dnn.engines import Runner
from stream_executor.cuda.dnn.patterns import Pattern, Vector, draw_pattern, spoil_groups
from stream_executor.cuda.driver import THREAD_STREAM, Context, ContextExecutor, check, cu
from stream_executor.cuda.kernels import LoadedKernel, compile_kernels
from stream_executor.dnn import Operation
from stream_executor.dnn.buffers import STORAGE_TYPES, narrow, scaling_type, widen
from stream_executor.memory import DeviceMemory

_RANK = 5
_GROUP_SIZE = 256
_NAN_BYTE = 0xFF
_EXACT_TOLERANCE, _ROUGH_TOLERANCE = 2.0**-12, 2.0**-6
"""Relative to an element and to a typical one. The rough one is for 16 bits, TF32 and Winograd."""


def _product(builder: GridBuilder, vectors: Value, sizes: Sequence[Value], place: Value) -> Value:
    """The element at a place in memory. The vectors and their sizes start with the innermost dimension."""
    product = builder.constant(1, F32)
    for size in sizes:
        product *= builder.load(F32, vectors, (place % size).convert(I64))
        vectors = builder.offset(vectors, size.convert(I64), F32)
        place = place / size
    return product


@functools.cache
def _kernels(context: Context, dtype: np.dtype[Any]) -> dict[str, LoadedKernel]:
    """`fill` writes an outer product, and `compare` sets a flag where a tensor is far from a finite one."""
    code = ir.KernelModule(ptx_target(context.architecture, 64))
    storage = STORAGE_TYPES[dtype.name]
    for name in ("fill", "compare"):
        builder = GridBuilder(code, name, 4 + _RANK, _GROUP_SIZE)
        tensor, vectors, limits, flag, *numbers = builder.parameters
        sizes = [number.convert(I64).convert(U32) for number in numbers]
        place = builder.group.convert(I64) * _GROUP_SIZE + builder.item.convert(I64)
        with builder.if_(place < functools.reduce(Value.__mul__, sizes).convert(I64)):
            product = _product(builder, vectors, sizes, place.convert(U32))
            if name == "fill":
                builder.store(narrow(product.convert(scaling_type(dtype)), dtype), tensor, place)
                continue
            floor, typical, tolerance = (builder.load(F32, limits, x) for x in range(3))
            error = widen(builder.load(storage, tensor, place), dtype, F32) - builder.maximum(product, floor)
            is_close = abs(error) <= (abs(product) + typical) * tolerance
            with builder.if_((abs(product) < math.inf) & ~is_close):
                builder.store(builder.constant(1, U8), flag)
    return compile_kernels(code, context)


class EngineTrial:
    """Runs of an operation at its full size, of which every element is checked.

    They take place inside the context, with an alpha of 1 and a beta of 0. The bias is zero.
    """

    def __init__(self, executor: ContextExecutor, operation: Operation) -> None:
        self._executor = executor
        self._operation = operation
        self._pattern = draw_pattern(operation)

    def _upload(self, array: np.ndarray[Any, Any]) -> DeviceMemory:
        memory = self._executor.allocate(array.nbytes)
        self._executor.copy_to_device(memory, array.view(np.uint8))
        return memory

    def _filled(self, size: int, byte: int) -> DeviceMemory:
        memory = self._executor.allocate(max(size, 1))
        check(cu.cuMemsetD8Async(memory.handle, byte, memory.size, THREAD_STREAM))
        return memory

    def _apply(
        self, kernel: str, pattern: Pattern, name: str, memory: DeviceMemory, limits: int = 0, flag: int = 0
    ) -> None:
        tensor = self._operation.tensors[name]
        vectors: list[Vector] = [pattern[name][axis] for axis in np.argsort(tensor.strides)]
        vectors += [np.ones(1)] * (_RANK - len(vectors))
        table = self._upload(np.concatenate(vectors, dtype=np.float32))
        group_count = ceil_divide(math.prod(tensor.dimensions), _GROUP_SIZE)
        arguments = [memory.handle, table.handle, limits, flag, *map(len, vectors)]
        _kernels(self._executor.context, tensor.dtype)[kernel].launch(THREAD_STREAM, group_count, arguments)
        self._executor.synchronize()

    def _limits(self, runner: Runner) -> list[float]:
        """What `compare` reads: the least value after the activation, a typical one, and the tolerance."""
        operation = self._operation
        floor = 0 if operation.activation and operation.activation.mode == "relu" else -math.inf
        typical = math.prod(np.abs(vector).mean() for vector in self._pattern[operation.destination])
        is_exact = not runner.entry.notes and operation.tensors["y"].dtype.itemsize > 2
        return [floor, typical, _EXACT_TOLERANCE if is_exact else _ROUGH_TOLERANCE]

    def passes(self, runner: Runner) -> bool:
        """Whether it is right on finite operands."""
        return self._is_right(runner, self._pattern)

    def keeps_groups_apart(self, runner: Runner) -> bool:
        """Whether the odd groups are right beside NaNs, and the even ones beside infinities."""
        assert self._operation.convolution
        return self._operation.convolution.groups == 1 or all(
            self._is_right(runner, spoil_groups(self._operation, self._pattern, first, value))
            for first, value in enumerate((math.nan, math.inf))
        )

    def _is_right(self, runner: Runner, pattern: Pattern) -> bool:
        """Run it once. The destination and workspace start as NaNs, so that what it fails to write shows."""
        destination = self._operation.destination
        flag = self._filled(1, 0)
        limits = self._upload(np.array(self._limits(runner), np.float32))
        memories = {"workspace": self._filled(runner.entry.workspace_bytes, _NAN_BYTE)}
        try:
            for name, tensor in self._operation.tensors.items():
                memories[name] = self._filled(tensor.byte_size, _NAN_BYTE if name == destination else 0)
                if name not in ("bias", destination):
                    self._apply("fill", pattern, name, memories[name])
            addresses = {name: memory.handle for name, memory in memories.items()}
            runner.launch(THREAD_STREAM, {**addresses, "side_input": addresses["y"]}, addresses["workspace"])
            self._apply("compare", pattern, destination, memories[destination], limits.handle, flag.handle)
        finally:
            self._executor.synchronize()
        is_wrong = np.empty(1, np.uint8)
        self._executor.copy_to_host(is_wrong, flag)
        return not is_wrong[0]
