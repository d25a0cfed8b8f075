"""Kernels of our own: for any operation, to finish what a plain engine began, and to repair a result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from codegen import ir
from codegen.grid.schedule import ScratchLayout, emit_sweep, schedule
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import F32
from codegen.ir.grid import GridBuilder
from codegen.llvm.ptx import ptx_target
from codegen.targets.grid import Grid
from codegen.targets.target import Target
from codegen.tensor.expression import Apply, Buffer, Placeholder, Read
from codegen.tensor.index import ZERO, Axis
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Problem, Reduce, Store
from stream_executor.cuda.dnn.engines import Runner
from stream_executor.cuda.driver import ALIGNMENT, Context, check, cu
from stream_executor.cuda.kernels import GRID, LoadedKernel, compile_kernels
from stream_executor.dnn import AlgorithmResult, Operation
from stream_executor.dnn.buffers import summation, widen
from stream_executor.dnn.problems import Statement, scalars_of

FALLBACK = "implicit_gemm"
FINISHED = "+finish"
"""Follows the name of an engine that only convolves."""

_SCALAR_BYTES = round_up(16, ALIGNMENT)
"""The workspace starts with alpha and beta."""
_CACHED_KERNELS = 256
_MOST_REPAIR_GROUPS = 1024
"""A repair usually has nothing to do, and its time is then that of starting its groups."""


class GridStatement(Statement):
    """An operation as a kernel for each of its `sweeps`. Each takes the buffers and then the workspace."""

    def __init__(self, operation: Operation, has_beta: bool, grid: Grid) -> None:
        super().__init__(operation, FALLBACK, has_beta, grid)
        self._grid = grid
        scheduled = self._schedule()
        self.sweeps = {f"dnn_{number}": sweep for number, sweep in enumerate(scheduled.sweeps)}
        """By the names of their kernels."""
        self._scratch = ScratchLayout(scheduled.scratch)
        self.workspace_bytes = _SCALAR_BYTES + self._scratch.byte_count

    def _schedule(self) -> GridSchedule:
        steps = (schedule(problem, self._grid) for problem in self.problems)
        return functools.reduce(GridSchedule.then, steps, GridSchedule([], self.intermediates))

    def code(self, target: Target) -> ir.KernelModule:
        code = ir.KernelModule(target)
        for name, sweep in self.sweeps.items():
            group_size = sweep.group_size or self._grid.group_size
            builder = GridBuilder(code, name, len(self.buffers) + 1, group_size)
            pointers = dict(zip([*self.buffers.values(), self.scalars], builder.parameters, strict=True))
            pointers |= self._scratch.pointers(builder.offset(builder.parameters[-1], _SCALAR_BYTES))
            emit_sweep(builder, sweep, pointers, self._grid)
        return code


class _Kernels(GridStatement):
    """Those kernels on a GPU, compiled when first needed."""

    def __init__(self, context: Context, operation: Operation, has_beta: bool) -> None:
        super().__init__(operation, has_beta, GRID)
        self._context = context

    @functools.cached_property
    def functions(self) -> dict[str, LoadedKernel]:
        return compile_kernels(self.code(ptx_target(self._context.architecture)), self._context)


@functools.lru_cache(_CACHED_KERNELS)
def _kernels(context: Context, form: type[_Kernels], operation: Operation, has_beta: bool) -> _Kernels:
    return form(context, operation, has_beta)


class OwnRunner(Runner):
    """The fallback: deterministic, and for any type and any strides."""

    form = _Kernels

    def __init__(self, context: Context, operation: Operation, alpha: float, beta: float) -> None:
        scalars = scalars_of(operation, alpha, beta)
        self._words = scalars.view("uint32").tolist()
        self._kernels = _kernels(context, self.form, operation, bool(scalars[1] != 0))
        self.entry = AlgorithmResult(algorithm=FALLBACK, workspace_bytes=self._kernels.workspace_bytes)

    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        kernels = self._kernels
        for number, word in enumerate(self._words):
            check(cu.cuMemsetD32Async(workspace + 4 * number, word, 1, stream))
        arguments = [*(addresses[name] for name in kernels.buffers), workspace]
        for name, sweep in kernels.sweeps.items():
            kernels.functions[name].launch(stream, sweep.group_count, arguments)


class _Finish(_Kernels):
    """A fused convolution whose sums lie ready in `sums`, which is laid out as y."""

    def _convolution(self, algorithm: str) -> Problem:
        self.tensors["sums"] = self.tensors["y"]
        self.buffers["sums"] = Buffer(self.buffers["y"].type, self.buffers["y"].size)
        return self._pointwise("sums")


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


def _unless_zero(sweep: GridSweep, count: Buffer) -> GridSweep:
    """The same sweep on few groups, which do nothing if the count is zero."""
    group_count = min(sweep.group_count, _MOST_REPAIR_GROUPS)

    def emit(scope: GridScope) -> None:
        first = scope.group
        with scope.when(scope.builder.load(F32, scope.pointers[count]).ne(0)):
            with scope.loop(ceil_divide(sweep.group_count, group_count)) as trip:
                with scope.within(trip * group_count + first, sweep.group_count) as scope.group:
                    sweep.emit(scope)
                    scope.builder.barrier()

    return GridSweep(group_count, emit)


class _Repair(_Kernels):
    """Counts the NaNs of a dense destination, and if it has any, computes all of it again."""

    def _convolution(self, algorithm: str) -> Problem:
        # No kernel both reads and writes the destination, so it may be read in wide runs.
        written = self.buffers[self.destination]
        self.buffers[self.destination] = Buffer(written.type, written.size)
        return super()._convolution(algorithm)

    def _count_nans(self, count: Buffer) -> Reduce:
        destination = self.buffers[self.destination]
        dtype = self.tensors[self.destination].dtype
        place = Axis(destination.size)
        total = Placeholder(F32)
        read = Read(destination, place.index)
        value = Apply(self.type, lambda _, x: widen(x[0], dtype, self.type), (read,))
        is_nan = Apply(F32, lambda _, x: (~x[0].eq(x[0])).convert(F32), (value,))
        return summation([], [place], is_nan, total, [Store(count, ZERO, total)])

    def _schedule(self) -> GridSchedule:
        count = Buffer(F32, 1, is_stable=False)
        whole = super()._schedule()
        again = GridSchedule([_unless_zero(sweep, count) for sweep in whole.sweeps], [count, *whole.scratch])
        return schedule(self._count_nans(count), GRID).then(again)


class RepairingRunner(OwnRunner):
    """An engine that mixes a convolution's groups, and then the fallback if that left a NaN.

    Such an engine treats several small groups as one, with zeros in the filter between them. Zero times a NaN
    or an infinity is a NaN, which so reaches groups that never read it. A result without NaNs is therefore
    right. The beta is 0, as the old destination is gone.
    """

    form = _Repair

    def __init__(self, context: Context, operation: Operation, alpha: float, engine: Runner) -> None:
        super().__init__(context, operation, alpha, 0)
        self._engine = engine
        workspace_bytes = max(engine.entry.workspace_bytes, self.entry.workspace_bytes)
        self.entry = dataclasses.replace(engine.entry, workspace_bytes=workspace_bytes)

    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        self._engine.launch(stream, addresses, workspace)
        super().launch(stream, addresses, workspace)
