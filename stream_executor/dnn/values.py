"""Element types and activations, on kernel values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from codegen.ir import F32, F64, I8, I32, U16, Type, Value
from codegen.math import exponential, narrow_floats
from codegen.math.rounding import round_nearest_even
from stream_executor.dnn.descriptors import ActivationDescriptor

STORAGE_TYPES = {"float32": F32, "float64": F64, "float16": U16, "bfloat16": U16, "int8": I8}
_NARROW_FLOATS = {"float16": narrow_floats.HALF, "bfloat16": narrow_floats.BFLOAT}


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


def _relu(x: Value, activation: ActivationDescriptor) -> Value:
    return x.builder.maximum(x, 0) if activation.propagates_nan else x.builder.select(x > 0, x, 0)


ACTIVATIONS: dict[str, Callable[[Value, ActivationDescriptor], Value]] = {
    "identity": lambda x, _: x,
    "sigmoid": lambda x, _: exponential.logistic(x),
    "relu": _relu,
    "tanh": lambda x, _: exponential.tanh(x),
    "clipped_relu": lambda x, activation: x.builder.minimum(_relu(x, activation), activation.coefficient),
    "elu": lambda x, activation: x.builder.select(x > 0, x, exponential.expm1(x) * activation.coefficient),
    "swish": lambda x, activation: x * exponential.logistic(x * activation.coefficient),
}
