"""C structures that generated code and Python share."""

from __future__ import annotations

import ctypes
from typing import Any

from codegen.ir.nodes import Operand, Value
from codegen.ir.types import POINTER, Type


def ctype(type: Type) -> Any:
    """The ctypes counterpart of a scalar type."""
    if type.is_integer:
        return getattr(ctypes, f"c_{'u' if type.kind == 'unsigned' else ''}int{type.bits}")
    if type.is_float:
        return ctypes.c_float if type.bits == 32 else ctypes.c_double
    return {"pointer": ctypes.c_void_p, "void": None}[type.kind]


class Record:
    """A structure of scalar fields, each at its natural alignment."""

    def __init__(self, **fields: Type) -> None:
        self.fields = fields
        members = [(name, ctype(type)) for name, type in fields.items()]
        self.structure: Any = type("Structure", (ctypes.Structure,), {"_fields_": members})
        """The same structure for Python, on this machine."""
        self.byte_size = ctypes.sizeof(self.structure)

    def address(self, record: Value, name: str) -> Value:
        """The address of a field, by the layout on the target, which may differ from this machine's."""
        pointer_bytes = record.builder.target.pointer_bits // 8
        offset = 0
        for field, type in self.fields.items():
            size = pointer_bytes if type is POINTER else type.element_bytes
            offset += -offset % size
            if field == name:
                return record.builder.offset(record, offset)
            offset += size
        raise KeyError(name)

    def load(self, record: Value, name: str) -> Value:
        return record.builder.load(self.fields[name], self.address(record, name))

    def store(self, record: Value, name: str, value: Operand) -> None:
        record.builder.store(record.builder.coerce(value, self.fields[name]), self.address(record, name))
