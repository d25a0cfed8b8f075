"""Steps that add a reduction, a product, a sort or random bits."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from transfer.element_type import ELEMENT_TYPES, F32, PRED, S32, U64, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Step, without_nans
from xla_backend.tools.testing.random_programs.dice import has_arithmetic

_EXACT_SUM_LIMIT = 2**22
"""Whole numbers whose magnitudes sum to this are exact in f32, and so are the parts of complex products."""
_MOST_PRODUCTS = 40_000_000
_ROLES = {
    "input": ("batch", "feature"),
    "kernel": ("input_feature", "output_feature"),
    "output": ("batch", "feature"),
}
"""What the two dimensions that are not spatial mean, in each array of a convolution."""


def convolution_numbers(array: str, first: int, second: int, *spatial: int) -> dict[str, Any]:
    """The attributes that say where an array has the two dimensions of its roles, and the spatial ones."""
    names = [f"{array}_{role}_dimension" for role in _ROLES[array]]
    return {names[0]: first, names[1]: second, f"{array}_spatial_dimensions": spatial}


def window_along(
    rank: int, axis: int, size: int, stride: int = 1, padding: tuple[int, int] = (0, 0)
) -> dict[str, Any]:
    """The attributes of a `reduce_window` along one axis."""
    return {
        "window_dimensions": [size if each == axis else 1 for each in range(rank)],
        "window_strides": [stride if each == axis else 1 for each in range(rank)],
        "padding": [padding if each == axis else (0, 0) for each in range(rank)],
        **dict.fromkeys(["base_dilations", "window_dilations"], (1,) * rank),
    }


def _monoid(
    builder: SampleBuilder, x: Instruction, length: int
) -> tuple[Instruction, Instruction, Computation]:
    """An input, an identity and a body that give one result in whatever order `length` elements combine."""
    element_type = x.element_type
    identities: dict[str, Any] = {"add": 0}
    if element_type is PRED:
        identities = {"and": True, "or": False, "xor": False}
    elif element_type.is_integer:
        limits = ml_dtypes.iinfo(element_type.dtype)
        identities |= {"multiply": 1, "or": 0, "xor": 0, "and": limits.max if limits.min == 0 else -1}
        identities |= {"maximum": limits.min, "minimum": limits.max}
    elif element_type.is_float and element_type.bits >= 16:
        identities |= {"maximum": -math.inf, "minimum": math.inf}
    opcode = builder.dice.choice(list(identities))
    if opcode == "add":
        x = builder.odd_numbers(x, _EXACT_SUM_LIMIT // max(length, 1))
    return x, ops.constant(identities[opcode], element_type), ops.combiner(opcode, element_type)


def _summable(builder: SampleBuilder) -> Instruction:
    x = builder.pick()
    return x if has_arithmetic(x.element_type) else ops.convert(x, F32)


def reduce(builder: SampleBuilder) -> Instruction:
    x = _summable(builder)
    axes = builder.dice.subset(range(x.rank), 0.4) or range(x.rank)[-1:]
    x, identity, body = _monoid(builder, x, math.prod(x.dimensions[axis] for axis in axes))
    return ops.reduce([x], [identity], axes, body)


def normalize(builder: SampleBuilder) -> Instruction:
    """A reduction that is broadcast back onto its input, as in softmax."""
    reduction = reduce(builder)
    x = reduction.operands[0]
    kept = [axis for axis in range(x.rank) if axis not in reduction.attributes.dimensions]
    spread = ops.broadcast(ops.get_tuple_element(reduction, 0), x.dimensions, kept)
    return ops.elementwise("xor" if x.element_type is PRED else "subtract", x, spread)


def argmax_body(
    value: Instruction, index: Instruction, other: Instruction, at: Instruction
) -> list[Instruction]:
    is_earlier_tie = ops.elementwise("and", ops.compare(value, "EQ", other), ops.compare(index, "LT", at))
    stays = ops.elementwise("or", ops.compare(value, "GT", other), is_earlier_tie)
    return [ops.select(stays, value, other), ops.select(stays, index, at)]


def argmax(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    if not x.rank or x.element_type.is_complex or x.element_type.bits < 16:
        return None
    axis = builder.dice.randrange(x.rank)
    lowest = -math.inf if x.element_type.is_float else ml_dtypes.iinfo(x.element_type.dtype).min
    initial = [ops.constant(lowest, x.element_type), ops.constant(2**31 - 1, S32)]
    body = ops.trace(argmax_body, [value.shape for value in initial] * 2)
    return ops.reduce([without_nans(x), ops.iota(Shape(S32, x.dimensions), axis)], initial, [axis], body)


def cumulative(builder: SampleBuilder) -> Instruction | None:
    x = _summable(builder)
    if not x.rank:
        return None
    axis = builder.dice.randrange(x.rank)
    is_reversed = builder.dice.chance(0.3)
    length = x.dimensions[axis]
    x, identity, body = _monoid(builder, x, length)
    if not 0 < length < 300 or builder.dice.chance(0.5):
        return ops.cumulative([x], axis, is_reversed, body)
    # The form in which JAX hands it over.
    padding = (0, length - 1) if is_reversed else (length - 1, 0)
    return ops.reduce_window([x], [identity], body, **window_along(x.rank, axis, length, padding=padding))


def _factors(builder: SampleBuilder, count: int, ones: int) -> tuple[int, ...]:
    """Small strides, sizes or dilations. `ones` is the weight of 1 among them."""
    return tuple(builder.dice.choice([1] * ones + [2, 2, 3]) for _ in range(count))


def _padding(builder: SampleBuilder, count: int, lowest: int) -> tuple[tuple[int, int], ...]:
    amounts = [0, 0, 0, 0, 1, 1, 2, lowest]
    return tuple((builder.dice.choice(amounts), builder.dice.choice(amounts)) for _ in range(count))


def _pooling_window(builder: SampleBuilder, rank: int, lowest_padding: int) -> dict[str, Any]:
    return {
        "window_dimensions": _factors(builder, rank, rank),
        "window_strides": _factors(builder, rank, 5),
        "padding": _padding(builder, rank, lowest_padding),
    }


def reduce_window(builder: SampleBuilder) -> Instruction:
    x = _summable(builder)
    window = _pooling_window(builder, x.rank, -1)
    window |= {name: _factors(builder, x.rank, 20) for name in ("base_dilations", "window_dilations")}
    x, identity, body = _monoid(builder, x, math.prod(window["window_dimensions"]))
    return ops.reduce_window([x], [identity], body, **window)


def select_and_scatter(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    if x.element_type.is_complex or x.element_type.bits < 32:
        return None
    window = _pooling_window(builder, x.rank, 0)
    ones = (1,) * x.rank
    zero, add = ops.constant(0, x.element_type), ops.combiner("add", x.element_type)
    pooled = ops.reduce_window([x], [zero], add, base_dilations=ones, window_dilations=ones, **window)
    source = builder.odd_numbers(builder.of_shape(pooled.shape.tuple_shapes[0]), 1024)
    direction = builder.dice.choice(["GE", "LE"])
    select = ops.trace(lambda a, b: ops.compare(a, direction, b), [zero.shape] * 2)
    return ops.select_and_scatter(without_nans(x), source, zero, (select, add), **window)


def sort(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    x = builder.pick()
    if not x.rank or x.element_type.is_complex or x.shape.element_count > 40_000:
        return None
    if dice.chance(0.3):
        return ops.top_k(without_nans(x, True), min(dice.size(x.dimensions[-1]), x.dimensions[-1]))
    direction = dice.choice(["LT", "GT"])
    total_order = x.element_type.is_float and dice.chance(0.6)
    inputs = [without_nans(x, total_order)]
    for _ in range(dice.between(0, 2)):
        inputs.append(builder.of_shape(Shape(builder.element_type(), x.dimensions)))
    scalars = [Shape(y.element_type) for y in inputs for _ in range(2)]
    comparator = ops.trace(lambda a, b, *_: ops.compare(a, direction, b, total_order), scalars)
    return ops.sort(inputs, dice.randrange(x.rank), comparator)


def _factors_of_exact_sum(
    builder: SampleBuilder, lhs: Instruction, dimensions: list[int], length: int, is_positive: bool
) -> list[Instruction]:
    """Operands whose products are never zero, so that not even the sign of a zero depends on the order."""
    rhs = builder.of_shape(Shape(lhs.element_type, tuple(dimensions)))
    limit = builder.dice.choice([4, 8])
    wide = builder.odd_numbers(lhs, _EXACT_SUM_LIMIT // (limit * max(length, 1)))
    return [wide, builder.odd_numbers(rhs, limit, is_positive)]


def _result_type(builder: SampleBuilder, element_type: ElementType) -> ElementType:
    if 1 < element_type.bits < 32 and builder.dice.chance(0.5):
        return F32 if element_type.is_float else S32
    return element_type


def _settled(product: Instruction) -> Instruction:
    """The product, behind a barrier if it is narrow, since an epilogue may see the accumulator's digits."""
    if product.element_type.is_float and product.element_type.bits < 32:
        return ops.optimization_barrier([product])
    return product


def dot_general(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    lhs = _summable(builder)
    is_matrix_product = dice.chance(0.5)  # Large in every dimension, to fill and overrun a GEMM's tiles.
    if is_matrix_product and (lhs.rank < 2 or min(lhs.dimensions) < 8):
        sizes = dice.even_dimensions(builder.style.element_limit, 2)
        lhs = builder.of_shape(Shape(lhs.element_type, sizes))
    axes = dice.shuffled(range(lhs.rank))
    contracted = axes[: dice.choice([1, 1, 1, 1, 2, 0])]
    batched = dice.subset(axes[len(contracted) :], 0.25)
    length = math.prod(lhs.dimensions[axis] for axis in contracted)
    count = lhs.shape.element_count
    longest = max(length * math.prod(lhs.dimensions[x] for x in batched), count // max(length, 1))
    room = min(2 * builder.style.element_limit // max(longest, 1), _MOST_PRODUCTS // max(count, 1))
    if not room or length > _EXACT_SUM_LIMIT // 16:
        return None
    free = dice.even_dimensions(room, 1) if is_matrix_product else dice.dimensions(room, dice.between(0, 2))
    paired = [(lhs.dimensions[axis], axis) for axis in contracted + batched]
    layout = dice.shuffled(paired + [(size, -1) for size in free])
    places = [axis for _, axis in layout]
    operands = _factors_of_exact_sum(builder, lhs, [size for size, _ in layout], length, is_positive=False)
    contracting, batching = ((group, [places.index(x) for x in group]) for group in (contracted, batched))
    if dice.chance(1 / 3):
        operands, contracting, batching = operands[::-1], contracting[::-1], batching[::-1]
    result_type = _result_type(builder, lhs.element_type)
    return _settled(ops.dot_general(operands[0], operands[1], contracting, batching, result_type, "HIGHEST"))


def ragged_dot(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    lhs = _summable(builder)
    if lhs.rank < 2 or dice.chance(0.3):
        lhs = builder.of_shape(Shape(lhs.element_type, dice.even_dimensions(builder.style.element_limit, 2)))
    *batch, rows, terms = lhs.dimensions
    groups = dice.size(9)
    room = builder.style.element_limit // max(math.prod(batch) * groups * max(rows, terms), 1)
    if not room or groups * terms > _EXACT_SUM_LIMIT // 16:
        return None
    ragged = dice.choice(["rows", "terms"])
    sizes = [*batch, *([groups] if ragged == "rows" else []), terms, dice.size(room)]
    left, right = _factors_of_exact_sum(builder, lhs, sizes, groups * terms, is_positive=True)
    length = rows if ragged == "rows" else terms
    if dice.chance(0.3):
        ends = builder.indices([*batch, groups], length)
    else:
        ends = builder.given(np.sort(dice.numpy().integers(0, length + 2, [*batch, groups], np.int32)))
    result_type = _result_type(builder, lhs.element_type)
    return _settled(ops.ragged_dot(left, right, ends, ragged, result_type, "HIGHEST"))


def convolution(builder: SampleBuilder) -> Instruction | None:
    dice = builder.dice
    lhs = _summable(builder)
    if lhs.element_type is PRED or lhs.element_type.is_complex:
        return None
    if not 3 <= lhs.rank <= 5 or (min(lhs.dimensions) < 3 and dice.chance(0.7)):
        lhs = builder.of_shape(Shape(lhs.element_type, dice.even_dimensions(builder.style.element_limit, 4)))
    count = lhs.rank - 2
    attributes: dict[str, Any] = {
        "window_strides": _factors(builder, count, 6),
        "padding": _padding(builder, count, -1),
        "lhs_dilation": _factors(builder, count, 15),
        "rhs_dilation": _factors(builder, count, 15),
        "feature_group_count": 1,
        "batch_group_count": 1,
        "precision": "HIGHEST",
    }
    orders = []
    for array in _ROLES:
        usual = [count, *range(count), count + 1] if array == "kernel" else list(range(lhs.rank))
        order = usual if dice.chance(0.6) else dice.shuffled(usual)
        attributes |= convolution_numbers(array, order[0], order[-1], *order[1:-1])
        orders.append(order)
    name, place = dice.choice([("feature_group_count", -1)] * 3 + [("batch_group_count", 0)])
    size = lhs.dimensions[orders[0][place]]
    groups = attributes[name] = dice.choice([1, 1, *(x for x in (2, 3, 4, size) if x and size % x == 0)])
    depth = lhs.dimensions[orders[0][-1]] // attributes["feature_group_count"]
    sizes = [depth, *_factors(builder, count, 1), groups * dice.size(max(70 // groups, 2))]
    length = math.prod(sizes[:-1])
    products = lhs.shape.element_count * math.prod(sizes[1:])
    if length > _EXACT_SUM_LIMIT // 16 or products > _MOST_PRODUCTS * groups:
        return None
    kernel_sizes = [sizes[orders[1].index(axis)] for axis in range(lhs.rank)]
    # A zero of padding times a negative weight would be a negative zero.
    image, kernel = _factors_of_exact_sum(builder, lhs, kernel_sizes, length, is_positive=True)
    return _settled(ops.convolution(image, kernel, attributes, _result_type(builder, lhs.element_type)))


def rng_bit_generator(builder: SampleBuilder) -> Instruction:
    dice = builder.dice
    shape = Shape(ELEMENT_TYPES[dice.choice(["u8", "u16", "u32", "u32", "u64"])], builder.pick().dimensions)
    algorithm, words = dice.choice([("THREE_FRY", 2), ("PHILOX", 2), ("PHILOX", 3), ("DEFAULT", 2)])
    return ops.rng_bit_generator(builder.of_shape(Shape(U64, (words,))), shape, algorithm)


STEPS: dict[Step, float] = {
    reduce: 4,
    normalize: 2,
    argmax: 1,
    cumulative: 1,
    reduce_window: 1,
    select_and_scatter: 0.5,
    sort: 1,
    dot_general: 4,
    ragged_dot: 1,
    convolution: 1.5,
    rng_bit_generator: 0.2,
}
