"""States the library's element types, activations and operations in the terms of kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from codegen.ir import F32, F64, I8, I32, U16, Type, Value
from codegen.math import exponential, narrow_floats
from codegen.math.rounding import round_nearest_even
from codegen.targets.units import Format, Formats
from codegen.tensor.convolution import Convolution, Geometry, Point
from codegen.tensor.expression import Apply, Buffer, Expression, Placeholder, Read, zero
from codegen.tensor.index import ZERO, Axis, Index, by_stride, weighted_sum
from codegen.tensor.problems import Map, Problem, Reduce, Store, add
from stream_executor.dnn.descriptors import ActivationDescriptor, Operation

STORAGE_TYPES = {"float32": F32, "float64": F64, "float16": U16, "bfloat16": U16, "int8": I8}
_NARROW_FLOATS = {"float16": narrow_floats.HALF, "bfloat16": narrow_floats.BFLOAT}
_FORMATS: dict[str, Format] = {"float16": "f16", "bfloat16": "bf16", "int8": "s8"}
_ACTIVATION_COST = 12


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


_ACTIVATIONS: dict[str, Callable[[Value, ActivationDescriptor], Value]] = {
    "identity": lambda x, _: x,
    "sigmoid": lambda x, _: exponential.logistic(x),
    "relu": _relu,
    "tanh": lambda x, _: exponential.tanh(x),
    "clipped_relu": lambda x, activation: x.builder.minimum(_relu(x, activation), activation.coefficient),
    "elu": lambda x, activation: x.builder.select(x > 0, x, exponential.expm1(x) * activation.coefficient),
    "swish": lambda x, activation: x * exponential.logistic(x * activation.coefficient),
}


def geometry_of(operation: Operation) -> Geometry:
    convolution = operation.convolution
    assert convolution
    return Geometry.of(
        operation.destination,
        {name: tensor.dimensions for name, tensor in operation.tensors.items()},
        strides=convolution.strides,
        dilations=convolution.dilations,
        padding=convolution.padding,
        groups=convolution.groups,
        is_flipped=convolution.mode == "convolution",
    )


def formats_of(operation: Operation) -> Formats:
    """How a convolution's two operands are held."""
    source, weight, *_ = (_FORMATS.get(x.dtype.name, "wide") for x in operation.tensors.values())
    return source, weight


def keeps_subnormals(operation: Operation) -> bool:
    return operation.convolution is not None and operation.convolution.math_type == "fma"


def scalars_of(operation: Operation, alpha: float, beta: float) -> np.ndarray[Any, Any]:
    """The contents of a statement's `scalars`."""
    is_double = operation.tensors[operation.destination].dtype == np.float64
    with np.errstate(over="ignore"):
        return np.array([alpha, beta], np.float64 if is_double else np.float32)


def _computed(type: Type, function: Callable[..., Value], *operands: Expression, cost: int = 1) -> Expression:
    return Apply(type, lambda _, arguments: function(*arguments), operands, cost)


class Statement:
    """An operation as a kernel `problem`, over the named `buffers` and the `scalars` alpha and beta."""

    def __init__(self, operation: Operation, algorithm: str, has_beta: bool) -> None:
        self.operation = operation
        self.has_beta = has_beta
        self.tensors = operation.tensors
        self.destination = self.previous = operation.destination
        if operation.kind == "fused_forward":
            self.previous = "side_input"
            self.tensors["side_input"] = self.tensors["y"]
        self.type = scaling_type(self.tensors[self.destination].dtype)
        self.scalars = Buffer(self.type, 2)
        is_pointwise = operation.kind in ("activation", "add")
        self.buffers = {
            name: Buffer(
                STORAGE_TYPES[tensor.dtype.name],
                tensor.byte_size // tensor.dtype.itemsize,
                is_stable=not is_pointwise and name not in (self.destination, self.previous),
            )
            for name, tensor in self.tensors.items()
        }
        if operation.convolution:
            self.problem: Problem = self._convolution(algorithm)
        else:
            self.problem = self._pointwise("x") if is_pointwise else self._backward_bias()

    def _offset(self, name: str, point: Sequence[Index]) -> Index:
        """Where a tensor's element lies. A dimension of size one is broadcast."""
        tensor = self.tensors[name]
        strides = [x if size > 1 else 0 for x, size in zip(tensor.strides, tensor.dimensions, strict=True)]
        return weighted_sum(zip(point, strides, strict=True))

    def _load(self, name: str, point: Sequence[Index], type: Type) -> Expression:
        read = Read(self.buffers[name], self._offset(name, point))
        dtype = self.tensors[name].dtype
        return read if read.type is type else _computed(type, lambda x: widen(x, dtype, type), read)

    def _activated(self, value: Expression) -> Expression:
        activation = self.operation.activation
        assert activation
        apply = _ACTIVATIONS[activation.mode]
        return _computed(self.type, lambda x: apply(x, activation), value, cost=_ACTIVATION_COST)

    def _stores(self, point: Point, result: Expression) -> list[Store]:
        type, dtype = self.type, self.tensors[self.destination].dtype
        alpha, beta = Read(self.scalars, ZERO), Read(self.scalars, ZERO + 1)
        value = _computed(type, lambda x, scale: x.convert(type) * scale, result, alpha)
        if self.has_beta:
            previous = self._load(self.previous, point, type)
            value = _computed(type, lambda x, old, scale: x + old * scale, value, previous, beta)
        if self.operation.kind == "fused_forward":
            value = self._activated(_computed(type, Value.__add__, value, self._load("bias", point, type)))
        buffer = self.buffers[self.destination]
        stored = _computed(buffer.type, lambda x: narrow(x, dtype), value)
        return [Store(buffer, self._offset(self.destination, point), stored)]

    def _convolution(self, algorithm: str) -> Problem:
        source, weight, *_ = self.tensors
        type = sum_type(self.tensors[source].dtype)
        return Convolution(
            geometry=geometry_of(self.operation),
            type=type,
            source=lambda point: Read(self.buffers[source], self._offset(source, point)),
            weight=lambda point: Read(self.buffers[weight], self._offset(weight, point)),
            epilogue=self._stores,
            algorithm=algorithm,
            formats=formats_of(self.operation),
            keeps_subnormals=keeps_subnormals(self.operation),
        )

    def _pointwise(self, source: str) -> Problem:
        axes = [Axis(size) for size in self.tensors["y"].dimensions]
        point = tuple(axis.index for axis in axes)
        x = self._load(source, point, self.type)
        stores = self._stores(point, self._activated(x) if self.operation.kind == "activation" else x)
        return Map(axes=by_stride(axes, stores[0].offset), stores=stores)

    def _backward_bias(self) -> Problem:
        image, channel, *places = axes = [Axis(size) for size in self.tensors["y"].dimensions]
        point = tuple(axis.index for axis in axes)
        total = Placeholder(self.type)
        return Reduce(
            axes=[channel],
            reduced=by_stride([image, *places], self._offset("y", point)),
            inputs=[self._load("y", point, self.type)],
            initial=[zero(self.type)],
            accumulate=add,
            combine=add,
            totals=[total],
            stores=self._stores(point, total),
        )
