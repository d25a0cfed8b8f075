"""Immutable descriptions of tensors, filters, convolutions and activations, checked as they are made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from stream_executor.dnn.errors import (
    BadParameterError,
    real_number,
    require,
    require_choice,
    require_type,
    whole_numbers,
)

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
        dimensions = whole_numbers(self.dimensions, 1, "dimensions")
        layout = "NCHW" if self.layout is None else self.layout
        require(3 <= len(dimensions) <= 5, "dimensions", f"expected 3 to 5, got {dimensions}")
        require(math.prod(dimensions) < 1 << 48, "dimensions", f"{dimensions} hold too many elements")
        require_choice(layout, ("NCHW", "NHWC"), "layout")
        dense = tuple(_dense_strides(dimensions, layout))
        strides = whole_numbers(self.strides, 0, "strides") or dense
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
        padding = tuple(whole_numbers(x if np.iterable(x) else (x, x), 0, "padding") for x in self.padding)
        is_paired = all(len(pair) == 2 for pair in padding)
        require(is_paired and 1 <= len(padding) <= 3, "padding", f"expected 1 to 3 pairs, got {padding}")
        for name in ("strides", "dilations"):
            steps = whole_numbers(getattr(self, name), 1, name) or (1,) * len(padding)
            require(len(steps) == len(padding), name, f"expected {len(padding)} as in padding, got {steps}")
            _normalize(self, **{name: steps})
        _normalize(self, padding=padding, groups=whole_numbers([self.groups], 1, "groups")[0])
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
