"""Constants, elementwise ops and bitcasts."""

from __future__ import annotations

from transfer.element_type import ELEMENT_TYPES, PRED, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.constants import read_constant
from xla_backend.importer.rules import derived_math
from xla_backend.importer.scope import Op, Rule
from xla_backend.support.errors import UnsupportedError


def _same_op(opcode: str) -> Rule:
    return lambda op: Instruction(opcode, op.shapes[0], op.operands)


def _constant(op: Op) -> Instruction:
    value = read_constant(op.mlir, op.shape)
    constant = Instruction("constant", Shape(op.shape.element_type, value.shape), (), {"value": value})
    return constant if value.ndim else ops.broadcast(constant, op.shape.dimensions, ())


def _compare(op: Op) -> Instruction:
    lhs, rhs = op.operands
    total_order = lhs.element_type.is_float and op.enum("compare_type") == "TOTALORDER"
    return ops.compare(lhs, op.enum("comparison_direction"), rhs, total_order)


def _unsigned(element_type: ElementType) -> ElementType:
    if element_type is not PRED and f"u{element_type.bits}" not in ELEMENT_TYPES:
        raise UnsupportedError(f"no integer type has the {element_type.bits} bits of {element_type}")
    return PRED if element_type is PRED else ELEMENT_TYPES[f"u{element_type.bits}"]


def _bitcast_convert(op: Op) -> Instruction:
    operand = op.operands[0]
    source, target = operand.element_type, op.shape.element_type
    if source.bits == target.bits and not source.is_complex and not target.is_complex:
        return ops.bitcast_convert(operand, target)
    if min(source.bits, target.bits) >= 8:
        return ops.reinterpret(operand, op.shape)
    # Elements narrower than a byte are stored apart, so shifts pack them, the first one lowest.
    packs = source.bits < target.bits
    wide = _unsigned(target if packs else source)
    dimensions = operand.dimensions if packs else op.shape.dimensions
    last = len(dimensions) - 1
    places = ops.iota(Shape(wide, dimensions), last)
    shifts = ops.elementwise("multiply", places, min(source.bits, target.bits))
    bits = ops.bitcast_convert(operand, _unsigned(source))
    if packs:
        shifted = ops.elementwise("shift_left", ops.convert(bits, wide), shifts)
        bits = ops.reduce_with("or", shifted, 0, [last])
    else:
        bits = ops.elementwise("shift_right_logical", ops.broadcast(bits, dimensions, range(last)), shifts)
        bits = ops.convert(ops.elementwise("and", bits, 2**target.bits - 1), _unsigned(target))
    return ops.bitcast_convert(bits, target)


RULES: dict[str, Rule] = {
    **{opcode: _same_op(opcode) for opcode in opcodes.UNARY | opcodes.BINARY},
    "bitcast_convert": _bitcast_convert,
    "clamp": lambda op: ops.elementwise("clamp", *op.operands),
    "compare": _compare,
    "constant": _constant,
    "convert": lambda op: ops.convert(op.operands[0], op.shape.element_type),
    "exp2": lambda op: derived_math.exp2(op.operands[0]),
    "fma": _same_op("fma"),
    "log2": lambda op: derived_math.log2(op.operands[0]),
    "reduce_precision": lambda op: ops.reduce_precision(
        op.operands[0], op.value("exponent_bits"), op.value("mantissa_bits")
    ),
    "select": lambda op: ops.select(*op.operands),
    "chlo.erf": _same_op("erf"),
    "mhlo.erf": _same_op("erf"),
    "sdy.constant": _constant,
}
