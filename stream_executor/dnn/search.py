"""Times algorithms on memory of its own."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np

from stream_executor.dnn.errors import NotSupportedError
from stream_executor.dnn.operation import Operation
from stream_executor.dnn.support import AlgorithmResult, DnnSupport
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Stream

_TIMED_RUNS = 3


def _timed(
    support: DnnSupport,
    stream: Stream,
    operation: Operation,
    entry: AlgorithmResult,
    memories: Mapping[str, DeviceMemory],
) -> AlgorithmResult:
    """The entry with its best time, or with why it failed. The first run may compile, and does not count."""
    times = []
    try:
        workspace = stream.executor.allocate(entry.workspace_bytes)
        for _ in range(1 + _TIMED_RUNS):
            start = time.perf_counter()
            support.run(
                stream, operation, entry.algorithm, memories=memories, alpha=1, beta=0, workspace=workspace
            )
            stream.record_event().wait()
            times.append(time.perf_counter() - start)
    except MemoryError:
        return dataclasses.replace(entry, status="allocation_failed")
    except NotSupportedError:
        return dataclasses.replace(entry, status="not_supported")
    return dataclasses.replace(entry, time=min(times[1:]))


def time_algorithms(
    support: DnnSupport, stream: Stream, operation: Operation, entries: Sequence[AlgorithmResult]
) -> list[AlgorithmResult]:
    """The entries, fastest first and failures last. The inputs are ones, as stale bytes may be subnormal."""
    memories = {}
    for name, tensor in operation.tensors.items():
        ones = np.ones(tensor.byte_size // tensor.dtype.itemsize, tensor.dtype).view(np.uint8)
        memories[name] = stream.executor.allocate(tensor.byte_size)
        stream.copy_to_device(memories[name], ones)
        stream.record_event().wait()
    if operation.kind == "fused_forward":
        memories["side_input"] = memories["y"]
    results = [_timed(support, stream, operation, entry, memories) for entry in entries]
    return sorted(results, key=lambda result: math.inf if result.time is None else result.time)
