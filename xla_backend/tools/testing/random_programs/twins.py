"""A stack of layers that a program holds several times, each time with one size or one layer changed.

Such twins find keys that leave something out, by which unequal work shares a kernel or a value. The layers
keep their input's shape and mostly work row by row, so that large ones are tiled. All is in exact integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from transfer.element_type import S32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Style
from xla_backend.tools.testing.random_programs.dice import Dice
from xla_backend.tools.testing.sample import Sample

Layer = Callable[[SampleBuilder, Dice, Instruction], Instruction]
"""Adds a layer, making every choice with the given dice, so that equal dice repeat it on another input."""
Recipe = Sequence[tuple[Layer, int]]
"""Layers, each with the seed of its dice."""

_ROW_LENGTHS = (8, 16, 17, 32, 48)
_FACTORS = (2, 2, 2, 2, 2, 2, 3, 5)


def _weights(builder: SampleBuilder, dimensions: Sequence[int]) -> Instruction:
    return builder.given(builder.dice.numpy().integers(-999, 1000, dimensions, S32.dtype))


def _axis(dice: Dice, x: Instruction) -> int:
    return x.rank - 1 if dice.chance(0.7) else dice.randrange(x.rank)


def _joined(dice: Dice, x: Instruction, other: Instruction) -> Instruction:
    return ops.elementwise(dice.choice(["add", "subtract", "xor"]), x, other)


def _bias(builder: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    axes = dice.subset(range(x.rank), 0.6)
    axes = dice.shuffled(axes) if dice.chance(0.1) else axes
    bias = _weights(builder, [x.dimensions[axis] for axis in axes])
    return _joined(dice, x, ops.broadcast(bias, x.dimensions, axes))


def _position(_: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    return _joined(dice, x, ops.iota(x.shape, dice.randrange(x.rank)))


def _skip(builder: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    return _joined(dice, ops.elementwise("multiply", x, 3), dice.choice(builder.values))


def _normalize(_: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    axes = sorted({_axis(dice, x), _axis(dice, x)})
    reduction = ops.reduce_with(dice.choice(["add", "maximum"]), x, dice.choice([0, 0, 1]), axes)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return _joined(dice, x, ops.broadcast(reduction, x.dimensions, kept))


def _project(builder: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    batch = range(dice.randrange(x.rank - 1))
    length = x.dimensions[-1]
    weights = _weights(builder, [*x.dimensions[: len(batch)], length, length])
    return ops.dot_general(x, weights, ([x.rank - 1], [len(batch) + dice.randrange(2)]), (batch, batch))


def _shift(_: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    axis = _axis(dice, x)
    distance = dice.choice([-1, 1])
    before = [distance if each == axis else 0 for each in range(x.rank)]
    return ops.pad(x, dice.randrange(2), before, [-amount for amount in before])


def _rotate(_: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    axis = _axis(dice, x)
    size = x.dimensions[axis]
    halves = [ops.slice_in_dimension(x, axis, *bounds) for bounds in ((size // 2, size), (0, size // 2))]
    return ops.concatenate(halves, axis)


def _reverse(_: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    return ops.reverse(x, [_axis(dice, x)])


def _accumulate(_: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    sums = ops.cumulative([x], _axis(dice, x), dice.chance(0.5), ops.combiner("add", S32))
    return ops.get_tuple_element(sums, 0)


def _regrouped(builder: SampleBuilder, dice: Dice, x: Instruction) -> Instruction:
    """Another layer on the same elements in other dimensions, as attention splits heads."""
    kept = dice.randrange(x.rank - 1)
    order = [*range(kept), *dice.shuffled(range(kept, x.rank))]
    if dice.chance(0.5):
        view = ops.transpose(x, order)
    else:
        view = ops.reshape(x, [x.dimensions[axis] for axis in order])
    return ops.reshape(dice.choice([_bias, _normalize, _position])(builder, dice, view), x.dimensions)


_LAYERS: dict[Layer, float] = {
    _normalize: 5,
    _bias: 4,
    _project: 2,
    _regrouped: 2,
    **dict.fromkeys([_position, _skip, _shift, _rotate, _reverse, _accumulate], 0.7),
}


def _stack(builder: SampleBuilder, recipe: Recipe, x: Instruction) -> list[Instruction]:
    """The input and each layer's result."""
    builder.values = [x]
    for layer, seed in recipe:
        builder.values.append(layer(builder, Dice(seed), builder.values[-1]))
    return builder.values


def _looped(builder: SampleBuilder, recipe: Recipe, x: Instruction, trips: int) -> Instruction:
    inner = builder.nested()
    counter = inner.receive(ops.constant(0, S32))
    results = [ops.elementwise("add", counter, 1), _stack(inner, recipe, inner.receive(x))[-1]]
    shapes = [parameter.shape for parameter in inner.parameters]
    condition = ops.trace(lambda *state: ops.compare(state[0], "LT", trips), shapes)
    loop = ops.while_(condition, Computation(inner.parameters, results), inner.operands)
    return ops.get_tuple_element(loop, 1)


def _dimensions(dice: Dice, element_count: int) -> list[int]:
    sizes = [*[2] * dice.between(1, 3), dice.choice(_ROW_LENGTHS)]
    while math.prod(sizes) < element_count:
        sizes[dice.randrange(len(sizes) - 1)] *= dice.choice(_FACTORS)
    return sizes


def _near(dice: Dice, dimensions: Sequence[int]) -> list[int]:
    """Other dimensions, mostly of as many elements, with a factor moved from one to another."""
    sizes = list(dimensions)
    giver, taker = dice.sample(range(max(len(sizes) - 1, 2)), 2)
    if sizes[giver] % 2 == 0 and dice.chance(0.8):
        sizes[giver] //= 2
        sizes[taker] *= 2
    else:
        sizes[taker] += dice.choice([1, sizes[taker]])
    return sizes


def generate_twins(seed: int, element_count: int) -> Sample:
    """Nearly equal stacks of layers, on arrays of at least so many elements."""
    dice = Dice(seed)
    builder = SampleBuilder(dice, Style([S32], element_count, {}))
    recipe = [(dice.weighted(_LAYERS), dice.getrandbits(32)) for _ in range(dice.between(2, 6))]
    dimensions = _dimensions(dice, element_count)
    trips = dice.choice([0, 0, 0, 2, 3])
    shown = [*dice.subset(range(len(recipe)), 0.2), len(recipe)]
    results = []
    for _ in range(dice.between(2, 4)):
        x = builder.given(dice.array(Shape(S32, tuple(dimensions))))
        if trips:
            results.append(_looped(builder, recipe, x, trips))
        else:
            values = _stack(builder, recipe, x)
            results += [values[number] for number in shown]
        if dice.chance(0.75):
            dimensions = _near(dice, dimensions)
        else:
            changed = dice.randrange(len(recipe))
            recipe[changed] = recipe[changed][0], dice.getrandbits(32)
    return builder.sample(f"seed_{seed}", results)
