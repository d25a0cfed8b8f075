"""The callers' side of the library: it checks, logs and chooses, and a device's `DnnSupport` computes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stream_executor.dnn.descriptors import LENGTHS, Operation
from stream_executor.dnn.errors import (
    DnnError,
    NotSupportedError,
    real_number,
    require,
    require_choice,
    require_type,
)
from stream_executor.dnn.log import logger
from stream_executor.dnn.support import AlgorithmResult
from stream_executor.memory import DeviceMemory
from stream_executor.stream import InlineStream, Stream

_NOTES = ("winograd", "fft", "tensor_core", "down_convert_inputs", "reduced_precision_reduction")
_INEXACT_NOTES = frozenset({"winograd", "fft"})
"""Algorithms that do more than reorder the sum run only when they are asked for."""
_TIMED_RUNS = 3


@dataclass(frozen=True)
class _Limits:
    """What a caller demands of an algorithm."""

    workspace: int | None = None
    deterministic: bool = False
    excluded_notes: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.workspace is not None:
            is_size = isinstance(self.workspace, numbers.Integral) and self.workspace >= 0
            require(is_size, "workspace_limit", f"expected a number of bytes, got {self.workspace!r}")
        notes = self.excluded_notes
        is_collection = isinstance(notes, Collection) and not isinstance(notes, str)
        require(is_collection, "excluded_notes", f"expected a list of notes, got {notes!r}")
        for note in notes:
            require_choice(note, _NOTES, "excluded_notes")

    def allow(self, operation: Operation, entry: AlgorithmResult) -> bool:
        needs_fma = operation.convolution is not None and operation.convolution.math_type == "fma"
        return (
            (self.workspace is None or entry.workspace_bytes <= self.workspace)
            and (entry.is_deterministic or not self.deterministic)
            and (entry.math_type == "fma" or not needs_fma)
            and entry.notes.isdisjoint(self.excluded_notes)
        )


def _check_memories(operation: Operation, memories: Mapping[str, Any]) -> None:
    tensors = operation.tensors
    if operation.kind == "fused_forward":
        tensors["side_input"] = tensors["y"]
    for name in memories:
        require(name in tensors, name, f"{operation.kind} takes only {', '.join(tensors)}")
    for name, tensor in tensors.items():
        require_type(memories.get(name), DeviceMemory, name)
        size = memories[name].size
        require(size >= tensor.byte_size, name, f"needs {tensor.byte_size} bytes, got {size}")
    for (name, tensor), destination in itertools.product(tensors.items(), operation.destinations):
        if name != destination and _is_same_memory(memories[name], memories[destination]):
            is_pointwise = name == "side_input" or operation.kind in ("activation", "add")
            forms = {(x.dtype, x.dimensions, x.strides) for x in (tensor, tensors[destination])}
            is_in_place = is_pointwise and len(forms) == 1
            require(is_in_place, name, f"it shares its memory with the destination, {destination}")


def _is_same_memory(first: DeviceMemory, second: DeviceMemory) -> bool:
    are_addresses = isinstance(first.handle, int) and isinstance(second.handle, int)
    return first.handle is second.handle or (are_addresses and first.handle == second.handle)


class Handle:
    """The library on one stream and its device. One thread at a time may be inside a handle."""

    def __init__(self, stream: Stream | None = None) -> None:
        """Without a stream it uses the CPU, where work has ended when the call that enqueues it returns."""
        if stream is None:
            from stream_executor.dnn.cpu import HostDnnExecutor  # Lazy, as it loads the CPU's schedules.

            stream = InlineStream(HostDnnExecutor(0))
        require_type(stream, Stream, "stream")
        support = stream.executor.dnn_support()
        if support is None:
            raise NotSupportedError(f"stream: the device {stream.executor.device_kind} has no DNN library")
        self.stream = stream
        self._support = support
        self._lock = threading.Lock()
        self._is_closed = False

    @contextlib.contextmanager
    def _call(self, name: str, *details: object) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise DnnError(f"handle: {name} was called while another call is inside this handle")
        try:
            if self._is_closed:
                raise DnnError(f"handle: {name} was called after close")
            logger().info("%s%s", name, details)
            yield
        finally:
            self._lock.release()

    def close(self) -> None:
        """Refuse all later calls. Work that is enqueued still runs, and closing again does nothing."""
        if not self._is_closed:
            with self._call("close"):
                self._is_closed = True

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def version(self) -> tuple[int, int, int]:
        with self._call("version"):
            return self._support.version

    @property
    def newest_device(self) -> str:
        with self._call("newest_device"):
            return self._support.newest_device

    # Algorithms

    def _require_known(self, operation: Operation) -> None:
        """Keep from a library the kinds that it was not written for."""
        require_type(operation, Operation, "operation")
        if operation.kind not in self._support.operation_kinds:
            device = self.stream.executor.device_kind
            raise NotSupportedError(f"operation: the DNN library of {device} does not offer {operation.kind}")

    def _ranked(self, operation: Operation, limits: _Limits) -> list[AlgorithmResult]:
        self._require_known(operation)
        return [entry for entry in self._support.algorithms(operation) if limits.allow(operation, entry)]

    def rank_algorithms(
        self,
        operation: Operation,
        *,
        workspace_limit: int | None = None,
        deterministic: bool = False,
        excluded_notes: Collection[str] = (),
    ) -> list[AlgorithmResult]:
        """The algorithms that apply and pass the filters, likely fastest first. Nothing runs."""
        with self._call("rank_algorithms", operation):
            return self._ranked(operation, _Limits(workspace_limit, deterministic, excluded_notes))

    def find_algorithms(
        self,
        operation: Operation,
        *,
        workspace_limit: int | None = None,
        deterministic: bool = False,
        excluded_notes: Collection[str] = (),
    ) -> list[AlgorithmResult]:
        """Those of `rank_algorithms`, timed on memory of its own, fastest first. It waits for the stream."""
        with self._call("find_algorithms", operation):
            entries = self._ranked(operation, _Limits(workspace_limit, deterministic, excluded_notes))
            memories = self._trial_memories(operation)
            results = [self._timed(operation, entry, memories) for entry in entries]
            return sorted(results, key=lambda result: math.inf if result.time is None else result.time)

    def _trial_memories(self, operation: Operation) -> dict[str, DeviceMemory]:
        """Memory to time on. It has full lengths, and ones, as stale bytes may be subnormal."""
        memories = {}
        for name, tensor in operation.tensors.items():
            value = operation.tensors[LENGTHS[name]].dimensions[2] if name in LENGTHS else 1
            filled = np.full(tensor.byte_size // tensor.dtype.itemsize, value, tensor.dtype)
            memories[name] = self.stream.executor.allocate(tensor.byte_size)
            self.stream.copy_to_device(memories[name], filled.view(np.uint8))
            self.stream.record_event().wait()
        if operation.kind == "fused_forward":
            memories["side_input"] = memories["y"]
        return memories

    def _timed(
        self, operation: Operation, entry: AlgorithmResult, memories: Mapping[str, DeviceMemory]
    ) -> AlgorithmResult:
        """The entry with its best time, or with why it failed. The first run may compile, so is left out."""
        stream = self.stream
        run = functools.partial(self._support.run, stream, operation, entry.algorithm, alpha=1, beta=0)
        times = []
        try:
            workspace = stream.executor.allocate(entry.workspace_bytes)
            for _ in range(1 + _TIMED_RUNS):
                start = time.perf_counter()
                run(memories=memories, workspace=workspace)
                stream.record_event().wait()
                times.append(time.perf_counter() - start)
        except MemoryError:
            return replace(entry, status="allocation_failed")
        except NotSupportedError:
            return replace(entry, status="not_supported")
        return replace(entry, time=min(times[1:]))

    def _choose(self, operation: Operation, stored: str | None, limits: _Limits) -> AlgorithmResult:
        if stored is not None:
            entry = self._support.describe(operation, stored)
            if entry is not None and limits.allow(operation, entry):
                return entry
        for entry in self._ranked(operation, limits):
            if not entry.notes & _INEXACT_NOTES:
                if stored is not None:
                    logger().warning("%s no longer fits, and %s replaces it", stored, entry.algorithm)
                return entry
        if limits.workspace is not None and (needs := self._support.algorithms(operation)):
            least = min(entry.workspace_bytes for entry in needs)
            require(least <= limits.workspace, "workspace", f"needs {least} bytes, got {limits.workspace}")
        raise NotSupportedError(f"operation: no algorithm offers {operation}")

    def choose_algorithm(
        self,
        operation: Operation,
        stored: str | None = None,
        *,
        workspace_limit: int | None = None,
        deterministic: bool = False,
        excluded_notes: Collection[str] = (),
    ) -> AlgorithmResult:
        """The `stored` algorithm if it still applies and passes the filters, or else the best plain sum."""
        with self._call("choose_algorithm", operation, stored):
            self._require_known(operation)
            return self._choose(operation, stored, _Limits(workspace_limit, deterministic, excluded_notes))

    # Running

    def run(
        self,
        operation: Operation,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        algorithm: str | None = None,
        workspace: DeviceMemory | None = None,
        **memories: DeviceMemory,
    ) -> None:
        """Enqueue `destination = alpha * result + beta * destination`, with a memory for each tensor's name.

        `fused_forward` is `y = activation(alpha * x * w + beta * side_input + bias)`, where the side
        input is y unless given. Without `workspace` the handle allocates one; without `algorithm` it takes a
        deterministic one that fits. Nothing is written if an argument is refused. Attention is not scaled.
        """
        with self._call("run", operation, alpha, beta, algorithm):
            self._require_known(operation)
            alpha, beta = real_number(alpha, "alpha"), real_number(beta, "beta")
            if operation.attention:
                require(alpha == 1, "alpha", f"attention takes only 1, got {alpha}")
                require(beta == 0, "beta", f"attention takes only 0, got {beta}")
            if operation.kind == "fused_forward" and "y" in memories:
                memories.setdefault("side_input", memories["y"])
            _check_memories(operation, memories)
            if workspace is not None:
                require_type(workspace, DeviceMemory, "workspace")
                shared = [name for name, memory in memories.items() if _is_same_memory(memory, workspace)]
                require(not shared, "workspace", f"it shares its memory with {', '.join(shared)}")
            entry = self._algorithm_to_run(operation, algorithm, workspace.size if workspace else None)
            workspace = workspace or self.stream.executor.allocate(entry.workspace_bytes)
            self._support.run(
                self.stream,
                operation,
                entry.algorithm,
                memories=memories,
                alpha=alpha,
                beta=beta,
                workspace=workspace,
            )
            # The stream holds this closure, and so the memory, until the work has ended.
            self.stream.enqueue(lambda: (memories, workspace))

    def _algorithm_to_run(
        self, operation: Operation, algorithm: str | None, room: int | None
    ) -> AlgorithmResult:
        if algorithm is None:
            return self._choose(operation, None, _Limits(room, deterministic=True))
        require_type(algorithm, str, "algorithm")
        entry = self._support.describe(operation, algorithm)
        if entry is None or not _Limits().allow(operation, entry):
            offered = ", ".join(x.algorithm for x in self._ranked(operation, _Limits()))
            raise NotSupportedError(
                f"algorithm: {algorithm!r} cannot do this {operation.kind}; these can: {offered}"
            )
        problem = f"{algorithm} needs {entry.workspace_bytes} bytes, got {room}"
        require(room is None or entry.workspace_bytes <= room, "workspace", problem)
        return entry
