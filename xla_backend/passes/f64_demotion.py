"""For devices without f64: refuses a program that has it, or computes in f32 instead.

Wherever the bits of an f64 can be seen, as in an argument or a result, integer ops convert them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transfer.element_type import C128, F32, F64, S32, U32, U64
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, where
from xla_backend.hlo.ir import Computation, Instruction, Module, map_arrays
from xla_backend.hlo.opcodes import OPAQUE_CALLS
from xla_backend.hlo.rewrite import append_new
from xla_backend.passes.base import HloPass
from xla_backend.support.errors import UnsupportedError

_EXTRA_BITS = 52 - 23
_EXTRA_BIAS = 1023 - 127
_INFINITY_32, _INFINITY_64 = 0xFF << 23, 0x7FF << 52


def _narrowed(bits: Array) -> Array:
    """The f32 nearest to the f64 that a u64 holds."""
    magnitude = bits & (2**63 - 1)
    exponent = (magnitude >> 52).astype(S32) - _EXTRA_BIAS
    mantissa = (magnitude & (2**52 - 1)) | 2**52
    dropped = (apply("clamp", 0, 1 - exponent, 26) + _EXTRA_BITS).astype(U64)
    almost_half = apply("shift_left", 1, dropped - 1) - 1
    rounded = ((mantissa + almost_half + ((mantissa >> dropped) & 1)) >> dropped).astype(U32)
    # The leading bit of a normal mantissa adds one to the exponent's field.
    code = apply("minimum", (apply("clamp", 0, exponent - 1, 254).astype(U32) << 23) + rounded, _INFINITY_32)
    code = where(magnitude > _INFINITY_64, _INFINITY_32 | 1 << 22, code)
    return Array(ops.bitcast_convert((code | ((bits >> 63).astype(U32) << 31)).instruction, F32))


def _widened(number: Array) -> Array:
    """The bits of the f64 that equals an f32."""
    bits = Array(ops.bitcast_convert(number.instruction, U32))
    magnitude = bits & (2**31 - 1)
    subnormal_shift = apply("maximum", apply("count_leading_zeros", magnitude), 8) - 8
    bias = (_EXTRA_BIAS - subnormal_shift).astype(U64) << 52
    code = (magnitude << subnormal_shift).astype(U64) << _EXTRA_BITS
    code = where(magnitude >= _INFINITY_32, code | _INFINITY_64, where(magnitude == 0, code, code + bias))
    return code | ((bits >> 31).astype(U64) << 63)


def _from_memory(value: Instruction) -> Instruction:
    """The demoted form of an array that has its true type."""
    if value.element_type is not F64:
        return value
    return _narrowed(Array(ops.reinterpret(value, Shape(U64, value.dimensions)))).instruction


def _to_memory(value: Instruction, shape: Shape) -> Instruction:
    return ops.reinterpret(_widened(Array(value)).instruction, shape) if shape.element_type is F64 else value


def _demoted(shape: Shape) -> Shape:
    return map_arrays(shape, lambda x: Shape(F32, x.dimensions) if x.element_type is F64 else x)


def _demote_op(x: Instruction, operands: Sequence[Instruction], bodies: Sequence[Computation]) -> Instruction:
    if x.opcode == "constant" and x.element_type is F64:
        with np.errstate(all="ignore"):
            return ops.constant(x.attributes.value.astype(np.float32))
    if x.opcode == "get_tuple_element" and x.operands[0].opcode in OPAQUE_CALLS:
        return _from_memory(x.with_operands(operands))
    if x.opcode in OPAQUE_CALLS or x.opcode in ("bitcast_convert", "reinterpret"):
        true = [_to_memory(new, old.shape) for new, old in zip(operands, x.operands, strict=True)]
        if x.opcode not in OPAQUE_CALLS and F64 in (x.element_type, x.operands[0].element_type):
            return _from_memory(ops.reinterpret(true[0], x.shape))
        return x.with_operands(true)
    if x.opcode == "convert":
        return ops.convert(operands[0], _demoted(x.shape).element_type)
    return x.changed(_demoted(x.shape), operands, bodies)


def _has_f64(instruction: Instruction) -> bool:
    return any(x.element_type in (F64, C128) for x in (instruction, *instruction.operands))


@dataclass(frozen=True)
class F64Demotion(HloPass):
    """Demotes f64 if that `is_allowed`, or else refuses it. Complex numbers must be decomposed first."""

    is_allowed: bool

    def run(self, module: Module) -> Module:
        users = [x for x in module.entry.walk() if _has_f64(x)]
        if not users:
            return module
        if not self.is_allowed:
            culprit = min(users, key=lambda x: (not x.location, -len(x.operands)))
            raise UnsupportedError(
                f"this device has no f64, which {culprit!r} needs: use f32, or set XLA_BACKEND_DEMOTE_F64=1 "
                "to have f64 computed in f32"
            )

        @functools.cache
        def demote(computation: Computation, is_entry: bool = False) -> Computation:
            parameters = [x if is_entry else ops.parameter(_demoted(x.shape)) for x in computation.parameters]
            copies = dict(zip(computation.parameters, map(_from_memory, parameters), strict=True))
            order: dict[Instruction, None] = {}
            for x in computation.instructions[len(parameters) :]:
                copies[x] = _demote_op(x, [copies[y] for y in x.operands], list(map(demote, x.computations)))
                append_new(order, [copies[x]], x.location)
            results = [_to_memory(copies[x], x.shape) if is_entry else copies[x] for x in computation.results]
            return Computation(parameters, results, order)

        return dataclasses.replace(module, entry=demote(module.entry, True))
