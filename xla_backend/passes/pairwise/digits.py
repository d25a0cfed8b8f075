"""Follows the axes of an array through reshapes and transposes, whatever they split or merge.

A position in a row-major array is a number in mixed radix. Its *digits*, most significant first, are the
array's *layout*. A reshape keeps the layout, and a transpose permutes runs of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array
from xla_backend.hlo.ir import Instruction

ROWS, COLUMNS = SIDES = 0, 1


@dataclass(eq=False)
class Digit:
    """An axis, or a part of one."""

    extent: int
    side: int | None = None
    """The side of the pairs to which it belongs, if any."""
    pinned: int | None = None
    """The only value that it takes, in one step of an unrolled reduction."""
    halves: tuple[Digit, ...] = ()
    """The two digits that stand for it, once a dimension has been seen to end inside it."""


Layout = tuple[Digit, ...]


class View(NamedTuple):
    """An array, with the digits of its positions."""

    value: Instruction
    layout: Layout


class Unsuited(Exception):
    """The arrays at hand cannot be folded pair by pair, and stay as they are."""


def _finest(layout: Iterable[Digit]) -> Iterator[Digit]:
    for digit in layout:
        if digit.halves:
            yield from _finest(digit.halves)
        elif digit.extent > 1:
            yield digit


def joined(*runs: Iterable[Digit]) -> Layout:
    """One layout of all the digits, as finely as they are split by now."""
    return tuple(digit for run in runs for digit in _finest(run))


def volume(layout: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in layout)


def sides_of(layout: Iterable[Digit]) -> frozenset[int]:
    return frozenset(digit.side for digit in layout if digit.side is not None)


def runs_of(layout: Layout, dimensions: Sequence[int]) -> list[Layout]:
    """The digits of each dimension. A digit within which a dimension ends is split, for good."""
    remaining = list(joined(layout))[::-1]
    runs = []
    for size in dimensions:
        run = []
        while size > 1:
            digit = remaining.pop()
            if size % digit.extent:
                if digit.extent % size or digit.pinned is not None:
                    raise Unsuited
                digit.halves = Digit(size, digit.side), Digit(digit.extent // size, digit.side)
                digit, lower = digit.halves
                remaining.append(lower)
            run.append(digit)
            size //= digit.extent
        runs.append(tuple(run))
    return runs


def _places(view: Instruction) -> Sequence[int]:
    """Where each dimension of a transpose's or a broadcast's operand goes."""
    if view.opcode == "broadcast_in_dim":
        return view.attributes.broadcast_dimensions
    return [view.attributes.permutation.index(axis) for axis in range(view.rank)]


def layout_before(user: Instruction, layout: Layout) -> Layout:
    """That of the operands of an elementwise op, a reshape, a transpose or a broadcast."""
    if user.opcode not in ("broadcast_in_dim", "transpose"):
        return joined(layout)
    runs = runs_of(layout, user.dimensions)
    sizes = user.operands[0].dimensions
    return joined(*(runs[place] for place, size in zip(_places(user), sizes, strict=True) if size > 1))


def layout_after(user: Instruction, layout: Layout) -> Layout:
    """The reverse of `layout_before`, for an op that repeats no element."""
    if user.opcode not in ("broadcast_in_dim", "transpose"):
        return joined(layout)
    runs = dict(zip(_places(user), runs_of(layout, user.operands[0].dimensions), strict=True))
    return joined(*(runs[place] for place in sorted(runs)))


def arranged(view: View, runs: Sequence[Layout]) -> Array:
    """The array with a dimension for each run, which has a size of one if the view lacks its digits."""
    layout = joined(view.layout)
    array = Array(ops.reshape(view.value, [digit.extent for digit in layout]))
    array = array[tuple(slice(None) if digit.pinned is None else digit.pinned for digit in layout)]
    free = [digit for digit in layout if digit.pinned is None]
    present = [[digit for digit in joined(run) if digit in free] for run in runs]
    return array.transpose(*map(free.index, joined(*present))).reshape(*map(volume, present))
