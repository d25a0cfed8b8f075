"""How kernels hold each element type.

An element has three forms. Its memory form and its register form are its storage bits, except that a
predicate is a byte in memory and a boolean in a register. Its compute form is the type that arithmetic
works in: f32 for narrower floats, and a whole byte for narrower integers.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from codegen.ir import BOOL, F32, U8, Builder, Type, Value
from codegen.ir.types import Kind as KernelKind
from codegen.ir.types import make_type
from codegen.math import narrow_floats
from codegen.math.narrow_floats import FloatFormat, Specials
from transfer import element_type as elements
from transfer.element_type import ElementType, Kind
from xla_backend.support.errors import UnsupportedError

NARROW_FLOATS = {
    elements.F4E2M1FN: FloatFormat(2, 1, 1, Specials.NONE),
    elements.F6E2M3FN: FloatFormat(2, 3, 1, Specials.NONE),
    elements.F6E3M2FN: FloatFormat(3, 2, 3, Specials.NONE),
    elements.F8E3M4: FloatFormat(3, 4, 3),
    elements.F8E4M3: FloatFormat(4, 3, 7),
    elements.F8E4M3FN: FloatFormat(4, 3, 7, Specials.HIGHEST_IS_NAN),
    elements.F8E4M3FNUZ: FloatFormat(4, 3, 8, Specials.NEGATIVE_ZERO_IS_NAN),
    elements.F8E4M3B11FNUZ: FloatFormat(4, 3, 11, Specials.NEGATIVE_ZERO_IS_NAN),
    elements.F8E5M2: FloatFormat(5, 2, 15),
    elements.F8E5M2FNUZ: FloatFormat(5, 2, 16, Specials.NEGATIVE_ZERO_IS_NAN),
    elements.F8E8M0FNU: narrow_floats.POWERS_OF_TWO,
    elements.BF16: narrow_floats.BFLOAT,
    elements.F16: narrow_floats.HALF,
}

_KINDS: dict[Kind, KernelKind] = {Kind.SIGNED: "signed", Kind.UNSIGNED: "unsigned", Kind.FLOAT: "float"}


@functools.cache
def compute_type(element_type: ElementType) -> Type:
    if element_type is elements.PRED:
        return BOOL
    if element_type in NARROW_FLOATS:
        return F32
    if element_type.kind not in _KINDS:
        raise UnsupportedError(f"kernels cannot hold a value of type {element_type}")
    return make_type(_KINDS[element_type.kind], 8 * element_type.byte_size)


@functools.cache
def register_type(element_type: ElementType) -> Type:
    if element_type in NARROW_FLOATS:
        return NARROW_FLOATS[element_type].storage_type
    return U8 if _is_sub_byte_integer(element_type) else compute_type(element_type)


def memory_type(element_type: ElementType) -> Type:
    return U8 if element_type is elements.PRED else register_type(element_type)


def _is_sub_byte_integer(element_type: ElementType) -> bool:
    return element_type.bits < 8 and element_type.is_integer


def low_bits(value: Value, count: int, kind: KernelKind) -> Value:
    """The integer of the given signedness that the lowest `count` bits spell."""
    value = value.convert(value.type.with_kind(kind))
    spare = value.type.bits - count
    return (value << spare) >> spare if kind == "signed" else value & ((1 << count) - 1)


def widen(value: Value, element_type: ElementType) -> Value:
    """From register form to compute form, exactly."""
    if element_type in NARROW_FLOATS:
        return narrow_floats.decode(value, NARROW_FLOATS[element_type])
    if _is_sub_byte_integer(element_type):
        return low_bits(value, element_type.bits, _KINDS[element_type.kind])
    return value


def narrow(value: Value, element_type: ElementType) -> Value:
    """From compute form, or any other type, to register form. Floats round once and integers wrap."""
    if element_type in NARROW_FLOATS:
        return narrow_floats.encode(value, NARROW_FLOATS[element_type])
    value = value.convert(register_type(element_type))
    return low_bits(value, element_type.bits, "unsigned") if _is_sub_byte_integer(element_type) else value


def constant(builder: Builder, scalar: Any) -> Value:
    """A NumPy scalar, or an array of one element, in register form and with the same bits."""
    array = np.asarray(scalar).reshape(())
    type = register_type(ElementType.from_dtype(array.dtype))
    if type is BOOL or (type.is_float and not np.isnan(array)):
        return builder.constant(array.item(), type)
    bits = array.view(f"u{array.itemsize}").item()
    return builder.constant(bits, type.with_kind("unsigned")).bitcast(type)
