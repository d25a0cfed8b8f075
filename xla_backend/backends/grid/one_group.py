"""Runs many small steps, loops and branches included, in one kernel of a single group."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from codegen.grid.schedule import ScratchLayout, emit_sweep_in_one_group, point_count, schedule
from codegen.grid.scope import aligned
from codegen.ir import U8, U32, Value
from codegen.ir.grid import GridBuilder
from codegen.targets.grid import Grid
from codegen.tensor.integers import power_above
from xla_backend.backends.grid.memories import Memories, is_temporary, slots_of
from xla_backend.backends.grid.step_emitter import StepEmitter
from xla_backend.backends.kernel_cache import KernelCache, StepProblem
from xla_backend.buffers.plan import Compute, Copy, Slot, Step, While, all_steps


def one_group_grid(points: int, device: Grid) -> Grid:
    """The device as a single group sees it, when its largest step has so many points.

    Half of the shared memory is for the sweeps, and half for the arrays that pass between them.
    """
    costs = device.costs.steps
    size = 1
    if points > costs.most_serial_points and device.has_cheap_barriers:
        wanted = power_above(points // costs.merged_points_per_item)
        most = max(device.group_size, min(device.largest_group_size, device.costs.grid.largest_merged_group))
        size = min(most, max(wanted, costs.smallest_merged_group, device.subgroup_size))
    shared_bytes = device.shared_bytes // 2
    return dataclasses.replace(device, group_size=size, parallel_items=size, shared_bytes=shared_bytes)


class OneGroupKernel:
    """The plan of such a kernel: its group, and where its slots lie. It takes `memories` and the scratch."""

    def __init__(
        self, steps: Sequence[Step], problems: KernelCache[StepProblem], memories: Memories, device: Grid
    ) -> None:
        self.steps = steps
        self.problems = problems
        nested = list(all_steps(steps))
        points = [point_count(problems[x].problem) for x in nested if isinstance(x, Compute | Copy)]
        self.grid = one_group_grid(max(points, default=1), device)
        mentions = collections.Counter(slots_of(steps))
        swapped = {slot for x in nested if isinstance(x, While) for pair in x.swaps for slot in pair}
        own = [x for x, count in mentions.items() if is_temporary(x) and count == memories.mentions[x]]
        self.on_chip, self.on_chip_bytes = self._place([slot for slot in own if slot not in swapped])
        numbers = {slot: memories.use(slot) for slot in mentions if slot not in self.on_chip}
        self.memories = list(dict.fromkeys(numbers.values()))
        self.positions = {slot: self.memories.index(number) for slot, number in numbers.items()}

    def _place(self, slots: Sequence[Slot]) -> tuple[dict[Slot, int], int]:
        """Offsets in shared memory for the smallest slots; with one item, they are private arrays."""
        offsets = {}
        top = 0
        for slot in sorted(slots, key=lambda slot: slot.shape.byte_size):
            size = aligned(max(slot.shape.byte_size, 1))
            if self.grid.group_size == 1:
                if size <= self.grid.costs.steps.largest_private_bytes:
                    offsets[slot] = 0
            elif top + size <= self.grid.shared_bytes:
                offsets[slot] = top
                top += size
        return offsets, top

    @property
    def key(self) -> object:
        """Equal for kernels that have the same code."""
        steps = [step for step in self.steps if isinstance(step, Compute | Copy)]
        if len(steps) < len(self.steps):
            return self
        names = {slot: ~number for number, slot in enumerate(self.on_chip)} | self.positions
        return tuple((self.problems[step], *(names[slot] for slot in step.slots)) for step in steps)


class OneGroupEmitter(StepEmitter):
    """Emits such a kernel. All its items take the same way through the loops and branches."""

    builder: GridBuilder

    def __init__(self, builder: GridBuilder, kernel: OneGroupKernel) -> None:
        super().__init__(builder)
        self.kernel = kernel
        self.scratch_bytes = 0
        self._homes = {slot: builder.parameters[position] for slot, position in kernel.positions.items()}
        is_serial = kernel.grid.group_size == 1
        for slot, offset in kernel.on_chip.items():
            size = max(slot.shape.byte_size, 1)
            self._homes[slot] = builder.local(U8, size) if is_serial else builder.shared_memory(offset, size)

    def _locate(self, slot: Slot) -> Value:
        return self._homes[slot]

    def _run(self, step: Compute | Copy) -> None:
        self._solve(self.kernel.problems[step], list(map(self._address, step.slots)))

    def _copy_home(self, copy: Copy, homes: Mapping[Slot, Value]) -> None:
        # Copying an array onto itself does no harm, and keeps barriers out of a branch.
        self._solve(self.kernel.problems[copy], [self._address(copy.destination), homes[copy.destination]])

    def _solve(self, lowered: StepProblem, addresses: Sequence[Value]) -> None:
        kernel = self.kernel
        scheduled = schedule(lowered.problem, kernel.grid)
        scratch = ScratchLayout(scheduled.scratch)
        self.scratch_bytes = max(self.scratch_bytes, scratch.byte_count)
        pointers = {buffer: addresses[position] for buffer, position in lowered.positions.items()}
        pointers |= scratch.pointers(self.builder.parameters[-1])
        for sweep in scheduled.sweeps:
            emit_sweep_in_one_group(self.builder, sweep, pointers, kernel.grid, kernel.on_chip_bytes)

    def _barrier(self) -> None:
        self.builder.barrier()

    def _choose(self, index: Value, count: int) -> Iterator[int]:
        chosen = self.builder.minimum(self.builder.load(U32, index), count - 1)
        self._barrier()
        for number in range(count):
            with self.builder.if_(chosen.eq(number)):
                yield number

    @contextlib.contextmanager
    def _trips(self, loop: While) -> Iterator[None]:
        """A loop that counts to a constant, which any index type holds, skips its condition."""
        count = loop.instruction.attributes.trip_count
        with super()._trips(loop) if count is None or count >= 2**31 else self.builder.loop(0, count):
            yield
