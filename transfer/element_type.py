"""The types that an array's elements can have."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np


class Kind(enum.Enum):
    BOOL = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()
    TOKEN = enum.auto()
    TUPLE = enum.auto()


@dataclass(frozen=True, eq=False, repr=False)
class ElementType:
    """The type of an array's elements. One instance exists per type, so types compare by identity.

    An element narrower than a byte fills a whole byte, laid out as NumPy holds it.
    """

    name: str
    kind: Kind
    bits: int
    dtype: np.dtype[Any]

    @functools.cached_property
    def byte_size(self) -> int:
        return (self.bits + 7) // 8

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @functools.cached_property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @property
    def real_type(self) -> ElementType:
        """The type of a complex number's parts; any other type is its own."""
        return ELEMENT_TYPES[f"f{self.bits // 2}"] if self.is_complex else self

    @staticmethod
    def from_dtype(dtype: Any) -> ElementType:
        try:
            return _BY_DTYPE[np.dtype(dtype).newbyteorder("=")]
        except KeyError:
            raise TypeError(f"no element type corresponds to the dtype {dtype}") from None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


ELEMENT_TYPES: dict[str, ElementType] = {}
"""Every type, under XLA's name for it."""


def _named(name: str) -> ElementType:
    return ELEMENT_TYPES[name]


def _define(name: str, kind: Kind, bits: int, dtype: Any) -> ElementType:
    ELEMENT_TYPES[name] = ElementType(name, kind, bits, np.dtype(dtype))
    return ELEMENT_TYPES[name]


PRED = _define("pred", Kind.BOOL, 1, np.bool_)
S2 = _define("s2", Kind.SIGNED, 2, ml_dtypes.int2)
S4 = _define("s4", Kind.SIGNED, 4, ml_dtypes.int4)
S8 = _define("s8", Kind.SIGNED, 8, np.int8)
S16 = _define("s16", Kind.SIGNED, 16, np.int16)
S32 = _define("s32", Kind.SIGNED, 32, np.int32)
S64 = _define("s64", Kind.SIGNED, 64, np.int64)
U2 = _define("u2", Kind.UNSIGNED, 2, ml_dtypes.uint2)
U4 = _define("u4", Kind.UNSIGNED, 4, ml_dtypes.uint4)
U8 = _define("u8", Kind.UNSIGNED, 8, np.uint8)
U16 = _define("u16", Kind.UNSIGNED, 16, np.uint16)
U32 = _define("u32", Kind.UNSIGNED, 32, np.uint32)
U64 = _define("u64", Kind.UNSIGNED, 64, np.uint64)
F4E2M1FN = _define("f4e2m1fn", Kind.FLOAT, 4, ml_dtypes.float4_e2m1fn)
F6E2M3FN = _define("f6e2m3fn", Kind.FLOAT, 6, ml_dtypes.float6_e2m3fn)
F6E3M2FN = _define("f6e3m2fn", Kind.FLOAT, 6, ml_dtypes.float6_e3m2fn)
F8E3M4 = _define("f8e3m4", Kind.FLOAT, 8, ml_dtypes.float8_e3m4)
F8E4M3 = _define("f8e4m3", Kind.FLOAT, 8, ml_dtypes.float8_e4m3)
F8E4M3FN = _define("f8e4m3fn", Kind.FLOAT, 8, ml_dtypes.float8_e4m3fn)
F8E4M3FNUZ = _define("f8e4m3fnuz", Kind.FLOAT, 8, ml_dtypes.float8_e4m3fnuz)
F8E4M3B11FNUZ = _define("f8e4m3b11fnuz", Kind.FLOAT, 8, ml_dtypes.float8_e4m3b11fnuz)
F8E5M2 = _define("f8e5m2", Kind.FLOAT, 8, ml_dtypes.float8_e5m2)
F8E5M2FNUZ = _define("f8e5m2fnuz", Kind.FLOAT, 8, ml_dtypes.float8_e5m2fnuz)
F8E8M0FNU = _define("f8e8m0fnu", Kind.FLOAT, 8, ml_dtypes.float8_e8m0fnu)
BF16 = _define("bf16", Kind.FLOAT, 16, ml_dtypes.bfloat16)
F16 = _define("f16", Kind.FLOAT, 16, np.float16)
F32 = _define("f32", Kind.FLOAT, 32, np.float32)
F64 = _define("f64", Kind.FLOAT, 64, np.float64)
C64 = _define("c64", Kind.COMPLEX, 64, np.complex64)
C128 = _define("c128", Kind.COMPLEX, 128, np.complex128)
if hasattr(ml_dtypes, "int1"):  # With an older ml_dtypes, JAX lacks them too.
    _define("s1", Kind.SIGNED, 1, ml_dtypes.int1)
    _define("u1", Kind.UNSIGNED, 1, ml_dtypes.uint1)

_BY_DTYPE = {element_type.dtype: element_type for element_type in ELEMENT_TYPES.values()}

TOKEN = _define("token", Kind.TOKEN, 0, np.bool_)
TUPLE = _define("tuple", Kind.TUPLE, 0, np.bool_)
