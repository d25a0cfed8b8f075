"""States the library's activations and operations in the terms of kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from codegen.ir import Value
from codegen.math import exponential
from codegen.targets.grid import Grid
from codegen.targets.target import Target
from codegen.targets.units import Formats
from codegen.tensor.convolution import Convolution, Geometry, Point
from codegen.tensor.expression import Buffer, Expression, Placeholder, Read
from codegen.tensor.index import ZERO, Axis, by_stride
from codegen.tensor.problems import Map, Problem, Store
from stream_executor.dnn.attention import state_attention
from stream_executor.dnn.buffers import TensorBuffers, computed, format_of, scaling_type, sum_type, summation
from stream_executor.dnn.descriptors import ActivationDescriptor, Operation

_ACTIVATION_COST = 12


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
    source, weight, *_ = (format_of(x.dtype) for x in operation.tensors.values())
    return source, weight


def keeps_subnormals(operation: Operation) -> bool:
    return operation.convolution is not None and operation.convolution.math_type == "fma"


def scalars_of(operation: Operation, alpha: float, beta: float) -> np.ndarray[Any, Any]:
    """The contents of a statement's `scalars`."""
    is_double = operation.tensors[operation.destination].dtype == np.float64
    with np.errstate(over="ignore"):
        return np.array([alpha, beta], np.float64 if is_double else np.float32)


class Statement(TensorBuffers):
    """An operation as kernel `problems` that run in order.

    They are over the named `buffers`, the `scalars` alpha and beta, and `intermediates` in the workspace.
    """

    def __init__(self, operation: Operation, algorithm: str, has_beta: bool, target: Target | Grid) -> None:
        self.operation = operation
        self.has_beta = has_beta
        tensors = operation.tensors
        self.destination = self.previous = operation.destination
        if operation.kind == "fused_forward":
            self.previous = "side_input"
            tensors["side_input"] = tensors["y"]
        is_pointwise = operation.kind in ("activation", "add")
        super().__init__(tensors, tensors if is_pointwise else (*operation.destinations, self.previous))
        self.type = scaling_type(tensors[self.destination].dtype)
        self.scalars = Buffer(self.type, 2)
        self.intermediates: list[Buffer] = []
        if operation.attention:
            self.problems, self.intermediates = state_attention(operation, self, target)
        elif operation.convolution:
            self.problems = [self._convolution(algorithm)]
        else:
            self.problems = [self._pointwise("x") if is_pointwise else self._backward_bias()]

    def _activated(self, value: Expression) -> Expression:
        activation = self.operation.activation
        assert activation
        apply = _ACTIVATIONS[activation.mode]
        return computed(self.type, lambda x: apply(x, activation), value, cost=_ACTIVATION_COST)

    def _stores(self, point: Point, result: Expression) -> list[Store]:
        type = self.type
        alpha, beta = Read(self.scalars, ZERO), Read(self.scalars, ZERO + 1)
        value = computed(type, lambda x, scale: x.convert(type) * scale, result, alpha)
        if self.has_beta:
            previous = self.load(self.previous, point, type)
            value = computed(type, lambda x, old, scale: x + old * scale, value, previous, beta)
        if self.operation.kind == "fused_forward":
            value = self._activated(computed(type, Value.__add__, value, self.load("bias", point, type)))
        return [self.store(self.destination, point, value)]

    def _convolution(self, algorithm: str) -> Problem:
        source, weight, *_ = self.tensors
        type = sum_type(self.tensors[source].dtype)
        return Convolution(
            geometry=geometry_of(self.operation),
            type=type,
            source=lambda point: self.read(source, point),
            weight=lambda point: self.read(weight, point),
            epilogue=self._stores,
            algorithm=algorithm,
            formats=formats_of(self.operation),
            keeps_subnormals=keeps_subnormals(self.operation),
        )

    def _pointwise(self, source: str) -> Problem:
        axes = [Axis(size) for size in self.tensors["y"].dimensions]
        point = tuple(axis.index for axis in axes)
        x = self.load(source, point, self.type)
        stores = self._stores(point, self._activated(x) if self.operation.kind == "activation" else x)
        return Map(axes=by_stride(axes, stores[0].offset), stores=stores)

    def _backward_bias(self) -> Problem:
        image, channel, *places = axes = [Axis(size) for size in self.tensors["y"].dimensions]
        point = tuple(axis.index for axis in axes)
        total = Placeholder(self.type)
        reduced = by_stride([image, *places], self.offset("y", point))
        return summation(
            [channel], reduced, self.load("y", point, self.type), total, self._stores(point, total)
        )
