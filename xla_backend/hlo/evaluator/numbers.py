"""Conversions between element types, and views of elements as bits."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from transfer.element_type import F8E8M0FNU, PRED, ElementType, Kind

_MORE_PRECISE = {np.dtype(np.float64): np.longdouble, np.dtype(np.complex128): np.clongdouble}


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether NumPy itself has the type, as opposed to ml_dtypes."""
    return dtype.isbuiltin == 1


def native(array: np.ndarray) -> np.ndarray:
    """The same values in a type on which NumPy's arithmetic is dependable."""
    if is_native(array.dtype) and array.dtype != np.float16:
        return array
    kind = ElementType.from_dtype(array.dtype).kind
    return array.astype({Kind.SIGNED: np.int8, Kind.UNSIGNED: np.uint8}.get(kind, np.float32))


def double(array: np.ndarray) -> np.ndarray:
    return native(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def precise(array: np.ndarray) -> np.ndarray:
    """The same values with more digits, so that a result rounded back is all but correctly rounded."""
    return array.astype(_MORE_PRECISE[array.dtype]) if array.dtype in _MORE_PRECISE else double(array)


def bits_of(array: np.ndarray) -> np.ndarray:
    """The elements' bits, as unsigned integers of whole bytes."""
    bits = array.view(f"u{array.itemsize}")
    width = ElementType.from_dtype(array.dtype).bits
    return np.asarray(bits & np.uint8(2**width - 1)) if width < 8 else bits


def total_order_key(array: np.ndarray) -> np.ndarray:
    """Integers ordered as IEEE 754's totalOrder orders floats. Other types are their own keys."""
    array = native(array)
    if array.dtype.kind != "f":
        return array
    bits = array.view(f"i{array.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _round_to_odd(array: np.ndarray) -> np.ndarray:
    """As f32, with the last bit set where inexact: rounding that again to a narrower type rounds once."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        # Likewise fold the digits that f64 lacks into one.
        sticky = np.where(array & 2047, (array >> 11 | 1) << 11, array)
        array = np.where(np.abs(array.astype(np.float64)) >= 2**53, sticky, array)
    wide = array.astype(np.float64) if array.dtype.kind != "f" else array
    nearest = wide.astype(np.float32)
    truncated = np.where(np.abs(nearest) > np.abs(wide), np.nextafter(nearest, np.float32(0)), nearest)
    is_inexact = (truncated != wide) & ~np.isnan(wide)
    return np.asarray(truncated.view(np.uint32) | is_inexact).view(np.float32)


def _saturate(array: np.ndarray, element_type: ElementType) -> np.ndarray:
    limits = ml_dtypes.iinfo(element_type.dtype)
    whole = np.trunc(array.astype(np.float64))
    is_above = whole >= float(limits.max + 1)
    inside = np.where(is_above | np.isnan(whole), 0, np.maximum(whole, float(limits.min)))
    integers = inside.astype(np.uint64 if element_type.kind is Kind.UNSIGNED else np.int64)
    return np.where(is_above, integers.dtype.type(limits.max), integers)


def convert(values: Any, element_type: ElementType) -> np.ndarray:
    """Floats round to nearest even, integers wrap, and floats saturate into integers, NaN as zero."""
    array = np.asarray(values)
    dtype = element_type.dtype
    if array.dtype == dtype:
        return array
    array = native(array)
    if array.dtype.kind == "c" and not element_type.is_complex:
        array = array.real
    if element_type is PRED:
        return np.asarray(array != 0)
    if element_type.is_integer:
        if array.dtype.kind == "f":
            array = _saturate(array, element_type)
        if element_type.bits < 8:
            return np.asarray(array.astype(np.uint8) & np.uint8(2**element_type.bits - 1)).view(dtype)
    elif element_type.bits < 32 and array.dtype != np.float32:
        array = _round_to_odd(array)
    if element_type is F8E8M0FNU:
        # Before release 0.7, ml_dtypes rounds up all that lies between the two smallest values.
        array = np.where((array > 0) & (array < 1.5 * 2.0**-127), np.float32(2.0**-127), array)
    return array.astype(dtype)
