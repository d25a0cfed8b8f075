"""Picks the CPU schedule for a problem, and emits the result as functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from codegen.ir import POINTER, Builder, Function, KernelModule, Value
from codegen.simd.convolution.algorithms import schedule_convolution
from codegen.simd.fourier import schedule_fourier
from codegen.simd.map import schedule_map
from codegen.simd.pairwise.schedule import schedule_pairwise_fold
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.products.ragged.schedule import schedule_ragged_product
from codegen.simd.products.schedule import schedule_product
from codegen.simd.reduce import schedule_reduce
from codegen.simd.scan import schedule_scan
from codegen.simd.scatter import schedule_scatter
from codegen.simd.sort import schedule_argsort
from codegen.simd.sweeps import SimdSchedule, TaskSweep
from codegen.targets.target import Target
from codegen.tensor.convolution import Convolution
from codegen.tensor.expression import Buffer
from codegen.tensor.integers import round_up
from codegen.tensor.pairwise import PairwiseFold
from codegen.tensor.problems import (
    Argsort,
    Fourier,
    Map,
    Problem,
    Product,
    RaggedProduct,
    Reduce,
    Scan,
    Scatter,
)
from codegen.tensor.scope import Scope

_PAGE_BYTES = 4096

_SCHEDULES: dict[type, Callable[[Any, Target], SimdSchedule]] = {
    Argsort: schedule_argsort,
    Convolution: schedule_convolution,
    Fourier: schedule_fourier,
    Map: schedule_map,
    PairwiseFold: schedule_pairwise_fold,
    Product: schedule_product,
    RaggedProduct: schedule_ragged_product,
    Reduce: schedule_reduce,
    Scan: schedule_scan,
    Scatter: schedule_scatter,
}


def schedule(problem: Problem, target: Target) -> SimdSchedule:
    return _SCHEDULES[type(problem)](problem, target)


def _lay_out(buffers: Sequence[Buffer], start: int, target: Target) -> tuple[dict[Buffer, int], int]:
    """The offsets of buffers that follow one another from `start`, and where the last ends."""
    offsets = {}
    for buffer in buffers:
        offsets[buffer] = start
        size = round_up(buffer.size * buffer.type.element_bytes, CACHE_LINE)
        start += size
        if size and size % _PAGE_BYTES == 0:
            start += target.costs.simd.scratch_stagger_lines * CACHE_LINE
    return offsets, start


class KernelCode:
    """Emits a schedule into one module, as tasks or inline.

    The code takes pointers to `buffers`. If it `needs_scratch`, one more follows, aligned to 64, to
    `shared_bytes` plus `private_bytes` for each worker.
    """

    def __init__(
        self, name: str, schedule: SimdSchedule, buffers: Sequence[Buffer], module: KernelModule
    ) -> None:
        self.name = name
        self.sweeps = schedule.sweeps
        self.unit = schedule.unit
        self.buffers = buffers
        self.module = module
        self._shared, self.shared_bytes = _lay_out(schedule.shared, 0, module.target)
        self._private, end = _lay_out(schedule.private, self.shared_bytes, module.target)
        self.private_bytes = end - self.shared_bytes
        self.needs_scratch = bool(schedule.shared or schedule.private)
        self._functions: dict[TaskSweep, Function] = {}

    def _scope(self, builder: Builder, pointers: Sequence[Value], worker: Value) -> Scope:
        def within(base: Value, offsets: Mapping[Buffer, int]) -> dict[Buffer, Value]:
            return {buffer: builder.offset(base, offset) for buffer, offset in offsets.items()}

        addresses = dict(zip(self.buffers, pointers, strict=False))
        if self.needs_scratch:
            addresses |= within(pointers[-1], self._shared)
            addresses |= within(builder.offset(pointers[-1], worker * self.private_bytes), self._private)
        return Scope(builder, addresses)

    def task(self, sweep: TaskSweep, is_cold: bool = False) -> Function:
        """A sweep as a task of `parallel_for`, whose closure is an array of the pointers.

        It is cold only if all its callers say so.
        """
        if sweep not in self._functions:
            index = self.module.index_type
            builder = Builder(self.module, self.name, [POINTER, index, index])
            builder.function.is_cold = True
            closure, task, worker = builder.parameters
            pointer_count = len(self.buffers) + self.needs_scratch
            pointers = [builder.load(POINTER, closure, number) for number in range(pointer_count)]
            scope = self._scope(builder, pointers, worker)
            sweep.emit(scope, task if sweep.task_count > 1 else builder.index(0))
            self._functions[sweep] = builder.function
        self._functions[sweep].is_cold &= is_cold
        return self._functions[sweep]

    def emit_inline(self, builder: Builder, pointers: Sequence[Value]) -> None:
        """Run all tasks on this thread, in the function being built."""
        for sweep in self.sweeps:
            with builder.loop(0, sweep.task_count) as task:
                sweep.emit(self._scope(builder, pointers, builder.index(0)), task)
