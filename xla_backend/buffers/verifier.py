"""Checks a buffer plan by running it on names: each step must find the values that its operands name."""

from __future__ import annotations

from collections.abc import Sequence

from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.liveness import Array, Liveness
from xla_backend.buffers.plan import BufferPlan, Case, Compute, Copy, Slot, Step, While
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.support.errors import InternalError


def _overlap(first: Slot, second: Slot) -> bool:
    if first is second or first.kind != "temporary" or second.kind != "temporary":
        return first is second
    return max(first.place, second.place) < min(x.place + x.shape.byte_size for x in (first, second))


class _Machine:
    """Runs steps on memory that holds the names of arrays in place of their values."""

    def __init__(self) -> None:
        self.contents: dict[Slot, frozenset[Array]] = {}

    def write(self, slot: Slot, names: frozenset[Array]) -> None:
        if slot.kind in ("argument", "constant"):
            raise InternalError(f"the buffer plan writes to a read-only {slot.kind}")
        self.contents = {other: held for other, held in self.contents.items() if not _overlap(slot, other)}
        self.contents[slot] = names

    def held(self, slot: Slot) -> frozenset[Array]:
        return self.contents.get(slot, frozenset())

    def expect(self, slots: Sequence[Slot], values: Sequence[Instruction], liveness: Liveness) -> None:
        for slot, value in zip(slots, values, strict=True):
            array = liveness.arrays[value]
            is_made = value.shape.byte_size and array[0].opcode not in ("allocate", "constant")
            if is_made and array not in self.held(slot):
                raise InternalError(f"the buffer plan loses the value of {value!r} before its last use")

    def enter(self, computation: Computation, slots: Sequence[Slot], steps: Sequence[Step]) -> Liveness:
        """Run the steps of a computation whose parameters are in the slots."""
        for parameter, slot in zip(computation.parameters, slots, strict=True):
            self.contents[slot] = self.held(slot) | {(parameter, 0)}
        liveness = Liveness(computation)
        for step in steps:
            if isinstance(step, Copy):
                self.write(step.destination, self.held(step.source))
                continue
            self.expect(step.operands, step.instruction.operands, liveness)
            if isinstance(step, While):
                self._loop(step, liveness)
            elif isinstance(step, Case):
                self._branches(step)
            else:
                _check_sharing(step)
            for number, slot in enumerate(step.results):
                self.write(slot, frozenset({(step.instruction, number)}))
        return liveness

    def _loop(self, loop: While, outer: Liveness) -> None:
        condition, body = loop.instruction.computations
        carries = len(loop.results)
        self.expect([loop.predicate], condition.results, self.enter(condition, loop.operands, loop.condition))
        self.expect(loop.operands, loop.instruction.operands, outer)
        spares = dict(loop.swaps)
        following = [spares.get(carry, carry) for carry in loop.results]
        self.expect(following, body.results, self.enter(body, loop.operands, loop.body))
        self.expect(loop.operands[carries:], loop.instruction.operands[carries:], outer)

    def _branches(self, case: Case) -> None:
        """Afterwards a slot holds only what every branch leaves in it."""
        before = self.contents
        common = dict(before)
        for branch, steps in zip(case.instruction.computations, case.branches, strict=True):
            self.contents = dict(before)
            self.expect(case.results, branch.results, self.enter(branch, case.operands[1:], steps))
            common = {slot: names & self.held(slot) for slot, names in common.items()}
        self.contents = common


def _check_sharing(step: Compute) -> None:
    """A result shares memory with an operand where the kernel requires it, and only where it allows it."""
    attributes = step.instruction.attributes
    aliases = dict(attributes.aliases)
    for result, slot in enumerate(step.results):
        is_right = result not in aliases or step.operands[aliases[result]] is slot
        for number, operand in enumerate(step.operands):
            is_allowed = operand is slot and (result in aliases or number in attributes.overwritable)
            is_right &= is_allowed or not _overlap(slot, operand)
        if not is_right or any(_overlap(slot, other) for other in step.results[:result]):
            raise InternalError(f"the buffer plan misplaces result {result} of {step.instruction!r}")


def verify_plan(entry: Computation, plan: BufferPlan) -> None:
    """Raise InternalError if the plan could give other results than the computation."""
    machine = _Machine()
    machine.expect(plan.results, entry.results, machine.enter(entry, plan.arguments, plan.steps))


def verify_buffers(module: Module) -> None:
    """Check the plans of a fused module, and of the bodies of its calls and tiled calls."""
    calls = (x for x in module.entry.walk() if x.opcode in ("call", "tiled_call"))
    bodies = {x.computations[0]: dict(x.attributes.aliases) for x in calls}
    for program in (module, *(Module(name="callee", entry=x, aliases=pairs) for x, pairs in bodies.items())):
        verify_plan(program.entry, assign_buffers(program))
