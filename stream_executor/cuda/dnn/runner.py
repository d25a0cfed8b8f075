"""An operation that is ready to launch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from stream_executor.dnn import AlgorithmResult


class Runner(ABC):
    """One algorithm for one operation, with its alpha and beta. Make and use it inside the context."""

    entry: AlgorithmResult

    @abstractmethod
    def launch(self, stream: Any, addresses: Mapping[str, int], workspace: int) -> None:
        """The addresses are named as `DnnSupport.run` names memories. The stream may be under capture."""
