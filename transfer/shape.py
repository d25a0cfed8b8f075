"""The type and dimensions of a value."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable
from dataclasses import FrozenInstanceError, dataclass
from typing import Any

from transfer.element_type import TOKEN, TUPLE, ElementType

_MOST_KNOWN_SHAPES = 4096
_known: dict[Any, Shape] = {}
"""Recent shapes by their fields. A compile makes, hashes and compares the same few very often."""


class _Derived:
    """What follows from a shape's fields, and is worked out once."""

    __slots__ = ("_hash", "byte_size", "element_count", "is_tuple", "rank")

    _hash: int
    is_tuple: bool
    rank: int
    element_count: int
    byte_size: int
    """The bytes of all elements, densely packed."""


@dataclass(init=False, eq=False, slots=True, repr=False)
class Shape(_Derived):
    """An array's element type and dimensions, or a tuple of shapes. It never changes."""

    element_type: ElementType
    dimensions: tuple[int, ...] = ()
    tuple_shapes: tuple[Shape, ...] = ()

    def __new__(
        cls, element_type: ElementType, dimensions: tuple[int, ...] = (), tuple_shapes: tuple[Shape, ...] = ()
    ) -> Shape:
        try:
            return _known[element_type, dimensions, tuple_shapes]
        except (KeyError, TypeError):
            pass
        try:
            key = element_type, tuple(map(operator.index, dimensions)), tuple(tuple_shapes)
        except TypeError:  # A user's example may have symbolic sizes, or none. Whoever takes it says so.
            return _new_shape(element_type, tuple(dimensions), tuple(tuple_shapes))
        if len(_known) >= _MOST_KNOWN_SHAPES:
            _known.clear()
        shape = _known[key] = _new_shape(*key)
        return shape

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Shape)
            and self.element_type is other.element_type
            and self.dimensions == other.dimensions
            and self.tuple_shapes == other.tuple_shapes
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Shape, (self.element_type, self.dimensions, self.tuple_shapes)

    @staticmethod
    def of(array: Any) -> Shape:
        """The shape of anything that has a `dtype` and a `shape`."""
        return Shape(ElementType.from_dtype(array.dtype), tuple(array.shape))

    @staticmethod
    def tuple_of(shapes: Iterable[Shape]) -> Shape:
        return Shape(TUPLE, (), tuple(shapes))

    def __repr__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(repr, self.tuple_shapes))})"
        return f"{self.element_type.name}[{','.join(map(str, self.dimensions))}]"


def _new_shape(element_type: ElementType, dimensions: tuple[int, ...], parts: tuple[Shape, ...]) -> Shape:
    shape = object.__new__(Shape)
    assign = object.__setattr__
    assign(shape, "element_type", element_type)
    assign(shape, "dimensions", dimensions)
    assign(shape, "tuple_shapes", parts)
    assign(shape, "_hash", hash((element_type, dimensions, parts)))
    assign(shape, "is_tuple", element_type is TUPLE)
    assign(shape, "rank", len(dimensions))
    with contextlib.suppress(TypeError):
        assign(shape, "element_count", math.prod(dimensions))
        own_bytes = shape.element_count * element_type.byte_size
        assign(shape, "byte_size", sum([part.byte_size for part in parts], own_bytes))
    return shape


TOKEN_SHAPE = Shape(TOKEN, (0,))
"""A token orders side effects and holds no data: it is an empty array."""
