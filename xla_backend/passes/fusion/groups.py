"""A kernel in the making, and how it uses the values that it needs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import convolution_calls, opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.fusion import work


class Space:
    """The points that a kernel visits. When kernels merge, one's space comes to stand for the other's."""

    def __init__(self, group: FusionGroup) -> None:
        self.group = group
        self.merged_into: Space | None = None
        self.reached: set[tuple[Instruction, Hashable]] = set()
        """The values that are read or computed at each point, with their paths."""

    def merge_into(self, other: Space) -> None:
        self.merged_into = other
        other.reached |= self.reached

    def reaches(self, values: Sequence[Instruction], path: Hashable) -> bool:
        return all((value, path) in self.reached for value in values)

    def resolved(self) -> Space:
        space = self
        while space.merged_into is not None:
            space = space.merged_into
        return space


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
    is_decoding: bool = False
    """Whether this is the large side of a thin product, whose time goes into the bytes that it reads."""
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


# How a kernel that computes an op reaches each of that op's operands

_SCALAR = ("scalar",)
"""The path to an array of one element, which is the same from every point."""


def _regroups(reshape: Instruction) -> bool:
    """Whether it does more than add and drop dimensions of size one."""
    old, new = ([size for size in x.dimensions if size != 1] for x in (reshape.operands[0], reshape))
    return old != new


def _reads_once(gather: Instruction, costs: PassCosts) -> bool:
    """Whether it reads fewer elements than there are, or as many in rows that fill whole lines of memory."""
    read, present = gather.shape.element_count, gather.operands[0].shape.element_count
    row = math.prod(gather.attributes.slice_sizes[-1:])
    return read < present or (read == present and row >= costs.shortest_gathered_row)


def operand_use(user: Instruction, number: int, use: Use, costs: PassCosts) -> Use:
    """How a kernel that computes `user` for `use` reaches one of its operands."""
    operand = user.operands[number]
    opcode = user.opcode
    if opcode == "reshape" and use.path and _regroups(user):
        return use._replace(regroupings=use.regroupings + 1)
    if opcode in opcodes.ELEMENTWISE or opcode == "reshape":
        return use
    if operand.shape.element_count == 1:
        return Use(use.space, _SCALAR)
    step = user if opcode == "transpose" else (user, number)
    use = Use(use.space, (*use.path, step), *use[2:])
    if opcode == "reduce":
        return use._replace(copies=use.copies * traits.reduced_count(user))
    if opcode == "gather":
        # Indices are computed once per window, since that work leaves the loop over the window.
        is_sparse = traits.reads_part(user, costs.sparse_divisor * costs.gathered_element_work)
        may_compute = is_sparse or (costs.storing and _reads_once(user, costs))
        is_load = number == 0 and (use.is_load or not may_compute)
        return use._replace(is_load=is_load, is_repeated=use.is_repeated and number == 0)
    return use._replace(is_repeated=True, is_decoding=False) if opcode == "broadcast_in_dim" else use


def hero_operand_use(hero: Instruction, number: int, group: FusionGroup, costs: PassCosts) -> Use:
    """How the kernel around a hero reaches one of that hero's operands."""
    operand = hero.operands[number]
    path = ((hero, number),)
    if operand.shape.element_count == 1:
        return Use(group.space, _SCALAR)
    if hero.opcode == "reduce":
        return Use(group.inner_space)
    if hero.opcode == "dot_general":
        if work.decodes_as_it_reads(hero, number, costs):
            return Use(group.space, path, is_decoding=True)
        contracting = hero.attributes.lhs_contracting_dimensions
        depth = math.prod(hero.operands[0].dimensions[axis] for axis in contracting)
        return Use(group.space, path, is_load=operand.shape.element_count < hero.shape.element_count * depth)
    if hero.opcode == "pairwise_fold":
        return Use(group.space, path, is_load=True)
    if hero.opcode == "ragged_dot":
        is_weight = number == 1 and hero.attributes.ragged == "rows"
        is_decoding = is_weight and work.decodes_as_it_reads(hero, number, costs)
        return Use(group.space, path, is_load=not is_decoding, is_decoding=is_decoding)
    if hero.opcode == "convolution":
        spatial = hero.attributes.kernel_spatial_dimensions
        is_windowed = any(hero.operands[1].dimensions[axis] > 1 for axis in spatial)
        return Use(group.space, path, is_repeated=is_windowed and number == 0, is_load=True)
    if hero.opcode == "convolution_call":
        # The side input is read once, and so is x by algorithms that copy it. The bias is broadcast.
        is_copied = hero.attributes.convolution.algorithm in ("direct", "padded_gemm", "winograd")
        is_windowed = math.prod(convolution_calls.sizes(hero)["w"][2:]) > 1 and not is_copied
        is_repeated = operand.rank == 1 or (number == 0 and is_windowed)
        return Use(group.space, path, is_repeated=is_repeated, is_load=number < 2)
    if hero.opcode == "reduce_window":
        sizes = zip(hero.attributes.window_dimensions, hero.attributes.window_strides, strict=True)
        return Use(group.space, path, is_repeated=any(window > stride for window, stride in sizes))
    return Use(group.space, path)
