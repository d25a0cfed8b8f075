"""The types of kernel values."""

from __future__ import annotations

from typing import Literal

Kind = Literal["bool", "signed", "unsigned", "float", "pointer", "void"]


class Type:
    """A scalar, or a vector of any number of lanes. Make one with `make_type`; they compare by identity."""

    __slots__ = ("_by_lanes", "bits", "element_bytes", "is_float", "is_integer", "kind", "lanes", "scalar")

    def __init__(self, kind: Kind, bits: int, lanes: int) -> None:
        self.kind = kind
        self.bits = bits
        self.lanes = lanes
        self.scalar: Type = self if lanes == 1 else make_type(kind, bits)
        self.is_integer = kind in ("signed", "unsigned")
        self.is_float = kind == "float"
        self.element_bytes = (bits + 7) // 8
        self._by_lanes: dict[int, Type] = {lanes: self}

    def with_lanes(self, lanes: int) -> Type:
        return self._by_lanes.get(lanes) or self._by_lanes.setdefault(
            lanes, make_type(self.kind, self.bits, lanes)
        )

    def with_kind(self, kind: Kind) -> Type:
        return make_type(kind, self.bits, self.lanes)

    def __repr__(self) -> str:
        name = f"{self.kind[0]}{self.bits}" if self.is_integer or self.is_float else self.kind
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


_TYPES: dict[tuple[Kind, int, int], Type] = {}


def make_type(kind: Kind, bits: int, lanes: int = 1) -> Type:
    key = kind, bits, lanes
    return _TYPES.get(key) or _TYPES.setdefault(key, Type(kind, bits, lanes))


VOID = make_type("void", 0)
BOOL = make_type("bool", 1)
POINTER = make_type("pointer", 0)
I8, I16, I32, I64 = (make_type("signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (make_type("unsigned", bits) for bits in (8, 16, 32, 64))
F32, F64 = (make_type("float", bits) for bits in (32, 64))
