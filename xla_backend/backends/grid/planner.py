"""Turns a fused module into kernels and the steps that launch them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from codegen import ir
from codegen.grid.overlap import begin_kernel
from codegen.grid.rows import can_run
from codegen.grid.schedule import ScratchLayout, emit_sweep, point_count, schedule
from codegen.grid.sweeps import GridSweep
from codegen.ir.grid import GridBuilder
from codegen.targets.costs.passes import PassCosts
from codegen.targets.grid import Grid
from codegen.targets.units import MatrixUnit
from codegen.tensor.expression import Buffer
from codegen.tensor.pairwise import PairwiseFold
from codegen.tensor.problems import RowChain
from transfer.element_type import ELEMENT_TYPES
from transfer.shape import Shape
from xla_backend.backends.grid.memories import Memories, slots_of
from xla_backend.backends.grid.one_group import OneGroupEmitter, OneGroupKernel, one_group_grid
from xla_backend.backends.grid.program import Branch, Call, DeviceStep, Kernel, Launch, Loop, Swap
from xla_backend.backends.grid.row_chaining import lower_chain
from xla_backend.backends.kernel_cache import KernelCache, KernelSubject, StepProblem, add_site, lower
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, Step, While, all_steps
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.hlo.opcodes import OPAQUE_CALLS
from xla_backend.runtime.timings import Site
from xla_backend.support.errors import UnsupportedError


class LaunchPlanner:
    """Plans a module when it is made: `steps` then launch the `kernels`, which it has added to `code`."""

    def __init__(
        self, module: Module, code: ir.KernelModule, grid: Grid, most_arguments: int, platform: str
    ) -> None:
        self.code = code
        self.grid = grid
        self.most_arguments = most_arguments
        self.platform = platform
        plan = assign_buffers(module)
        self.memories = Memories(plan, grid.costs.steps)
        self.problems = KernelCache(lambda x: _lower(x, grid.costs.passes), copied_as=_as_words)
        self.kernels: list[Kernel] = []
        self.sites: list[Site] = []
        self.bound_calls: dict[int, Any] = {}
        self._known: dict[Hashable, tuple[list[Kernel], int]] = {}
        """The kernels of what is compiled already, and the scratch that they need."""
        self._units: dict[StepProblem, MatrixUnit | None] = {}
        self.steps = self._convert(plan.steps, None)

    # Which steps share a kernel

    def _is_small(self, step: Step) -> bool:
        """Whether a single group should run the step, with all that is nested in it."""
        costs = self.grid.costs.steps
        nested = list(all_steps([step]))
        most = costs.most_merged_points if len(nested) == 1 else costs.most_points_in_loop
        kernels = [x for x in nested if isinstance(x, Compute | Copy)]
        if len(nested) > costs.most_steps_in_loop or any(map(_is_call, kernels)):
            return False
        problems = [self.problems[x].problem for x in kernels]
        if any(isinstance(x, PairwiseFold) for x in problems):
            return False  # It picks the size of its groups.
        points = list(map(point_count, problems))
        if sum(points) > costs.most_mean_points_in_loop * len(points) or max(points, default=0) > most:
            return False
        return all(can_run(x, one_group_grid(most, self.grid)) for x in problems if isinstance(x, RowChain))

    def _batches(self, steps: Sequence[Step]) -> Iterator[tuple[list[Step], bool]]:
        """Runs of steps, each with whether it is one kernel of a single group."""
        batch: list[Step] = []
        numbers: set[int] = set()
        most_steps = self.grid.costs.steps.most_merged_steps
        for step in steps:
            own = set(map(self.memories.number, slots_of([step])))
            is_small = len(own) < self.most_arguments and self._is_small(step)
            is_full = len(batch) == most_steps or len(numbers | own) >= self.most_arguments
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
            # The profiler knows a batch by its first loop, or else its first step that is no copy.
            step = max(batch, key=lambda step: (isinstance(step, While), not isinstance(step, Copy)))
            site = add_site(self.sites, step, parent)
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
        use = self.memories.use
        trip_count = loop.instruction.attributes.trip_count
        condition = self._convert(loop.condition, site) if trip_count is None else []
        swaps = []
        for carry, spare in loop.swaps:
            copy = Copy(spare, carry)
            copy_site = add_site(self.sites, copy, site)
            swaps.append(Swap(use(carry), use(spare), *self._launches(copy, copy_site)))
        return Loop(site, trip_count, condition, use(loop.predicate), self._convert(loop.body, site), swaps)

    def _call(self, step: Compute, site: int) -> Call:
        from xla_backend.runtime.call_registry import bind  # Lazy, since few programs have calls.

        operands, results = (list(map(self.memories.use, slots)) for slots in (step.operands, step.results))
        call = step.instruction
        if call.opcode == "native_call":
            return Call(site, call.attributes.native_op, operands, results)
        self.bound_calls[site] = bind(call, self.platform)
        return Call(site, call, operands, results)

    def _new_builder(
        self,
        name: str,
        argument_count: int,
        group_count: int,
        group_size: int,
        streamed: Mapping[int, int] | None = None,
    ) -> GridBuilder:
        name = f"{name}_{len(self.kernels)}"
        self.kernels.append(
            Kernel(name=name, argument_count=argument_count, group_count=group_count, group_size=group_size)
        )
        builder = GridBuilder(self.code, name, argument_count, group_size)
        begin_kernel(builder, self.grid, group_count, streamed or {})
        return builder

    def _one_group(self, steps: Sequence[Step], site: int) -> Launch:
        merged = OneGroupKernel(steps, self.problems, self.memories, self.grid)
        key = merged.key
        if key not in self._known:
            builder = self._new_builder("steps", len(merged.memories) + 1, 1, merged.grid.group_size)
            emitter = OneGroupEmitter(builder, merged)
            emitter.emit(steps)
            self._known[key] = [self.kernels[-1]], emitter.scratch_bytes
        kernels, scratch_bytes = self._known[key]
        return Launch(site, kernels, [*merged.memories, self.memories.use_scratch(scratch_bytes)])

    def _launches(self, step: Compute | Copy, site: int) -> list[Launch]:
        """Launch one step. Operands beyond the most that a kernel takes are first copied into its scratch."""
        lowered = self.problems[step]
        slots = step.slots
        packed: dict[int, Buffer] = {}
        if len(slots) >= self.most_arguments:
            assert isinstance(step, Compute)
            if len(step.results) >= self.most_arguments:
                raise UnsupportedError(f"{step.instruction!r} has more results than a kernel has arguments")
            smallest = sorted(range(len(step.operands)), key=lambda position: slots[position].shape.byte_size)
            for position in smallest[: len(slots) + 1 - self.most_arguments]:
                packed[position] = Buffer(ir.U8, slots[position].shape.byte_size)
        if lowered not in self._known:
            try:
                self._known[lowered] = self._compile(lowered, len(slots), packed)
            except OverflowError as error:
                assert isinstance(step, Compute)
                raise UnsupportedError(f"{error}: {step.instruction!r}") from None
        kernels, scratch_bytes = self._known[lowered]
        self.sites[site] = dataclasses.replace(self.sites[site], unit=self._units[lowered])
        memories = [self.memories.use(slot) for position, slot in enumerate(slots) if position not in packed]
        if scratch_bytes:
            memories.append(self.memories.use_scratch(scratch_bytes))
        return [*self._pack(slots, packed, site), Launch(site, kernels, memories)]

    def _compile(
        self, lowered: StepProblem, slot_count: int, packed: Mapping[int, Buffer]
    ) -> tuple[list[Kernel], int]:
        scheduled = schedule(lowered.problem, self.grid)
        self._units[lowered] = scheduled.unit
        scratch = ScratchLayout([*packed.values(), *scheduled.scratch])
        passed = [position for position in range(slot_count) if position not in packed]
        argument_count = len(passed) + bool(scratch.byte_count)
        kernels: dict[GridSweep, Kernel] = {}
        for sweep in dict.fromkeys(scheduled.sweeps):
            streamed = {
                passed.index(lowered.positions[x]): x.size * x.type.element_bytes
                for x in sweep.streamed
                if lowered.positions.get(x) in passed
            }
            group_size = sweep.group_size or self.grid.group_size
            builder = self._new_builder(lowered.name, argument_count, sweep.group_count, group_size, streamed)
            pointers = scratch.pointers(builder.parameters[-1])
            addresses = dict(zip(passed, builder.parameters, strict=False))
            addresses |= {position: pointers[buffer] for position, buffer in packed.items()}
            pointers |= {buffer: addresses[position] for buffer, position in lowered.positions.items()}
            emit_sweep(builder, sweep, pointers, self.grid)
            kernels[sweep] = self.kernels[-1]
        return [kernels[sweep] for sweep in scheduled.sweeps], scratch.byte_count

    def _pack(self, slots: Sequence[Slot], packed: Mapping[int, Buffer], site: int) -> Iterator[Launch]:
        """Launches that copy the packed slots to the start of the scratch."""
        layout = ScratchLayout(packed.values())
        remaining = iter(packed)
        while positions := list(itertools.islice(remaining, self.most_arguments - 1)):
            copies = [lower(_as_words(slots[x].shape), self.grid.costs.passes) for x in positions]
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


def _as_words(shape: Shape) -> Shape:
    """The same bytes as the widest integers that fit, among those that every device has."""
    word = math.gcd(shape.byte_size, 4)
    return Shape(ELEMENT_TYPES[f"u{8 * word}"], (shape.byte_size // word,))


def _lower(subject: KernelSubject, costs: PassCosts) -> StepProblem:
    if isinstance(subject, Instruction) and subject.opcode == "call":
        return lower_chain(subject.computations[0], costs)
    return lower(subject, costs)


def _is_call(step: Compute | Copy) -> bool:
    return isinstance(step, Compute) and step.instruction.opcode in OPAQUE_CALLS
