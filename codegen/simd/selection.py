"""Finds the smallest of some unsigned keys without sorting them, in time that hardly depends on their order.

The minima of a few groups of keys give a bound that only a few more keys than are wanted lie below. Those are
kept, and then thinned out in the same way, until each is a group of its own and the bound is exact.
"""

from __future__ import annotations

from codegen.ir import I32, POINTER, Builder, Function, KernelModule, Type, Value
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.integers import round_up
from codegen.tensor.problems import add


def group_count(count: int, target: Target) -> int:
    """How many groups bound a selection of `count` keys. It is a whole number of vectors."""
    costs = target.costs.simd
    # With fewer than these, a round might keep all that it was given.
    fewest = max(4 * count, 32)
    return round_up(
        max(costs.groups_per_selected * count, costs.fewest_selection_groups, fewest), target.lanes(4)
    )


def selector(module: KernelModule, type: Type) -> Function:
    """`f(keys, positions, length, count, minima, groups)` keeps the `count` least keys and their positions.

    They stay in order, and of equal keys the first are kept. There must be room for a vector after the keys,
    and for `groups` minima, which is the `group_count`.
    """
    index = module.index_type
    builder = Builder(module, "select", [POINTER, POINTER, index, index, POINTER, index])
    keys, positions, first_length, count, minima, groups = builder.parameters
    vector = type.with_lanes(module.target.lanes(4))
    remaining = builder.variable(first_length)
    with builder.forever():
        length = remaining.value
        builder.break_if(length <= count)
        builder.store(builder.constant(-1, vector), keys, length)
        is_long = length > 2 * groups
        with builder.if_(is_long):
            _find_minima(vector, keys, length, minima, groups)
        sample, size = builder.select(is_long, minima, keys), builder.select(is_long, groups, length)
        bound, below = _find_bound(vector, sample, size, count)
        remaining.set(_keep(vector, keys, positions, length, bound, count - below))
    return builder.function


def _find_minima(vector: Type, keys: Value, length: Value, minima: Value, groups: Value) -> None:
    """Each group is a column of the keys, in rows of an odd length, a period that data rarely shares.

    A few keys are in no group, which only loosens the bound.
    """
    builder = keys.builder
    with builder.loop(0, groups, vector.lanes, runs=True) as column:
        builder.store(builder.constant(-1, vector), minima, column)
    start = builder.variable(0)
    with builder.forever():
        row = builder.offset(keys, start.value, vector)
        with builder.loop(0, groups, vector.lanes, runs=True) as column:
            least = builder.minimum(builder.load(vector, minima, column), builder.load(vector, row, column))
            builder.store(least, minima, column)
        start.set(start.value + groups + 1)
        builder.break_if(start.value + groups > length)


def _find_bound(vector: Type, keys: Value, length: Value, count: Value) -> tuple[Value, Value]:
    """A bound that at most `count` keys lie below and at least as many reach, and how many lie below it."""
    builder = keys.builder
    bound, below = builder.variable(0, vector.scalar), builder.variable(0)
    bit = builder.variable(1 << vector.bits - 1, vector.scalar)
    with builder.forever():
        trial = bound.value | bit.value
        counts = builder.variable(0, I32.with_lanes(vector.lanes))
        with builder.loop(0, length, vector.lanes, runs=True) as start:
            counts.set(counts.value + (builder.load(vector, keys, start) < trial).convert(I32))
        total = builder.index(lane_ops.fold_lanes([counts.value], add)[0])
        bound.set(builder.select(total <= count, trial, bound.value))
        below.set(builder.select(total <= count, total, below.value))
        bit.set(bit.value >> 1)
        builder.break_if(total.eq(count) | bit.value.eq(0))
    return bound.value, below.value


def _keep(
    vector: Type, keys: Value, positions: Value, length: Value, bound: Value, most_ties: Value
) -> Value:
    """Move the keys below the bound to the front, with the first few that equal it. Returns their number."""
    builder = keys.builder
    kept, ties = builder.variable(0), builder.variable(0)
    with builder.loop(0, length, vector.lanes, runs=True) as start:
        loaded = builder.load(vector, keys, start)
        limit = bound - (ties.value >= most_ties).convert(bound.type)  # It wraps if no key can be kept.
        with builder.if_(builder.any(loaded <= limit) & (limit <= bound)):
            with builder.loop(start, builder.minimum(start + vector.lanes, length), runs=True) as place:
                key = builder.load(vector.scalar, keys, place)
                builder.store(key, keys, kept.value)
                builder.store(builder.load(I32, positions, place), positions, kept.value)
                is_kept = (key < bound) | (key.eq(bound) & (ties.value < most_ties))
                kept.set(kept.value + builder.index(is_kept))
                ties.set(ties.value + builder.index(key.eq(bound)))
    return kept.value
