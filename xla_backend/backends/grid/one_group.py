"""Runs many small steps, loops and branches included, in one kernel of a single group."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from codegen.grid.schedule import ScratchLayout, emit_sweep_in_one_group, schedule
from codegen.grid.scope import aligned
from codegen.ir import U8, U32, Value, Variable
from codegen.ir.grid import GridBuilder
from codegen.targets.grid import Grid
from codegen.tensor.integers import power_above
from xla_backend.backends.grid.memories import Memories, is_temporary, slots_of
from xla_backend.backends.grid.work import Works, arguments_of
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, Step, While, all_steps

_MOST_SERIAL_POINTS = 16
"""Up to this, one item is faster than many, for it needs no barriers and keeps its arrays in registers."""
_SMALLEST_GROUP = 32
_LARGEST_PRIVATE_ARRAY = 256


def one_group_grid(points: int, device: Grid) -> Grid:
    """Half of the shared memory is for the sweeps, and half for the arrays that pass between them."""
    size = min(device.group_size, max(power_above(points // 4), _SMALLEST_GROUP, device.subgroup_size))
    size = 1 if points <= _MOST_SERIAL_POINTS or not device.has_cheap_barriers else size
    return dataclasses.replace(
        device, group_size=size, parallel_items=size, shared_bytes=device.shared_bytes // 2
    )


class OneGroupKernel:
    """Its arguments are the `memories`, and then the scratch."""

    def __init__(self, steps: Sequence[Step], works: Works, memories: Memories, device: Grid) -> None:
        self.steps, self.works = steps, works
        nested = list(all_steps(steps))
        points = max((works.of(x).points for x in nested if isinstance(x, Compute | Copy)), default=1)
        self.grid = one_group_grid(points, device)
        mentions = collections.Counter(slots_of(steps))
        swapped = {slot for x in nested if isinstance(x, While) for pair in x.swaps for slot in pair}
        own = [x for x, count in mentions.items() if is_temporary(x) and count == memories.mentions[x]]
        self.on_chip, self.on_chip_bytes = self._place([slot for slot in own if slot not in swapped])
        numbers = {slot: memories.use(slot) for slot in mentions if slot not in self.on_chip}
        self.memories = list(dict.fromkeys(numbers.values()))
        self.positions = {slot: self.memories.index(number) for slot, number in numbers.items()}
        self.scratch_bytes = 0

    def _place(self, slots: Sequence[Slot]) -> tuple[dict[Slot, int], int]:
        """Offsets in shared memory for the smallest slots; with one item, they are private arrays."""
        offsets, top = {}, 0
        for slot in sorted(slots, key=lambda slot: slot.shape.byte_size):
            size = aligned(max(slot.shape.byte_size, 1))
            is_serial = self.grid.group_size == 1
            if size <= _LARGEST_PRIVATE_ARRAY if is_serial else top + size <= self.grid.shared_bytes:
                offsets[slot] = top
                top += 0 if is_serial else size
        return offsets, top

    @property
    def key(self) -> object:
        """Equal for kernels that have the same code."""
        if not all(isinstance(step, Compute | Copy) for step in self.steps):
            return self
        names = {slot: ~number for number, slot in enumerate(self.on_chip)} | self.positions
        steps = [step for step in self.steps if isinstance(step, Compute | Copy)]
        return tuple((self.works.of(step), *(names[slot] for slot in arguments_of(step))) for step in steps)

    def emit(self, builder: GridBuilder) -> None:
        self.builder = builder
        self._addresses: dict[Slot, Value] = {x: builder.parameters[n] for x, n in self.positions.items()}
        for slot, offset in self.on_chip.items():
            size = max(slot.shape.byte_size, 1)
            is_serial = self.grid.group_size == 1
            self._addresses[slot] = (
                builder.local(U8, size) if is_serial else builder.shared_memory(offset, size)
            )
        self._swapped: Mapping[Slot, Variable] = {}
        self._emit(self.steps)

    def _address(self, slot: Slot) -> Value:
        return self._swapped[slot].value if slot in self._swapped else self._addresses[slot]

    def _emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, While):
                self._while(step)
            elif isinstance(step, Case):
                self._case(step)
            else:
                self._run(step, list(map(self._address, arguments_of(step))))

    def _run(self, step: Compute | Copy, addresses: Sequence[Value]) -> None:
        work = self.works.of(step)
        scheduled = schedule(work.problem, self.grid)
        scratch = ScratchLayout(scheduled.scratch)
        self.scratch_bytes = max(self.scratch_bytes, scratch.byte_count)
        pointers = {buffer: addresses[position] for buffer, position in work.positions.items()}
        pointers |= scratch.pointers(self.builder.parameters[-1])
        for sweep in scheduled.sweeps:
            emit_sweep_in_one_group(self.builder, sweep, pointers, self.grid, self.on_chip_bytes)

    def _case(self, case: Case) -> None:
        """A negative index counts as huge, and so picks the last branch."""
        builder = self.builder
        index = builder.minimum(builder.load(U32, self._address(case.index)), len(case.branches) - 1)
        builder.barrier()
        for number, branch in enumerate(case.branches):
            with builder.if_(index.eq(number)):
                self._emit(branch)

    def _while(self, loop: While) -> None:
        builder, outer = self.builder, self._swapped
        homes = {slot: self._address(slot) for pair in loop.swaps for slot in pair}
        self._swapped = {**outer, **{slot: builder.variable(home) for slot, home in homes.items()}}
        trip_count = loop.instruction.attributes.get("trip_count", math.inf)
        is_counted = trip_count < 2**31
        with builder.loop(0, trip_count) if is_counted else builder.forever():
            if not is_counted:
                self._emit(loop.condition)
                is_done = builder.load(U8, self._address(loop.predicate)).eq(0)
                builder.barrier()
                builder.break_if(is_done)
            self._emit(loop.body)
            for carry, spare in loop.swaps:
                carried, following = self._address(carry), self._address(spare)
                self._swapped[carry].set(following)
                self._swapped[spare].set(carried)
        for carry, spare in loop.swaps:
            # Copying an array onto itself does no harm, and keeps barriers out of a branch.
            self._run(Copy(spare, carry), [self._address(carry), homes[carry]])
        self._swapped = outer
