"""What schedules ask about a problem: what it reads, what it costs, and which loops are simplest."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from codegen.targets.target import Target
from codegen.tensor.expression import Expression, Read, Step, specialize
from codegen.tensor.index import ZERO, Axis, Index, Place, compose
from codegen.tensor.problems import Store


@dataclass(frozen=True)
class Body:
    """What is done at each point of a loop nest: stores, and other values that the schedule needs."""

    stores: Sequence[Store] = ()
    values: Sequence[Expression] = ()

    def steps(self, at: Place) -> list[Step]:
        sources = [source for store in self.stores for source in store.offset.sources().values()]
        return specialize([*sources, *(store.value for store in self.stores), *self.values], at)

    def reads(self, at: Place) -> list[tuple[Read, Index]]:
        return reads(self.steps(at))

    def offsets(self, at: Place) -> list[Index]:
        """Where the stores write."""
        return [store.offset.substitute(at) for store in self.stores]

    def indices(self, at: Place) -> list[Index]:
        used = [index for _, indices, _ in self.steps(at) for index in indices]
        return list(dict.fromkeys([*self.offsets(at), *used]))

    def cost(self, at: Place) -> int:
        return total_cost(self.steps(at)) + len(self.stores)

    def natural_lanes(self, target: Target) -> int:
        """The lanes that fill a register with the commonest type. Narrow types mostly widen to 32 bits."""
        nodes = [node for node, _, _ in self.steps({})]
        types = [node.type for node in nodes] + [store.buffer.type for store in self.stores]
        sizes = collections.Counter(type.element_bytes for type in types if type.kind != "bool")
        widens = any(node.cost > target.costs.simd.dearest_narrow_op for node in nodes)
        if widens and max(sizes, default=1) < 4:
            return target.lanes(4)
        if sizes[8] > sizes[4] and not target.integer_vector_bytes:
            return target.lanes(8)
        return target.lanes(max((size for size in sizes if size < 8), default=4))


def reads(steps: Sequence[Step]) -> list[tuple[Read, Index]]:
    """The reads among the steps, each with its offset at their place."""
    return [(node, indices[0]) for node, indices, _ in steps if isinstance(node, Read)]


def total_cost(steps: Sequence[Step]) -> int:
    return sum([step[0].cost for step in steps])


def steering_indices(offsets: Sequence[Index], at: Place) -> list[Index]:
    """The indices on which the computed parts of some offsets depend."""
    return Body(values=[source for offset in offsets for source in offset.sources().values()]).indices(at)


def _divisible_axis(indices: Sequence[Index], axes: Collection[Axis]) -> tuple[Axis, int] | None:
    """An axis whose splitting removes a division, and the extent of its inner part."""
    for index in indices:
        for division in index.divisions():
            for atom, factor in division.dividend.terms.items():
                if isinstance(atom, Axis) and atom in axes and factor > 0 and division.divisor % factor == 0:
                    inner = division.divisor // factor
                    if 1 < inner < atom.extent and atom.extent % inner == 0:
                        return atom, inner
    return None


def _advance_together(indices: Sequence[Index], outer: Axis, inner: Axis) -> bool:
    sums = [*indices, *(division.dividend for index in indices for division in index.divisions())]
    return all(index.terms.get(outer, 0) == index.terms.get(inner, 0) * inner.extent for index in sums)


def simplify_axes(
    groups: Sequence[Sequence[Axis]], indices: Sequence[Index], fixed: Collection[Axis] = ()
) -> tuple[list[list[Axis]], Place]:
    """Split axes to remove divisions, and merge neighbours that all indices walk as one.

    Returns the new axes of each group, in the same row-major order, and the old ones in terms of them.
    That substitution is only right for `indices` and others that walk the axes alike. `fixed` axes stay.
    """
    result = [[axis for axis in group if axis.extent > 1] for group in groups]
    at: Place = {}

    def replace(group: list[Axis], old: Sequence[Axis], new: Sequence[Axis], mapping: Place) -> None:
        nonlocal at, indices
        start = group.index(old[0])
        group[start : start + len(old)] = new
        at = compose(at, mapping)
        indices = [index.substitute(mapping) for index in indices]

    while found := _divisible_axis(indices, {axis for group in result for axis in group} - set(fixed)):
        axis, extent = found
        outer, inner = Axis(axis.extent // extent), Axis(extent)
        group = next(group for group in result if axis in group)
        replace(group, [axis], [outer, inner], {axis: outer.index * extent + inner.index})
    for group in result:
        for position in range(len(group) - 1, 0, -1):
            outer, inner = group[position - 1 : position + 1]
            if outer not in fixed and inner not in fixed and _advance_together(indices, outer, inner):
                merged = Axis(outer.extent * inner.extent)
                replace(group, [outer, inner], [merged], {outer: ZERO, inner: merged.index})
    originals = {axis for group in groups for axis in group}
    return result, {axis: index for axis, index in at.items() if axis in originals}
