"""Which axis neighbouring work items should walk, and how many points each should take at once."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, compose, reads
from codegen.tensor.expression import Buffer, total_cost
from codegen.tensor.index import Axis, Index, delinearize
from codegen.tensor.scope import Place

MOST_UNROLLED_COST = 2400
"""The instructions that all of an item's lanes may take together."""


def locate(at: Place, axes: Sequence[Axis], position: Index) -> dict[Axis, Index]:
    """`at`, with the axes at a row-major position."""
    point = delinearize(position, [axis.extent for axis in axes])
    return compose(at, dict(zip(axes, point, strict=True)))


class Accesses:
    """The reads and stores of a body."""

    def __init__(self, body: Body, at: Place) -> None:
        steps = body.steps(at)
        self._cost = total_cost(steps)
        self._offsets: list[tuple[Buffer, Index]] = [(node.buffer, offset) for node, offset in reads(steps)]
        self._offsets += zip([store.buffer for store in body.stores], body.offsets(at), strict=True)

    def contiguity(self, axis: Axis) -> float:
        """The bytes of the arrays in which a step along the axis is short, counting less as it grows."""
        total = 0.0
        for buffer, offset in self._offsets:
            stride = offset.stride(axis)
            distance = 4 if stride is None else abs(stride)
            if 0 < distance <= 8:
                total += buffer.size * buffer.type.element_bytes / distance
        return total

    def ordered(self, axes: Sequence[Axis]) -> list[Axis]:
        """The axes, with the most contiguous one last."""
        best = max(reversed(axes), key=self.contiguity, default=None)
        return sorted(axes, key=lambda axis: axis is best)

    def prefers(self, axes: Sequence[Axis], others: Sequence[Axis]) -> bool:
        """Whether the last of `axes` suits neighbouring items at least as well as the last of `others`."""
        return bool(axes) and (not others or self.contiguity(axes[-1]) >= self.contiguity(others[-1]))

    def lane(self, axes: Sequence[Axis], most: int = 8) -> Axis:
        """A new axis for the consecutive points that an item takes along the last of `axes`."""
        sizes = [
            buffer.type.element_bytes
            for buffer, offset in self._offsets
            if axes and offset.stride(axes[-1]) in (1, -1)
        ]
        width = min(most, 8 if max(sizes) <= 2 else 4) if sizes else 1
        while width > 1 and (axes[-1].extent % width or width * self._cost > MOST_UNROLLED_COST):
            width //= 2
        return Axis(width)


def most_lanes(points: int, grid: Grid) -> int:
    """Wide accesses leave fewer items, and lengthen the code: they pay once the machine is full."""
    return 8 if points >= max(2 * grid.parallel_items, 16 * grid.group_size) else 1
