"""Decides, from the results backwards, which values are stored and which kernel computes each.

An instruction is inlined into the kernels that use it if that repeats little work. Otherwise it is stored:
as one more output of the first kernel that needs it, where that kernel visits each of its elements once,
or by a kernel of its own. Independent kernels that read the same array point by point are merged. A hero
takes over the kernel that consumes it, which becomes its epilogue. Where some value of a chain must be
stored, it is the narrowest.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering.reduction_order import may_reorder
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.fusion import narrowing, work
from xla_backend.passes.fusion.groups import FusionGroup, Use, hero_operand_use, operand_use

_SOURCES = ("broadcast_in_dim", "constant", "iota", "reshape")
"""Kernels inline these even where they are stored as well."""


def _can_share_loops(*reductions: Instruction) -> bool:
    forms = {(x.operands[0].dimensions, x.attributes.dimensions) for x in reductions}
    return len(forms) == 1 and all(may_reorder(x.computations[0]) for x in reductions)


class _Planner:
    """Visits each instruction after its users, and gathers the kernels in `groups`."""

    def __init__(self, computation: Computation, costs: PassCosts, saves_memory: bool) -> None:
        self.computation = computation
        self.costs = costs
        self.saves_memory = saves_memory
        self.has_cheap_memory = not (saves_memory or costs.storing)
        self.own_cost = functools.cache(work.own_cost)
        self.users = computation.users()
        self.cones = work.estimate_cones(computation, self.users, costs)
        self.positions = {instruction: number for number, instruction in enumerate(computation.instructions)}
        self.narrowest = narrowing.narrowest_epilogues(computation, self.users, self.positions, costs)
        self.awaiting_hero: set[FusionGroup] = set()
        """The kernels that compute one of those values, and so can be the epilogue of no other hero."""
        self.groups: list[FusionGroup] = []
        self.uses: dict[Instruction, list[Use]] = collections.defaultdict(list)
        """How the kernels so far reach each value."""
        self.stored_by: dict[Instruction, float] = dict.fromkeys(computation.results, len(self.positions))
        """The first position at which a value must be in memory, whatever the kernels inline."""
        self.parts: dict[Instruction, list[Instruction]] = collections.defaultdict(list)
        """The elements of each tuple that are in use."""
        self.updated_at: dict[Instruction, Instruction] = {}
        """The op that updates each array in place."""
        self.epochs = traits.epochs(computation)
        for instruction in computation.instructions:
            if instruction.opcode == "get_tuple_element":
                self.parts[instruction.operands[0]].append(instruction)
            for number in traits.in_place_operands(instruction):
                self.updated_at[traits.viewed(instruction.operands[number])] = instruction
        for instruction in reversed(computation.instructions):
            if instruction.opcode != "get_tuple_element":
                self._visit(instruction)

    def _values(self, node: Instruction) -> Sequence[Instruction]:
        return self.parts[node] if node.shape.is_tuple else [node]

    def _uses(self, values: Iterable[Instruction]) -> list[Use]:
        """The distinct uses, earliest kernel first."""
        uses = [
            use if use.space.merged_into is None else Use(use.space.resolved(), *use[1:])
            for value in values
            for use in self.uses[value]
        ]
        return (
            uses if len(uses) < 2 else sorted(dict.fromkeys(uses), key=lambda use: use.space.group.position)
        )

    def _reach(self, value: Instruction, use: Use) -> None:
        self.uses[value].append(use)
        use.space.reached.add((value, use.path))

    def _store(self, value: Instruction, position: float) -> None:
        self.stored_by[value] = min(self.stored_by.get(value, math.inf), position)

    def _first_use(self, values: Sequence[Instruction], outside: FusionGroup | None = None) -> float:
        """The first position that needs any of the values, apart from the kernel `outside`."""
        positions = [use.group.position for use in self._uses(values) if use.group is not outside]
        return min([*positions, *(self.stored_by.get(value, math.inf) for value in values)], default=math.inf)

    def _visit(self, node: Instruction) -> None:
        values = self._values(node)
        for value in values:
            if len(self.uses[value]) > 1 and value.opcode not in _SOURCES:
                self._merge_siblings(value)
        if traits.is_hero(node):
            self._place_hero(node, values)
        elif work.is_inlinable(node):
            self._place(node, values)
        else:
            for operand in node.operands:
                self._store(operand, self.positions[node])

    # Merging independent kernels

    def _merge_siblings(self, value: Instruction) -> None:
        """Merges the kernels that read a value point by point, so that it is read or computed once."""
        previous: Use | None = None
        for use in self._uses([value]):
            if use.path or (use.group.hero and use.space is not use.group.inner_space):
                continue
            if previous is not None:
                self._try_merge(previous.space.resolved().group, use.space.resolved().group, value)
            previous = use

    def _can_advance(self, group: FusionGroup, position: int, visited: Instruction) -> bool:
        """Whether the kernel can run at an earlier position, wherever its inputs come to be placed."""
        inputs = (x for member in group.members for x in member.operands if x not in group.members)
        last_unplaced = self.positions[work.producer(visited)]
        return all(
            self.positions[x] < position and self.positions[work.producer(x)] <= last_unplaced for x in inputs
        )

    def _try_merge(self, earlier: FusionGroup, later: FusionGroup, shared: Instruction) -> None:
        """They run at the later one's position, or at the earlier one's if its outputs cannot wait."""
        if earlier is later or earlier.epoch != later.epoch:
            return
        is_too_costly = earlier.cost + later.cost > self.costs.most_kernel_work
        if is_too_costly or len(earlier.outputs) + len(later.outputs) > self.costs.most_kernel_outputs:
            return
        if earlier.first_use <= later.position:
            if not (earlier.hero or later.hero) and self._can_advance(later, earlier.position, shared):
                later.position = earlier.position
                earlier.absorb(later, is_inner=False)
        elif earlier.hero and later.hero:
            if _can_share_loops(earlier.hero, later.hero):
                later.absorb(earlier, is_inner=False)
        elif earlier.hero:
            earlier.absorb(later, is_inner=True)
        else:
            later.absorb(earlier, is_inner=later.hero is not None)

    # Placing instructions

    def _new_group(self, node: Instruction, values: Sequence[Instruction]) -> FusionGroup:
        count = values[0].shape.element_count
        group = FusionGroup(self.positions[node], self.epochs[node], count, self._first_use(values))
        group.outputs = dict.fromkeys(values, False)
        self.groups.append(group)
        return group

    def _add_member(self, node: Instruction, group: FusionGroup) -> None:
        group.members[node] = None
        if node.shape.is_tuple:
            group.members.update(dict.fromkeys(self.parts[node]))

    def _inline(self, node: Instruction, use: Use) -> None:
        """Has a kernel compute the node for one use, and so reach its operands."""
        group = use.group
        self._add_member(node, group)
        group.cost += max(self.own_cost(node), 1) * use.copies
        if self.has_cheap_memory and not use.is_decoding and work.interleaves_costly_pieces(node, self.costs):
            use = use._replace(is_load=True)
        for number, operand in enumerate(node.operands):
            self._reach(operand, operand_use(node, number, use, self.costs))

    def _outlives_update(self, node: Instruction, group: FusionGroup) -> bool:
        """Whether inlining would read an array after its update in place, which would force a copy of it."""
        is_part = self.updated_at and traits.reads_part(node, self.costs.sparse_divisor)
        for operand in work.arrays_behind(node, self.costs) if is_part else node.operands:
            update = self.updated_at.get(traits.viewed(operand))
            if update is None or group.position < self.positions[update]:
                continue
            if group.hero is not update or not traits.reads_before_writing(update):
                return True
        return False

    def _accepts(self, node: Instruction, use: Use) -> bool:
        """Whether the kernel may compute the node for this use, as opposed to reading it from memory."""
        group = use.group
        is_large = not traits.is_small(node)
        if node.opcode == "reshape":
            if group.position != self.stored_by.get(node):
                return True
        elif node.opcode in _SOURCES:
            return not self._outlives_update(node, group)
        elif use.regroupings >= self.costs.most_regroupings:
            return False
        is_too_costly = group.cost + self.own_cost(node) * use.copies > self.costs.most_kernel_work
        if is_too_costly or self._outlives_update(node, group):
            return False
        if is_large and node.opcode == "concatenate" and len(node.operands) > self.costs.most_inlined_pieces:
            return False
        if self.saves_memory and self.cones[node].only_decodes(self._values(node)[0]):
            return True
        if (use.is_load or use.is_repeated) and work.spares_work(node, self.users, self.costs):
            return False
        if (self.saves_memory or not use.is_load) and narrowing.widens_cheaply(node, self.costs):
            return True
        if is_large and use.is_repeated and node.opcode in ("concatenate", "gather", "transpose"):
            return False
        if use.is_load and is_large and node.opcode == "transpose" and self._interleaves_factor(node, group):
            return False
        if use.is_load:
            return work.only_indexes(node)
        return not use.is_repeated or self.cones[node].is_cheap(self._values(node)[0], self.costs)

    def _interleaves_factor(self, transpose: Instruction, group: FusionGroup) -> bool:
        hero = group.hero
        if (
            self.saves_memory
            or hero is None
            or hero.opcode != "dot_general"
            or transpose not in hero.operands
        ):
            return False
        batching = dot_sides(hero)[hero.operands.index(transpose)].batching
        return work.interleaves_matrices(transpose, batching, is_read=True)

    def _repeats(self, node: Instruction, uses: Sequence[Use]) -> int:
        """How often inlining would repeat the node's cone. A light op on values at hand repeats nothing."""
        if len(uses) == 1:
            return 0
        places = {(use.space, use.path) for use in uses}
        if (
            len(places) > 1
            and node.opcode in opcodes.ELEMENTWISE
            and work.own_cost(node) <= self.costs.cheap_work
        ):
            places = {(space, path) for space, path in places if not space.reaches(node.operands, path)}
        return len(places) - 1

    def _place(self, node: Instruction, values: Sequence[Instruction]) -> None:
        """Inlines an op that is no hero into all its users, or else finds the kernel that stores it."""
        uses = self._uses(values)
        is_stored = any(value in self.stored_by for value in values)
        repeats = self._repeats(node, uses)
        if node.opcode in _SOURCES:
            accepted = [use for use in uses if self._accepts(node, use)]
            is_stored |= len(accepted) < len(uses)
            for use in accepted:
                self._inline(node, use)
            if is_stored and node.opcode == "reshape":
                self._store(node.operands[0], self.positions[node])
            elif is_stored and node.opcode != "constant":
                self._inline(node, Use(self._new_group(node, values).space))
            return
        cone = self.cones[node]
        is_worthwhile = (
            repeats < 1
            or self.own_cost(node) == 0
            or all(use.is_decoding for use in uses)
            or cone.is_cheap(values[0], self.costs, self.costs.storing // repeats)
            or (self.saves_memory and cone.only_decodes(values[0]))
            or narrowing.widens_cheaply(node, self.costs)
        )
        if node in self.narrowest and not self._awaits_hero(node, uses):
            self._inline(node, Use(self._new_group(node, values).space))
            return
        if not is_stored and is_worthwhile and all(self._accepts(node, use) for use in uses):
            for use in uses:
                self._inline(node, use)
            return
        host = self._host(values, uses)
        is_epilogue = host is not None and host.group.hero is not None and self._follows_hero(node)
        if host is None or host.path or is_epilogue or not self._accepts(node, host):
            host = Use(self._new_group(node, values).space)
        else:
            self._add_outputs(values, host)
        self._inline(node, host)

    def _awaits_hero(self, narrowest: Instruction, uses: Sequence[Use]) -> bool:
        """Whether the kernel that needs a hero's narrowest value can become that hero's epilogue.

        If it cannot, computing the value there would have the hero store its own, wider results.
        """
        hero = self.narrowest[narrowest]
        host = self._host([narrowest], uses)
        if host is None or host.group in self.awaiting_hero or not self._takes_over(hero, [narrowest], host):
            return False
        self.awaiting_hero.add(host.group)
        return True

    def _follows_hero(self, node: Instruction) -> bool:
        """Whether it is better a hero's epilogue. On a GPU that spreads it wider than a reduction would."""
        if self.cones[node].follows_hero:
            return True
        return bool(self.costs.storing) and work.ends_epilogue(node, self.users, self.costs)

    def _host(self, values: Sequence[Instruction], uses: Sequence[Use]) -> Use | None:
        """The one use by the first kernel that needs the values, if it runs before all others need them."""
        own = {(use.space, use.path) for use in uses if use.group is uses[0].group}
        if len(own) != 1:
            return None
        group = uses[0].group
        has_room = len(group.outputs) + len(values) <= self.costs.most_kernel_outputs
        return uses[0] if has_room and group.position < self._first_use(values, outside=group) else None

    def _add_outputs(self, values: Sequence[Instruction], host: Use) -> None:
        group = host.group
        for value in values:
            first_use = self._first_use([value], outside=group)
            if first_use < math.inf:
                group.outputs[value] = host.space is group.inner_space
                group.first_use = min(group.first_use, first_use)

    def _place_hero(self, hero: Instruction, values: Sequence[Instruction]) -> None:
        """Builds a kernel around a hero: that of its consumer if it can, or else a new one."""
        host = self._host(values, self._uses(values)) if work.has_epilogue(hero) else None
        if host is not None and self._takes_over(hero, values, host):
            group = host.group
            group.hero_transposes = [x for x in reversed(host.path) if isinstance(x, Instruction)]
            self._add_outputs(values, host)
        else:
            if hero.opcode == "scatter":
                known = {value.attributes.index: value for value in values}
                self.parts[hero] = values = [known.get(n, x) for n, x in enumerate(ops.unpack(hero))]
                for value in values:
                    self.positions.setdefault(value, self.positions[hero] + 1)
            group = self._new_group(hero, values)
        group.hero = hero
        self._add_member(hero, group)
        for number, operand in enumerate(hero.operands):
            if number in traits.in_place_operands(hero) or self._reads_own_target(hero, operand):
                self._store(operand, group.position)
            else:
                use = hero_operand_use(hero, number, group, self.costs)
                if self.has_cheap_memory and work.takes_costly_elements(hero, operand, self.costs):
                    use = use._replace(is_load=True)
                self._reach(operand, use)

    def _reads_own_target(self, hero: Instruction, operand: Instruction) -> bool:
        """Whether an update is computed from the array that it goes into. Storing the update once is
        cheaper than storing each part that it reads."""
        targets = {traits.viewed(hero.operands[number]) for number in traits.in_place_operands(hero)}
        if not targets or traits.reads_before_writing(hero):
            return False
        cone = [operand]
        for value in itertools.islice(cone, self.costs.most_traced_producers):
            if value in targets:
                return True
            cone += value.operands if work.is_inlinable(value) else ()
        return False

    def _takes_over(self, hero: Instruction, values: Sequence[Instruction], host: Use) -> bool:
        """Whether the kernel that consumes a hero's values can become the hero's epilogue."""
        group = host.group
        crosses_barrier = group.epoch != self.epochs[hero]
        if group.hero or crosses_barrier or self._outlives_update(hero, group):
            return False
        if not host.path:
            return True
        is_transposed = all(isinstance(step, Instruction) for step in host.path)
        is_product = hero.opcode in opcodes.PRODUCTS or hero.opcode == "pairwise_fold"
        last = host.path[-1]
        if isinstance(last, Instruction) and hero.opcode == "dot_general" and last.operands[0] is hero:
            batching = range(len(hero.attributes.lhs_batching_dimensions))
            is_product = self.saves_memory or not work.interleaves_matrices(last, batching, is_read=False)
        return is_transposed and is_product and self._first_use(values, outside=group) == math.inf

    # The fused computation

    def _schedule(self) -> Iterator[Instruction | FusionGroup]:
        """The kernels, and the instructions that remain outside them, in order."""
        groups = {group.position: group for group in self.groups if group.members}
        fused = {member for group in groups.values() for member in group.members}
        for position, instruction in enumerate(self.computation.instructions):
            if position in groups:
                yield groups[position]
            elif instruction not in fused or instruction.opcode in ("constant", "reshape"):
                yield instruction

    def result(self) -> Computation:
        replaced: dict[Instruction, Instruction] = {}
        for step in self._schedule():
            if isinstance(step, FusionGroup):
                fusion = step.build(self.positions, replaced)
                replaced |= zip(step.outputs, ops.unpack(fusion), strict=True)
            elif step.opcode == "parameter":
                replaced[step] = step
            elif all(operand in replaced for operand in step.operands):
                replaced[step] = step.with_operands([replaced[operand] for operand in step.operands])
        results = [replaced[result] for result in self.computation.results]
        return Computation(self.computation.parameters, results, replaced.values())


@dataclass(frozen=True)
class Fusion(ComputationPass):
    """Groups ops into kernels. Only fusions, control flow, calls, barriers, constants and views remain."""

    costs: PassCosts
    saves_memory: bool = False
    """Whether an array that is rearranged or dequantised is computed at every use, and never stored."""

    def run_on(self, computation: Computation) -> Computation:
        return _Planner(computation, self.costs, self.saves_memory).result()
