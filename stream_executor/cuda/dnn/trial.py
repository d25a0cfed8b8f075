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
from stream_executor.cuda.dnn.attention_patterns import draw_attention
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


def _element(
    builder: GridBuilder, vectors: Value, sizes: Sequence[Value], strides: Sequence[Value], number: Value
) -> tuple[Value, Value]:
    """The value of an element, and its place in memory. All lists start with the innermost dimension."""
    product, place = builder.constant(1, F32), builder.constant(0, I64)
    for size, stride in zip(sizes, strides, strict=True):
        position = (number % size).convert(I64)
        product *= builder.load(F32, vectors, position)
        place += position * stride
        vectors = builder.offset(vectors, size.convert(I64), F32)
        number = number / size
    return product, place


@functools.cache
def _kernels(context: Context, dtype: np.dtype[Any]) -> dict[str, LoadedKernel]:
    """`fill` writes an outer product, and `compare` sets a flag where a tensor is far from a finite one."""
    code = ir.KernelModule(ptx_target(context.architecture, 64))
    storage = STORAGE_TYPES[dtype.name]
    for name in ("fill", "compare"):
        builder = GridBuilder(code, name, 4 + 2 * _RANK, _GROUP_SIZE)
        tensor, vectors, limits, flag, *numbers = builder.parameters
        sizes = [x.convert(I64).convert(U32) for x in numbers[:_RANK]]
        strides = [x.convert(I64) for x in numbers[_RANK:]]
        number = builder.group.convert(I64) * _GROUP_SIZE + builder.item.convert(I64)
        with builder.if_(number < functools.reduce(Value.__mul__, sizes).convert(I64)):
            product, place = _element(builder, vectors, sizes, strides, number.convert(U32))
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

    They take place inside the context, with an alpha of 1 and a beta of 0. A convolution's bias is zero.
    """

    def __init__(self, executor: ContextExecutor, operation: Operation) -> None:
        self._executor = executor
        self._operation = operation
        self._pattern = (draw_attention if operation.attention else draw_pattern)(operation)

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
        axes, missing = np.argsort(tensor.strides), _RANK - len(tensor.strides)
        vectors: list[Vector] = [pattern[name][axis] for axis in axes] + [np.ones(1)] * missing
        strides = [tensor.strides[axis] for axis in axes] + [0] * missing
        table = self._upload(np.concatenate(vectors, dtype=np.float32))
        group_count = ceil_divide(math.prod(tensor.dimensions), _GROUP_SIZE)
        arguments = [memory.handle, table.handle, limits, flag, *map(len, vectors), *strides]
        _kernels(self._executor.context, tensor.dtype)[kernel].launch(THREAD_STREAM, group_count, arguments)
        self._executor.synchronize()

    def _limits(self, runner: Runner, name: str) -> list[float]:
        """What `compare` reads: the least value after the activation, a typical one, and the tolerance."""
        operation = self._operation
        floor = 0 if operation.activation and operation.activation.mode == "relu" else -math.inf
        typical = math.prod(np.abs(vector).mean(where=np.isfinite(vector)) for vector in self._pattern[name])
        is_exact = operation.tensors[name].dtype.itemsize > 2 and (
            operation.attention or not runner.entry.notes
        )
        return [floor, typical, _EXACT_TOLERANCE if is_exact else _ROUGH_TOLERANCE]

    def passes(self, runner: Runner) -> bool:
        """Whether it is right on finite operands."""
        return self._is_right(runner, self._pattern)

    def keeps_groups_apart(self, runner: Runner) -> bool:
        """Whether the odd groups are right beside NaNs, and the even ones beside infinities."""
        convolution = self._operation.convolution
        return (
            convolution is None
            or convolution.groups == 1
            or all(
                self._is_right(runner, spoil_groups(self._operation, self._pattern, first, value))
                for first, value in enumerate((math.nan, math.inf))
            )
        )

    def _is_right(self, runner: Runner, pattern: Pattern) -> bool:
        """Run it once. The destinations and workspace start as NaNs, so that what it fails to write shows."""
        destinations = self._operation.destinations
        flag = self._filled(1, 0)
        memories = {"workspace": self._filled(runner.entry.workspace_bytes, _NAN_BYTE)}
        try:
            for name, tensor in self._operation.tensors.items():
                memories[name] = self._filled(tensor.byte_size, _NAN_BYTE if name in pattern else 0)
                if name in pattern and name not in destinations:
                    self._apply("fill", pattern, name, memories[name])
            addresses = {name: memory.handle for name, memory in memories.items()}
            addresses["side_input"] = addresses[self._operation.destination]
            runner.launch(THREAD_STREAM, addresses, addresses["workspace"])
            for name in destinations:
                limits = self._upload(np.array(self._limits(runner, name), np.float32))
                self._apply("compare", pattern, name, memories[name], limits.handle, flag.handle)
        finally:
            self._executor.synchronize()
        is_wrong = np.empty(1, np.uint8)
        self._executor.copy_to_host(is_wrong, flag)
        return not is_wrong[0]
