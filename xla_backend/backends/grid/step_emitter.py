"""Emits the steps of a buffer plan, with their loops and branches, into one kernel of a grid."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from codegen.ir import U8, Builder, Value, Variable
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, Step, While


class StepEmitter(ABC):
    """The walk over the steps. A subclass says where slots lie and how kernels run on its kind of device."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._swapped: dict[Slot, Variable] = {}
        """The current address of each slot that an enclosing loop swaps."""

    @abstractmethod
    def _locate(self, slot: Slot) -> Value:
        """The address of the slot's own memory."""

    @abstractmethod
    def _run(self, step: Compute | Copy) -> None:
        """Emit a kernel or a call."""

    @abstractmethod
    def _choose(self, index: Value, count: int) -> Iterator[int]:
        """Yield each branch's number while building the block that runs if the i32 at `index` picks it.

        The last branch takes every index that is out of range. A negative one counts as huge.
        """

    @abstractmethod
    def _copy_home(self, copy: Copy, homes: Mapping[Slot, Value]) -> None:
        """After a loop, see that a carry's value is in its home, though it may now lie in the spare's."""

    def _barrier(self) -> None:  # noqa: B027
        """Where several work items run the function, wait until all have come here."""

    @contextlib.contextmanager
    def _trips(self, loop: While) -> Iterator[None]:
        """Repeat the code that is built inside, for as long as the loop's condition holds."""
        with self.builder.forever():
            self.emit(loop.condition)
            is_done = self.builder.load(U8, self._address(loop.predicate)).eq(0)
            self._barrier()
            self.builder.break_if(is_done)
            yield

    def _address(self, slot: Slot) -> Value:
        return self._swapped[slot].value if slot in self._swapped else self._locate(slot)

    def emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, While):
                self._while(step)
            elif isinstance(step, Case):
                for number in self._choose(self._address(step.index), len(step.branches)):
                    self.emit(step.branches[number])
            else:
                self._run(step)

    def _while(self, loop: While) -> None:
        outer = self._swapped
        homes = {slot: self._address(slot) for pair in loop.swaps for slot in pair}
        self._swapped = outer | {slot: self.builder.variable(home) for slot, home in homes.items()}
        with self._trips(loop):
            self.emit(loop.body)
            for carry, spare in loop.swaps:
                carried, following = self._address(carry), self._address(spare)
                self._swapped[carry].set(following)
                self._swapped[spare].set(carried)
        for carry, spare in loop.swaps:
            self._copy_home(Copy(spare, carry), homes)
        self._swapped = outer
