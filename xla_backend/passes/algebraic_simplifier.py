"""Rewrites that make a program smaller or cheaper and change no bit of any result."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.attributes import split_scatter
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.rewrite import Rule, inline, inline_elementwise
from xla_backend.hlo.traits import constant_starts, splat_value
from xla_backend.passes import broadcasts
from xla_backend.passes.base import RewritePass
from xla_backend.passes.trip_counting import trip_count

# Constants

_EXACT = (opcodes.ELEMENTWISE - APPROXIMATE_OPCODES) | {"concatenate", "pad", "reverse", "slice", "transpose"}
"""The ops that fold: they have exactly one right result."""


def _fold_constants(instruction: Instruction, most_elements: int) -> Instruction | None:
    """The op's value as a constant. Broadcasts stay, since they cost nothing in a kernel, and no memory."""
    operands = instruction.operands
    if (
        not operands
        or operands[0].opcode != "constant"
        or any(operand.opcode != "constant" for operand in operands)
    ):
        return None
    if instruction.opcode == "reshape":
        return ops.constant(operands[0].attributes.value.reshape(instruction.dimensions))
    if instruction.opcode not in _EXACT or instruction.shape.element_count > most_elements:
        return None
    return ops.constant(evaluate_constant(instruction))


# Data movement


def _keeps_order(operand: Instruction, places: Sequence[int]) -> bool:
    """Whether the dimensions that matter stay in order when dimension `i` moves to `places[i]`."""
    moved = [place for place, size in zip(places, operand.dimensions, strict=True) if size != 1]
    return moved == sorted(moved)


def _reshape(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    if operand.opcode == "reshape":
        return ops.reshape(operand.operands[0], instruction.dimensions)
    return operand if operand.shape == instruction.shape else broadcasts.past_reshape(instruction)


def _broadcast(instruction: Instruction) -> Instruction | None:
    """Leaves each broadcast with an operand that has no dimension of size one."""
    (operand,) = instruction.operands
    mapping = instruction.attributes.broadcast_dimensions
    if operand.opcode == "broadcast_in_dim":
        combined = [mapping[axis] for axis in operand.attributes.broadcast_dimensions]
        return ops.broadcast(operand.operands[0], instruction.dimensions, combined)
    if operand.shape.element_count == instruction.shape.element_count and _keeps_order(operand, mapping):
        return ops.reshape(operand, instruction.dimensions)
    if 1 not in operand.dimensions:
        return None
    kept = [axis for axis, size in enumerate(operand.dimensions) if size != 1]
    squeezed = ops.reshape(operand, [operand.dimensions[axis] for axis in kept])
    return ops.broadcast(squeezed, instruction.dimensions, [mapping[axis] for axis in kept])


def _transpose(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    permutation = instruction.attributes.permutation
    places = [permutation.index(axis) for axis in range(operand.rank)]
    if operand.opcode == "transpose":
        return ops.transpose(operand.operands[0], [operand.attributes.permutation[x] for x in permutation])
    if operand.opcode == "broadcast_in_dim":
        mapping = [places[axis] for axis in operand.attributes.broadcast_dimensions]
        return ops.broadcast(operand.operands[0], instruction.dimensions, mapping)
    return ops.reshape(operand, instruction.dimensions) if _keeps_order(operand, places) else None


def _slice(instruction: Instruction) -> Instruction | None:
    (operand,) = instruction.operands
    starts, limits, strides = map(list, instruction.attributes.slice_bounds)
    if operand.shape == instruction.shape:
        return operand
    if operand.opcode == "concatenate":
        axis = operand.attributes.dimension
        for piece in operand.operands:
            if starts[axis] >= 0 and limits[axis] <= piece.dimensions[axis]:
                return ops.slice_(piece, starts, limits, strides)
            starts[axis] -= piece.dimensions[axis]
            limits[axis] -= piece.dimensions[axis]
    return broadcasts.past_slice(instruction)


def _pad(instruction: Instruction) -> Instruction | None:
    """Negative padding, which is how the gradient of padding comes, is a slice."""
    operand, value = instruction.operands
    low, high, interior = instruction.attributes.pad_amounts
    starts = [max(-amount, 0) for amount in low]
    limits = [size + min(amount, 0) for size, amount in zip(operand.dimensions, high, strict=True)]
    if any(interior) or min(*low, *high, 0) == 0 or any(map(operator.ge, starts, limits)):
        return None
    low, high = (tuple(max(amount, 0) for amount in amounts) for amounts in (low, high))
    return ops.pad(ops.slice_(operand, starts, limits), value, low, high)


def _dynamic_slice(instruction: Instruction) -> Instruction | None:
    starts = constant_starts(instruction, instruction.dimensions)
    if starts is None:
        return broadcasts.past_slice(instruction)
    limits = [start + size for start, size in zip(starts, instruction.dimensions, strict=True)]
    return ops.slice_(instruction.operands[0], starts, limits)


def _constant_index_vector(instruction: Instruction, indices: Instruction) -> list[int] | None:
    """The only index vector of a gather or scatter, if it is a constant."""
    length = (*indices.dimensions, 1)[instruction.attributes.index_vector_dim]
    if indices.shape.element_count != length or not length:
        return None
    if indices.opcode == "constant":
        return [int(component) for component in indices.attributes.value.ravel()]
    value = splat_value(indices)
    return None if value is None else [int(value)] * length


def _gather(instruction: Instruction) -> Instruction | None:
    operand, indices = instruction.operands
    sizes = instruction.attributes.slice_sizes
    vector = _constant_index_vector(instruction, indices)
    if vector is None or 0 in sizes:
        return None
    starts = [0] * operand.rank
    for axis, start in zip(instruction.attributes.start_index_map, vector, strict=True):
        starts[axis] = min(max(start, 0), operand.dimensions[axis] - sizes[axis])
    limits = [start + size for start, size in zip(starts, sizes, strict=True)]
    return ops.reshape(ops.slice_(operand, starts, limits), instruction.dimensions)


def _scatter(instruction: Instruction) -> Instruction | None:
    """A scatter of one window at a known place is a slice and an update, which fuse."""
    attributes = instruction.attributes
    inputs, indices, updates = split_scatter(instruction.operands)
    vector = _constant_index_vector(instruction, indices)
    if vector is None:
        return None
    dropped = attributes.inserted_window_dims + attributes.input_batching_dims
    window = [updates[0].dimensions[axis] for axis in attributes.update_window_dims]
    sizes = [1 if axis in dropped else window.pop(0) for axis in range(inputs[0].rank)]
    given = dict(zip(attributes.scatter_dims_to_operand_dims, vector, strict=True))
    starts = [given.get(axis, 0) for axis in range(inputs[0].rank)]
    limits = [start + size for start, size in zip(starts, sizes, strict=True)]
    if min(starts) < 0 or any(limit > size for limit, size in zip(limits, inputs[0].dimensions, strict=True)):
        return ops.make_tuple(inputs)
    arguments = [ops.slice_(x, starts, limits) for x in inputs] + [ops.reshape(x, sizes) for x in updates]
    combined = inline_elementwise(instruction.computations[0], arguments)
    if combined is None or max(starts) >= 2**31:
        return None
    pairs = zip(inputs, combined, strict=True)
    return ops.make_tuple([ops.dynamic_update_slice(x, new, starts) for x, new in pairs])


def _case(instruction: Instruction) -> Instruction | None:
    index = splat_value(instruction.operands[0])
    branches = instruction.computations
    if index is None or instruction.has_side_effect:
        return None
    branch = branches[int(index) if 0 <= index < len(branches) else -1]
    return ops.make_tuple(inline(branch, instruction.operands[1:]))


def _while(instruction: Instruction) -> Instruction | None:
    if instruction.has_side_effect or trip_count(instruction) != 1:
        return broadcasts.past_loop(instruction)
    return ops.make_tuple(inline(instruction.computations[1], instruction.operands))


# Elementwise ops

_RIGHT_IDENTITIES = {"add": -0.0, "subtract": 0.0, "multiply": 1, "divide": 1, "or": 0, "xor": 0}


def _is_identity(instruction: Instruction, operand: Instruction) -> bool:
    value = splat_value(operand)
    identity = _RIGHT_IDENTITIES[instruction.opcode]
    if value is None or instruction.element_type.is_complex or float(value) != identity:
        return False
    has_same_sign = math.copysign(1, float(value)) == math.copysign(1, identity)
    return has_same_sign or not instruction.element_type.is_float


def _without_identity(instruction: Instruction) -> Instruction | None:
    left, right = instruction.operands
    if _is_identity(instruction, right):
        return left
    is_commutative = instruction.opcode not in ("subtract", "divide")
    return right if is_commutative and _is_identity(instruction, left) else None


def _divide(instruction: Instruction) -> Instruction | None:
    """Dividing by a power of two is multiplying by its reciprocal, where the type holds that."""
    dividend, divisor = instruction.operands
    value = splat_value(divisor)
    if value is not None and divisor.element_type.is_float:
        limits = ml_dtypes.finfo(divisor.element_type.dtype)
        fraction, exponent = math.frexp(float(value))
        if abs(fraction) == 0.5 and limits.minexp <= 1 - exponent < limits.maxexp:
            return ops.elementwise("multiply", dividend, 1 / float(value))
    return _without_identity(instruction)


def _select(instruction: Instruction) -> Instruction | None:
    predicate, on_true, on_false = instruction.operands
    value = splat_value(predicate)
    if value is not None:
        return on_true if value else on_false
    return on_true if on_true is on_false else None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_RIGHT_IDENTITIES, _without_identity),
    "broadcast_in_dim": _broadcast,
    "case": _case,
    "concatenate": broadcasts.past_concatenate,
    "convert": lambda x: x.operands[0] if x.operands[0].shape == x.shape else None,
    "divide": _divide,
    "dot_general": broadcasts.past_product,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": lambda x: x.operands[1] if x.operands[1].shape == x.shape else None,
    "gather": _gather,
    "pad": _pad,
    "reduce": broadcasts.past_reduce,
    "reshape": _reshape,
    "scatter": _scatter,
    "select": _select,
    "slice": _slice,
    "transpose": _transpose,
    "while": _while,
}


@dataclass(frozen=True)
class AlgebraicSimplifier(RewritePass):
    """Applies the rules above and folds constants, since each kind of rewrite opens the way for the other."""

    costs: PassCosts
    keeps_weights: bool = False
    """Whether no array of constants is copied, as the copy might be wider and the original stay in use."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        most_elements = 1 if self.keeps_weights else self.costs.most_folded_elements
        replacement = _fold_constants(instruction, most_elements)
        if replacement is None and instruction.opcode in _RULES:
            replacement = _RULES[instruction.opcode](instruction)
        if replacement is None and instruction.opcode in opcodes.ELEMENTWISE:
            return broadcasts.past_elementwise(instruction)
        return replacement
