"""Kernels of our own: one for any operation, and one that finishes what a plain engine began."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from codegen import ir
from codegen.grid.schedule import ScratchLayout, emit_sweep, schedule
from codegen.grid.sweeps import GridSchedule
from codegen.ir.grid import GridBuilder
from codegen.llvm.ptx import ptx_target
from codegen.tensor.expression import Buffer
from codegen.tensor.index import Axis, by_stride
from codegen.tensor.integers import round_up
from codegen.tensor.problems import Map, Problem
from stream_executor.cuda.dnn.runner import Runner
from stream_executor.cuda.driver import ALIGNMENT, Context, check, cu
from stream_executor.cuda.kernels import LoadedKernel, compile_kernels
from stream_executor.cuda.limits import GRID
from stream_executor.dnn import AlgorithmResult, Operation
from stream_executor.dnn.problems import Statement

FALLBACK = "implicit_gemm"
FINISHED = "+finish"
"""Follows the name of an engine that only convolves."""

_SCALAR_BYTES = round_up(16, ALIGNMENT)
"""The workspace starts with alpha and beta."""
_CACHED_KERNELS = 256


class GridStatement(Statement):
    """An operation as kernels for a GPU."""

    def schedule(self) -> GridSchedule:
        return schedule(self.problem, GRID)


class _Finish(GridStatement):
    """A fused convolution whose sums lie ready in `sums`, which is laid out as y."""

    def _convolution(self, algorithm: str) -> Problem:
        y = self.tensors["sums"] = self.tensors["y"]
        self.buffers["sums"] = Buffer(self.buffers["y"].type, self.buffers["y"].size)
        axes = [Axis(size) for size in y.dimensions]
        point = tuple(axis.index for axis in axes)
        stores = self._stores(point, self._load("sums", point, self.type))
        return Map(axes=by_stride(axes, stores[0].offset), stores=stores)


class _Kernels:
    """A statement's kernels, compiled when first needed. Each takes its buffers and then the workspace."""

    def __init__(self, context: Context, statement: GridStatement) -> None:
        self._context = context
        self.statement = statement
        scheduled = statement.schedule()
        self.sweeps = scheduled.sweeps
        self._scratch = ScratchLayout(scheduled.scratch)
        self.workspace_bytes = _SCALAR_BYTES + self._scratch.byte_count

    @functools.cached_property
    def functions(self) -> list[LoadedKernel]:
        code = ir.KernelModule(ptx_target(self._context.architecture))
        buffers = self.statement.buffers.values()
        names = [f"dnn_{number}" for number in range(len(self.sweeps))]
        for name, sweep in zip(names, self.sweeps, strict=True):
            builder = GridBuilder(code, name, len(buffers) + 1, GRID.group_size)
            pointers = dict(zip([*buffers, self.statement.scalars], builder.parameters, strict=True))
            pointers |= self._scratch.pointers(builder.offset(builder.parameters[-1], _SCALAR_BYTES))
            emit_sweep(builder, sweep, pointers, GRID)
        return list(map(compile_kernels(code, self._context).__getitem__, names))


@functools.lru_cache(_CACHED_KERNELS)
def _kernels(context: Context, form: type[GridStatement], operation: Operation, has_beta: bool) -> _Kernels:
    return _Kernels(context, form(operation, FALLBACK, has_beta))


class OwnRunner(Runner):
    """The fallback: deterministic, and for any type and any strides."""

    form = GridStatement

    def __init__(self, context: Context, operation: Operation, alpha: float, beta: float) -> None:
        is_double = operation.tensors[operation.destination].dtype == np.float64
        with np.errstate(over="ignore"):
            scalars = np.array([alpha, beta], np.float64 if is_double else np.float32)
        self._words = scalars.view(np.uint32).tolist()
        self._kernels = _kernels(context, self.form, operation, bool(scalars[1] != 0))
        self.entry = AlgorithmResult(algorithm=FALLBACK, workspace_bytes=self._kernels.workspace_bytes)

    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        kernels = self._kernels
        for number, word in enumerate(self._words):
            check(cu.cuMemsetD32Async(workspace + 4 * number, word, 1, stream))
        arguments = [*(addresses[name] for name in kernels.statement.buffers), workspace]
        for function, sweep in zip(kernels.functions, kernels.sweeps, strict=True):
            function.launch(stream, sweep.group_count, arguments)


class FinishingRunner(OwnRunner):
    """Finishes a fused convolution that no engine offers whole. Its sums pass through y's type."""

    form = _Finish

    def __init__(
        self, context: Context, operation: Operation, alpha: float, beta: float, plain: Runner
    ) -> None:
        super().__init__(context, operation, alpha, beta)
        y = operation.tensors["y"]
        entry = plain.entry
        self.plain = plain
        self._sum_bytes = round_up(y.byte_size, ALIGNMENT)
        self.entry = dataclasses.replace(
            entry,
            algorithm=entry.algorithm + FINISHED,
            workspace_bytes=self._sum_bytes + max(entry.workspace_bytes, self.entry.workspace_bytes),
            notes=entry.notes | ({"reduced_precision_reduction"} if y.dtype.itemsize < 4 else set()),
        )

    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        self.plain.launch(stream, {**addresses, "y": workspace}, workspace + self._sum_bytes)
        super().launch(stream, {**addresses, "sums": workspace}, workspace + self._sum_bytes)
