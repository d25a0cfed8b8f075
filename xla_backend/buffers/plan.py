"""A program as steps on slots of memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from transfer.shape import Shape
from xla_backend.hlo.ir import Instruction


@dataclass(eq=False)
class Slot:
    """Memory that holds one array at a time. A `local` slot is so small that it belongs on the stack."""

    kind: Literal["argument", "result", "constant", "temporary", "local"]
    shape: Shape
    place: Any = None
    """The argument's or result's number, the constant's array, or the temporary's offset in the arena."""
    start: int = 0
    end: int = 0
    """The first and last time at which it is in use."""


@dataclass(frozen=True)
class _Operation:
    instruction: Instruction
    operands: Sequence[Slot]
    results: Sequence[Slot]


@dataclass(frozen=True)
class Compute(_Operation):
    """A fusion, tiled call or custom call."""


@dataclass(frozen=True)
class Copy:
    source: Slot
    destination: Slot


@dataclass(frozen=True)
class While(_Operation):
    """After each trip, the two slots of each of the `swaps` trade memory, in place of a copy from the
    second to the first. When the loop ends the first has its own memory back, with its contents."""

    condition: Sequence[Step]
    predicate: Slot
    body: Sequence[Step]
    swaps: Sequence[tuple[Slot, Slot]]


@dataclass(frozen=True)
class Case(_Operation):
    branches: Sequence[Sequence[Step]]

    @property
    def index(self) -> Slot:
        return self.operands[0]


Step = Compute | Copy | While | Case


@dataclass(frozen=True)
class BufferPlan:
    steps: Sequence[Step]
    arena_bytes: int
    arguments: Sequence[Slot]
    results: Sequence[Slot]


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, and those nested in them."""
    for step in steps:
        yield step
        if isinstance(step, While):
            yield from all_steps([*step.condition, *step.body])
        elif isinstance(step, Case):
            for branch in step.branches:
                yield from all_steps(branch)
