"""The elements of MLIR's dense attributes, read without going through text."""

from __future__ import annotations

import numpy as np
from jaxlib.mlir import ir

from transfer.shape import Shape
from xla_backend.importer.bindings import bytecode_of
from xla_backend.support.errors import UnsupportedError

# Numbers that MLIR's bytecode format fixes.
_ATTRIBUTE_SECTION, _ATTRIBUTE_SIZE_SECTION, _RESOURCE_SECTION = 2, 3, 5
_DENSE_RESOURCE_CODE, _DENSE_ELEMENTS_CODE = 16, 18


def read_constant(operation: ir.OpView, shape: Shape) -> np.ndarray:
    """The `value` of a constant op. It has rank 0 where MLIR knows all elements to be equal."""
    dtype = shape.element_type.dtype
    if not shape.element_count:
        return np.zeros(shape.dimensions, dtype)
    # The bindings give no buffer for complex numbers, nor for the types that NumPy itself lacks.
    if dtype.isbuiltin == 1 and dtype.kind != "c":
        attribute = operation.attributes["value"]
        if isinstance(attribute, ir.DenseElementsAttr):
            view = np.asarray(memoryview(attribute))
            return np.array(view[(0,) * view.ndim] if attribute.is_splat else view, dtype)
    data = np.frombuffer(raw_elements(operation), np.uint8)
    if shape.element_type.bits < 8:
        data = data & np.uint8(2**shape.element_type.bits - 1)
    if data.size not in (dtype.itemsize, shape.byte_size):
        raise UnsupportedError("the constant's data is missing or has an unknown encoding")
    return data.copy().view(dtype).reshape(() if data.size == dtype.itemsize else shape.dimensions)


class _Cursor:
    """Reads MLIR's bytecode from front to back."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.position = 0

    def take(self, size: int) -> memoryview:
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self) -> int:
        """An integer whose first byte's trailing zeros count the bytes that follow."""
        first = self.data[self.position]
        if not first:
            return int.from_bytes(self.take(9)[1:], "little")
        size = (first & -first).bit_length()
        return int.from_bytes(self.take(size), "little") >> size


def _sections(bytecode: memoryview) -> dict[int, memoryview]:
    cursor = _Cursor(bytecode)
    cursor.take(4)  # The magic number, the version and the producer's name come first.
    cursor.number()
    while cursor.take(1)[0]:
        pass
    sections = {}
    while cursor.position < len(bytecode):
        is_aligned, section = divmod(cursor.take(1)[0], 128)
        size = cursor.number()
        if is_aligned:
            alignment = cursor.number()
            cursor.take(-cursor.position % alignment)
        sections[section] = cursor.take(size)
    return sections


def raw_elements(operation: ir.OpView) -> memoryview:
    """The bytes of an op's one dense attribute, cut out of the op's bytecode."""
    # MLIR's writer may crash on anything less than a module.
    holder = ir.Module.create()
    operation.operation.clone(ip=ir.InsertionPoint(holder.body))
    sections = _sections(memoryview(bytecode_of(holder)))
    entries, sizes = _Cursor(sections[_ATTRIBUTE_SECTION]), _Cursor(sections[_ATTRIBUTE_SIZE_SECTION])
    remaining = sizes.number()
    sizes.number()  # The count of types, whose entries follow those of attributes.
    while remaining > 0:
        sizes.number()  # The dialect of this group of entries.
        for _ in range(sizes.number()):
            remaining -= 1
            entry = _Cursor(entries.take(sizes.number() >> 1))
            code = entry.number()
            if code == _DENSE_ELEMENTS_CODE:
                entry.number()  # The type.
                return entry.take(entry.number())
            if code == _DENSE_RESOURCE_CODE and sections.get(_RESOURCE_SECTION):
                resource = _Cursor(sections[_RESOURCE_SECTION])
                resource.number()  # The alignment.
                return resource.data[-resource.number() :]
    return memoryview(b"")
