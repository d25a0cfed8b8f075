"""One thing that the library can do, with all of its descriptors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stream_executor.dnn.descriptors import ActivationDescriptor, ConvolutionDescriptor, TensorDescriptor
from stream_executor.dnn.errors import require, require_choice, require_type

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
        for field, type in _TYPES.items():
            if field in _FIELDS[self.kind]:
                require_type(getattr(self, field), type, field)
            else:
                require(getattr(self, field) is None, field, f"{self.kind} has none")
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
