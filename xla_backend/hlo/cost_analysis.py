"""A rough count of a program's work, under the names that JAX's `cost_analysis()` uses."""

from __future__ import annotations

import collections
import math

from xla_backend.hlo import convolution_calls
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.opcodes import CONTROL_FLOW, ELEMENTWISE
from xla_backend.hlo.pairwise import split_operands

TRANSCENDENTAL = frozenset(
    {
        *("atan2", "cbrt", "cosine", "erf", "exponential", "exponential_minus_one", "log", "log_plus_one"),
        *("logistic", "power", "rsqrt", "sine", "sqrt", "tan", "tanh"),
    }
)
_PARTIAL_READS = frozenset({"dynamic_slice", "gather", "slice"})
_FREE = frozenset({"constant", "get_tuple_element", "optimization_barrier", "parameter", "reshape"})
_Known = dict[tuple[Computation, bool], collections.Counter[str]]
"""The cost of each computation so far, by whether it touches memory. Many calls may share one."""


def flops_of(instruction: Instruction) -> int:
    """The arithmetic of the op itself, without its computations. Each multiply-add counts as two."""
    opcode = instruction.opcode
    attributes = instruction.attributes
    operands = instruction.operands
    count = instruction.shape.element_count
    if opcode == "dot_general":
        contracted = attributes.lhs_contracting_dimensions
        return 2 * count * math.prod(operands[0].dimensions[axis] for axis in contracted)
    if opcode == "ragged_dot":  # As if each row or term were in one group.
        return 2 * operands[0].shape.element_count * instruction.dimensions[-1]
    if opcode == "pairwise_fold":  # As if no block were skipped.
        factors, _, matrices, _ = split_operands(attributes.pairwise, operands)
        lengths = [x.dimensions[-1] for x in (*matrices, *(kept for kept, _ in factors))]
        return 2 * math.prod(attributes.pairwise.extents) * sum(lengths)
    if opcode == "dft":
        return round(5 * operands[0].shape.element_count * math.log2(operands[0].dimensions[2]))
    if opcode == "convolution":
        features = operands[1].dimensions[attributes.kernel_output_feature_dimension]
        return 2 * count * operands[1].shape.element_count // max(features, 1)
    if opcode == "convolution_call":
        size = convolution_calls.sizes(instruction)
        return 2 * math.prod(size["y"]) * math.prod(size["w"][1:])
    return count if opcode in ELEMENTWISE else attributes.flops


def _applications(instruction: Instruction) -> int:
    """How often an op runs its computations."""
    if instruction.opcode in ("reduce", "cumulative", "sort", "argsort"):
        return instruction.operands[0].shape.element_count
    if instruction.opcode == "pairwise_fold":
        return math.prod(instruction.attributes.pairwise.extents)
    if instruction.opcode == "scatter":
        return instruction.operands[-1].shape.element_count
    if instruction.opcode == "reduce_window":
        windows = instruction.shape.tuple_shapes[0].element_count
        return windows * math.prod(instruction.attributes.window_dimensions)
    return instruction.attributes.count if instruction.opcode == "tiled_call" else 1


def _bytes_accessed(instruction: Instruction) -> int:
    """What an op reads and writes. Of an array that a kernel slices or updates, only those parts count."""
    if instruction.opcode != "fusion":
        return sum(value.shape.byte_size for value in (instruction, *instruction.operands))
    (body,) = instruction.computations
    users = body.users()
    updated = len(instruction.attributes.aliases)
    total = instruction.shape.byte_size
    if updated:
        hero = users[body.parameters[0]][0]
        updates = hero.operands[-updated:] if hero.opcode == "scatter" else hero.operands[1:2]
        total = sum(update.shape.byte_size for update in updates)
    for parameter in body.parameters[updated:]:
        parts = [
            user if user.opcode in _PARTIAL_READS and user.operands[0] is parameter else parameter
            for user in users[parameter]
        ]
        total += min(parameter.shape.byte_size, sum(part.shape.byte_size for part in parts))
    return total


def _cost(instruction: Instruction, touches_memory: bool, known: _Known) -> collections.Counter[str]:
    total: collections.Counter[str] = collections.Counter()
    total["transcendentals" if instruction.opcode in TRANSCENDENTAL else "flops"] += flops_of(instruction)
    is_transparent = instruction.opcode in CONTROL_FLOW and instruction.opcode != "tiled_call"
    if touches_memory and not is_transparent and instruction.opcode not in _FREE:
        total["bytes accessed"] += _bytes_accessed(instruction)
    trips = (
        1 if touches_memory else instruction.attributes.trip_count or 1
    )  # A loop in a tile counts in full.
    for nested in instruction.computations:
        for name, amount in _computation_cost(nested, touches_memory and is_transparent, known).items():
            total[name] += amount * _applications(instruction) * trips
    return total


def _computation_cost(
    computation: Computation, touches_memory: bool, known: _Known
) -> collections.Counter[str]:
    if (computation, touches_memory) not in known:
        known[computation, touches_memory] = total = collections.Counter[str]()
        for instruction in computation.instructions:
            total.update(_cost(instruction, touches_memory, known))
    return known[computation, touches_memory]


def instruction_cost(instruction: Instruction) -> collections.Counter[str]:
    """An op's work, with that of its computations. Inside a kernel or a tiled call, none touches memory."""
    return _cost(instruction, True, {})


def estimate_cost(computation: Computation) -> dict[str, float]:
    """A program's work. A loop body or branch counts once, and a user's custom call only for its bytes."""
    total = _computation_cost(computation, True, {})
    return {name: float(total[name]) for name in ("flops", "transcendentals", "bytes accessed")}
