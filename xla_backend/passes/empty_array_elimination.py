"""Removes work on arrays without elements, so that no kernel has an empty loop."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from transfer.element_type import TOKEN
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.hlo.rewrite import Rule
from xla_backend.passes.base import RewritePass

_KEPT = (
    opcodes.CONTROL_FLOW
    | opcodes.OPAQUE_CALLS
    | {
        "constant",
        "get_tuple_element",
        "optimization_barrier",
        "tuple",
    }
)


def _empty(shape: Shape) -> Instruction:
    return ops.constant(np.empty(shape.dimensions, shape.element_type.dtype))


def _filled(instruction: Instruction) -> Instruction:
    """A reduction's results when it has nothing but its initial values to reduce."""
    initial = instruction.operands[len(instruction.operands) // 2 :]
    dimensions = instruction.shape.tuple_shapes[0].dimensions
    return ops.make_tuple([ops.broadcast(value, dimensions, ()) for value in initial])


def _gather(instruction: Instruction) -> Instruction | None:
    """Index vectors may be empty; then every window starts at zero."""
    return ops.full(instruction.shape, 0) if 0 in instruction.operands[0].dimensions else None


def _scatter(instruction: Instruction) -> Instruction | None:
    count = len(instruction.operands) // 2
    has_work = 0 not in instruction.operands[-1].dimensions
    return None if has_work else ops.make_tuple(instruction.operands[:count])


_WITH_AN_EMPTY_OPERAND: dict[str, Rule] = {
    "concatenate": lambda x: ops.concatenate(
        [operand for operand in x.operands if 0 not in operand.dimensions], x.attributes.dimension
    ),
    "convolution": lambda x: ops.full(x.shape, 0),
    "dot_general": lambda x: ops.full(x.shape, 0),
    "dynamic_update_slice": lambda x: x.operands[0],
    "gather": _gather,
    "pad": lambda x: ops.broadcast(x.operands[1], x.dimensions, ()),
    "reduce": _filled,
    "reduce_window": _filled,
    "scatter": _scatter,
}


@dataclass(frozen=True)
class EmptyArrayElimination(RewritePass):
    def run(self, module: Module) -> Module:
        shapes = (shape for x in module.entry.walk() for shape in x.shape.tuple_shapes or (x.shape,))
        return super().run(module) if any(0 in shape.dimensions for shape in shapes) else module

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        shape = instruction.shape
        if instruction.opcode in _KEPT or shape.element_type is TOKEN:
            return None
        if 0 in shape.dimensions:
            return _empty(shape)
        if shape.is_tuple and all(0 in element.dimensions for element in shape.tuple_shapes):
            return ops.make_tuple(list(map(_empty, shape.tuple_shapes)))
        rule = _WITH_AN_EMPTY_OPERAND.get(instruction.opcode)
        if rule and any(0 in operand.dimensions for operand in instruction.operands):
            return rule(instruction)
        return None
