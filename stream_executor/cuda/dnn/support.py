"""Chooses among cuDNN's engines and our own kernels."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from stream_executor.cuda.dnn.cudnn import Cudnn
from stream_executor.cuda.dnn.engines import Engines, Runner
from stream_executor.cuda.dnn.own_kernels import (
    FALLBACK,
    FINISHED,
    FinishingRunner,
    OwnRunner,
    RepairingRunner,
)
from stream_executor.cuda.dnn.trial import EngineTrial
from stream_executor.cuda.driver import ContextExecutor
from stream_executor.cuda.library import LibraryError
from stream_executor.cuda.stream import CudaStream
from stream_executor.dnn import AlgorithmResult, DnnSupport, Operation
from stream_executor.dnn.descriptors import KINDS
from stream_executor.dnn.errors import require
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Stream

_logger = logging.getLogger("xla_backend")
_CACHED = 256
_MOST_LISTED_ENGINES = 12
_ALIGNMENT = 64
_MOST_WORKSPACE_BYTES = 2 << 30
"""The most that an algorithm in a compiled program may need."""

_Source = Callable[[Operation, str, float, float], Runner | None]
"""Gives the runner of an operation, an algorithm, an alpha and a beta, if there is one."""


class _Verdict(enum.Enum):
    """What its trial says of an engine."""

    SOUND = enum.auto()
    MIXES_GROUPS = enum.auto()
    """It is right, but for the NaNs that it spreads to other groups."""
    UNUSABLE = enum.auto()


def _suits_programs(operation: Operation, runner: Runner) -> bool:
    """Whether its engine, apart from any kernel that finishes it, keeps the numerical contract."""
    entry = runner.plain.entry if isinstance(runner, FinishingRunner) else runner.entry
    return (
        entry.is_deterministic
        and entry.workspace_bytes <= _MOST_WORKSPACE_BYTES
        and entry.math_type in ("fma", operation.convolution and operation.convolution.math_type)
        and entry.notes <= {"tensor_core"}
    )


class CudaDnnSupport(DnnSupport):
    """One GPU's library. It lists, chooses and runs only engines that passed a trial on the operation."""

    operation_kinds = frozenset(KINDS)

    def __init__(self, executor: ContextExecutor) -> None:
        self._context = executor.context
        self._cudnn = Cudnn(executor.context)
        self._trial = functools.lru_cache(1)(functools.partial(EngineTrial, executor))
        self._verdict = functools.lru_cache(_CACHED * _MOST_LISTED_ENGINES)(self._try)
        self._engines = functools.lru_cache(_CACHED)(functools.partial(Engines, self._cudnn))
        self._engine = functools.lru_cache(_CACHED)(self._plan_engine)
        self._untried_runner = functools.partial(self._make_runner, self._engine)
        self._sound_runner = functools.lru_cache(_CACHED)(
            functools.partial(self._make_runner, self._sound_engine)
        )
        self._ranked = functools.lru_cache(_CACHED)(self._rank)

    @property
    def version(self) -> tuple[int, int, int]:
        return self._cudnn.version

    @property
    def newest_device(self) -> str:
        return f"sm_{self._cudnn.number('cudnnGetMaxDeviceVersion') // 10}"

    def _make_runner(
        self, engine: _Source, operation: Operation, algorithm: str, alpha: float, beta: float
    ) -> Runner | None:
        if algorithm == FALLBACK:
            return OwnRunner(self._context, operation, alpha, beta)
        if operation.kind == "fused_forward" and algorithm.endswith(FINISHED):
            plain = engine(_unfused(operation), algorithm.removesuffix(FINISHED), 1, 0)
            return plain and FinishingRunner(self._context, operation, alpha, beta, plain)
        return engine(operation, algorithm, alpha, beta)

    def _plan_engine(self, operation: Operation, name: str, alpha: float, beta: float) -> Runner | None:
        return self._engines(operation, alpha, beta).runner(name)

    def _try(self, operation: Operation, name: str) -> _Verdict:
        engine = self._engine(operation, name, 1, 0)
        if engine is None:
            return _Verdict.UNUSABLE
        trial = self._trial(operation)
        try:
            passes = trial.passes(engine)
        except LibraryError as error:
            _logger.info("the engine %s does not run, and is left out, for %s: %s", name, operation, error)
            return _Verdict.UNUSABLE
        if passes:
            if trial.keeps_groups_apart(engine):
                return _Verdict.SOUND
            if trial.keeps_groups_apart(RepairingRunner(self._context, operation, 1, engine)):
                return _Verdict.MIXES_GROUPS
        _logger.info("the engine %s gives wrong values, and is left out, for %s", name, operation)
        return _Verdict.UNUSABLE

    def _sound_engine(self, operation: Operation, name: str, alpha: float, beta: float) -> Runner | None:
        engine = self._engine(operation, name, alpha, beta)
        if engine is None:
            return None
        verdict = self._verdict(operation, name)
        if verdict is _Verdict.MIXES_GROUPS and beta == 0:
            return RepairingRunner(self._context, operation, alpha, engine)
        return engine if verdict is _Verdict.SOUND else None

    def _listed(self, operation: Operation, algorithm: str) -> Runner | None:
        try:
            return self._sound_runner(operation, algorithm, 1, 0)
        except MemoryError:
            return None

    def _candidates(self, operation: Operation, alpha: float, beta: float) -> Iterator[Runner]:
        """The untried engines, likely fastest first."""
        names = self._engines(operation, alpha, beta).ranked_names()
        if operation.kind == "fused_forward":
            names = itertools.chain(names, self._finished_names(operation))
        return filter(None, (self._untried_runner(operation, name, alpha, beta) for name in names))

    def _finished_names(self, operation: Operation) -> Iterator[str]:
        for name in self._engines(_unfused(operation), 1, 0).ranked_names():
            yield name + FINISHED

    def _rank(self, operation: Operation) -> Sequence[AlgorithmResult]:
        with self._context:
            engines = itertools.islice(self._candidates(operation, 1, 0), _MOST_LISTED_ENGINES)
            listed: Iterator[Runner] = filter(
                None, (self._listed(operation, x.entry.algorithm) for x in engines)
            )
            if operation.attention:  # Each of these takes seconds to compile.
                listed = itertools.islice(listed, 1)
            return tuple(x.entry for x in (*listed, OwnRunner(self._context, operation, 1, 0)))

    def algorithms(self, operation: Operation) -> Sequence[AlgorithmResult]:
        return self._ranked(operation)

    def describe(self, operation: Operation, algorithm: str) -> AlgorithmResult | None:
        with self._context:
            runner = self._sound_runner(operation, algorithm, 1, 0)
        return runner.entry if runner else None

    def choose(self, operation: Operation, alpha: float, beta: float, preferred: Sequence[str]) -> Runner:
        """Pick for a compiled program the first preferred algorithm that fits, or else the heuristic's."""
        named = (self._untried_runner(operation, algorithm, alpha, beta) for algorithm in preferred)
        with self._context:
            for runner in itertools.chain(filter(None, named), self._best_first(operation, alpha, beta)):
                if not _suits_programs(operation, runner):
                    continue
                if sound := self._sound_runner(operation, runner.entry.algorithm, alpha, beta):
                    return sound
            return OwnRunner(self._context, operation, alpha, beta)

    def _best_first(self, operation: Operation, alpha: float, beta: float) -> Iterator[Runner]:
        """The candidates, led by those with tensor cores. The heuristic may start with a far slower one."""
        if (
            operation.convolution
            and operation.convolution.groups == 1
            and operation.tensors["y"].dtype.itemsize == 2
        ):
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
        """Plans hold alpha and beta, so the fallback stands in for an engine that cannot take these."""
        require(isinstance(stream, CudaStream), "stream", "it is not a stream of this GPU")
        assert isinstance(stream, CudaStream)
        for name, memory in {**memories, "workspace": workspace}.items():
            is_usable = isinstance(memory.handle, int) and memory.handle % _ALIGNMENT == 0
            require(is_usable or not memory.size, name, f"it is not GPU memory aligned to {_ALIGNMENT}")
        with self._context:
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
