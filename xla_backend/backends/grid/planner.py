"""Turns a fused module into kernels and the steps that launch them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from codegen import ir
from codegen.grid.rows import can_run
from codegen.grid.schedule import ScratchLayout, emit_sweep, schedule
from codegen.grid.sweeps import GridSweep
from codegen.ir.grid import GridBuilder
from codegen.targets.grid import Grid
from codegen.tensor.expression import Buffer
from codegen.tensor.problems import RowChain
from xla_backend.backends.grid.memories import Memories, slots_of
from xla_backend.backends.grid.one_group import OneGroupKernel, one_group_grid
from xla_backend.backends.grid.program import Branch, Call, DeviceStep, Kernel, Launch, Loop, Swap
from xla_backend.backends.grid.work import Work, Works, arguments_of, copy_work
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, Step, While, all_steps
from xla_backend.hlo.ir import Module
from xla_backend.hlo.opcodes import OPAQUE_CALLS
from xla_backend.runtime.timings import Site
from xla_backend.support.errors import UnsupportedError

MOST_MERGED_POINTS = 1 << 12
"""One group does this much in less time than a launch takes."""
_MOST_POINTS_IN_LOOP = 1 << 15
"""A loop in a kernel saves every launch of every trip, so some of its steps may be larger."""
_MOST_MEAN_POINTS = 1 << 13
"""With more in the average step, launches that use the whole device are faster."""
_MOST_MERGED_STEPS = 24
_MOST_STEPS_IN_LOOP = 400


class LaunchPlanner:
    """`steps` launch the `kernels`, which are the functions of `code`."""

    def __init__(
        self, module: Module, code: ir.KernelModule, grid: Grid, most_arguments: int, platform: str
    ) -> None:
        self.code, self.grid, self.most_arguments, self.platform = code, grid, most_arguments, platform
        plan = assign_buffers(module)
        self.memories, self.works = Memories(plan), Works()
        self.kernels: list[Kernel] = []
        self.sites: list[Site] = []
        self._known: dict[Hashable, tuple[list[Kernel], int]] = {}
        """The kernels of what is compiled already, and the scratch that they need."""
        self.steps = self._convert(plan.steps, None)

    def _site(self, step: Step, parent: int | None, is_timed: bool = True) -> int:
        instruction, size = (
            (None, step.source.shape.byte_size) if isinstance(step, Copy) else (step.instruction, 0)
        )
        self.sites.append(Site(instruction=instruction, copied_bytes=size, parent=parent, is_timed=is_timed))
        return len(self.sites) - 1

    # Which steps share a kernel

    def _is_small(self, step: Step) -> bool:
        nested = list(all_steps([step]))
        most = MOST_MERGED_POINTS if len(nested) == 1 else _MOST_POINTS_IN_LOOP
        kernels = [x for x in nested if isinstance(x, Compute | Copy)]
        if len(nested) > _MOST_STEPS_IN_LOOP or any(_is_call(x) for x in kernels):
            return False
        works = list(map(self.works.of, kernels))
        if sum(work.points for work in works) > _MOST_MEAN_POINTS * len(works):
            return False
        chains = [work.problem for work in works if isinstance(work.problem, RowChain)]
        grid = one_group_grid(most, self.grid)
        return all(work.points <= most for work in works) and all(can_run(x, grid) for x in chains)

    def _batches(self, steps: Sequence[Step]) -> Iterator[tuple[list[Step], bool]]:
        """Runs of steps, each with whether it is one kernel of a single group."""
        batch: list[Step] = []
        numbers: set[int] = set()
        for step in steps:
            own = set(map(self.memories.number, slots_of([step])))
            is_small = len(own) < self.most_arguments and self._is_small(step)
            is_full = len(batch) == _MOST_MERGED_STEPS or len(numbers | own) >= self.most_arguments
            if batch and (is_full or not is_small):
                yield batch, True
                batch, numbers = [], set()
            if is_small:
                batch.append(step)
                numbers |= own
            else:
                yield [step], False
        if batch:
            yield batch, True

    def _convert(self, steps: Sequence[Step], parent: int | None) -> list[DeviceStep]:
        converted: list[DeviceStep] = []
        for batch, is_small in self._batches(steps):
            step = max(batch, key=lambda step: (isinstance(step, While), not isinstance(step, Copy)))
            site = self._site(step, parent)
            if is_small and (len(batch) > 1 or isinstance(step, While | Case)):
                converted.append(self._one_group(batch, site))
            elif isinstance(step, While):
                converted.append(self._loop(step, site))
            elif isinstance(step, Case):
                branches = [self._convert(branch, site) for branch in step.branches]
                converted.append(Branch(site, self.memories.use(step.index), branches))
            elif isinstance(step, Compute) and _is_call(step):
                converted.append(self._call(step, site))
            else:
                converted += self._launches(step, site)
        return converted

    # Steps

    def _loop(self, loop: While, site: int) -> Loop:
        use, trip_count = self.memories.use, loop.instruction.attributes.trip_count
        condition = self._convert(loop.condition, site) if trip_count is None else []
        swaps = []
        for carry, spare in loop.swaps:
            copy = Copy(spare, carry)
            swaps.append(Swap(use(carry), use(spare), *self._launches(copy, self._site(copy, site))))
        return Loop(site, trip_count, condition, use(loop.predicate), self._convert(loop.body, site), swaps)

    def _call(self, step: Compute, site: int) -> Call:
        from xla_backend.runtime.call_registry import bind

        operands, results = (list(map(self.memories.use, slots)) for slots in (step.operands, step.results))
        call = step.instruction
        if call.opcode == "native_call":
            return Call(site, call.attributes.native_op, operands, results, None)
        return Call(site, call, operands, results, bind(call, self.platform))

    def _new_builder(self, name: str, argument_count: int, group_count: int, group_size: int) -> GridBuilder:
        name = f"{name}_{len(self.kernels)}"
        self.kernels.append(
            Kernel(name=name, argument_count=argument_count, group_count=group_count, group_size=group_size)
        )
        return GridBuilder(self.code, name, argument_count, group_size)

    def _one_group(self, steps: Sequence[Step], site: int) -> Launch:
        merged = OneGroupKernel(steps, self.works, self.memories, self.grid)
        if merged.key not in self._known:
            merged.emit(self._new_builder("steps", len(merged.memories) + 1, 1, merged.grid.group_size))
            self._known[merged.key] = [self.kernels[-1]], merged.scratch_bytes
        kernels, scratch_bytes = self._known[merged.key]
        return Launch(site, kernels, [*merged.memories, self.memories.use_scratch(scratch_bytes)])

    def _launches(self, step: Compute | Copy, site: int) -> list[Launch]:
        """Operands beyond the most that a kernel can take are first copied into its scratch."""
        work, slots = self.works.of(step), arguments_of(step)
        packed: dict[int, Buffer] = {}
        if len(slots) >= self.most_arguments:
            assert isinstance(step, Compute)
            if len(step.results) >= self.most_arguments:
                raise UnsupportedError(f"{step.instruction!r} has more results than a kernel has arguments")
            smallest = sorted(range(len(step.operands)), key=lambda position: slots[position].shape.byte_size)
            for position in smallest[: len(slots) + 1 - self.most_arguments]:
                packed[position] = Buffer(ir.U8, slots[position].shape.byte_size)
        if work not in self._known:
            try:
                self._known[work] = self._compile(work, len(slots), packed)
            except OverflowError as error:
                assert isinstance(step, Compute)
                raise UnsupportedError(f"{error}: {step.instruction!r}") from None
        kernels, scratch_bytes = self._known[work]
        memories = [self.memories.use(slot) for position, slot in enumerate(slots) if position not in packed]
        memories += [self.memories.use_scratch(scratch_bytes)] if scratch_bytes else []
        return [*self._pack(slots, packed, site), Launch(site, kernels, memories)]

    def _compile(self, work: Work, slot_count: int, packed: Mapping[int, Buffer]) -> tuple[list[Kernel], int]:
        scheduled = schedule(work.problem, self.grid)
        scratch = ScratchLayout([*packed.values(), *scheduled.scratch])
        passed = [position for position in range(slot_count) if position not in packed]
        argument_count = len(passed) + bool(scratch.byte_count)
        kernels: dict[GridSweep, Kernel] = {}
        for sweep in dict.fromkeys(scheduled.sweeps):
            builder = self._new_builder(work.name, argument_count, sweep.group_count, self.grid.group_size)
            pointers = scratch.pointers(builder.parameters[-1])
            addresses = dict(zip(passed, builder.parameters, strict=False))
            addresses |= {position: pointers[buffer] for position, buffer in packed.items()}
            pointers |= {buffer: addresses[position] for buffer, position in work.positions.items()}
            emit_sweep(builder, sweep, pointers, self.grid)
            kernels[sweep] = self.kernels[-1]
        return [kernels[sweep] for sweep in scheduled.sweeps], scratch.byte_count

    def _pack(self, slots: Sequence[Slot], packed: Mapping[int, Buffer], site: int) -> Iterator[Launch]:
        layout, remaining = ScratchLayout(packed.values()), iter(packed)
        while positions := list(itertools.islice(remaining, self.most_arguments - 1)):
            copies = [copy_work(packed[position].size) for position in positions]
            sweeps = [schedule(copy.problem, self.grid).sweeps[0] for copy in copies]
            group_count = max(sweep.group_count for sweep in sweeps)
            builder = self._new_builder("pack", len(positions) + 1, group_count, self.grid.group_size)
            places = layout.pointers(builder.parameters[-1])
            for source, position, copy, sweep in zip(
                builder.parameters, positions, copies, sweeps, strict=False
            ):
                pointers = dict(zip(copy.positions, [source, places[packed[position]]], strict=True))
                with builder.if_(builder.group < sweep.group_count):
                    emit_sweep(builder, sweep, pointers, self.grid)
            memories = [self.memories.use(slots[position]) for position in positions]
            yield Launch(site, [self.kernels[-1]], [*memories, self.memories.scratch])


def _is_call(step: Compute | Copy) -> bool:
    return isinstance(step, Compute) and step.instruction.opcode in OPAQUE_CALLS
