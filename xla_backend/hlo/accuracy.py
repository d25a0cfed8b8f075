"""What a program asks of a math function with `result_accuracy`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from xla_backend.hlo.ir import Instruction

ATTRIBUTE = "result_accuracy"
"""Of a `call` that computes one function in the usual way. A compiler meets the request, and removes it."""


@dataclass(frozen=True, kw_only=True)
class AccuracyRequest:
    """The error may be up to `max(atol, abs(exact) * max(rtol, ulps * epsilon))`."""

    function: str
    """The name of its op, without the dialect."""
    atol: float
    rtol: float
    ulps: int
    build: Callable[[Instruction], Instruction] | None = field(repr=False)
    """Applies the function to an operand of any type. None where only its decomposition is known."""
