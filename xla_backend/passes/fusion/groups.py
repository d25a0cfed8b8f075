"""A kernel in the making, and how it uses the values that it needs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction


class Space:
    """The points that a kernel visits. When kernels merge, one's space comes to stand for the other's."""

    def __init__(self, group: FusionGroup) -> None:
        self.group = group
        self._merged_into: Space | None = None

    def resolved(self) -> Space:
        space = self
        while space._merged_into is not None:
            space = space._merged_into
        return space

    def merge_into(self, other: Space) -> None:
        self._merged_into = other


class Use(NamedTuple):
    """One way in which a kernel reaches a value."""

    space: Space
    path: tuple[Hashable, ...] = ()
    """The ops that change the index on the way. With none, each point needs its own row-major position.

    A transpose stands for itself, and any other op is paired with the number of the operand.
    """
    copies: int = 1
    """How often the value's code would be emitted."""
    is_repeated: bool = False
    """Whether an element would be computed more than once."""
    is_load: bool = False
    """Whether only ops that are free in a load may be inlined."""
    regroupings: int = 0
    """How many reshapes on the way split or merge the dimensions of a changed index."""

    @property
    def group(self) -> FusionGroup:
        return self.space.group


class FusionGroup:
    """The instructions that one kernel will compute, its `members`, of which it stores the `outputs`."""

    def __init__(self, position: int, epoch: int, count: int, first_use: float) -> None:
        self.position = position
        """Where in the computation the kernel runs."""
        self.epoch = epoch
        """How many optimisation barriers precede it."""
        self.count = count
        """The number of elements in each output."""
        self.first_use = first_use
        """No other instruction or kernel needs an output before this position."""
        self.space, self.inner_space = Space(self), Space(self)
        """The points of the outputs, and those of a reduction's input."""
        self.members: dict[Instruction, None] = {}
        self.outputs: dict[Instruction, bool] = {}
        """Each stored value, with whether it lies in the inner space."""
        self.hero: Instruction | None = None
        self.hero_transposes: Sequence[Instruction] = ()
        self.cost = 0
        """The work at each point so far."""

    def absorb(self, other: FusionGroup, is_inner: bool) -> None:
        """Take over another group's work; with `is_inner`, as work at each point of the inner space."""
        other.space.merge_into(self.inner_space if is_inner else self.space)
        other.inner_space.merge_into(self.inner_space)
        self.members |= other.members
        self.outputs |= {output: is_inner or was_inner for output, was_inner in other.outputs.items()}
        self.position = max(self.position, other.position)
        self.first_use = min(self.first_use, other.first_use)
        self.cost += other.cost
        other.members = {}

    def build(
        self, positions: dict[Instruction, int], replaced: dict[Instruction, Instruction]
    ) -> Instruction:
        """The fusion instruction, on operands as `replaced` has them. `Attributes` says what its own mean."""
        targets = traits.in_place_operands(self.hero) if self.hero else range(0)
        operands = [self.hero.operands[number] for number in targets] if self.hero else []
        parameters = [ops.parameter(operand.shape) for operand in operands]
        copies: dict[Instruction, Instruction] = {}

        def inside(value: Instruction) -> Instruction:
            if value not in copies:
                operands.append(value)
                parameters.append(ops.parameter(value.shape))
                copies[value] = parameters[-1]
            return copies[value]

        for member in sorted(self.members, key=positions.__getitem__):
            # What is updated has parameters of its own, so that any other read of it shows as an operand.
            own = parameters[: len(targets)] if member is self.hero else []
            copies[member] = member.with_operands([*own, *map(inside, member.operands[len(own) :])])
        computation = Computation(parameters, [copies[output] for output in self.outputs])
        transposes = ((x.operands[0].dimensions, x.attributes.permutation) for x in self.hero_transposes)
        attributes = {
            "aliases": tuple((number, number) for number in targets),
            "overwritable": () if targets else _read_in_step(computation, self.count),
            "inner_results": tuple(n for n, is_inner in enumerate(self.outputs.values()) if is_inner),
            "hero_transposes": tuple(transposes),
        }
        shape = Shape.tuple_of(output.shape for output in self.outputs)
        location = (self.hero or next(iter(self.outputs))).location
        outside = [replaced[operand] for operand in operands]
        return Instruction("fusion", shape, outside, attributes, [computation], location)


def _read_in_step(computation: Computation, count: int) -> tuple[int, ...]:
    """The numbers of the parameters that are read only at the position that is being written."""
    displaced: set[Instruction] = set()
    for instruction in reversed(computation.instructions):
        keeps_position = instruction.opcode in opcodes.ELEMENTWISE or instruction.opcode == "reshape"
        if instruction in displaced or not keeps_position:
            displaced.update(instruction.operands)
    numbered = enumerate(computation.parameters)
    return tuple(number for number, x in numbered if x not in displaced and x.shape.element_count == count)
