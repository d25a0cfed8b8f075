"""Values on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from transfer.element_type import Kind
from transfer.shape import Shape


@dataclass(frozen=True, eq=False, kw_only=True)
class Literal:
    """A NumPy array, or nested tuples of them, with its shape."""

    shape: Shape
    value: Any

    @staticmethod
    def of(value: Any) -> Literal:
        """Wrap a value of any strides, alignment and byte order. It copies only to normalise elements."""
        if isinstance(value, tuple):
            elements = [Literal.of(element) for element in value]
            shape = Shape.tuple_of(element.shape for element in elements)
            return Literal(shape=shape, value=tuple(element.value for element in elements))
        array = np.asarray(value)
        shape = Shape.of(array)
        element_type = shape.element_type
        if element_type.bits < 8 and element_type.kind is not Kind.BOOL:
            # XLA extends the sign into the unused bits, where NumPy keeps zeros.
            array = np.asarray(array.view(np.uint8) & ((1 << element_type.bits) - 1)).view(array.dtype)
        return Literal(shape=shape, value=array.astype(element_type.dtype, copy=False))

    @property
    def elements(self) -> list[Literal]:
        """The parts of a tuple."""
        pairs = zip(self.shape.tuple_shapes, self.value, strict=True)
        return [Literal(shape=shape, value=value) for shape, value in pairs]
