"""The table of ops' cases, and the operands from which a case is built."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from transfer.element_type import BF16, F32, PRED, S32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator.numbers import convert
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.tools.testing.random_programs.dice import Dice, extremes_of, ones_for_nans
from xla_backend.tools.testing.sample import Sample

Build = Callable[["Operands"], Instruction | Sequence[Instruction]]
Accepts = Callable[[ElementType], bool]


class Operands:
    """Makes the parameters of one case, and remembers their values."""

    def __init__(self, element_type: ElementType, seed: str, limit: int | None) -> None:
        self.type = element_type
        self.random = Dice(seed).numpy()
        self._limit = limit
        self.values: dict[Instruction, np.ndarray] = {}

    def sizes(self, *sizes: int) -> tuple[int, ...]:
        """The sizes, or smaller ones while a failure is being shrunk."""
        return tuple(min(size, self._limit or size) for size in sizes)

    def given(self, array: np.ndarray) -> Instruction:
        """A new parameter with these values."""
        parameter = ops.parameter(Shape.of(array))
        self.values[parameter] = np.array(array, order="C")
        return parameter

    def assortment(self, element_type: ElementType, count: int) -> np.ndarray:
        """Modest numbers, any bit patterns and the type's extremes, mixed."""
        if element_type is PRED:
            return self.random.random(count) < 0.5
        if element_type.is_complex:
            return self.assortment(element_type.real_type, 2 * count).view(element_type.dtype)
        numbers = self.random.standard_normal(count) * self.random.choice([1, 4, 40], count)
        modest = convert(numbers.astype(np.int64) if element_type.is_integer else numbers, element_type)
        bits = self.random.integers(0, 2**element_type.bits, count, f"u{element_type.byte_size}")
        extremes = self.random.choice(extremes_of(element_type), count)
        kind = self.random.random(count)
        return np.where(kind < 0.6, modest, np.where(kind < 0.92, bits.view(modest.dtype), extremes))

    def array(self, *dimensions: int) -> np.ndarray:
        return self.assortment(self.type, math.prod(dimensions)).reshape(dimensions)

    def any(self, *dimensions: int) -> Instruction:
        return self.given(self.array(*dimensions))

    def numbers(self, *dimensions: int) -> Instruction:
        """Anything but NaNs, whose order and bits are unspecified."""
        return self.given(ones_for_nans(self.array(*dimensions)))

    def summands(self, *dimensions: int) -> Instruction:
        """Values whose f32 sums are exact in any order, and never a negative zero."""
        if not (self.type.is_float or self.type.is_complex):
            return self.any(*dimensions)
        real, imaginary = self.random.choice([-7, -5, -3, -1, 1, 3, 5, 7], (2, *dimensions))
        return self.given(convert(real + 1j * imaginary if self.type.is_complex else real, self.type))

    def normal(self, *dimensions: int) -> np.ndarray:
        """Normally distributed numbers in double precision, complex if the type is."""
        real, imaginary = self.random.standard_normal((2, *dimensions))
        return real + 1j * imaginary if self.type.is_complex else real

    def factors(self, *dimensions: int) -> Instruction:
        """Operands of a product, whose floats use all their digits but stay far from overflow."""
        if not (self.type.is_float or self.type.is_complex):
            return self.any(*dimensions)
        return self.given(convert(self.normal(*dimensions) / 2, self.type))

    def indices(self, dimensions: Sequence[int], largest: int) -> Instruction:
        """Indices that are mostly from 0 to `largest`, and now and then outside on either side."""
        return self.given(np.asarray(self.random.integers(-1, largest + 3, dimensions), np.int32))


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way to use an op."""

    opcode: str
    name: str
    accepts: Accepts
    build: Build

    def sample(self, element_type: ElementType, limit: int | None = None) -> Sample:
        """The case's sample, the same on every call. `limit` caps the dimensions that it leaves free."""
        operands = Operands(element_type, f"{self.opcode} {self.name} {element_type}", limit)
        with np.errstate(all="ignore"):
            made = self.build(operands)
        if isinstance(made, Instruction):
            made = ops.unpack(made) if made.shape.is_tuple else [made]
        module = Module(name=self.opcode, entry=Computation(operands.values, made))
        return Sample(module, list(operands.values.values()))


VARIANTS: list[Variant] = []
"""Each op's plainest use comes first, and takes every type. The others mostly take the usual ones."""


def every(element_type: ElementType) -> bool:
    return True


def usual(element_type: ElementType) -> bool:
    return element_type in (F32, BF16, S32)


def only_f32(element_type: ElementType) -> bool:
    return element_type is F32


def add(opcode: str, name: str, accepts: Accepts, build: Build) -> Build:
    """Put a variant of an op in the catalog, for the types that it accepts."""
    VARIANTS.append(Variant(opcode=opcode, name=name, accepts=accepts, build=build))
    return build


def variant(opcode: str, name: str, accepts: Accepts) -> Callable[[Build], Build]:
    """`add` as a decorator."""
    return functools.partial(add, opcode, name, accepts)
