"""Operands of any size whose convolution is known without computing it.

Each tensor is the outer product of one vector for each dimension. The result then is one too, and its
vectors come from sums and convolutions in one dimension. All values are exact in every float type.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stream_executor.dnn import Operation

Vector = NDArray[np.float64]
Vectors = dict[str, Vector]
"""By tensor, the vector of one dimension."""
Pattern = dict[str, list[Vector]]
"""By tensor, a vector for each dimension."""

_VALUES = (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)
"""A product of five has no more bits than a bfloat16."""
_DRAWS = 4
_LARGEST_EXPONENT = 10
"""A result stays below this power of two, so that it fits a float16."""
_MOST_DIRECT_TERMS = 1 << 26
_GROUPED_AXES = {"x": 1, "w": 0, "y": 1}


def _convolve(first: Vector, second: Vector) -> Vector:
    if len(first) * len(second) <= _MOST_DIRECT_TERMS:
        return np.convolve(first, second)
    count = len(first) + len(second) - 1
    size = 1 << count.bit_length()
    return np.rint(np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size))[:count])


def _correlate(signal: Vector, window: Vector) -> Vector:
    return _convolve(signal, window[::-1])[len(window) - 1 : len(signal)]


def _dilate(vector: Vector, step: int) -> Vector:
    dilated = np.zeros((len(vector) - 1) * step + 1)
    dilated[::step] = vector
    return dilated


class _Drawer:
    """Draws the operands' vectors, a dimension at a time, and works out the destination's."""

    def __init__(self, operation: Operation) -> None:
        assert operation.convolution
        self._convolution = operation.convolution
        self._destination = operation.destination
        self._sizes = {name: operation.tensors[name].dimensions for name in "xwy"}
        self._random = np.random.default_rng(0)

    def _draw(self, *shape: int) -> Vector:
        return self._random.choice(_VALUES, shape)

    def _best(self, draw: Callable[[], Vectors]) -> Vectors:
        """The draw with the largest result, since a sum that happens to cancel would hide faults."""
        return max((draw() for _ in range(_DRAWS)), key=lambda drawn: np.abs(drawn[self._destination]).sum())

    def _batch(self) -> Vectors:
        """The vectors of the batch. A filter has none, so it gets the number by which the batch scales it."""
        x, y = self._draw(2, self._sizes["x"][0])
        if self._destination == "w":
            return {"x": x, "y": y, "w": np.array([x @ y])}
        return {"x": x, "y": x, "w": np.ones(1)}

    def _channels(self, depth: Vector) -> Vectors:
        """The vectors of the channels: w is that of the filter's first dimension, `depth` of its second."""
        groups = self._convolution.groups
        w, y = self._draw(2, groups, self._sizes["w"][0] // groups)
        x = self._draw(groups, len(depth))
        if self._destination == "y":
            y = w * (x @ depth)[:, None]
        elif self._destination == "x":
            x = np.outer((w * y).sum(1), depth)
        else:
            signs = np.sign(self._draw(groups, 1))
            x, w = signs * depth, signs * y
        return {"x": x.ravel(), "w": w.ravel(), "y": y.ravel()}

    def _spatial(self, number: int) -> Vectors:
        convolution = self._convolution
        padding = convolution.padding[number]
        stride, dilation = convolution.strides[number], convolution.dilations[number]
        direction = -1 if convolution.mode == "convolution" else 1
        x, w, y = (self._draw(self._sizes[name][2 + number]) for name in "xwy")
        padded = np.pad(x, padding)
        window = _dilate(w[::direction], dilation)
        spread = _dilate(y, stride)
        if self._destination == "y":
            y = _correlate(padded, window)[::stride]
        elif self._destination == "x":
            x = np.pad(_convolve(spread, window), (0, stride))[padding[0] :][: len(x)]
        else:
            w = _correlate(padded, spread)[: len(window) : dilation][::direction]
        return {"x": x, "w": w, "y": y}

    def pattern(self) -> Pattern:
        depth = self._draw(self._sizes["w"][1])
        batch = self._best(self._batch)
        channels = self._best(functools.partial(self._channels, depth))
        spatial = [self._best(functools.partial(self._spatial, x)) for x in range(len(self._sizes["x"]) - 2)]
        leading = {name: [batch[name], channels[name]] for name in "xy"}
        leading["w"] = [channels["w"] * batch["w"], depth]
        return {name: [*leading[name], *(drawn[name] for drawn in spatial)] for name in "xwy"}


def draw_pattern(operation: Operation) -> Pattern:
    """The vectors of x, w and y. The destination is the plain convolution's."""
    pattern = _Drawer(operation).pattern()
    largest = math.prod(np.abs(vector).max() for vector in pattern[operation.destination])
    halvings = max(math.frexp(largest)[1] - _LARGEST_EXPONENT + 1, 0) // 2
    for name, vectors in pattern.items():
        vectors[0] = np.ldexp(vectors[0], -halvings * (2 if name == operation.destination else 1))
    return pattern


def spoil_groups(operation: Operation, pattern: Pattern, first: int, value: float) -> Pattern:
    """The pattern with a NaN or an infinity in every other group of each tensor, starting with `first`."""
    assert operation.convolution
    spoilt = {name: list(vectors) for name, vectors in pattern.items()}
    for name, axis in _GROUPED_AXES.items():
        channels = pattern[name][axis].reshape(operation.convolution.groups, -1).copy()
        channels[first::2] = value
        spoilt[name][axis] = channels.ravel()
    return spoilt
