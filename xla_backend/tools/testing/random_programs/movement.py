"""Steps that add an op which moves elements."""

from __future__ import annotations

import math
from typing import Any

from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Step, without_nans
from xla_backend.tools.testing.random_programs.dice import ALL_TYPES, has_arithmetic


def broadcast(builder: SampleBuilder) -> Instruction:
    dice = builder.dice
    x = builder.pick()
    room = builder.style.element_limit // max(x.shape.element_count, 1)
    added = list(dice.dimensions(max(room, 2), dice.between(0, min(2, 5 - x.rank))))
    rank = x.rank + len(added)
    mapping = dice.sample(range(rank), x.rank)
    mapping = mapping if dice.chance(0.2) else sorted(mapping)
    pairs = zip(mapping, x.dimensions, strict=True)
    sizes = {axis: dice.between(1, 3) if size == 1 else size for axis, size in pairs}
    return ops.broadcast(x, [sizes[axis] if axis in sizes else added.pop() for axis in range(rank)], mapping)


def reshape(builder: SampleBuilder) -> Instruction:
    dice = builder.dice
    x = builder.pick()
    sizes = dice.shuffled(x.dimensions) if dice.chance(0.2) else list(x.dimensions)
    for _ in range(dice.between(1, 3)):
        axis = dice.between(0, len(sizes) - 1)
        if len(sizes) > 4 or dice.chance(0.5):
            sizes[axis : axis + 2] = [math.prod(sizes[axis : axis + 2])]
        elif sizes:
            factor = dice.choice([factor for factor in range(1, 33) if sizes[axis] % factor == 0])
            sizes[axis : axis + 1] = dice.shuffled([factor, sizes[axis] // factor])
    return ops.reshape(x, sizes)


def reinterpret(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    target = builder.dice.choice(ALL_TYPES)
    narrowest = min(x.element_type.bits, target.bits)
    if narrowest < 8 or x.element_type.is_complex or target.is_complex or x.element_type.bits == target.bits:
        return None
    if target.bits == narrowest:
        part_count = x.element_type.bits // narrowest
        return ops.reinterpret(without_nans(x), Shape(target, (*x.dimensions, part_count)))
    parts = builder.fitted(x, Shape(x.element_type, (*x.dimensions[:-1], target.bits // narrowest)))
    return ops.reinterpret(without_nans(parts), Shape(target, x.dimensions[:-1]))


def transpose(builder: SampleBuilder) -> Instruction:
    x = builder.pick()
    return ops.transpose(x, builder.dice.shuffled(range(x.rank)))


def reverse(builder: SampleBuilder) -> Instruction:
    x = builder.pick()
    return ops.reverse(x, builder.dice.subset(range(x.rank), 0.6))


def _window(builder: SampleBuilder, x: Instruction) -> list[int]:
    """The sizes of a slice of `x`."""
    dice = builder.dice
    return [min(n, dice.choice([n, n, 1, dice.size(n), dice.between(1, n)])) for n in x.dimensions]


def slice_(builder: SampleBuilder) -> Instruction:
    dice = builder.dice
    x = builder.pick()
    sizes = _window(builder, x)
    starts = [dice.between(0, limit - size) for limit, size in zip(x.dimensions, sizes, strict=True)]
    limits = list(map(int.__add__, starts, sizes))
    return ops.slice_(x, starts, limits, [dice.choice([1, 1, 1, 2, 3]) for _ in sizes])


def pad(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    x = builder.pick()
    low, high = ([dice.choice([0, 0, 0, 1, 1, 2, 5, 17, -1, -3]) for _ in x.dimensions] for _ in range(2))
    interior = [dice.choice([0, 0, 0, 0, 1, 2]) for _ in x.dimensions]
    result = ops.pad(x, builder.of_shape(Shape(x.element_type)), low, high, interior)
    return result if min(result.dimensions, default=0) >= 0 else None


def concatenate(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    x = builder.pick()
    if not x.rank:
        return None
    axis = dice.randrange(x.rank)
    inputs = [x]
    for _ in range(dice.choice([1, 1, 2, 3, 9])):
        sizes = list(x.dimensions)
        sizes[axis] = dice.choice([sizes[axis], dice.size(sizes[axis] + 1)])
        inputs.append(builder.of_shape(Shape(x.element_type, tuple(sizes))))
    return ops.concatenate(dice.shuffled(inputs), axis)


def _starts(builder: SampleBuilder, x: Instruction, sizes: list[int]) -> list[Instruction]:
    return [builder.indices((), limit - size) for limit, size in zip(x.dimensions, sizes, strict=True)]


def dynamic_slice(builder: SampleBuilder) -> Instruction:
    x = builder.pick()
    sizes = _window(builder, x)
    return ops.dynamic_slice(x, _starts(builder, x, sizes), sizes)


def updated(builder: SampleBuilder, x: Instruction) -> Instruction:
    sizes = _window(builder, x)
    if builder.dice.chance(0.4):  # An update in place must not read what it has written.
        update = ops.dynamic_slice(x, _starts(builder, x, sizes), sizes)
        update = ops.reverse(update, builder.dice.subset(range(x.rank), 0.3))
    else:
        update = builder.of_shape(Shape(x.element_type, tuple(sizes)))
    return ops.dynamic_update_slice(x, update, _starts(builder, x, sizes))


def dynamic_update_slice(builder: SampleBuilder) -> Instruction:
    return updated(builder, builder.pick())


def _indexing(builder: SampleBuilder, x: Instruction) -> tuple[Instruction, dict[str, Any]]:
    """The indices and the attributes of a gather from `x`."""
    dice = builder.dice
    batching = dice.subset(range(x.rank), 0.12)
    others = [axis for axis in range(x.rank) if axis not in batching]
    index_map = dice.sample(others, min(len(others), dice.choice([1, 1, 1, 2, 3])))
    dropped = [axis for axis in others if dice.chance(0.7 if axis in index_map else 0.1)]
    sizes = [1 if axis in dropped + batching else size for axis, size in enumerate(_window(builder, x))]
    batch = [(x.dimensions[axis], axis) for axis in batching]
    room = builder.style.element_limit // max(math.prod(sizes) * math.prod(size for size, _ in batch), 1)
    extra = dice.dimensions(min(max(room, 2), 3000), dice.between(0, 2))
    batch = dice.shuffled(batch + [(size, -1) for size in extra])
    window_rank = len(others) - len(dropped)
    window_dims = sorted(dice.sample(range(len(batch) + window_rank), window_rank))
    if dice.chance(0.5):
        window_dims = list(range(len(batch), len(batch) + window_rank))
    vector_dim = dice.choice([len(batch), dice.between(0, len(batch))])
    if len(index_map) != 1 or vector_dim < len(batch) or dice.chance(0.7):
        batch.insert(vector_dim, (len(index_map), -1))
    limit = max((x.dimensions[axis] - sizes[axis] for axis in index_map), default=0)
    indices = builder.indices([size for size, _ in batch], limit)
    return indices, {
        "offset_dims": window_dims,
        "collapsed_slice_dims": dropped,
        "start_index_map": index_map,
        "index_vector_dim": vector_dim,
        "slice_sizes": sizes,
        "operand_batching_dims": batching,
        "start_indices_batching_dims": [[source for _, source in batch].index(axis) for axis in batching],
    }


def gather(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    if not x.shape.element_count:
        return None
    indices, numbers = _indexing(builder, x)
    return ops.gather(x, indices, **numbers)


def scatter(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    x = builder.pick()
    if not x.shape.element_count:
        return None
    indices, numbers = _indexing(builder, x)  # A scatter is the transpose of a gather.
    inputs = [x]
    if dice.chance(0.1):
        inputs.append(builder.of_shape(Shape(builder.element_type(), x.dimensions)))
    updates = [ops.gather(y, indices, **numbers) for y in inputs]
    updates = [y if dice.chance(0.2) else builder.of_shape(y.shape) for y in updates]

    def combine(old: Instruction, new: Instruction) -> Instruction:
        if dice.chance(0.4) or not has_arithmetic(old.element_type):
            return new
        names = ["add"] if old.element_type.is_complex else ["add", "add", "multiply", "maximum", "minimum"]
        return ops.elementwise(dice.choice(names), old, new)

    scalars = [Shape(y.element_type) for y in inputs]
    return ops.scatter(
        inputs,
        indices,
        updates,
        ops.trace(lambda *pairs: list(map(combine, pairs, pairs[len(inputs) :])), scalars * 2),
        update_window_dims=numbers["offset_dims"],
        inserted_window_dims=numbers["collapsed_slice_dims"],
        scatter_dims_to_operand_dims=numbers["start_index_map"],
        index_vector_dim=numbers["index_vector_dim"],
        input_batching_dims=numbers["operand_batching_dims"],
        scatter_indices_batching_dims=numbers["start_indices_batching_dims"],
    )


STEPS: dict[Step, float] = {
    broadcast: 3,
    reshape: 3,
    reinterpret: 0.3,
    transpose: 3,
    reverse: 1,
    slice_: 3,
    pad: 2,
    concatenate: 2,
    dynamic_slice: 2,
    dynamic_update_slice: 3,
    gather: 2,
    scatter: 2,
}
