"""Compiles a module in parts, on several threads, starting while Python still builds the rest of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from codegen.ir.nodes import Function, KernelModule
from codegen.llvm import object_cache
from codegen.llvm.emitter import PrintedFunction, join_functions, print_function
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


def _split_off_recurring(part: Sequence[PrintedFunction]) -> list[list[PrintedFunction]]:
    """A sizeable function that has come before gets a part of its own, so that the cache has it next time."""
    recurring, rest = [], []
    for printed in part:
        if _cost([printed.function]) >= _SMALLEST_PART and object_cache.CACHE.is_recurring(printed.text):
            recurring.append([printed])
        else:
            rest.append(printed)
    return [*recurring, rest] if rest else recurring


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
        self._parts: list[tuple[Hashable, Sequence[str]]] = []
        """Each one's key in the cache, and the names for its placeholders."""
        self._objects: dict[Hashable, bytes] = {}
        self._queued: dict[Hashable, None] = {}
        """The keys of the queue's jobs, in order."""

    def __enter__(self) -> ParallelCompiler:
        return self

    def __exit__(self, *_: object) -> None:
        if self._queue is not None:
            self._queue.close()

    def _start(self, functions: Sequence[Function], promote_locals: bool, is_last: bool = False) -> None:
        """Print a part, and have it compiled unless the cache holds it."""
        self._started.update(functions)
        target = self._module.target
        is_cold = functions[0].is_cold
        is_quick = is_cold and has_quick_machine(target)
        for part in _split_off_recurring([print_function(x, target, is_quick) for x in functions]):
            promotes = promote_locals and not is_cold and any(x.function.locals for x in part)
            anonymous = object_cache.Anonymous.of(join_functions(part, target))
            key = anonymous.key(target.cpu, target.features, promotes, is_quick)
            self._parts.append((key, anonymous.names))
            if key not in self._objects and key not in self._queued:
                self._obtain(key, Job(anonymous.text, promotes, is_quick), is_last)
        for function in () if self._keeps_bodies else functions:
            function.discard_body()

    def _obtain(self, key: Hashable, job: Job, is_last: bool) -> None:
        target = self._module.target
        if (image := object_cache.CACHE.get(key)) is not None:
            self._objects[key] = image
        elif self._thread_count == 1 or (is_last and self._queue is None):
            self._objects[key] = emit_object(job.text, target, job.promote_locals, job.is_quick)
        else:
            self._queue = self._queue or JobQueue(target, self._thread_count - 1)
            self._queue.add(job)
            self._queued[key] = None
            if not is_last or self._queue.waiting_count > 1:  # This thread takes the last.
                self._queue.start_helper()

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
                self._start(_take_part(offered, min(self._share(_cost(offered)), _EARLY_PART)), promotes)

    def _share(self, remaining: float) -> float:
        """The cost for the next part. Parts get ever smaller, so that the threads end together."""
        share = remaining if self._thread_count == 1 else remaining / (self._thread_count + 1)
        return min(max(share, _SMALLEST_PART), _LARGEST_PART)

    def _divide(self, functions: Iterable[Function], other_cost: float) -> Iterator[list[Function]]:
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
        parts = [*self._divide(hot, _cost(cold)), *self._divide(cold, _cost(hot))]
        parts.sort(key=_cost, reverse=True)
        for part in parts:
            self._start(part, promote_locals, is_last=part is parts[-1])
        if self._queue is not None:
            self._objects.update(zip(self._queued, self._queue.finish(), strict=True))
        object_cache.CACHE.update(self._objects)
        return [object_cache.with_names(self._objects[key], names) for key, names in self._parts]
