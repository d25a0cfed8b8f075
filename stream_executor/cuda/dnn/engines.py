"""cuDNN's engines. One is named by its number and its knobs, as in `cudnn:28:2=1,14=3`."""

from __future__ import annotations

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stream_executor.cuda.dnn import attention_graph, graph, kinds
from stream_executor.cuda.dnn.cudnn import Cudnn, Descriptor
from stream_executor.cuda.dnn.nodes import Graph
from stream_executor.cuda.library import LibraryError, allows_tf32
from stream_executor.dnn import AlgorithmResult, Operation

_NAME = re.compile(r"cudnn:(\d{1,9}):((?:\d{1,4}=-?\d{1,9},?)*)")
_MODE_A, _FALLBACK_LIST = 3, 2
_MOST_NOTES, _MOST_KNOBS = 32, 64
_NARROWS_INPUTS, _NOT_DETERMINISTIC, _WINOGRAD = 1, 4, 5
_NOTES = {0: "tensor_core", 2: "reduced_precision_reduction", 3: "fft"}
_NOTES |= dict.fromkeys(range(_WINOGRAD, 9), "winograd")
_COMPILES_AT_RUN_TIME = 0
_UNMARKED_WINOGRAD = "backward_filter", 17
"""An engine that lacks the note."""


class Runner(ABC):
    """One algorithm for one operation, with its alpha and beta. Make and use it inside the context."""

    entry: AlgorithmResult

    @abstractmethod
    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        """The addresses are named as `DnnSupport.run` names memories. The stream may be under capture."""


class EngineRunner(Runner):
    """Launches one of cuDNN's plans."""

    def __init__(
        self, cudnn: Cudnn, operation: Operation, graph: Graph, name: str, plan: Descriptor, notes: list[int]
    ) -> None:
        self._cudnn = cudnn
        self._plan = plan
        self._graph = graph
        named = frozenset(_NOTES[note] for note in notes if note in _NOTES)
        is_tf32 = "tensor_core" in named and operation.tensors[operation.destination].dtype == np.float32
        self.entry = AlgorithmResult(
            algorithm=name,
            workspace_bytes=graph.scratch_bytes + plan.numbers("workspace")[0],
            math_type="default" if is_tf32 else "fma",
            is_deterministic=_NOT_DETERMINISTIC not in notes,
            notes=named,
        )

    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        cudnn = self._cudnn
        ids, pointers = zip(*self._graph.addresses(addresses, workspace).items(), strict=True)
        rest = workspace + self._graph.scratch_bytes
        with cudnn.lock:
            arguments = Descriptor(cudnn, kinds.ARGUMENTS, ids=ids, addresses=pointers, workspace=rest)
            cudnn.cudnnSetStream(cudnn.handle, int(stream))
            cudnn.cudnnBackendExecute(cudnn.handle, self._plan.handle, arguments.handle)


def _name(configuration: Descriptor) -> str:
    (engine,) = configuration.descriptors("engine", kinds.ENGINE, 1)
    knobs = configuration.descriptors("knobs", kinds.KNOB, _MOST_KNOBS)
    pairs = sorted((*knob.numbers("type"), *knob.numbers("value")) for knob in knobs)
    return f"cudnn:{engine.numbers('number')[0]}:{','.join(f'{x}={y}' for x, y in pairs)}"


class Engines:
    """Lists and plans the engines for one operation. Whatever cuDNN refuses to plan is left out."""

    def __init__(self, cudnn: Cudnn, operation: Operation, alpha: float, beta: float) -> None:
        self._cudnn = cudnn
        self._operation = operation
        self._graph: Graph | None = None
        if (attention_graph if operation.attention else graph).is_expressible(operation):
            with cudnn.lock:
                # A library that cannot start is an error, unlike one that refuses this graph.
                handle = cudnn.handle
                with contextlib.suppress(LibraryError):
                    if operation.attention:
                        self._graph = attention_graph.attention_graph(cudnn, handle, operation)
                    else:
                        self._graph = graph.operation_graph(cudnn, handle, operation, alpha, beta)

    def _suggestions(self, mode: int) -> list[Descriptor]:
        assert self._graph
        with self._cudnn.lock, contextlib.suppress(LibraryError):
            heuristic = Descriptor(self._cudnn, kinds.HEURISTIC, graph=self._graph.descriptor, mode=mode)
            return heuristic.descriptors("results", kinds.CONFIGURATION)
        return []

    def ranked_names(self) -> Iterator[str]:
        """The heuristic's choices, and then the fallback list, which also serves GPUs newer than cuDNN."""
        seen = set()
        for mode in (_MODE_A, _FALLBACK_LIST) if self._graph else ():
            for configuration in self._suggestions(mode):
                with self._cudnn.lock:
                    name = _name(configuration)
                if name not in seen:
                    seen.add(name)
                    yield name

    def runner(self, name: str) -> EngineRunner | None:
        match = _NAME.fullmatch(name)
        if match is None or self._graph is None:
            return None
        with self._cudnn.lock:
            handle = self._cudnn.handle
            with contextlib.suppress(LibraryError):
                return self._plan(handle, name, int(match[1]), re.findall(r"(\d+)=(-?\d+)", match[2]))
        return None

    def _plan(self, handle: int, name: str, number: int, knobs: list[tuple[str, str]]) -> EngineRunner | None:
        cudnn = self._cudnn
        assert self._graph
        engine = Descriptor(cudnn, kinds.ENGINE, graph=self._graph.descriptor, number=number)
        notes = engine.numbers("numerical_notes", _MOST_NOTES)
        behaviour = engine.numbers("behaviour_notes", _MOST_NOTES)
        kind = self._operation.kind
        # A fused engine that is compiled to order would read a side input that is scaled by 0.
        if _NARROWS_INPUTS in notes or (_COMPILES_AT_RUN_TIME in behaviour and kind == "fused_forward"):
            return None
        if (kind, number) == _UNMARKED_WINOGRAD:
            notes.append(_WINOGRAD)
        if kind == "attention_backward":
            notes.append(_NOT_DETERMINISTIC)  # Their bits vary from run to run, though they lack the note.
        choices = [Descriptor(cudnn, kinds.KNOB, type=int(type), value=int(value)) for type, value in knobs]
        configuration = Descriptor(cudnn, kinds.CONFIGURATION, engine=engine, knobs=choices)
        plan = Descriptor(cudnn, kinds.PLAN, handle=handle, configuration=configuration)
        runner = EngineRunner(cudnn, self._operation, self._graph, name, plan, notes)
        return runner if runner.entry.math_type == "fma" or allows_tf32() else None
