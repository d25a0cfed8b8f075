"""How an array's elements are arranged in a device's memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from transfer.shape import Shape

Array = np.ndarray[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How an array lies in a device's memory. The default is dense and row-major.

    Dimensions are reordered, then padded with zeros, then cut into tiles. Tiles follow one another in
    row-major order, as do the elements within a tile.
    """

    dimension_order: tuple[int, ...] | None = None
    """The array's dimensions from the slowest varying to the fastest."""
    padding: tuple[int, ...] = ()
    """Elements added to the end of each of the last dimensions, after reordering."""
    tile: tuple[int, ...] = ()
    """A tile's extent in the last dimensions, which are padded to whole tiles. Missing ones count as 1."""

    def __post_init__(self) -> None:
        order = self.dimension_order or ()
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"the dimension order {order} is no permutation")
        if min(self.padding, default=0) < 0 or min(self.tile, default=1) < 1:
            raise ValueError(f"{self} has negative padding or an empty tile")

    def byte_size(self, shape: Shape) -> int:
        """The bytes that an array takes, padding included."""
        if self is ROW_MAJOR or self == ROW_MAJOR:
            return shape.byte_size
        return math.prod(self._padded(self._ordered(shape))) * shape.element_type.byte_size

    def pack(self, array: Array) -> Array:
        """The array's bytes in this layout, as a flat uint8 array that may share its memory."""
        if self != ROW_MAJOR:
            ordered = self._ordered(Shape.of(array))
            padded = np.zeros(self._padded(ordered), array.dtype)
            padded[tuple(map(slice, ordered))] = array.transpose(self._order(array.ndim)).reshape(ordered)
            split, permutation = self._tiling(padded.shape)
            array = padded.reshape(split).transpose(permutation)
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def unpack(self, data: Array, shape: Shape) -> Array:
        """The inverse of `pack`. The result may share the memory of `data`."""
        elements = data.view(shape.element_type.dtype)
        if self == ROW_MAJOR:
            return elements.reshape(shape.dimensions)
        ordered, order = self._ordered(shape), self._order(shape.rank)
        padded = self._padded(ordered)
        split, permutation = self._tiling(padded)
        tiles = elements.reshape([split[axis] for axis in permutation])
        unpadded: Any = (*map(slice, ordered), ...)
        array = tiles.transpose(np.argsort(permutation)).reshape(padded)[unpadded]
        return array.reshape([shape.dimensions[axis] for axis in order]).transpose(np.argsort(order))

    def _order(self, rank: int) -> tuple[int, ...]:
        if self.dimension_order is None:
            return tuple(range(rank))
        if len(self.dimension_order) != rank:
            raise ValueError(
                f"the dimension order {self.dimension_order} does not fit an array of rank {rank}"
            )
        return self.dimension_order

    def _ordered(self, shape: Shape) -> list[int]:
        missing = max(len(self.tile), len(self.padding)) - shape.rank
        return [1] * missing + [shape.dimensions[axis] for axis in self._order(shape.rank)]

    def _padded(self, ordered: list[int]) -> list[int]:
        padded = list(ordered)
        for axis, extra in enumerate(self.padding, -len(self.padding)):
            padded[axis] += extra
        for axis, extent in enumerate(self.tile, -len(self.tile)):
            padded[axis] += -padded[axis] % extent
        return padded

    def _tiling(self, padded: Any) -> tuple[list[int], list[int]]:
        """Each tiled dimension split in two, and the permutation that moves the inner halves last."""
        untiled = len(padded) - len(self.tile)
        split = list(padded[:untiled])
        for size, extent in zip(padded[untiled:], self.tile, strict=True):
            split += [size // extent, extent]
        return split, [*range(untiled), *range(untiled, len(split), 2), *range(untiled + 1, len(split), 2)]


ROW_MAJOR = Layout()
