"""Teams: the work items of a group that make one result together, such as the sum of a row.

They join their values through shuffles where they can, and through shared memory elsewhere. All items of the
group must come to these functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from codegen.grid.scope import GridScope, aligned
from codegen.ir import Type, Value
from codegen.targets.grid import Grid
from codegen.tensor.index import ZERO, Index
from codegen.tensor.problems import Combine, add
from codegen.tensor.totals import Variables, choose


@dataclass(frozen=True)
class Teams:
    """A group as `count` teams of `size` members."""

    count: int
    size: int
    are_interleaved: bool = False
    """Whether neighbouring items are in neighbouring teams, rather than neighbours in one."""

    def split(self, item: Index) -> tuple[Index, Index]:
        """An item's team, and its number there."""
        return divmod(item, self.count)[::-1] if self.are_interleaved else divmod(item, self.size)


def can_exchange(types: Iterable[Type], grid: Grid) -> bool:
    """Whether shared memory holds one value of each type for every item."""
    return sum(aligned(type.element_bytes * grid.group_size) for type in types) <= grid.shared_bytes


def _publish(scope: GridScope, values: Sequence[Value]) -> Callable[[Index], list[Value]]:
    """Put every item's values into shared memory. Returns a function that reads those of any item."""
    types = [value.type for value in values]
    buffers = [scope.shared(type, scope.grid.group_size) for type in types]
    scope.write_each(buffers, scope.item, values)
    scope.builder.barrier()
    return lambda item: scope.read_each(types, buffers, item)


def exchange(scope: GridScope, values: Sequence[Value], item: Value, reach: int) -> list[Value]:
    """The values of another item, which lies in the same aligned run of `reach` items."""
    subgroup_size = scope.grid.subgroup_size
    if reach <= subgroup_size:
        return [scope.builder.subgroup_shuffle(value, item & (subgroup_size - 1)) for value in values]
    with scope.borrowing_shared():
        values_of = _publish(scope, values)
        return values_of(scope.bind(item, scope.grid.group_size))


def fold(scope: GridScope, teams: Teams, values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """The combination of all members' values. Each member gets the same bits."""
    builder = scope.builder
    distance = teams.count if teams.are_interleaved else 1
    end = distance * teams.size
    while distance < min(end, scope.grid.subgroup_size):
        others = exchange(scope, values, builder.item ^ distance, 2 * distance)
        is_later = (builder.item & distance).ne(0)
        values = combine(choose(is_later, others, values), choose(is_later, values, others))
        distance *= 2
    while distance < end:
        radix = min(end // distance, scope.grid.costs.grid.team_radix)
        first = scope.item // (distance * radix) * (distance * radix) + scope.item % distance
        with scope.borrowing_shared():
            values_of = _publish(scope, values)
            totals = Variables(values_of(first))
            with scope.loop(radix - 1) as step:
                later = values_of(first + (step + 1) * distance)
                totals.set(combine(totals.values, later))
            values = totals.values
        distance *= radix
    return values


def scan(scope: GridScope, size: int, values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """The combination of the members' values up to each one's own, in teams of neighbours."""
    if size == 1:
        return values
    builder = scope.builder
    member = builder.item & (size - 1)
    totals = Variables(values)
    with builder.loop(0, size.bit_length() - 1) as round:
        distance = 1 << round
        own = totals.values
        earlier = exchange(scope, own, builder.item - builder.minimum(member, distance), size)
        totals.set(choose(member >= distance, combine(earlier, own), own))
    return totals.values


def sum_before(scope: GridScope, count: Value) -> Value:
    """The sum of an integer over the group's earlier items."""
    builder = scope.builder
    group_size = scope.grid.group_size
    size = min(group_size, max(scope.grid.subgroup_size, scope.grid.costs.grid.team_radix))
    (upto,) = scan(scope, size, [count], add)
    total = upto - count
    with scope.borrowing_shared():
        sum_upto = _publish(scope, [upto])
        for end in range(size, group_size, size):
            total += builder.select(builder.item >= end, sum_upto(ZERO + (end - 1))[0], 0)
    return total
