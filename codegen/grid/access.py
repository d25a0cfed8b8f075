"""Which axis neighbouring work items should walk, and how many points each should take at once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from codegen.ir.grid import WIDEST_ACCESS
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, reads, total_cost
from codegen.tensor.expression import Buffer
from codegen.tensor.index import Axis, Index, Place


def spread(run: Index, lane: Axis) -> Index:
    """The positions of an item's lanes, given the number of their run."""
    return run * lane.extent + lane.index


class Accesses:
    """Judges axes by how a body's reads and stores walk memory along them."""

    def __init__(self, body: Body, at: Place, grid: Grid) -> None:
        self._costs = grid.costs.grid
        steps = body.steps(at)
        self._cost = total_cost(steps)
        self._offsets: list[tuple[Buffer, Index]] = [(node.buffer, offset) for node, offset in reads(steps)]
        self._offsets += zip([store.buffer for store in body.stores], body.offsets(at), strict=True)

    def contiguity(self, axis: Axis) -> float:
        """The bytes of the arrays in which a step along the axis is short, counting less as it grows."""
        total = 0.0
        for buffer, offset in self._offsets:
            stride = offset.stride(axis)
            distance = self._costs.varying_stride if stride is None else abs(stride)
            if 0 < distance <= self._costs.longest_near_stride:
                total += buffer.size * buffer.type.element_bytes / distance
        return total

    def ordered(self, axes: Sequence[Axis]) -> list[Axis]:
        """The axes, with the most contiguous one last."""
        best = max(reversed(axes), key=self.contiguity, default=None)
        return sorted(axes, key=lambda axis: axis is best)

    def prefers(self, axes: Sequence[Axis], others: Sequence[Axis]) -> bool:
        """Whether the last of `axes` suits neighbouring items at least as well as the last of `others`."""
        return bool(axes) and (not others or self.contiguity(axes[-1]) >= self.contiguity(others[-1]))

    def lane(self, axes: Sequence[Axis], most: int) -> Axis:
        """A new axis for the consecutive points that an item takes along the last of `axes`."""
        costs = self._costs
        sizes = [
            buffer.type.element_bytes
            for buffer, offset in self._offsets
            if axes and offset.stride(axes[-1]) in (1, -1)
        ]
        if not sizes:
            return Axis(1)
        width = min(most, costs.most_narrow_lanes if max(sizes) <= 2 else costs.most_wide_lanes)
        while width > 1 and (axes[-1].extent % width or width * self._cost > costs.most_unrolled_cost):
            width //= 2
        return Axis(width)

    @property
    def element_bytes(self) -> int:
        """The size of an element of the largest array."""
        return self._largest()[0].type.element_bytes if self._offsets else 1

    def _largest(self) -> tuple[Buffer, Index]:
        return max(self._offsets, key=lambda x: x[0].size * x[0].type.element_bytes)

    def widest_run(self, axes: Sequence[Axis]) -> int:
        """The most consecutive points of `axes` that one access of the largest array serves.

        They may cross short last axes that it does not depend on, as those of the fields in a packed word.
        """
        if not self._offsets:
            return 1
        buffer, offset = self._largest()
        fields = span = 1
        for axis in reversed(axes):
            stride = offset.stride(axis)
            if stride == 0 and span == 1 and buffer.type.bits % (fields * axis.extent) == 0:
                fields *= axis.extent
            elif stride in (span, -span):
                span *= axis.extent
            else:
                break
        return fields * math.gcd(WIDEST_ACCESS // buffer.type.element_bytes, span) if span > 1 else 1


def most_lanes(points: int, grid: Grid) -> int:
    """How many points an item may take. Lanes mean fewer items and more code, so need a full machine."""
    costs = grid.costs.grid
    is_full = points >= max(costs.fills_for_lanes * grid.parallel_items, costs.few_groups * grid.group_size)
    return costs.most_narrow_lanes if is_full else 1
