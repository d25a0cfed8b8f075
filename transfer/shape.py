"""The type and dimensions of a value."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import threading
import weakref
from collections.abc import Iterable
from dataclasses import FrozenInstanceError, dataclass
from typing import Any

from transfer.element_type import TOKEN, TUPLE, ElementType

_MOST_RECENT_SHAPES = 1024
_living: weakref.WeakValueDictionary[Any, Shape] = weakref.WeakValueDictionary()
_recent: dict[Any, Shape] = {}
"""Both are by a shape's fields. This one is quicker to ask."""
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Derived:
    """What follows from a shape's fields, and is worked out once."""

    __slots__ = ("__weakref__", "byte_size", "element_count", "is_tuple", "rank")

    is_tuple: bool
    rank: int
    element_count: int
    byte_size: int
    """The bytes of all elements, densely packed."""


@dataclass(init=False, eq=False, slots=True, repr=False)
class Shape(_Derived):
    """An array's element type and dimensions, or a tuple of shapes. It never changes.

    Equal shapes are one object, since a compile makes, hashes and compares the same few very often.
    """

    element_type: ElementType
    dimensions: tuple[int, ...] = ()
    tuple_shapes: tuple[Shape, ...] = ()

    def __new__(
        cls, element_type: ElementType, dimensions: tuple[int, ...] = (), tuple_shapes: tuple[Shape, ...] = ()
    ) -> Shape:
        try:
            return _recent[element_type, dimensions, tuple_shapes]
        except (KeyError, TypeError):
            key = element_type, tuple(map(_plain_size, dimensions)), tuple(tuple_shapes)
        with _lock:
            shape = _living.get(key) or _living.setdefault(key, _new_shape(*key))
        if len(_recent) >= _MOST_RECENT_SHAPES:
            _recent.clear()
        _recent[key] = shape
        return shape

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


def _plain_size(size: Any) -> Any:
    """A whole number as an int. A user's example may have symbolic or absent sizes, which others refuse."""
    is_whole = size.__class__ is not int and isinstance(size, numbers.Real) and size % 1 == 0
    return int(size) if is_whole else size


def _new_shape(element_type: ElementType, dimensions: tuple[int, ...], parts: tuple[Shape, ...]) -> Shape:
    shape = object.__new__(Shape)
    assign = object.__setattr__
    assign(shape, "element_type", element_type)
    assign(shape, "dimensions", dimensions)
    assign(shape, "tuple_shapes", parts)
    assign(shape, "is_tuple", element_type is TUPLE)
    assign(shape, "rank", len(dimensions))
    with contextlib.suppress(TypeError):
        assign(shape, "element_count", math.prod(dimensions))
        own_bytes = shape.element_count * element_type.byte_size
        assign(shape, "byte_size", sum([part.byte_size for part in parts], own_bytes))
    return shape


TOKEN_SHAPE = Shape(TOKEN, (0,))
"""A token orders side effects and holds no data: it is an empty array."""
