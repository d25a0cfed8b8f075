"""Immutable descriptions of tensors, convolutions, activations and operations, checked as they are made."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from stream_executor.dnn.errors import BadParameterError, real_number, require, require_choice, require_type

_DTYPES = tuple(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8)))
_ACTIVATIONS = ("identity", "sigmoid", "relu", "tanh", "clipped_relu", "elu", "swish")


def _dtype(value: Any) -> np.dtype[Any]:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError):
        raise BadParameterError(f"dtype: {value!r} is not a type") from None
    problem = f"{value} is not in {', '.join(map(str, _DTYPES))}"
    require(value is not None and dtype in _DTYPES, "dtype", problem)
    return dtype


def _whole_numbers(values: Any, least: int, field: str) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, values))
    except TypeError:
        raise BadParameterError(f"{field}: expected whole numbers, got {values!r}") from None
    require(all(least <= x < 1 << 48 for x in result), field, f"{result} must be from {least} to 2**48")
    return result


def _dense_strides(dimensions: Sequence[int], layout: str) -> list[int]:
    axes = range(len(dimensions))
    order = list(axes) if layout == "NCHW" else [0, *axes[2:], 1]
    return [math.prod(dimensions[inner] for inner in order[order.index(axis) + 1 :]) for axis in axes]


def _normalize(descriptor: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(descriptor, name, value)


@dataclass(frozen=True, kw_only=True)
class TensorDescriptor:
    """The type and shape of a tensor, and how it lies in memory.

    `dimensions` are (N, C, *spatial) in any layout, with 1 to 3 spatial ones. `strides` count elements.
    Without `strides` the tensor is dense: channels first by default and for the layout NCHW, last for NHWC.
    """

    dtype: Any
    dimensions: Sequence[int]
    strides: Sequence[int] = ()
    layout: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        dimensions = _whole_numbers(self.dimensions, 1, "dimensions")
        layout = "NCHW" if self.layout is None else self.layout
        require(3 <= len(dimensions) <= 5, "dimensions", f"expected 3 to 5, got {dimensions}")
        require(math.prod(dimensions) < 1 << 48, "dimensions", f"{dimensions} hold too many elements")
        require_choice(layout, ("NCHW", "NHWC"), "layout")
        dense = tuple(_dense_strides(dimensions, layout))
        strides = _whole_numbers(self.strides, 0, "strides") or dense
        require(self.layout is None or strides == dense, "strides", f"{strides} are not those of {layout}")
        require(len(strides) == len(dimensions), "strides", f"expected {len(dimensions)}, got {strides}")
        _normalize(self, dtype=_dtype(self.dtype), dimensions=dimensions, strides=strides)

    @property
    def byte_size(self) -> int:
        """The memory from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.dimensions, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


class FilterDescriptor(TensorDescriptor):
    """A convolution's weights, whose `dimensions` are (K, C / groups, *spatial) for K output channels."""


@dataclass(frozen=True, kw_only=True)
class ConvolutionDescriptor:
    """How a filter moves over its input.

    Each sequence has an entry for each spatial dimension. A padding is a number or a (low, high) pair.
    """

    padding: Sequence[Any]
    strides: Sequence[int] = ()
    dilations: Sequence[int] = ()
    groups: int = 1
    mode: str = "cross_correlation"
    """Or `convolution`, which reverses the filter."""
    math_type: str = "default"
    """`default` lets a device multiply f32 in a narrower format, such as TF32; `fma` does not."""

    def __post_init__(self) -> None:
        require(np.iterable(self.padding), "padding", f"expected a sequence, got {self.padding!r}")
        padding = tuple(_whole_numbers(x if np.iterable(x) else (x, x), 0, "padding") for x in self.padding)
        is_paired = all(len(pair) == 2 for pair in padding)
        require(is_paired and 1 <= len(padding) <= 3, "padding", f"expected 1 to 3 pairs, got {padding}")
        for name in ("strides", "dilations"):
            steps = _whole_numbers(getattr(self, name), 1, name) or (1,) * len(padding)
            require(len(steps) == len(padding), name, f"expected {len(padding)} as in padding, got {steps}")
            _normalize(self, **{name: steps})
        _normalize(self, padding=padding, groups=_whole_numbers([self.groups], 1, "groups")[0])
        require_choice(self.mode, ("cross_correlation", "convolution"), "mode")
        require_choice(self.math_type, ("default", "fma"), "math_type")

    def output_dimensions(self, x: TensorDescriptor, w: TensorDescriptor) -> tuple[int, ...]:
        rank = len(self.padding) + 2
        for name, tensor in (("x", x), ("w", w)):
            require_type(tensor, TensorDescriptor, name)
            problem = f"the convolution needs {rank}, got {tensor.dimensions}"
            require(len(tensor.dimensions) == rank, f"{name}.dimensions", problem)
        images, channels, *sizes = x.dimensions
        features, depth, *taps = w.dimensions
        problem = f"{depth} channels in each of {self.groups} groups are not the {channels} of x"
        require(depth * self.groups == channels, "w.dimensions", problem)
        problem = f"{self.groups} does not divide the {features} filters"
        require(features % self.groups == 0, "groups", problem)
        places = [
            (size + sum(padding) - (count - 1) * dilation - 1) // stride + 1
            for size, count, padding, stride, dilation in zip(
                sizes, taps, self.padding, self.strides, self.dilations, strict=True
            )
        ]
        problem = f"the dilated filter {taps} exceeds the padded input {sizes}"
        require(min(places) > 0, "w.dimensions", problem)
        return (images, features, *places)


@dataclass(frozen=True, kw_only=True)
class ActivationDescriptor:
    """An elementwise function, whose `mode` is identity, sigmoid, relu, tanh, clipped_relu, elu or swish."""

    mode: str
    coefficient: float = 1.0
    """The ceiling of `clipped_relu`, the alpha of `elu`, or the beta of `swish`."""
    propagates_nan: bool = True
    """If not, `relu` and `clipped_relu` turn a NaN into zero."""

    def __post_init__(self) -> None:
        require_choice(self.mode, _ACTIVATIONS, "mode")
        _normalize(self, coefficient=real_number(self.coefficient, "coefficient"))
        require(not math.isnan(self.coefficient), "coefficient", "it is NaN")
        require_type(self.propagates_nan, bool, "propagates_nan")


_FIELDS = {
    "forward": ("convolution", "x", "w", "y"),
    "backward_data": ("convolution", "y", "w", "x"),
    "backward_filter": ("convolution", "x", "y", "w"),
    "fused_forward": ("convolution", "activation", "x", "w", "bias", "y"),
    "backward_bias": ("y", "bias"),
    "add": ("x", "y"),
    "activation": ("activation", "x", "y"),
}
"""What each kind needs, with its destination last."""
_TYPES: dict[str, type] = {
    **dict.fromkeys(("x", "w", "y", "bias"), TensorDescriptor),
    "convolution": ConvolutionDescriptor,
    "activation": ActivationDescriptor,
}


def _has_distinct_elements(tensor: TensorDescriptor) -> bool:
    """Whether each stride steps over all that the smaller ones reach."""
    reach = 0
    for stride, size in sorted(zip(tensor.strides, tensor.dimensions, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += (size - 1) * stride
    return True


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A kind of work and its descriptors, which are checked to agree as it is made.

    Tensors are named after their role in the forward pass: in a backward one, `y` describes dy.
    """

    kind: str
    x: TensorDescriptor | None = None
    w: TensorDescriptor | None = None
    y: TensorDescriptor | None = None
    bias: TensorDescriptor | None = None
    convolution: ConvolutionDescriptor | None = None
    activation: ActivationDescriptor | None = None

    def __post_init__(self) -> None:
        require_choice(self.kind, _FIELDS, "kind")
        for name, type in _TYPES.items():
            if name in _FIELDS[self.kind]:
                require_type(getattr(self, name), type, name)
            else:
                require(getattr(self, name) is None, name, f"{self.kind} has none")
        self._check_dimensions()
        self._check_types()
        destination = self.tensors[self.destination]
        problem = f"{destination.strides} make elements of the destination overlap or interleave"
        require(_has_distinct_elements(destination), f"{self.destination}.strides", problem)

    @property
    def tensors(self) -> dict[str, TensorDescriptor]:
        """The tensors by name, with the destination last."""
        return {x: getattr(self, x) for x in _FIELDS[self.kind] if _TYPES[x] is TensorDescriptor}

    @property
    def destination(self) -> str:
        return _FIELDS[self.kind][-1]

    def _check_dimensions(self) -> None:
        tensors = self.tensors
        y = tuple(tensors["y"].dimensions)
        expected = {"bias": (1, y[1], *[1] * (len(y) - 2))} if self.bias else {}
        if self.convolution:
            expected = {"y": self.convolution.output_dimensions(tensors["x"], tensors["w"]), **expected}
        elif self.kind == "add":
            x = tensors["x"].dimensions
            fits = len(x) == len(y) and all(size in (1, full) for size, full in zip(x, y, strict=True))
            require(fits, "x.dimensions", f"{x} do not broadcast to {y}")
        elif self.x:
            expected["x"] = y
        for name, dimensions in expected.items():
            actual = tensors[name].dimensions
            require(actual == dimensions, f"{name}.dimensions", f"expected {dimensions}, got {actual}")

    def _check_types(self) -> None:
        """All types are equal, except that int8 goes with an f32 bias or addend, and may give f32."""
        (first, source), *others = self.tensors.items()
        int8, float32 = np.dtype(np.int8), np.dtype(np.float32)
        is_backward = self.kind.startswith("backward")
        require(source.dtype != int8 or not is_backward, f"{first}.dtype", f"{self.kind} does not take int8")
        for name, tensor in others:
            allowed = [source.dtype]
            if source.dtype == int8 and self.convolution and name != "w":
                allowed = [float32] if name == "bias" else [int8, float32]
            elif source.dtype == float32 and self.kind == "add":
                allowed.append(int8)
            problem = f"with {first} of {source.dtype} expected {' or '.join(map(str, allowed))}"
            require(tensor.dtype in allowed, f"{name}.dtype", f"{problem}, got {tensor.dtype}")
