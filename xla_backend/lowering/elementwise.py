"""One rule for each elementwise op, for every real type and any number of lanes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from codegen.ir import Value
from codegen.math import (
    exponential,
    fused,
    logarithm,
    narrow_floats,
    power,
    rounding,
    subnormals,
    trigonometric,
)
from codegen.math.primitives import copy_sign, select, to_bits
from transfer.element_type import BF16, ElementType, Kind
from xla_backend.hlo.ir import Instruction
from xla_backend.lowering import conversions, integers
from xla_backend.lowering.types import NARROW_FLOATS, low_bits, narrow, widen
from xla_backend.support.errors import UnsupportedError

Rule = Callable[..., Value]


_ORDERED: dict[str, Rule] = {
    "minimum": lambda x, y: x.builder.minimum(x, y),
    "maximum": lambda x, y: x.builder.maximum(x, y),
    "clamp": lambda lowest, x, highest: x.builder.minimum(x.builder.maximum(x, lowest), highest),
}
_BITWISE: dict[str, Rule] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
_ARITHMETIC: dict[str, Rule] = {
    "abs": abs,
    "negate": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_BOOLEAN: dict[str, Rule] = {
    **_BITWISE,
    "add": operator.or_,
    "multiply": operator.and_,
    "minimum": operator.and_,
    "maximum": operator.or_,
    "clamp": lambda lowest, x, highest: (x | lowest) & highest,
}
_INTEGER: dict[str, Rule] = {
    **_ORDERED,
    **_BITWISE,
    **_ARITHMETIC,
    "divide": integers.divide,
    "remainder": integers.remainder,
    "power": integers.power,
    "sign": integers.sign,
}
_FLOAT: dict[str, Rule] = {
    **_ORDERED,
    **_ARITHMETIC,
    "atan2": trigonometric.atan2,
    "cbrt": power.cbrt,
    "ceil": rounding.ceil,
    "cosine": trigonometric.cos,
    "divide": operator.truediv,
    "erf": exponential.erf,
    "exponential": exponential.exp,
    "exponential_minus_one": exponential.expm1,
    "floor": rounding.floor,
    "fma": fused.fma,
    "imag": lambda x: x.builder.constant(0, x.type),
    "is_finite": lambda x: abs(x) < math.inf,
    "log": logarithm.log,
    "log_plus_one": logarithm.log1p,
    "logistic": exponential.logistic,
    "power": power.power,
    "real": lambda x: x,
    "remainder": rounding.fmod,
    "round_nearest_afz": rounding.round_half_away,
    "round_nearest_even": rounding.round_nearest_even,
    "rsqrt": power.rsqrt,
    "sign": lambda x: select(abs(x) > 0, copy_sign(1, x), x),
    "sine": trigonometric.sin,
    "sqrt": power.sqrt,
    "tan": trigonometric.tan,
    "tanh": exponential.tanh,
}

_COMPUTE_RULES = {Kind.BOOL: _BOOLEAN, Kind.SIGNED: _INTEGER, Kind.UNSIGNED: _INTEGER, Kind.FLOAT: _FLOAT}
"""Rules from operands to result in compute form, by the operands' kind."""

_BIT_STRING_RULES: dict[str, Rule] = {
    "shift_left": integers.shift_left,
    "shift_right_arithmetic": integers.shift_right_arithmetic,
    "shift_right_logical": integers.shift_right_logical,
    "popcnt": integers.population_count,
    "count_leading_zeros": integers.count_leading_zeros,
}
"""Rules for integers that take the element's width first."""


def _total_order_key(value: Value, type: ElementType) -> Value:
    """A signed integer that orders floats from -NaN through -0 and +0 to +NaN."""
    if type in NARROW_FLOATS and NARROW_FLOATS[type].has_signed_zero:
        bits = low_bits(value, type.bits, "signed")
    else:
        x = widen(value, type)
        bits = low_bits(to_bits(x), x.type.bits, "signed")
    top = bits.type.bits - 1
    return bits ^ ((bits >> top) & ((1 << (type.bits - 1 if type.bits < 8 else top)) - 1))


def _compare(instruction: Instruction, left: Value, right: Value) -> Value:
    type = instruction.operands[0].element_type
    key = _total_order_key if type.is_float and instruction.attributes.total_order else widen
    relation = instruction.attributes.comparison_direction.lower()
    return left.builder.compare(relation, key(left, type), key(right, type))


_REGISTER_RULES: dict[str, Rule] = {
    "select": lambda _, condition, on_true, on_false: select(condition, on_true, on_false),
    "compare": _compare,
    "convert": lambda op, x: conversions.convert(x, op.operands[0].element_type, op.element_type),
    "bitcast_convert": lambda op, x: conversions.bitcast(x, op.element_type),
    "reduce_precision": lambda op, x: conversions.reduce_precision(
        x, op.element_type, op.attributes.exponent_bits, op.attributes.mantissa_bits
    ),
}
"""Rules from the instruction and its operands to the result in register form."""


def lower_elementwise(instruction: Instruction, operands: Sequence[Value]) -> Value:
    """The op on operands in register form, which may mix scalars and vectors.

    The result may be a scalar if it depends on no vector.
    """
    opcode = instruction.opcode
    type = instruction.operands[0].element_type
    if opcode in _REGISTER_RULES:
        return _REGISTER_RULES[opcode](instruction, *operands)
    if opcode in _BIT_STRING_RULES and type.is_integer:
        return narrow(_BIT_STRING_RULES[opcode](type.bits, *operands), type)
    rule = _COMPUTE_RULES.get(type.kind, {}).get(opcode)
    if opcode == "fma" and type in NARROW_FLOATS:
        rule = fused.narrow_fma
    if rule is None:
        raise UnsupportedError(f"no kernel computes {instruction!r}")
    widened = [widen(operand, type) for operand in operands]
    if suspects := instruction.attributes.tiny_operands:
        result = subnormals.apply_to_tiny(opcode, widened, suspects)
        return narrow_floats.encode_bfloat_result(result) if type is BF16 else result
    return narrow(rule(*widened), instruction.element_type)


_FLOAT_COSTS = {
    "atan2": 40,
    "cbrt": 30,
    "cosine": 24,
    "divide": 4,
    "erf": 25,
    "exponential": 15,
    "exponential_minus_one": 22,
    "log": 18,
    "log_plus_one": 28,
    "logistic": 22,
    "power": 65,
    "remainder": 18,
    "rsqrt": 9,
    "sine": 24,
    "sqrt": 5,
    "tan": 38,
    "tanh": 28,
}
_INTEGER_COSTS = {"divide": 16, "remainder": 18, "power": 30}
_OTHER_COSTS = {"clamp": 2, "reduce_precision": 8, "round_nearest_afz": 3, "sign": 3}


def _narrowing_cost(type: ElementType) -> int:
    if type not in NARROW_FLOATS:
        return 0
    return 4 if type.bits == 16 else 20


def elementwise_cost(instruction: Instruction) -> int:
    """About how many vector instructions the op takes, counting a division as four."""
    opcode = instruction.opcode
    type = instruction.operands[0].element_type
    if opcode in ("select", "bitcast_convert"):
        return 1
    cost = (_FLOAT_COSTS if type.is_float else _INTEGER_COSTS).get(opcode) or _OTHER_COSTS.get(opcode, 1)
    return cost + max(_narrowing_cost(type), _narrowing_cost(instruction.element_type))
