"""Cases of elementwise ops: every pair of a type's extremes, and then an assortment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from transfer.element_type import BF16, F32, F64, PRED, S32, U64, ElementType, Kind
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.evaluator.elementwise import COMPARISONS
from xla_backend.hlo.evaluator.numbers import bits_of, convert, double
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.verifier import verify_instruction
from xla_backend.support.errors import InternalError
from xla_backend.tools.kit.catalog.operands import Operands, add, every, only_f32, usual, variant
from xla_backend.tools.testing.random_programs import dice

_DIMENSIONS = (9, 131)
"""Just past a multiple of any tile or vector."""
_OTHER_DIMENSIONS = {"scalar": (), "empty": (3, 0), "vector": (5,), "large": (3, 67, 1031)}
_HUBS = (PRED, S32, U64, BF16, F32, F64)
"""Every type is converted to and from these."""
_UNDEFINED = {"abs": Kind.UNSIGNED, "sign": Kind.UNSIGNED, "remainder": Kind.COMPLEX}
"""What our verifier takes, but StableHLO gives no meaning."""


def _corners(element_type: ElementType, arity: int) -> np.ndarray:
    """The values of which every combination is tried."""
    if element_type.bits * arity <= 8:
        return np.arange(2**element_type.bits, dtype=np.uint8).view(element_type.dtype)
    if element_type.is_complex:
        parts = np.array([0, 1, -2.5])
        return convert(np.add.outer(parts, 1j * parts).ravel(), element_type)
    halves = convert(np.array([1.5, -1.5, 2.5, -2.5, 2, 3]), element_type)
    return np.concatenate([dice.extremes_of(element_type), halves])


def _columns(make: Operands, arity: int, dimensions: Sequence[int] = _DIMENSIONS) -> list[np.ndarray]:
    """The operands of an op: every combination of corners if they fit, and then an assortment."""
    sizes = make.sizes(*dimensions)
    grid = np.meshgrid(*[_corners(make.type, arity)] * arity)
    count = math.prod(sizes)
    columns = [make.assortment(make.type, count) for _ in range(arity)]
    if grid[0].size < count:
        for column, corners in zip(columns, grid, strict=True):
            column[: corners.size] = corners.ravel()
    return [column.reshape(sizes) for column in columns]


def _is_defined(opcode: str, element_type: ElementType) -> bool:
    operands = [ops.parameter(Shape(element_type))] * opcodes.arity(opcode)
    try:
        verify_instruction(ops.elementwise(opcode, *operands))
    except InternalError:
        return False
    return _UNDEFINED.get(opcode) is not element_type.kind


def _arithmetic(opcode: str, dimensions: Sequence[int], make: Operands) -> Instruction:
    columns = _columns(make, opcodes.arity(opcode), dimensions)
    if not dice.has_arithmetic(make.type):
        wide = [double(column) for column in columns]
        (result,) = evaluate(ops.trace(partial(ops.elementwise, opcode), map(Shape.of, wide)), wide)
        # The type has no NaN or else no zero, so a result that would be or underflow to one is open.
        is_tiny = np.abs(result) < np.finfo(np.float32).tiny
        is_open = np.isnan(result) if make.type in dice.TYPES_WITHOUT_NAN else is_tiny
        columns = [np.where(is_open, np.ones((), x.dtype), x) for x in columns]
    return ops.elementwise(opcode, *map(make.given, columns))


for _opcode in sorted(opcodes.UNARY | opcodes.BINARY | opcodes.TERNARY):
    add(_opcode, "matrix", partial(_is_defined, _opcode), partial(_arithmetic, _opcode, _DIMENSIONS))
for _name, _dimensions in _OTHER_DIMENSIONS.items():
    add("add", _name, usual, partial(_arithmetic, "add", _dimensions))
    add("exponential", _name, only_f32, partial(_arithmetic, "exponential", _dimensions))


def _compare(direction: str, make: Operands) -> Instruction:
    lhs, rhs = map(make.given, _columns(make, 2))
    return ops.compare(lhs, direction, rhs)


add("compare", "EQ", every, partial(_compare, "EQ"))
add("compare", "LT", lambda x: not x.is_complex, partial(_compare, "LT"))
for _direction in sorted(COMPARISONS.keys() - {"EQ", "LT"}):
    add("compare", _direction, usual, partial(_compare, _direction))


@variant("compare", "total order", lambda x: x.is_float)
def _compare_in_total_order(make: Operands) -> Instruction:
    lhs, rhs = (make.given(dice.ones_for_nans(column)) for column in _columns(make, 2))
    return ops.compare(lhs, "LT", rhs, total_order=True)


@variant("select", "matrix", every)
def _select(make: Operands) -> Instruction:
    sizes = make.sizes(*_DIMENSIONS)
    return ops.select(make.given(make.random.random(sizes) < 0.5), make.any(*sizes), make.any(*sizes))


def _with_neighbours(array: np.ndarray) -> np.ndarray:
    bits = bits_of(array)
    mask = 2 ** ElementType.from_dtype(array.dtype).bits - 1
    return np.concatenate([bits, (bits + 1) & mask, (bits - 1) & mask]).view(array.dtype)


def _convert(target: ElementType, make: Operands) -> Instruction:
    """Besides the usual values, those at and beside the target's limits and its ties."""
    (column,) = _columns(make, 1)
    if target is not PRED and make.type is not PRED and not make.type.is_complex and column.size > 1000:
        values = np.concatenate([dice.extremes_of(target.real_type), make.assortment(target.real_type, 60)])
        value, above, _ = np.split(double(_with_neighbours(values)), 3)
        hard = _with_neighbours(convert(np.concatenate([value, (value + above) / 2]), make.type))
        column.ravel()[-hard.size :] = hard
    if target in dice.TYPES_WITHOUT_NAN:
        column = dice.ones_for_nans(column)
    return ops.convert(make.given(column), target)


def _converts_to(target: ElementType, source: ElementType) -> bool:
    are_wide = min(source.bits, target.bits) >= 32
    return source is not target and (source in _HUBS or target in _HUBS or are_wide)


def _bitcast(target: ElementType, make: Operands) -> Instruction:
    return ops.bitcast_convert(make.numbers(*make.sizes(*_DIMENSIONS)), target)


def _bitcasts_to(target: ElementType, source: ElementType) -> bool:
    is_alike = source.bits == target.bits and not source.is_complex and not target.is_complex
    return source is not target and is_alike and Kind.UNSIGNED in (source.kind, target.kind)


for _target in dice.ALL_TYPES:
    add("convert", f"to {_target}", partial(_converts_to, _target), partial(_convert, _target))
    add("bitcast_convert", f"to {_target}", partial(_bitcasts_to, _target), partial(_bitcast, _target))


def _reduce_precision(exponent_bits: int, mantissa_bits: int, make: Operands) -> Instruction:
    return ops.reduce_precision(make.given(*_columns(make, 1)), exponent_bits, mantissa_bits)


add("reduce_precision", "e4m2", lambda x: x.is_float, partial(_reduce_precision, 4, 2))
add("reduce_precision", "e8m7", only_f32, partial(_reduce_precision, 8, 7))
