"""Vector memory accesses whose lanes lie at known distances, and other work across lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from codegen.ir import Type, Value
from codegen.targets.target import Target
from codegen.tensor.index import Index, lane_axis
from codegen.tensor.problems import Combine

Window = tuple[int, int]
"""The start and length of consecutive elements."""
_INTERLEAVED_BYTES = 16
"""Vector units interleave two vectors in one instruction only within stretches of this size."""


def lane_offsets(index: Index) -> list[int] | None:
    """The index in each lane, if it depends on the lane alone."""
    axes = set(index.axes())
    if len(axes) != 1 or not (lane := axes.pop()).is_lane:
        return None
    if index.terms == lane_axis(lane.extent).index.terms:
        return list(range(index.constant, index.constant + lane.extent))
    return index.evaluate({lane: np.arange(lane.extent)}).tolist()


def covering_windows(offsets: Sequence[int], width: int, target: Target) -> list[Window] | None:
    """Loads that hold all offsets and stay between the extremes; None if a gather is cheaper."""
    first, last = min(offsets), max(offsets)
    if last - first < max(width, len(offsets)):
        return [(first, last - first + 1)]
    windows: list[Window] = []
    for offset in sorted(set(offsets)):
        if not windows or offset >= windows[-1][0] + width:
            windows.append((min(offset, last - width + 1), width))
    return windows if target.costs.simd.shuffled_access_cost * len(windows) <= len(offsets) else None


def assemble(offsets: Sequence[int], windows: Sequence[Window], load: Callable[[int, int], Value]) -> Value:
    """The vector of the elements at `offsets`, picked from the windows, which have one length."""
    result = None
    for pair in (windows[first : first + 2] for first in range(0, len(windows), 2)):
        loaded = [load(*window) for window in pair]
        places = {
            start + lane: half * length + lane
            for half, (start, length) in enumerate(pair)
            for lane in range(length)
        }
        builder = loaded[0].builder
        spread = builder.shuffle(loaded[0], [places.get(offset, 0) for offset in offsets], loaded[-1])
        blend = [lane + len(offsets) if offset in places else lane for lane, offset in enumerate(offsets)]
        result = spread if result is None else builder.shuffle(result, blend, spread)
    assert result is not None
    return result


def suits_look_up(type: Type, size: int, lanes: int, target: Target) -> bool:
    """Whether `look_up` in a table of this size beats a gather of so many lanes."""
    width = target.lanes(type.element_bytes)
    is_quicker = size <= width * min(target.costs.simd.most_table_registers, lanes // 2)
    return type.bits in target.permuted_bits and lanes <= width and is_quicker


def look_up(positions: Value, size: int, width: int, load: Callable[[int, int], Value]) -> Value:
    """The elements at `positions` of a table that is read whole, into registers of `width` lanes."""
    builder = positions.builder
    padded = resize(positions, width)
    result = None
    for start in range(0, size, width):
        picked = builder.permute(resize(load(start, min(width, size - start)), width), padded)
        result = picked if result is None else builder.select(padded >= start, picked, result)
    assert result is not None
    return resize(result, positions.type.lanes)


def consecutive_runs(offsets: Sequence[int]) -> list[list[int]]:
    """The lanes, grouped so that each group's offsets count up by one."""
    runs: list[list[int]] = []
    for lane in sorted(range(len(offsets)), key=offsets.__getitem__):
        if runs and offsets[runs[-1][-1]] + 1 == offsets[lane]:
            runs[-1].append(lane)
        else:
            runs.append([lane])
    return runs


def resize(value: Value, lanes: int) -> Value:
    """The leading lanes, or all of them followed by lanes of no meaning."""
    return value.builder.shuffle(value, [min(lane, value.type.lanes - 1) for lane in range(lanes)])


def overlay(front: Value, back: Value) -> Value:
    """`back`, with its leading lanes replaced by `front`."""
    count, lanes = front.type.lanes, back.type.lanes
    picks = [lane if lane < count else lane + lanes for lane in range(lanes)]
    return front.builder.shuffle(resize(front, lanes), picks, back)


def padded_slice(value: Value, start: int, lanes: int) -> Value:
    """So many lanes from `start` on, with zeros for those past the end."""
    count = value.type.lanes
    zeros = value.builder.constant(0, value.type) if start + lanes > count else None
    return value.builder.shuffle(value, [min(lane, count) for lane in range(start, start + lanes)], zeros)


def interleave(values: Sequence[Value]) -> Value:
    """The first lanes of all the values, then their second lanes, and so on. They are a power of two."""
    if len(values) == 1:
        return values[0]
    even, odd = interleave(values[::2]), interleave(values[1::2])
    count = even.type.lanes
    return even.builder.shuffle(even, [lane // 2 + lane % 2 * count for lane in range(2 * count)], odd)


def join(values: Sequence[Value], lanes: int) -> Value:
    """The leading lanes of some equally long vectors that stand one after another."""
    if len(values) == 1:
        return resize(values[0], lanes)
    front = 1 << (len(values) - 1).bit_length() - 1
    count = front * values[0].type.lanes
    first, second = join(values[:front], count), join(values[front:], count)
    return first.builder.shuffle(first, range(min(lanes, 2 * count)), resize(second, count))


def sum_runs(vectors: Sequence[Value], length: int) -> list[Value]:
    """The sum of each vector's lanes, as vectors of `length` such sums. Lanes are a power of two.

    Two vectors share each addition, so that a sum takes about three instructions, however many lanes it has.
    """
    builder, lanes = vectors[0].builder, vectors[0].type.lanes
    together = lanes // length * length
    runs = []
    for first in range(0, len(vectors), together):
        sums = vectors[first : first + together]
        count = len(sums)
        for distance in (1 << level for level in range(lanes.bit_length() - 1)):
            low = [lane + (lanes - distance if lane & distance else 0) for lane in range(lanes)]
            high = [lane + distance for lane in low]
            pairs = (sums[number : number + 2] for number in range(0, len(sums), 2))
            sums = [builder.shuffle(x[0], low, x[-1]) + builder.shuffle(x[0], high, x[-1]) for x in pairs]
        runs += [builder.shuffle(sums[0], range(start, start + length)) for start in range(0, count, length)]
    return runs


def fold_lanes(values: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """Combine all lanes into one, as a tree."""
    builder = values[0].builder
    leftovers = []
    while (lanes := values[0].type.lanes) > 1:
        half = lanes // 2
        if lanes % 2:
            leftovers.append([builder.extract(value, lanes - 1) for value in values])
        low, high = ([builder.shuffle(x, range(start, start + half)) for x in values] for start in (0, half))
        values = [builder.splat(value, half) for value in combine(low, high)]
    for leftover in leftovers:
        values = combine(values, leftover)
    return values


def fold_lanes_in_order(values: Sequence[Value], lanes: int, combine: Combine) -> Sequence[Value]:
    """As `fold_lanes`, but only neighbours are joined. A scalar stands for the same value in all lanes."""

    def pick(picked: Sequence[int]) -> list[Value]:
        return [x if x.type.lanes == 1 else x.builder.shuffle(x, picked) for x in values]

    leftovers = []
    while lanes > 1:
        if lanes % 2:
            leftovers.append(pick([lanes - 1]))
        values = combine(pick(range(0, lanes - 1, 2)), pick(range(1, lanes, 2)))
        lanes //= 2
    for leftover in reversed(leftovers):
        values = combine(values, leftover)
    return values


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors whose side is a power of two.

    Interleaving transposes each small square within it, and then ever larger blocks trade places.
    """
    builder = rows[0].builder
    side = len(rows)
    block = min(side, _INTERLEAVED_BYTES // rows[0].type.element_bytes)
    result = [row for top in range(0, side, block) for row in _transpose_squares(rows[top : top + block])]
    while block < side:
        low = [lane + (side - block if lane & block else 0) for lane in range(side)]
        for row in range(side):
            if not row & block:
                upper, lower = result[row], result[row + block]
                result[row] = builder.shuffle(upper, low, lower)
                result[row + block] = builder.shuffle(upper, [lane + block for lane in low], lower)
        block *= 2
    return result


def _transpose_squares(rows: Sequence[Value]) -> Sequence[Value]:
    """Transpose each of the squares that lie side by side in the rows."""
    builder = rows[0].builder
    side, lanes = len(rows), rows[0].type.lanes
    half = side // 2
    low = [lane // side * side + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [lane + half for lane in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle(upper, picks, lower) for upper, lower in pairs for picks in (low, high)]
    return rows
