"""Chooses among cuDNN's engines and our own kernels."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from stream_executor.cuda.dnn.cudnn import Cudnn
from stream_executor.cuda.dnn.engines import Engines
from stream_executor.cuda.dnn.own_kernels import FALLBACK, FINISHED, FinishingRunner, OwnRunner
from stream_executor.cuda.dnn.runner import Runner
from stream_executor.cuda.dnn.trial import Trial
from stream_executor.cuda.stream import CudaStream
from stream_executor.dnn import AlgorithmResult, DnnSupport, Operation
from stream_executor.dnn.errors import require
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Stream

if TYPE_CHECKING:
    from stream_executor.cuda.executor import CudaExecutor

_logger = logging.getLogger("xla_backend")
_CACHED = 256
_MOST_LISTED_ENGINES = 12
_ALIGNMENT = 64
_MOST_WORKSPACE_BYTES = 2 << 30
"""Of what `choose` picks."""


def _suits_programs(operation: Operation, runner: Runner) -> bool:
    """Whether it keeps the numerical contract."""
    entry = runner.plain_entry
    assert operation.convolution
    return (
        entry.is_deterministic
        and entry.workspace_bytes <= _MOST_WORKSPACE_BYTES
        and entry.math_type in ("fma", operation.convolution.math_type)
        and entry.notes <= {"tensor_core"}
    )


def _is_for_tensor_cores(operation: Operation) -> bool:
    assert operation.convolution
    return operation.convolution.groups == 1 and operation.tensors["y"].dtype.itemsize == 2


class CudaDnnSupport(DnnSupport):
    """No engine is listed, chosen or run for an operation before it has passed a trial on it."""

    def __init__(self, executor: CudaExecutor) -> None:
        self._context, self._cudnn = executor.context, Cudnn(executor.context)
        self._trial = functools.lru_cache(1)(functools.partial(Trial, executor))
        self._is_sound = functools.lru_cache(_CACHED * _MOST_LISTED_ENGINES)(self._try)
        self._engines = functools.lru_cache(_CACHED)(functools.partial(Engines, self._cudnn))
        self._runner = functools.lru_cache(_CACHED)(self._make_runner)
        self._ranked = functools.lru_cache(_CACHED)(self._rank)

    @property
    def version(self) -> tuple[int, int, int]:
        return self._cudnn.version

    @property
    def newest_device(self) -> str:
        return f"sm_{self._cudnn.number('cudnnGetMaxDeviceVersion') // 10}"

    def _make_runner(self, operation: Operation, algorithm: str, alpha: float, beta: float) -> Runner | None:
        if algorithm == FALLBACK:
            return OwnRunner(self._context, operation, alpha, beta)
        if operation.kind == "fused_forward" and algorithm.endswith(FINISHED):
            plain = self._engines(_unfused(operation), 1, 0).runner(algorithm.removesuffix(FINISHED))
            return plain and FinishingRunner(self._context, operation, alpha, beta, plain)
        return self._engines(operation, alpha, beta).runner(algorithm)

    def _try(self, operation: Operation, algorithm: str) -> bool:
        if algorithm == FALLBACK:
            return True
        if algorithm.endswith(FINISHED):
            return self._is_sound(_unfused(operation), algorithm.removesuffix(FINISHED))
        runner = self._runner(operation, algorithm, 1, 0)
        if runner and not self._trial(operation).passes(runner):
            _logger.info("the engine %s gives wrong values, and is left out, for %s", algorithm, operation)
            return False
        return runner is not None

    def _sound_runner(self, operation: Operation, algorithm: str, alpha: float, beta: float) -> Runner | None:
        with self._context:
            runner = self._runner(operation, algorithm, alpha, beta)
            return runner if runner and self._is_sound(operation, algorithm) else None

    def _is_listed(self, operation: Operation, runner: Runner) -> bool:
        try:
            return self._is_sound(operation, runner.entry.algorithm)
        except MemoryError:
            return False

    def _candidates(self, operation: Operation, alpha: float, beta: float) -> Iterator[Runner]:
        """Likely fastest first, without the fallback."""
        names = self._engines(operation, alpha, beta).ranked_names()
        if operation.kind == "fused_forward":
            names = itertools.chain(names, self._finished_names(operation))
        return filter(None, (self._runner(operation, name, alpha, beta) for name in names))

    def _finished_names(self, operation: Operation) -> Iterator[str]:
        for name in self._engines(_unfused(operation), 1, 0).ranked_names():
            yield name + FINISHED

    def _rank(self, operation: Operation) -> Sequence[AlgorithmResult]:
        with self._context:
            engines = itertools.islice(self._candidates(operation, 1, 0), _MOST_LISTED_ENGINES)
            listed = [runner for runner in engines if self._is_listed(operation, runner)]
            return tuple(x.entry for x in (*listed, OwnRunner(self._context, operation, 1, 0)))

    def algorithms(self, operation: Operation) -> Sequence[AlgorithmResult]:
        return self._ranked(operation)

    def describe(self, operation: Operation, algorithm: str) -> AlgorithmResult | None:
        runner = self._sound_runner(operation, algorithm, 1, 0)
        return runner.entry if runner else None

    def choose(self, operation: Operation, alpha: float, beta: float, preferred: Sequence[str]) -> Runner:
        """For a compiled convolution: the first preferred algorithm that fits, or else the heuristic's."""
        named = (self._runner(operation, algorithm, alpha, beta) for algorithm in preferred)
        with self._context:
            for runner in itertools.chain(filter(None, named), self._best_first(operation, alpha, beta)):
                if _suits_programs(operation, runner) and self._is_sound(operation, runner.entry.algorithm):
                    return runner
            return OwnRunner(self._context, operation, alpha, beta)

    def _best_first(self, operation: Operation, alpha: float, beta: float) -> Iterator[Runner]:
        """The heuristic sometimes starts with an engine without tensor cores, which is far slower."""
        if _is_for_tensor_cores(operation):
            suitable = (x for x in self._candidates(operation, alpha, beta) if _suits_programs(operation, x))
            leading = itertools.islice(suitable, _MOST_LISTED_ENGINES + 1)
            yield from (runner for runner in leading if "tensor_core" in runner.entry.notes)
        yield from self._candidates(operation, alpha, beta)

    def run(
        self,
        stream: Stream,
        operation: Operation,
        algorithm: str,
        *,
        memories: Mapping[str, DeviceMemory],
        alpha: float,
        beta: float,
        workspace: DeviceMemory,
    ) -> None:
        """A plan holds alpha and beta. The fallback stands in for an engine that cannot take these."""
        require(isinstance(stream, CudaStream), "stream", "it is not a stream of this GPU")
        assert isinstance(stream, CudaStream)
        for name, memory in {**memories, "workspace": workspace}.items():
            is_usable = isinstance(memory.handle, int) and memory.handle % _ALIGNMENT == 0
            require(is_usable or not memory.size, name, f"it is not GPU memory aligned to {_ALIGNMENT}")
        runner = self._sound_runner(operation, algorithm, alpha, beta)
        chosen = runner or OwnRunner(self._context, operation, alpha, beta)
        addresses = {name: memory.handle for name, memory in memories.items()}

        def launch() -> None:
            needed = chosen.entry.workspace_bytes
            room = workspace if needed <= workspace.size else stream.workspace(needed)
            stream.hold(chosen)
            chosen.launch(stream.handle, addresses, room.handle or 0)

        stream.launch(launch)


def _unfused(operation: Operation) -> Operation:
    return dataclasses.replace(operation, kind="forward", bias=None, activation=None)
