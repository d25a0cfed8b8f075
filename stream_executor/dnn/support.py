"""The devices' side of the library, which a hardware team implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from stream_executor.dnn.descriptors import Operation
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Stream


@dataclass(frozen=True, kw_only=True)
class AlgorithmResult:
    """One algorithm for one operation."""

    algorithm: str
    """A name that can be stored, and holds all that the device needs to rebuild its plan."""
    status: str = "success"
    """In a search also `allocation_failed` or `not_supported`."""
    time: float | None = None
    """In seconds, if it was measured."""
    workspace_bytes: int = 0
    math_type: str = "fma"
    """`default` if it multiplies in a format narrower than the data's."""
    is_deterministic: bool = True
    notes: frozenset[str] = frozenset()
    """Of `winograd`, `fft`, `tensor_core`, `down_convert_inputs`, `reduced_precision_reduction`."""


class DnnSupport(ABC):
    """One device's library. `Handle` has checked all arguments, and any thread may call any method."""

    operation_kinds: Set[str] = frozenset(
        {"forward", "backward_data", "backward_filter", "fused_forward", "backward_bias", "add", "activation"}
    )
    """The kinds that the methods understand; a handle refuses others. This default never grows."""

    @property
    @abstractmethod
    def version(self) -> tuple[int, int, int]: ...

    @property
    @abstractmethod
    def newest_device(self) -> str:
        """The newest device for which the library has code of its own."""

    @abstractmethod
    def algorithms(self, operation: Operation) -> Sequence[AlgorithmResult]:
        """The algorithms that apply, likely fastest first, without running any.

        If there are any, one must be a fallback: deterministic, with no note, and right on any device.
        """

    def describe(self, operation: Operation, algorithm: str) -> AlgorithmResult | None:
        """The named algorithm, or None if it does not apply. Override it if `algorithms` lists only some."""
        return next((x for x in self.algorithms(operation) if x.algorithm == algorithm), None)

    @abstractmethod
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
        """Enqueue `destination = alpha * result + beta * destination`; the caller keeps the memory alive.

        `memories` has the keys of `operation.tensors`. For `fused_forward`, `beta` scales the further one
        `side_input`, which is laid out as y. With `beta` 0 what it scales must not be read.
        Attention writes all its `destinations`, and always has `alpha` 1 and `beta` 0.
        """
