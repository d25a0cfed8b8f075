"""Compiles a module in parts, on several threads, starting while Python still builds the rest of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from codegen.ir.nodes import Function, KernelModule
from codegen.llvm.emitter import emit_llvm_part
from codegen.llvm.job_queue import Job, JobQueue
from codegen.llvm.machine_code import emit_object, has_quick_machine

# Sizes in instructions. A part has a fixed cost, and LLVM's time and memory grow faster than a part does.
_FUNCTION_COST = 30
_SMALLEST_PART = 80
_EARLY_PART = 600
_LARGEST_PART = 4000
_COLD_SPEED = 4
"""How many times as fast a cold function compiles."""


def _cost(functions: Iterable[Function]) -> float:
    return sum((x.size + _FUNCTION_COST) / (_COLD_SPEED if x.is_cold else 1) for x in functions)


def _take_part(functions: list[Function], cost: float) -> list[Function]:
    """Remove functions from the end of the list, until they have this cost or none is left."""
    part = []
    while functions and cost > 0:
        part.append(functions.pop())
        cost -= _cost(part[-1:])
    return part


def _size(function: Function) -> int:
    return function.size


class ParallelCompiler:
    """Compiles a module's functions in a `with` block, on as many threads as its target has.

    Unless it `keeps_bodies`, it empties each function once printed, so that the memory serves the next.
    """

    def __init__(self, module: KernelModule, keeps_bodies: bool = False) -> None:
        self._module = module
        self._keeps_bodies = keeps_bodies
        self._thread_count = module.target.thread_count
        self._queue: JobQueue | None = None
        self._started: set[Function] = set()
        self._offered: dict[bool, list[Function]] = {False: [], True: []}
        """By whether their locals are to be promoted."""

    def __enter__(self) -> ParallelCompiler:
        return self

    def __exit__(self, *_: object) -> None:
        if self._queue is not None:
            self._queue.close()

    def _job(self, functions: Sequence[Function], promote_locals: bool) -> Job:
        self._started.update(functions)
        is_cold = functions[0].is_cold
        promotes = promote_locals and not is_cold and any(function.locals for function in functions)
        is_quick = is_cold and has_quick_machine(self._module.target)
        text = emit_llvm_part(self._module, functions, is_quick)
        for function in () if self._keeps_bodies else functions:
            function.discard_body()
        return Job(text, promotes, is_quick)

    def _enqueue(self, functions: Sequence[Function], promote_locals: bool) -> JobQueue:
        if self._queue is None:
            self._queue = JobQueue(self._module.target, self._thread_count - 1)
        self._queue.add(self._job(functions, promote_locals))
        return self._queue

    def offer(self, functions: Sequence[Function], promote_locals: bool = False) -> None:
        """Allow an early start on finished functions. Cold ones wait, since they may yet become hot.

        Few parts wait in the queue, so that the largest functions can still go first in the end.
        """
        if self._thread_count == 1:
            return
        self._offered[promote_locals] += [x for x in functions if x.body and not x.is_cold]
        if self._queue is not None:
            self._queue.start_helper()
        for promotes, offered in self._offered.items():
            while offered and (self._queue is None or self._queue.waiting_count < self._thread_count - 1):
                has_idle_thread = self._queue is None or self._queue.running_count < self._thread_count - 1
                if _cost(offered) < (_SMALLEST_PART if has_idle_thread else _EARLY_PART / 2):
                    break
                offered.sort(key=_size)
                part = _take_part(offered, min(self._share(_cost(offered)), _EARLY_PART))
                self._enqueue(part, promotes).start_helper()

    def _share(self, remaining: float) -> float:
        """The cost for the next part. Parts get ever smaller, so that the threads end together."""
        share = remaining if self._thread_count == 1 else remaining / (self._thread_count + 1)
        return min(max(share, _SMALLEST_PART), _LARGEST_PART)

    def _parts(self, functions: Iterable[Function], other_cost: float) -> Iterator[list[Function]]:
        left = sorted(functions, key=_size)
        remaining = _cost(left) + other_cost
        while left:
            part = _take_part(left, self._share(remaining))
            remaining -= _cost(part)
            yield part

    def finish(self, promote_locals: bool = False) -> list[bytes]:
        """Compile whatever is left, and return all the objects."""
        left = [x for x in self._module.functions if x.body and x not in self._started]
        hot = [x for x in left if not x.is_cold]
        cold = [x for x in left if x.is_cold]
        parts = [*self._parts(hot, _cost(cold)), *self._parts(cold, _cost(hot))]
        parts.sort(key=_cost, reverse=True)
        if self._thread_count == 1 or (self._queue is None and len(parts) < 2):
            jobs = (self._job(part, promote_locals) for part in parts)
            return [emit_object(x.text, self._module.target, x.promote_locals, x.is_quick) for x in jobs]
        for part in parts:
            queue = self._enqueue(part, promote_locals)
            if part is not parts[-1] or queue.waiting_count > 1:  # This thread takes the last.
                queue.start_helper()
        assert self._queue is not None
        return self._queue.finish()
