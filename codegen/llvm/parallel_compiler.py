"""Compiles a module in parts, on several threads, starting while Python still builds the rest of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from concurrent import futures

from codegen.ir.nodes import Function, KernelModule
from codegen.llvm.emitter import emit_llvm_part
from codegen.llvm.machine_code import ObjectJob, balanced_parts

# Sizes in instructions. A part has a fixed cost, and LLVM's time and memory grow faster than a part does.
_FUNCTION_COST = 30
_SMALLEST_PART = 100
_EARLY_PART = 400
_LARGEST_PART = 4000


def _function_cost(function: Function) -> int:
    return function.size + _FUNCTION_COST


def _cost(functions: Iterable[Function]) -> int:
    return sum(map(_function_cost, functions))


class ParallelCompiler:
    """Compiles a module's functions in a `with` block. Its threads only run LLVM, so rarely need the GIL."""

    def __init__(self, module: KernelModule) -> None:
        self._module = module
        self._thread_count = module.target.thread_count
        self._threads = futures.ThreadPoolExecutor(self._thread_count)
        self._running: dict[futures.Future[None], ObjectJob] = {}
        self._objects: list[bytes] = []
        self._started: set[Function] = set()
        self._offered: list[Function] = []

    def __enter__(self) -> ParallelCompiler:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()
        for job in self._running.values():
            job.close()

    def _job(self, functions: Sequence[Function], promote_locals: bool) -> ObjectJob:
        self._started.update(functions)
        target = self._module.target
        is_cold = functions[0].is_cold
        promotes = promote_locals and not is_cold and any(function.locals for function in functions)
        # A quick machine for AArch64 uses GlobalISel, which aborts or never ends on some odd vectors.
        is_quick = is_cold and target.architecture == "x86_64"
        return ObjectJob(emit_llvm_part(self._module, functions, is_quick), target, promotes, is_quick)

    def _start(self, job: ObjectJob) -> None:
        self._running[self._threads.submit(job.run)] = job

    def _collect(self, most_running: int) -> None:
        while len(self._running) > most_running:
            futures.wait(self._running, return_when=futures.FIRST_COMPLETED)
            self._collect_finished()

    def _collect_finished(self) -> None:
        for future in [future for future in self._running if future.done()]:
            future.result()
            self._objects.append(self._running.pop(future).result())

    def offer(self, functions: Sequence[Function]) -> None:
        """Allow an early start on finished functions that have no locals to promote.

        Cold ones wait, since they may yet become hot.
        """
        self._offered += [function for function in functions if function.body and not function.is_cold]
        self._collect_finished()
        has_idle_thread = len(self._running) < self._thread_count - 1
        if _cost(self._offered) >= (_EARLY_PART if has_idle_thread else _LARGEST_PART):
            self._collect(self._thread_count - 1)
            self._start(self._job(self._offered, promote_locals=False))
            self._offered = []

    def finish(self, promote_locals: bool = False) -> list[bytes]:
        """Compile whatever is left, and return all the objects."""
        left = [x for x in self._module.functions if x.body and x not in self._started]
        hot = [x for x in left if not x.is_cold]
        cold = [x for x in left if x.is_cold]
        shares = self._thread_count * (2 if self._running and _cost(hot) > 2 * _EARLY_PART else 1)
        fewest = math.ceil(_cost(hot) / _LARGEST_PART)
        most = 1 + _cost(hot) // _SMALLEST_PART
        parts = balanced_parts(hot, max(fewest, min(shares, most)), _function_cost)
        parts += balanced_parts(cold, 1 + _cost(cold) // _LARGEST_PART, _function_cost)
        for part in parts[:-1]:
            self._start(self._job(part, promote_locals))
            self._collect(self._thread_count)
        if parts:
            # This thread has nothing else left to do.
            job = self._job(parts[-1], promote_locals)
            job.run()
            self._objects.append(job.result())
        self._collect(0)
        return self._objects
