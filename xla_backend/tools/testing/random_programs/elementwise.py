"""Steps that add an elementwise op."""

from __future__ import annotations

from transfer.element_type import F32, F64, PRED, ElementType, Kind
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES, COMPARISONS
from xla_backend.hlo.ir import Instruction
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Step, without_nans
from xla_backend.tools.testing.random_programs.dice import ALL_TYPES, has_arithmetic

_ORDER = ["maximum", "minimum", "clamp"]
_RING = ["add", "subtract", "multiply", "negate"]
_LOGIC = ["and", "or", "xor", "not"]
_DIVISION = ["divide", "remainder"]
_BITS = ["shift_left", "shift_right_arithmetic", "shift_right_logical", "popcnt", "count_leading_zeros"]
_ROUNDING = ["ceil", "floor", "round_nearest_afz", "round_nearest_even", "is_finite", "sqrt"]
_OTHER_FLOAT = ["abs", "fma", "sign", *sorted(APPROXIMATE_OPCODES)]
_UNSIGNED = 3 * _RING + _ORDER + _LOGIC + _DIVISION + _BITS + ["power"]
_OPCODES = {
    Kind.BOOL: [*_LOGIC, "add", "multiply", "maximum", "minimum"],
    Kind.UNSIGNED: _UNSIGNED,
    Kind.SIGNED: [*_UNSIGNED, "abs", "sign"],
    Kind.FLOAT: 6 * _RING + 2 * (_ORDER + _DIVISION) + _ROUNDING + _OTHER_FLOAT,
    Kind.COMPLEX: 2 * _RING + ["real", "imag", "abs", "divide", "exponential", "log", "sqrt"],
}


def _other_operand(builder: SampleBuilder, x: Instruction) -> Instruction:
    """An operand to go with `x`, which at times is one of the numbers that tempt a simplifier."""
    if builder.dice.chance(0.2) and has_arithmetic(x.element_type):
        numbers = [0, -0.0, 1, -1, 2, 0.5, 3] if x.element_type.is_float else [0, 1, 2, 3, 4, 7, 16]
        return ops.full(x.shape, builder.dice.choice(numbers if x.element_type.bits >= 8 else numbers[:2]))
    return builder.of_shape(x.shape)


def arithmetic(builder: SampleBuilder) -> Instruction:
    x = builder.pick()
    names = _OPCODES[x.element_type.kind] if has_arithmetic(x.element_type) else [*_ORDER, "multiply", "add"]
    opcode = builder.dice.choice(names)
    count = opcodes.arity(opcode) - 1
    operands = [x, *(_other_operand(builder, x) for _ in range(count))]
    return ops.elementwise(opcode, *builder.dice.shuffled(operands))


def compare(builder: SampleBuilder) -> Instruction:
    dice = builder.dice
    lhs = builder.pick()
    rhs = _other_operand(builder, lhs)
    direction = dice.choice(["EQ", "NE"] if lhs.element_type.is_complex else list(COMPARISONS))
    if lhs.element_type.is_float and dice.chance(0.25):
        return ops.compare(without_nans(lhs, True), direction, without_nans(rhs, True), total_order=True)
    return ops.compare(lhs, direction, rhs)


def select(builder: SampleBuilder) -> Instruction:
    predicate = compare(builder) if builder.dice.chance(0.7) else builder.converted(builder.pick(), PRED)
    on_true = builder.of_shape(Shape(builder.element_type(), predicate.dimensions))
    return ops.select(predicate, on_true, _other_operand(builder, on_true))


def convert(builder: SampleBuilder) -> Instruction:
    element_type = builder.dice.choice(ALL_TYPES) if builder.dice.chance(0.2) else builder.element_type()
    return builder.converted(builder.pick(), element_type)


def bitcast_convert(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    fitting: list[ElementType] = [t for t in ALL_TYPES if t.bits == x.element_type.bits and not t.is_complex]
    if x.element_type.is_complex:
        return None
    return ops.bitcast_convert(without_nans(x), builder.dice.choice(fitting))


def reduce_precision(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    if not x.element_type.is_float or x.element_type.bits < 16:
        return None
    return ops.reduce_precision(x, builder.dice.between(2, 11), builder.dice.between(0, 24))


def make_complex(builder: SampleBuilder) -> Instruction | None:
    x = builder.pick()
    return ops.elementwise("complex", x, builder.of_shape(x.shape)) if x.element_type in (F32, F64) else None


STEPS: dict[Step, float] = {
    arithmetic: 20,
    compare: 1,
    select: 3,
    convert: 3,
    bitcast_convert: 0.5,
    reduce_precision: 0.3,
    make_complex: 0.1,
}
