"""Removes work on arrays without elements, so that no kernel has an empty loop."""

from __future__ import annotations

import numpy as np

from transfer.element_type import TOKEN
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.attributes import split_reduction, split_scatter
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.hlo.rewrite import Rule
from xla_backend.passes.base import RewritePass

_PLUMBING = {"constant", "get_tuple_element", "optimization_barrier", "tuple"}
_KEPT = opcodes.CONTROL_FLOW | opcodes.OPAQUE_CALLS | _PLUMBING


def _empty(shape: Shape) -> Instruction:
    return ops.constant(np.empty(shape.dimensions, shape.element_type.dtype))


def _filled(instruction: Instruction) -> Instruction:
    """A reduction's results when it has nothing but its initial values to reduce."""
    _, initial = split_reduction(instruction.operands)
    return ops.make_tuple([ops.broadcast(value, instruction.result_dimensions, ()) for value in initial])


def _gather(instruction: Instruction) -> Instruction | None:
    """Zeros, if there is nothing to gather from. Empty index vectors only start every window at zero."""
    return ops.full(instruction.shape, 0) if 0 in instruction.operands[0].dimensions else None


def _scatter(instruction: Instruction) -> Instruction | None:
    inputs, _, updates = split_scatter(instruction.operands)
    return ops.make_tuple(inputs) if 0 in updates[0].dimensions else None


_WITH_AN_EMPTY_OPERAND: dict[str, Rule] = {
    "concatenate": lambda x: ops.concatenate(
        [operand for operand in x.operands if 0 not in operand.dimensions], x.attributes.dimension
    ),
    "convolution": lambda x: ops.full(x.shape, 0),
    "dot_general": lambda x: ops.full(x.shape, 0),
    "dynamic_update_slice": lambda x: x.operands[0],
    "gather": _gather,
    "pad": lambda x: ops.broadcast(x.operands[1], x.dimensions, ()),
    "ragged_dot": lambda x: ops.full(x.shape, 0),
    "reduce": _filled,
    "reduce_window": _filled,
    "scatter": _scatter,
}


class EmptyArrayElimination(RewritePass):
    """Makes each empty result a constant, and rewrites the ops that make something of an empty operand."""

    def run(self, module: Module) -> Module:
        shapes = (shape for x in module.entry.walk() for shape in x.result_shapes)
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
