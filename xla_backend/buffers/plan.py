"""The buffer plan: a program as a list of steps, which read and write slots of memory."""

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
    """A step that carries out an instruction."""

    instruction: Instruction
    operands: Sequence[Slot]
    results: Sequence[Slot]

    @property
    def slots(self) -> list[Slot]:
        """In the order of a kernel's pointers."""
        return [*self.operands, *self.results]


@dataclass(frozen=True)
class Compute(_Operation):
    """Runs a kernel or a call: a fusion, a tiled call, a row chain, a custom call or a native op."""


@dataclass(frozen=True)
class Copy:
    source: Slot
    destination: Slot

    @property
    def slots(self) -> list[Slot]:
        return [self.source, self.destination]


@dataclass(frozen=True)
class While(_Operation):
    """A loop, whose results are its carries.

    After each trip, the two slots of each of the `swaps`, a carry and a spare, trade memory in place of a
    copy from the spare. When the loop ends the carry has its own memory back, with its contents.
    """

    condition: Sequence[Step]
    predicate: Slot
    body: Sequence[Step]
    swaps: Sequence[tuple[Slot, Slot]]

    @property
    def held_slots(self) -> list[Slot]:
        """Those that keep their memory for as long as it runs."""
        return [*self.slots, *(spare for _, spare in self.swaps)]


@dataclass(frozen=True)
class Case(_Operation):
    """Runs the branch that `index` picks, or the last if that is out of range."""

    branches: Sequence[Sequence[Step]]

    @property
    def index(self) -> Slot:
        return self.operands[0]


Step = Compute | Copy | While | Case


@dataclass(frozen=True)
class BufferPlan:
    """A whole program. Its temporaries lie in one arena."""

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


def moments(steps: Sequence[Step]) -> Iterator[Sequence[Slot]]:
    """The slots that are in use at each time, if the steps run one after another."""
    for step in steps:
        if isinstance(step, While):
            yield step.held_slots
            yield from moments(step.condition)
            yield [step.predicate]
            yield from moments(step.body)
            yield step.held_slots
            continue
        yield step.slots
        if isinstance(step, Case):
            for branch in step.branches:
                yield from moments(branch)
            yield step.slots
