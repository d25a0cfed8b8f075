"""A random computation under construction, and the ways to get an operand that suits an op."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from transfer.element_type import ELEMENT_TYPES, F8E8M0FNU, F32, S32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator.numbers import convert
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.tools.testing.random_programs.dice import TYPES_WITHOUT_NAN, Dice
from xla_backend.tools.testing.sample import Sample

Step = Callable[["SampleBuilder"], Instruction | Sequence[Instruction] | None]
"""Adds an op on the builder's values. It returns None if the operand that it drew does not suit it."""

_INDEX_TYPES = [ELEMENT_TYPES[name] for name in ("s32", "s32", "s32", "s64", "u32", "u8", "s8", "u64", "s16")]


@dataclass(frozen=True)
class Style:
    """What all computations of one program share."""

    types: list[ElementType]
    element_limit: int
    steps: Mapping[Step, float]
    """The steps and their weights."""


class SampleBuilder:
    """Grows one computation of a sample: the entry, or one that is nested in that of `parent`."""

    def __init__(self, dice: Dice, style: Style, parent: SampleBuilder | None = None) -> None:
        self.dice = dice
        self.style = style
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.values: list[Instruction] = []
        """What later ops may read."""
        self.parameters: list[Instruction] = []
        self.operands: list[Instruction] = []
        """For each parameter of a nested computation, the parent's value for it."""
        self.arguments: list[np.ndarray] = []
        """For each parameter of the entry, its value."""

    def grow(self, count: int) -> None:
        """Take random steps until this many have added values."""
        while count:
            made = self.dice.weighted(self.style.steps)(self)
            if isinstance(made, Instruction):
                made = ops.unpack(made) if made.shape.is_tuple else [made]
            if made and all(x.shape.element_count <= 4 * self.style.element_limit for x in made):
                self.values += made
                count -= 1

    def sample(self, name: str, results: Sequence[Instruction]) -> Sample:
        """The finished entry as a sample, whose results at times take the memory of its parameters."""
        aliases: dict[int, int] = {}
        for number, result in enumerate(results if self.dice.chance(0.5) else ()):
            size = result.shape.byte_size
            fitting = [i for i, x in enumerate(self.parameters) if x.shape.byte_size == size]
            if free := [i for i in fitting if i not in aliases.values()]:
                aliases[number] = self.dice.choice(free)
        entry = Computation(self.parameters, results)
        donated = frozenset(aliases.values())
        module = Module(name=name, entry=entry, aliases=aliases, donated_parameters=donated)
        return Sample(module, self.arguments)

    def nested(self, operands: Sequence[Instruction] = ()) -> SampleBuilder:
        """The builder of a computation within this one, whose first values are parameters for these."""
        inner = SampleBuilder(self.dice, self.style, self)
        inner.values += map(inner.receive, operands)
        return inner

    def receive(self, outer: Instruction) -> Instruction:
        """A new parameter for a value of the parent."""
        self.operands.append(outer)
        self.parameters.append(ops.parameter(outer.shape))
        return self.parameters[-1]

    def given(self, array: np.ndarray) -> Instruction:
        """These very values, as an argument of the program or as a constant."""
        if self.dice.chance(0.15 if array.ndim else 0.4):
            return ops.constant(array)
        if self.parent:
            return self.receive(self.parent.given(array))
        self.arguments.append(array)
        self.parameters.append(ops.parameter(Shape.of(array)))
        return self.parameters[-1]

    def element_type(self) -> ElementType:
        return self.dice.choice(self.style.types)

    def shape(self) -> Shape:
        return Shape(self.element_type(), self.dice.dimensions(self.style.element_limit))

    def leaf(self, shape: Shape) -> Instruction:
        """A new value that needs no arithmetic: an input, a constant, an iota or a broadcast."""
        if self.parent and self.dice.chance(0.5):
            return self.receive(self.parent.of_shape(shape))
        if shape.rank and self.dice.chance(0.05) and shape.element_type is not F8E8M0FNU:
            return ops.iota(shape, self.dice.randrange(shape.rank))
        if shape.rank and self.dice.chance(0.3):
            mapping = self.dice.subset(range(shape.rank), self.dice.choice([0, 0.5]))
            sizes = tuple(shape.dimensions[axis] for axis in mapping)
            return ops.broadcast(self.of_shape(Shape(shape.element_type, sizes)), shape.dimensions, mapping)
        return self.given(self.dice.array(shape))

    def pick(self) -> Instruction:
        """Any value, with a bias to the newest."""
        if self.dice.chance(0.05):
            self.values.append(self.leaf(self.shape()))
            return self.values[-1]
        return self.values[-1] if self.dice.chance(0.55) else self.dice.choice(self.values)

    def of_shape(self, shape: Shape) -> Instruction:
        """A value of this shape, made from an existing one or new."""
        alike = [x for x in self.values if x.dimensions == shape.dimensions]
        same = [x for x in alike if x.shape == shape]
        if alike and self.dice.chance(0.6):
            return self.converted(self.dice.choice(same or alike), shape.element_type)
        if self.values and self.dice.chance(0.15):
            return self.fitted(self.dice.choice(self.values), shape)
        return self.leaf(shape)

    def fitted(self, value: Instruction, shape: Shape) -> Instruction:
        """The value, cut or padded and converted to a shape."""
        value = self.converted(value, shape.element_type)
        if value.rank != shape.rank:
            value = ops.reshape(value, [value.shape.element_count])
        target = shape.dimensions if value.rank == shape.rank else (shape.element_count,)
        kept = ops.slice_(value, [0] * value.rank, list(map(min, value.dimensions, target)))
        missing = [size - present for size, present in zip(target, kept.dimensions, strict=True)]
        return ops.reshape(ops.pad(kept, 1, [0] * value.rank, missing), shape.dimensions)

    def converted(self, value: Instruction, element_type: ElementType) -> Instruction:
        if value.element_type.is_complex and not element_type.is_complex:
            value = ops.elementwise("real", value)
        if element_type in TYPES_WITHOUT_NAN:  # The zero that stands for a NaN has the NaN's sign.
            value = without_nans(value)
        return ops.convert(value, element_type)

    def indices(self, dimensions: Sequence[int], limit: int) -> Instruction:
        """Integers that are mostly from 0 to `limit`."""
        dice = self.dice
        element_type = self.dice.choice(_INDEX_TYPES)
        shape = Shape(element_type, tuple(dimensions))
        if dice.chance(0.1):
            return self.of_shape(shape)
        if dice.chance(0.3):
            modulus = min(limit + 2, np.iinfo(element_type.dtype).max)
            return ops.elementwise("remainder", self.of_shape(shape), modulus)
        margin = dice.choice([0, 2])
        numbers = dice.numpy().integers(-margin, limit + 1 + margin, dimensions)
        return self.given(convert(numbers, element_type))

    def odd_numbers(self, source: Instruction, limit: int, is_positive: bool = False) -> Instruction:
        """Values of `source`'s shape that are whole, not zero and of magnitude at most `limit`.

        Integers are left alone, since their sums are exact anyway.
        """
        element_type = source.element_type
        if element_type.is_complex:
            parts = (ops.elementwise(part, source) for part in ("real", "imag"))
            return ops.elementwise("complex", *(self.odd_numbers(x, limit, is_positive) for x in parts))
        if not element_type.is_float:
            return source
        largest = min(limit, 2**20, int(float(ml_dtypes.finfo(element_type.dtype).max)))
        bound = 2 ** int(math.log2(max(largest, 2)))  # Rounding to the type cannot pass a power of two.
        if source.opcode in ("parameter", "constant") and self.dice.chance(0.8):
            numbers = self.dice.numpy().integers(0 if is_positive else -bound, bound, source.dimensions)
            return self.given(convert(numbers | 1, element_type))
        whole = ops.convert(ops.elementwise("multiply", ops.convert(source, F32), 37), S32)
        odd = ops.elementwise("or", ops.elementwise("and", whole, bound - 1), 1)
        shifted = odd if is_positive else ops.elementwise("subtract", odd, bound // 4 * 2)
        return ops.convert(shifted, element_type)


def without_nans(value: Instruction, keep_nans: bool = False) -> Instruction:
    """The value with 1 for each NaN, or with `keep_nans` one particular NaN if the type is wide."""
    if not value.element_type.is_float or value.element_type in TYPES_WITHOUT_NAN:
        return value
    stand_in = math.nan if keep_nans and value.element_type.bits >= 16 else 1
    return ops.select(ops.compare(value, "EQ", value), value, stand_in)
