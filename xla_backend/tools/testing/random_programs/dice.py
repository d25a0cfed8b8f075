"""Random choices, sizes, types and arrays."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from typing import TypeVar

import ml_dtypes
import numpy as np

from transfer.element_type import ELEMENT_TYPES, F32, PRED, S32, ElementType
from transfer.shape import Shape
from xla_backend.hlo.evaluator.numbers import convert, native

T = TypeVar("T")

ALL_TYPES = [x for x in ELEMENT_TYPES.values() if x.bits > 1 or x is PRED]
"""The types that StableHLO's ops take, which the 1-bit integers are not."""
TYPES_WITHOUT_NAN = [ELEMENT_TYPES[x] for x in ("f4e2m1fn", "f6e2m3fn", "f6e3m2fn")]
_USUAL_TYPES = [
    ELEMENT_TYPES[x] for x in ("f32", "f64", "bf16", "f16", "s8", "s32", "s64", "u8", "u32", "c64")
]
_VECTOR_WIDTHS = (4, 8, 16, 32, 48, 64, 96, 128, 256, 512, 1024, 4096, 65536)


class Dice(random.Random):
    """The source of every random choice in a sample."""

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def between(self, low: int, high: int) -> int:
        """An integer from `low` to `high` inclusive, or `low` if they cross."""
        return self.randint(int(low), max(int(low), high))

    def weighted(self, weights: Mapping[T, float]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def shuffled(self, values: Sequence[T]) -> list[T]:
        return self.sample(values, len(values))

    def subset(self, values: Sequence[T], probability: float = 0.5) -> list[T]:
        return [value for value in values if self.chance(probability)]

    def element_types(self) -> list[ElementType]:
        """The few types that one program uses."""
        pool = self.weighted({(F32,): 3, (F32, S32): 2, tuple(_USUAL_TYPES): 4, tuple(ALL_TYPES): 3})
        return self.choices(pool, k=self.between(1, 3))

    def size(self, limit: int) -> int:
        """Now and then zero, often small, and else at or beside a vector width or anywhere up to `limit`."""
        if self.chance(0.015):
            return 0
        widths = [width for width in _VECTOR_WIDTHS if width < limit]
        if self.chance(0.3) or not widths:
            return self.between(1, min(5, limit))
        return self.choice(widths) + self.between(-1, 1) if self.chance(0.6) else self.between(1, limit)

    def dimensions(self, limit: int, rank: int | None = None) -> tuple[int, ...]:
        """The dimensions of an array of at most `limit` elements."""
        rank = self.weighted({0: 1, 1: 3, 2: 5, 3: 3, 4: 1, 5: 0.3}) if rank is None else rank
        if self.chance(0.35):
            return self.even_dimensions(limit, rank)
        sizes: list[int] = []
        for remaining in range(rank, 0, -1):
            room = limit // math.prod(max(size, 1) for size in sizes)
            sizes.append(self.size(min(room, 2 * round(room ** (1 / remaining)))))
        return tuple(self.shuffled(sizes))

    def even_dimensions(self, limit: int, rank: int) -> tuple[int, ...]:
        """Dimensions of comparable sizes, with not far below `limit` elements."""
        side = max(int(limit ** (1 / max(rank, 1))), 1)
        return tuple(self.between(max(side // 2, 1), side) for _ in range(rank))

    def numpy(self) -> np.random.Generator:
        return np.random.default_rng(self.getrandbits(64))

    def array(self, shape: Shape) -> np.ndarray:
        """Mostly modest numbers, at times with ties, any bit patterns or the type's extremes among them."""
        element_type = shape.element_type
        size = shape.dimensions
        source = self.numpy()
        if element_type is PRED:
            return np.asarray(source.random(size) < self.choice([0.1, 0.5, 0.9]))
        if element_type.is_complex:
            return self.array(Shape(element_type.real_type, (*size, 2))).view(element_type.dtype)[..., 0]
        with np.errstate(all="ignore"):
            values = source.standard_normal(size) * self.choice([1, 3, 30])
            is_whole = element_type.is_integer or self.chance(0.2)
            array = convert(np.asarray(values).astype(np.int64) if is_whole else values, element_type)
            if self.chance(0.3):
                bits = source.integers(0, 2**element_type.bits, size, f"u{element_type.byte_size}")
                array = np.where(source.random(size) < 0.3, np.asarray(bits).view(array.dtype), array)
            if self.chance(0.3):
                extremes = extremes_of(element_type)
                chosen = extremes[source.integers(0, extremes.size, size)]
                array = np.where(source.random(size) < self.choice([0.01, 0.3]), chosen, array)
        return array


def has_arithmetic(element_type: ElementType) -> bool:
    """Whether the type has a zero, and a NaN for what is undefined."""
    return element_type not in (*TYPES_WITHOUT_NAN, ELEMENT_TYPES["f8e8m0fnu"])


def extremes_of(element_type: ElementType) -> np.ndarray:
    """The values at which arithmetic on the type is likeliest to go wrong."""
    if element_type.is_integer:
        limits = ml_dtypes.iinfo(element_type.dtype)
        numbers = (limits.min, limits.max, 0, 1, -1, element_type.bits, element_type.bits - 1)
        return convert(np.array([number % 2**64 for number in numbers], np.uint64), element_type)
    info = ml_dtypes.finfo(element_type.dtype)
    floats = [0, 0.5, 1, float(info.max), float(info.smallest_normal), float(info.smallest_subnormal), np.inf]
    nans = [] if element_type in TYPES_WITHOUT_NAN else [np.nan]
    return convert(np.array(floats + [-x for x in floats] + nans), element_type)


def ones_for_nans(array: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(native(array)), np.ones((), array.dtype), array)
