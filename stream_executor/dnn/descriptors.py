"""Immutable descriptions of tensors and of the operations on them, checked as they are made."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from stream_executor.dnn.errors import BadParameterError, real_number, require, require_choice, require_type

_DTYPES = tuple(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.int32)))
_ACTIVATIONS = ("identity", "sigmoid", "relu", "tanh", "clipped_relu", "elu", "swish")
_LONGEST_SEQUENCE = 1 << 30
"""Masks add and subtract positions in 32 bits."""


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
    Attention reads the dimensions as (batch, heads, length, head size).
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


@dataclass(frozen=True, kw_only=True)
class AttentionDescriptor:
    """How `softmax(scale * q @ k.T + bias) @ v` scales its scores, and which keys a query sees."""

    scale: float
    mask: str = "none"
    """With `causal`, query i sees the keys up to i. With `causal_bottom_right`, the last query sees the keys
    up to the last, and each query before it one fewer."""
    window: int | None = None
    """A query sees at most so many keys: the last of those that a causal mask leaves it."""

    def __post_init__(self) -> None:
        _normalize(self, scale=real_number(self.scale, "scale"))
        require(math.isfinite(self.scale), "scale", f"{self.scale} is not finite")
        require_choice(self.mask, ("none", "causal", "causal_bottom_right"), "mask")
        if self.window is not None:
            _normalize(self, window=_whole_numbers([self.window], 1, "window")[0])
            require(self.mask != "none", "window", "it needs a causal mask")


class _Fields(NamedTuple):
    """What a kind of operation takes."""

    sources: tuple[str, ...]
    destinations: tuple[str, ...]
    optional: tuple[str, ...] = ()


LENGTHS = {"q_lengths": "q", "kv_lengths": "k"}
"""Each tensor of lengths, and a tensor whose positions it counts."""
_MASKS = ("bias", *LENGTHS)
OF_QUERIES = ("statistics", "peaks", "masses")
"""The tensors that have one number for each query."""
KINDS = {
    "forward": _Fields(("convolution", "x", "w"), ("y",)),
    "backward_data": _Fields(("convolution", "y", "w"), ("x",)),
    "backward_filter": _Fields(("convolution", "x", "y"), ("w",)),
    "fused_forward": _Fields(("convolution", "activation", "x", "w", "bias"), ("y",)),
    "backward_bias": _Fields(("y",), ("bias",)),
    "add": _Fields(("x",), ("y",)),
    "activation": _Fields(("activation", "x"), ("y",)),
    "attention_forward": _Fields(
        ("attention", "q", "k", "v", *_MASKS), (*OF_QUERIES, "o"), optional=(*_MASKS, *OF_QUERIES)
    ),
    "attention_backward": _Fields(
        ("attention", "q", "k", "v", *_MASKS, "statistics", "o", "do"), ("dq", "dk", "dv"), optional=_MASKS
    ),
}
_TYPES: dict[str, type] = {
    **dict.fromkeys(("x", "w", "y", "bias"), TensorDescriptor),
    "convolution": ConvolutionDescriptor,
    "activation": ActivationDescriptor,
    "attention": AttentionDescriptor,
    **dict.fromkeys(("q", "k", "v", "o", *OF_QUERIES, *LENGTHS, "do", "dq", "dk", "dv"), TensorDescriptor),
}


def _require_broadcast(name: str, dimensions: Sequence[int], whole: Sequence[int]) -> None:
    fits = len(dimensions) == len(whole) and all(x in (1, y) for x, y in zip(dimensions, whole, strict=True))
    require(fits, f"{name}.dimensions", f"{dimensions} do not broadcast to {whole}")


def _attention_dimensions(tensors: Mapping[str, TensorDescriptor]) -> dict[str, tuple[int, ...]]:
    """Those that follow from q, k and v, for any tensor but the bias, which is checked here."""
    for name in "qkv":
        given = tensors[name].dimensions
        field = f"{name}.dimensions"
        require(len(given) == 4, field, f"expected (batch, heads, length, head size), got {given}")
        require(given[2] <= _LONGEST_SEQUENCE, field, f"the length {given[2]} exceeds {_LONGEST_SEQUENCE}")
    batch, heads, queries, depth = tensors["q"].dimensions
    _, key_heads, keys, _ = tensors["k"].dimensions
    width = tensors["v"].dimensions[3]
    require(heads % key_heads == 0, "k.dimensions", f"its {key_heads} heads do not divide the {heads} of q")
    if "bias" in tensors:
        _require_broadcast("bias", tensors["bias"].dimensions, (batch, heads, queries, keys))
    return {
        **dict.fromkeys(("k", "dk"), (batch, key_heads, keys, depth)),
        **dict.fromkeys(("v", "dv"), (batch, key_heads, keys, width)),
        **dict.fromkeys(("o", "do"), (batch, heads, queries, width)),
        **dict.fromkeys(LENGTHS, (batch, 1, 1, 1)),
        "dq": (batch, heads, queries, depth),
        **dict.fromkeys(OF_QUERIES, (batch, heads, queries, 1)),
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
    Attention's backward pass reads the forward one's tensors too, so its gradients have names of their own.
    """

    kind: str
    x: TensorDescriptor | None = None
    w: TensorDescriptor | None = None
    y: TensorDescriptor | None = None
    bias: TensorDescriptor | None = None
    convolution: ConvolutionDescriptor | None = None
    activation: ActivationDescriptor | None = None
    attention: AttentionDescriptor | None = None
    q: TensorDescriptor | None = None
    k: TensorDescriptor | None = None
    v: TensorDescriptor | None = None
    o: TensorDescriptor | None = None
    statistics: TensorDescriptor | None = None
    """The logarithm of the sum of the exponentials of each query's scores."""
    peaks: TensorDescriptor | None = None
    """Each query's highest score."""
    masses: TensorDescriptor | None = None
    """The sum of `exp(score - peak)` over each query's scores."""
    q_lengths: TensorDescriptor | None = None
    kv_lengths: TensorDescriptor | None = None
    do: TensorDescriptor | None = None
    dq: TensorDescriptor | None = None
    dk: TensorDescriptor | None = None
    dv: TensorDescriptor | None = None

    def __post_init__(self) -> None:
        require_choice(self.kind, KINDS, "kind")
        sources, destinations, optional = KINDS[self.kind]
        for name, type in _TYPES.items():
            given = getattr(self, name)
            if name not in (*sources, *destinations):
                require(given is None, name, f"{self.kind} has none")
            elif given is not None or name not in optional:
                require_type(given, type, name)
        self._check_dimensions()
        self._check_types()
        for name in self.destinations:
            destination = self.tensors[name]
            problem = f"{destination.strides} make elements of the destination overlap or interleave"
            require(_has_distinct_elements(destination), f"{name}.strides", problem)

    @property
    def tensors(self) -> dict[str, TensorDescriptor]:
        """The tensors by name, with the destinations last."""
        sources, destinations, _ = KINDS[self.kind]
        fields = {name: getattr(self, name) for name in (*sources, *destinations)}
        return {name: x for name, x in fields.items() if isinstance(x, TensorDescriptor)}

    @property
    def destinations(self) -> tuple[str, ...]:
        """The names of the tensors that it writes. Only attention may have several."""
        return tuple(name for name in KINDS[self.kind].destinations if getattr(self, name))

    @property
    def destination(self) -> str:
        """The last of the `destinations`."""
        return self.destinations[-1]

    def _check_dimensions(self) -> None:
        tensors = self.tensors
        expected = _attention_dimensions(tensors) if self.attention else self._image_dimensions()
        for name, dimensions in expected.items():
            if name in tensors:
                actual = tensors[name].dimensions
                require(actual == dimensions, f"{name}.dimensions", f"expected {dimensions}, got {actual}")

    def _image_dimensions(self) -> dict[str, tuple[int, ...]]:
        """Those that follow from other tensors' in an operation that has a y."""
        tensors = self.tensors
        y = tuple(tensors["y"].dimensions)
        expected = {"bias": (1, y[1], *[1] * (len(y) - 2))}
        if self.convolution:
            return {"y": self.convolution.output_dimensions(tensors["x"], tensors["w"]), **expected}
        if self.kind == "add":
            _require_broadcast("x", tensors["x"].dimensions, y)
            return {}
        return {**expected, "x": y}

    def _check_types(self) -> None:
        (first, source), *others = self.tensors.items()
        takes_int8 = not self.attention and not self.kind.startswith("backward")
        is_refused = source.dtype == np.int32 or (source.dtype == np.int8 and not takes_int8)
        require(not is_refused, f"{first}.dtype", f"{self.kind} does not take {source.dtype}")
        for name, tensor in others:
            allowed = self._allowed_types(name, source.dtype)
            problem = f"with {first} of {source.dtype} expected {' or '.join(map(str, allowed))}"
            require(tensor.dtype in allowed, f"{name}.dtype", f"{problem}, got {tensor.dtype}")

    def _allowed_types(self, name: str, source: np.dtype[Any]) -> list[np.dtype[Any]]:
        """Those of a tensor, given the first one's. Mostly they are equal."""
        int8, float32 = np.dtype(np.int8), np.dtype(np.float32)
        if name in LENGTHS:
            return [np.dtype(np.int32)]
        if self.attention and source.itemsize < float32.itemsize:
            return [float32] if name in OF_QUERIES else [source, float32] if name == "bias" else [source]
        if source == int8 and self.convolution and name != "w":
            return [float32] if name == "bias" else [int8, float32]
        return [source, int8] if source == float32 and self.kind == "add" else [source]
