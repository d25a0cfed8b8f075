"""What a program asks of a math function with `result_accuracy`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from xla_backend.hlo.ir import Instruction


@dataclass(frozen=True, kw_only=True)
class AccuracyRequest:
    """A bound on a function's error: `max(atol, abs(exact) * max(rtol, ulps * epsilon))`.

    It is an attribute of a `call` that computes the function as usual. A compiler meets it, and removes it.
    """

    function: str
    """The name of its op, without the dialect."""
    atol: float
    rtol: float
    ulps: int
    build: Callable[[Instruction], Instruction] | None = field(repr=False)
    """Applies the function to an operand of any type. None where only its decomposition is known."""
