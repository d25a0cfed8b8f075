"""States the library's element types, tensors and sums in the terms of kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from codegen.ir import F32, F64, I8, I32, U16, Type, Value
from codegen.math import narrow_floats
from codegen.math.rounding import round_nearest_even
from codegen.targets.units import Format
from codegen.tensor.expression import Apply, Buffer, Expression, Placeholder, Read, zero
from codegen.tensor.index import Axis, Index, weighted_sum
from codegen.tensor.problems import Reduce, Store, add
from stream_executor.dnn.descriptors import TensorDescriptor

STORAGE_TYPES = {"float32": F32, "float64": F64, "float16": U16, "bfloat16": U16, "int8": I8, "int32": I32}
_NARROW_FLOATS = {"float16": narrow_floats.HALF, "bfloat16": narrow_floats.BFLOAT}
_FORMATS: dict[str, Format] = {"float16": "f16", "bfloat16": "bf16", "int8": "s8"}


def format_of(dtype: np.dtype[Any]) -> Format:
    """How a product's operand is held."""
    return _FORMATS.get(dtype.name, "wide")


def scaling_type(dtype: np.dtype[Any]) -> Type:
    """The type of alpha, beta and all arithmetic after the sums."""
    return F64 if dtype == np.float64 else F32


def sum_type(dtype: np.dtype[Any]) -> Type:
    return I32 if dtype == np.int8 else scaling_type(dtype)


def widen(value: Value, dtype: np.dtype[Any], type: Type) -> Value:
    format = _NARROW_FLOATS.get(dtype.name)
    return narrow_floats.decode(value, format) if format else value.convert(type)


def narrow(value: Value, dtype: np.dtype[Any]) -> Value:
    """A result as it is stored. To int8 it rounds to even and saturates, and a NaN becomes zero."""
    if dtype == np.int8:
        builder = value.builder
        clamped = builder.minimum(builder.maximum(builder.select(value.eq(value), value, 0), -128), 127)
        return round_nearest_even(clamped).convert(I32).convert(I8)
    format = _NARROW_FLOATS.get(dtype.name)
    return narrow_floats.encode(value, format) if format else value


def computed(type: Type, function: Callable[..., Value], *operands: Expression, cost: int = 1) -> Expression:
    return Apply(type, lambda _, arguments: function(*arguments), operands, cost)


def summation(
    axes: Sequence[Axis],
    reduced: Sequence[Axis],
    term: Expression,
    total: Placeholder,
    stores: Sequence[Store],
) -> Reduce:
    return Reduce(
        axes=axes,
        reduced=reduced,
        inputs=[term],
        initial=[zero(term.type)],
        accumulate=add,
        combine=add,
        totals=[total],
        stores=stores,
    )


class TensorBuffers:
    """Named tensors and their `buffers`. Those that are `unstable` may change while a kernel reads them."""

    def __init__(self, tensors: dict[str, TensorDescriptor], unstable: Collection[str]) -> None:
        self.tensors = tensors
        self.buffers = {
            name: Buffer(
                STORAGE_TYPES[tensor.dtype.name],
                tensor.byte_size // tensor.dtype.itemsize,
                is_stable=name not in unstable,
            )
            for name, tensor in tensors.items()
        }

    def offset(self, name: str, point: Sequence[Index]) -> Index:
        """Where a tensor's element lies. A dimension of size one is broadcast."""
        tensor = self.tensors[name]
        strides = [x if size > 1 else 0 for x, size in zip(tensor.strides, tensor.dimensions, strict=True)]
        return weighted_sum(zip(point, strides, strict=True))

    def read(self, name: str, point: Sequence[Index]) -> Expression:
        """An element as it is stored."""
        return Read(self.buffers[name], self.offset(name, point))

    def load(self, name: str, point: Sequence[Index], type: Type) -> Expression:
        read, dtype = self.read(name, point), self.tensors[name].dtype
        return read if read.type is type else computed(type, lambda x: widen(x, dtype, type), read)

    def store(self, name: str, point: Sequence[Index], value: Expression) -> Store:
        buffer, dtype = self.buffers[name], self.tensors[name].dtype
        return Store(
            buffer, self.offset(name, point), computed(buffer.type, lambda x: narrow(x, dtype), value)
        )
