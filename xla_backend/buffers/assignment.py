"""Gives each array a slot, updating in place where that is safe and copying where it is not.

One procedure serves the entry, loop bodies and branches: a computation gets slots for its parameters, some
of which it may overwrite, and slots in which it must leave its results.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence

from transfer.shape import Shape
from xla_backend.buffers.arena import lay_out
from xla_backend.buffers.liveness import Array, Liveness
from xla_backend.buffers.plan import BufferPlan, Case, Compute, Copy, Slot, Step, While, moments
from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction, Module

MOST_LOCAL_BYTES = 16 << 10
"""The most bytes that a program keeps in local slots, which bounds its stack."""
_NO_STEP = frozenset({*traits.VIEWS, "get_tuple_element", "optimization_barrier", "parameter"})


class _Memory:
    """Makes the slots of a whole program."""

    def __init__(self, local_bytes: float) -> None:
        self.local_bytes_left = local_bytes

    def new_slot(self, shape: Shape, in_loop: bool) -> Slot:
        if in_loop and self.fits_locally(shape):
            self.local_bytes_left -= shape.byte_size
            return Slot("local", shape)
        return Slot("temporary", shape)

    def fits_locally(self, shape: Shape) -> bool:
        is_small = 0 < shape.element_count <= traits.SMALL_ELEMENT_COUNT
        return is_small and shape.byte_size <= self.local_bytes_left


class _Assigner:
    """Plans one computation. `slots` then says where its arrays are, and `finish` moves out the results."""

    def __init__(
        self,
        memory: _Memory,
        liveness: Liveness,
        parameters: Sequence[Slot],
        destinations: Sequence[Slot],
        in_loop: bool,
    ) -> None:
        """It may write to the destinations, whichever parameters they hold at first, and to no other slot."""
        self.memory = memory
        self.destinations = destinations
        self.in_loop = in_loop
        self.liveness = liveness
        computation = liveness.computation
        self.steps: list[Step] = []
        self.slots: dict[Array, Slot] = {}
        self.own: set[Slot] = set()
        self.busy_until: dict[Slot, float] = dict.fromkeys(destinations, -1)
        """For each slot that may be written, the last position that reads what it holds."""
        for parameter, slot in zip(computation.parameters, parameters, strict=True):
            self._put((parameter, 0), slot)
        self.wanted = self._wanted_slots(computation)
        for self.position, instruction in enumerate(computation.instructions):
            if instruction.opcode == "constant":
                value = instruction.attributes.value
                self.slots[instruction, 0] = Slot("constant", instruction.shape, value)
            elif instruction.opcode not in _NO_STEP:
                self._plan(instruction)
        self.results = [self._slot_of(result) for result in computation.results]

    def _wanted_slots(self, computation: Computation) -> dict[Array, Slot]:
        """The destination that each array is on its way to, through updates in place."""
        arrays = self.liveness.arrays
        wanted = {arrays[x]: slot for x, slot in zip(computation.results, self.destinations, strict=False)}
        for position, instruction in reversed(list(enumerate(computation.instructions))):
            for result, number in self.liveness.updates.get(instruction, {}).items():
                operand = arrays[instruction.operands[number]]
                if (instruction, result) in wanted and self.liveness.last_use[operand] == position:
                    wanted.setdefault(operand, wanted[instruction, result])
        return wanted

    def _slot_of(self, value: Instruction) -> Slot:
        return self.slots[self.liveness.arrays[value]]

    def _put(self, array: Array, slot: Slot) -> None:
        self.slots[array] = slot
        if slot in self.busy_until:
            self.busy_until[slot] = self.liveness.last_use.get(array, -1)

    def _new_slot(self, shape: Shape, in_loop: bool = False) -> Slot:
        slot = self.memory.new_slot(shape, self.in_loop or in_loop)
        self.own.add(slot)
        self.busy_until[slot] = -1
        return slot

    def _copy(self, source: Slot, destination: Slot) -> Slot:
        if source.shape.byte_size:
            self.steps.append(Copy(source, destination))
        return destination

    def _free_slot(self, array: Array, reusable: Collection[Slot] = ()) -> Slot:
        """A slot for a new array: the wanted one, else one of the dying operands', else a new one."""
        shape = array[0].shape.tuple_shapes[array[1]]
        wanted = self.wanted.get(array)
        if wanted is not None and (self.busy_until[wanted] < self.position or wanted in reusable):
            return wanted
        for slot in reusable:
            if slot in self.own and slot.kind == "temporary" and slot.shape.byte_size == shape.byte_size:
                return slot
        return self._new_slot(shape)

    def _dies(self, slot: Slot) -> bool:
        return self.busy_until.get(slot) == self.position

    def _reserve(self, slot: Slot) -> Slot:
        """Keep the slot from the current instruction's other results: it is neither free nor dying."""
        self.busy_until[slot] = self.position + 0.5
        return slot

    def _place_updates(
        self, instruction: Instruction, operands: list[Slot], counts: collections.Counter[Slot]
    ) -> dict[int, Slot]:
        """The slots of results that are made in place. An operand that must be copied first is replaced."""
        results = {}
        is_loop = instruction.opcode == "while"
        may_read_target = _reads_before_writing(instruction)
        for result, number in self.liveness.updates[instruction].items():
            slot = operands[number]
            if is_loop and slot.kind != "local" and self.memory.fits_locally(slot.shape):
                slot = self._copy(slot, self._new_slot(instruction.shape.tuple_shapes[result], in_loop=True))
            elif not self._dies(slot) or (counts[slot] > 1 and not may_read_target):
                if instruction.opcode == "case":
                    continue  # Only the branches that update it need a copy, and they make their own.
                slot = self._copy(slot, self._free_slot((instruction, result)))
            results[result] = operands[number] = self._reserve(slot)
        return results

    def _plan(self, instruction: Instruction) -> None:
        """Give the instruction's results their slots, and add its step."""
        attributes = instruction.attributes
        operands = list(map(self._slot_of, instruction.operands))
        counts = collections.Counter(operands)
        results = self._place_updates(instruction, operands, counts)
        allowed = collections.Counter(operands[number] for number in attributes.overwritable)
        overwritable = [slot for slot, count in allowed.items() if count == counts[slot]]
        for result in range(len(instruction.shape.tuple_shapes)):
            if result not in results:
                is_inner = result in attributes.inner_results
                reusable = [] if is_inner else list(filter(self._dies, overwritable))
                results[result] = self._reserve(self._free_slot((instruction, result), reusable))
        ordered = [results[number] for number in range(len(results))]
        if instruction.opcode != "allocate":
            self.steps.append(self._step(instruction, operands, ordered))
        for result, slot in enumerate(ordered):
            if slot.kind == "local" and not self.in_loop:
                # A local whose address is passed to a kernel cannot live in registers during the loop.
                slot = self._copy(slot, self._free_slot((instruction, result)))
            self._put((instruction, result), slot)

    def _step(self, instruction: Instruction, operands: Sequence[Slot], results: Sequence[Slot]) -> Step:
        memory = self.memory
        if instruction.opcode == "case":
            branches = [
                _Assigner(memory, self.liveness.branches[x], operands[1:], results, self.in_loop).finish()
                for x in instruction.computations
            ]
            return Case(instruction, operands, results, branches)
        if instruction.opcode != "while":
            return Compute(instruction, operands, results)
        condition = _Assigner(memory, Liveness(instruction.computations[0]), operands, [], in_loop=True)
        body = _Assigner(memory, Liveness(instruction.computations[1]), operands, results, in_loop=True)
        swaps = body.swappable()
        steps = body.finish(skipped=swaps)
        (predicate,) = condition.results
        return While(instruction, operands, results, condition.steps, predicate, steps, list(swaps.items()))

    def swappable(self) -> dict[Slot, Slot]:
        """The carries whose next value lies in a temporary that can take their place."""
        spares = {
            source: destination
            for source, destination in zip(self.results, self.destinations, strict=True)
            if source in self.own
            and source.kind == "temporary"
            and source.shape.byte_size
            and destination.kind != "local"
        }
        return {destination: source for source, destination in spares.items()}

    def finish(self, skipped: Collection[Slot] = ()) -> list[Step]:
        """Copy results to their destinations as if all at once, and return the steps."""
        pairs = zip(self.destinations, self.results, strict=True)
        moves = {to: source for to, source in pairs if to is not source and to not in skipped}
        readers = collections.Counter(moves.values())
        saved: dict[Slot, Slot] = {}

        def move(ready: list[Slot]) -> None:
            """Fill these destinations, and each that is then no longer needed as a source."""
            for destination in ready:
                source = moves.pop(destination)
                self._copy(saved.get(source, source), destination)
                readers[source] -= 1
                if source in moves and not readers[source]:
                    ready.append(source)

        move([destination for destination in moves if not readers[destination]])
        for blocked in list(moves):
            if blocked in moves:  # It lies on a cycle, so its value steps aside.
                saved[blocked] = self._copy(blocked, self._new_slot(blocked.shape))
                move([blocked])
        return self.steps


def _reads_before_writing(instruction: Instruction) -> bool:
    """Whether an update in place may also read its target as another operand."""
    if instruction.opcode != "fusion" or len(instruction.attributes.aliases) != 1:
        return False
    hero = traits.hero_of(instruction)
    return hero is not None and traits.reads_before_writing(hero)


def assign_slots(module: Module, local_bytes: float = MOST_LOCAL_BYTES) -> BufferPlan:
    """The plan of a fused module, in which temporaries have no places yet.

    An aliased argument and its result are one slot, as the caller promises.
    """
    entry = module.entry
    results = [Slot("result", result.shape, number) for number, result in enumerate(entry.results)]
    arguments = [Slot("argument", x.shape, number) for number, x in enumerate(entry.parameters)]
    for result, parameter in module.aliases.items():
        arguments[parameter] = results[result]
    steps = _Assigner(_Memory(local_bytes), Liveness(entry), arguments, results, in_loop=False).finish()
    return BufferPlan(steps, 0, arguments, results)


def assign_buffers(module: Module) -> BufferPlan:
    """The whole plan of a fused module, for steps that run one after another."""
    plan = assign_slots(module)
    return dataclasses.replace(plan, arena_bytes=lay_out(moments(plan.steps)))
