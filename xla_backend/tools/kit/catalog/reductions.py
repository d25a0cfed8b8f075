"""Cases of reductions and sorts, on values for which every order gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from transfer.element_type import PRED, S32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.tools.kit.catalog.operands import Operands, add, only_f32, usual, variant
from xla_backend.tools.testing.random_programs.dice import has_arithmetic
from xla_backend.tools.testing.random_programs.reductions import argmax_body


def _is_ordered(element_type: ElementType) -> bool:
    return not element_type.is_complex


def _lowest(element_type: ElementType) -> Instruction:
    """The identity of `maximum`, for the usual types."""
    return ops.constant(-math.inf if element_type.is_float else -(2**31), element_type)


def _sum(dimensions: Sequence[int], axes: Sequence[int], make: Operands) -> Instruction:
    return ops.reduce_with("add", make.summands(*make.sizes(*dimensions)), 0, axes)


add("reduce", "sum of rows", has_arithmetic, partial(_sum, (9, 131), [1]))
add("reduce", "sum of columns", usual, partial(_sum, (301, 35), [0]))
add("reduce", "sum of all", usual, partial(_sum, (67, 1031), [0, 1]))
add("reduce", "sum of two dimensions", usual, partial(_sum, (3, 10, 5, 17), [0, 2]))
add("reduce", "sum of nothing", usual, partial(_sum, (3, 0), [1]))


@variant("reduce", "maximum", usual)
def _maximum(make: Operands) -> Instruction:
    operand = make.any(*make.sizes(131, 9))
    return ops.reduce([operand], [_lowest(make.type)], [1], ops.combiner("maximum", make.type))


@variant("reduce", "maximum of negatives", only_f32)
def _negative_maximum(make: Operands) -> Instruction:
    """Zeros in a layout's padding must not count."""
    operand = make.given(-1 - make.random.random(make.sizes(9, 131), np.float32))
    return ops.reduce_with("maximum", operand, -math.inf, [1])


@variant("reduce", "all", lambda x: x is PRED)
def _all(make: Operands) -> Instruction:
    return ops.reduce_with("and", make.given(make.random.random(make.sizes(9, 131)) < 0.995), True, [1])


@variant("reduce", "argmax", usual)
def _argmax(make: Operands) -> Instruction:
    sizes = make.sizes(9, 131)
    inputs = [make.summands(*sizes), make.given(np.indices(sizes, np.int32)[1])]
    initial = [_lowest(make.type), ops.constant(2**31 - 1, S32)]
    return ops.reduce(inputs, initial, [1], ops.trace(argmax_body, [x.shape for x in initial] * 2))


def _windows(opcode: str, operand: Instruction, initial: Instruction, **window: Any) -> Instruction:
    ones = (1,) * operand.rank
    defaults: dict[str, Any] = dict.fromkeys(["window_strides", "base_dilations", "window_dilations"], ones)
    body = ops.combiner(opcode, operand.element_type)
    return ops.reduce_window([operand], [initial], body, **defaults | window)


_POOLING: dict[str, Any] = {
    "window_dimensions": (1, 3, 2, 1),
    "window_strides": (1, 2, 2, 1),
    "padding": ((0, 0), (1, 1), (0, 1), (0, 0)),
}


def _images(make: Operands) -> Instruction:
    return make.summands(*make.sizes(2, 9, 7, 5))


@variant("reduce_window", "sum pooling", has_arithmetic)
def _sum_pooling(make: Operands) -> Instruction:
    return _windows("add", _images(make), ops.constant(0, make.type), **_POOLING)


@variant("reduce_window", "dilated maximum", usual)
def _dilated_maximum(make: Operands) -> Instruction:
    dilations = {"base_dilations": (1, 2, 1, 1), "window_dilations": (1, 1, 2, 1)}
    return _windows("maximum", _images(make), _lowest(make.type), **_POOLING, **dilations)


@variant("reduce_window", "cumulative sum", usual)
def _cumulative_sum(make: Operands) -> Instruction:
    rows, length = make.sizes(3, 301)
    window = {"window_dimensions": (1, length), "padding": ((0, 0), (length - 1, 0))}
    return _windows("add", make.summands(rows, length), ops.constant(0, make.type), **window)


@variant("select_and_scatter", "pooling gradient", lambda x: has_arithmetic(x) and _is_ordered(x))
def _pooling_gradient(make: Operands) -> Instruction:
    operand = _images(make)
    zero = ops.constant(0, make.type)
    (pooled,) = _windows("add", operand, zero, **_POOLING).shape.tuple_shapes
    select = ops.trace(lambda x, y: ops.compare(x, "GE", y), [zero.shape] * 2)
    computations = select, ops.combiner("add", make.type)
    return ops.select_and_scatter(operand, make.summands(*pooled.dimensions), zero, computations, **_POOLING)


def _sort(inputs: Sequence[Instruction], dimension: int, direction: str) -> Instruction:
    scalars = [Shape(x.element_type) for x in inputs for _ in range(2)]
    total_order = inputs[0].element_type.is_float
    comparator = ops.trace(lambda x, y, *_: ops.compare(x, direction, y, total_order), scalars)
    return ops.sort(inputs, dimension, comparator)


add("sort", "rows", _is_ordered, lambda make: _sort([make.numbers(*make.sizes(3, 37))], 1, "LT"))
add("sort", "long", only_f32, lambda make: _sort([make.numbers(*make.sizes(5003))], 0, "LT"))


@variant("sort", "stable by key", usual)
def _sort_by_key(make: Operands) -> Instruction:
    sizes = make.sizes(131, 3)
    return _sort([make.summands(*sizes), make.indices(sizes, 1000)], 0, "GT")


@variant("top_k", "rows", _is_ordered)
def _top_k(make: Operands) -> Instruction:
    rows, columns, k = make.sizes(3, 37, 5)
    return ops.top_k(make.numbers(rows, columns), k)
