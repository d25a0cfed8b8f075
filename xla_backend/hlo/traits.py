"""Questions about instructions and computations that passes, the buffer plan and lowering all ask.

The sizes here decide what an op *is* to each of them, so they are the same for every target.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from xla_backend.hlo import opcodes
from xla_backend.hlo.ir import Computation, Instruction

VIEWS = frozenset({"reshape", "reinterpret"})
"""Ops whose result is their operand's memory."""

_HEROES = frozenset({"argsort", "cumulative", "dft", "pairwise_fold", "reduce_window"} | opcodes.PRODUCTS)
_READS = frozenset({"dynamic_slice", "gather", "slice"})
_FREE_FORM_ATTRIBUTES = frozenset({"convolution_call", "custom_call"})
_MONOIDS = frozenset({"add", "and", "maximum", "minimum", "multiply", "or", "xor"})
_NEVER_ROUND = frozenset({"abs", "clamp", "maximum", "minimum", "negate", "select"})
_LONGEST_UNROLLED_REDUCTION = 4
_LONGEST_SMALL_REDUCTION = 8
_LARGEST_REBUILT_ARRAY = 16
"""Updating so few elements in place, at a computed index, would move them from registers to memory."""
_LARGEST_COMPARED_CONSTANT = 1 << 16
"""Constants of more bytes than this count as equal only if they are one array."""
_NO_OPERANDS = range(0)
SMALL_ELEMENT_COUNT = 64
"""Arrays up to this size live in registers or on the stack."""


def is_small(instruction: Instruction) -> bool:
    return instruction.shape.element_count <= SMALL_ELEMENT_COUNT


def splat_value(instruction: Instruction) -> Any:
    """The constant that all elements equal, as an array of rank 0; None if there is none."""
    while instruction.opcode in ("broadcast_in_dim", "reshape"):
        instruction = instruction.operands[0]
    if instruction.opcode == "constant" and instruction.shape.element_count == 1:
        return instruction.attributes.value.reshape(())
    return None


def is_zero(instruction: Instruction) -> bool:
    """Whether all elements are known to be zeros, of either sign."""
    return bool(splat_value(instruction) == 0)


def viewed(value: Instruction) -> Instruction:
    """The array of which a value is a view."""
    while value.opcode in VIEWS:
        value = value.operands[0]
    return value


def reads_part(instruction: Instruction, divisor: int) -> bool:
    """Whether this is a slice or gather of at most so small a part of its operand."""
    if instruction.opcode not in _READS:
        return False
    return instruction.shape.element_count * divisor <= instruction.operands[0].shape.element_count


def pads_little_with_zeros(instruction: Instruction, divisor: int, fewest_elements: int) -> bool:
    """Whether this puts its operand whole into a large array of zeros, of which it is so small a part."""
    if instruction.opcode != "pad" or not is_zero(instruction.operands[1]):
        return False
    low, high, interior = instruction.attributes.pad_amounts
    least = max(fewest_elements, instruction.operands[0].shape.element_count * divisor)
    return instruction.shape.element_count >= least and not any(interior) and min(*low, *high) >= 0


def start_operands(instruction: Instruction) -> Sequence[Instruction]:
    """The scalars that place the window of a dynamic slice or update, one for each dimension."""
    return instruction.operands[len(instruction.operands) - instruction.operands[0].rank :]


def constant_starts(instruction: Instruction, sizes: Sequence[int]) -> list[int] | None:
    """Where the window of a dynamic slice or update lies once clamped, if that is known."""
    starts = []
    limits = instruction.operands[0].dimensions
    for start, size, limit in zip(start_operands(instruction), sizes, limits, strict=True):
        value = 0 if size == limit else splat_value(start)
        if value is None:
            return None
        starts.append(min(max(int(value), 0), limit - size))
    return starts


def reduced_count(reduce: Instruction) -> int:
    """How many elements go into each result."""
    return math.prod(reduce.operands[0].dimensions[axis] for axis in reduce.attributes.dimensions)


def is_unrolled(instruction: Instruction) -> bool:
    """Whether this is a reduction so short that it counts as a few elementwise ops."""
    if instruction.opcode != "reduce":
        return False
    is_tiny = instruction.shape.tuple_shapes[0].element_count <= SMALL_ELEMENT_COUNT
    longest = _LONGEST_SMALL_REDUCTION if is_tiny else _LONGEST_UNROLLED_REDUCTION
    return reduced_count(instruction) <= longest


def in_place_operands(instruction: Instruction) -> range:
    """The operands that a scatter or a dynamic update writes into, one for each result.

    An update that rewrites most of its array anyway, or an array in registers, makes a new array instead.
    """
    if instruction.opcode == "scatter":
        return range(len(instruction.operands) // 2)
    count = instruction.shape.element_count
    if instruction.opcode != "dynamic_update_slice" or count <= _LARGEST_REBUILT_ARRAY:
        return _NO_OPERANDS
    update = instruction.operands[1]
    is_most = 2 * update.shape.element_count > count
    return range(0 if is_most and constant_starts(instruction, update.dimensions) is not None else 1)


def updated_operands(instruction: Instruction) -> Sequence[Instruction]:
    """The arrays that an update or a loop overwrites, so that it has to copy any that is read later."""
    count = len(
        instruction.result_shapes if instruction.opcode == "while" else in_place_operands(instruction)
    )
    return instruction.operands[:count]


def new_values(update: Instruction) -> Instruction:
    """What a dynamic update writes, or the last of a scatter's updates."""
    return update.operands[1 if update.opcode == "dynamic_update_slice" else -1]


def reads_before_writing(update: Instruction) -> bool:
    """Whether an update in place writes one element per array, after it has read all that it needs."""
    return new_values(update).shape.element_count == 1


def is_hero(instruction: Instruction) -> bool:
    """Whether the op has loops of its own, which its fusion is built around."""
    if instruction.opcode in _HEROES:
        return True
    if instruction.opcode == "reduce":
        return not is_unrolled(instruction)
    return bool(in_place_operands(instruction))


def hero_of(fusion: Instruction) -> Instruction | None:
    """The first op in a fusion that has loops of its own."""
    return next(filter(is_hero, fusion.computations[0].instructions), None)


def is_elementwise(body: Computation) -> bool:
    """Whether a computation on scalars means the same on each element of arrays."""
    allowed = opcodes.ELEMENTWISE | {"constant", "parameter"}
    return all(x.opcode in allowed and not x.rank for x in body.instructions)


def monoids(body: Computation) -> list[Instruction] | None:
    """The commutative, associative op that joins each pair of a body's values, if that is all it does."""
    count = len(body.results)
    for number, result in enumerate(body.results):
        if result.opcode not in _MONOIDS or {*result.operands} != {*body.parameters[number::count]}:
            return None
    return list(body.results)


def rounds(body: Computation) -> bool:
    """Whether a body computes new floats, as opposed to picking among those that it is given."""
    elementwise = (x for x in body.walk() if x.opcode in opcodes.ELEMENTWISE)
    return any(x.element_type.is_float and x.opcode not in _NEVER_ROUND for x in elementwise)


def loops(body: Computation) -> bool:
    """Whether a body has a loop, which may never end on values that the program does not give it."""
    return any(x.opcode == "while" for x in body.walk())


def epochs(computation: Computation) -> dict[Instruction, int]:
    """How many optimisation barriers each instruction follows, or is. Nothing merges across one."""
    counts = itertools.accumulate(int(x.opcode == "optimization_barrier") for x in computation.instructions)
    return dict(zip(computation.instructions, counts, strict=True))


def attribute_key(instruction: Instruction) -> Hashable:
    """A key for what the attributes and computations mean. It leaves out the opcode, shape and operands."""
    if instruction.opcode in opcodes.BINARY:
        return None
    if not instruction.attributes and not instruction.computations:
        return ()
    if instruction.opcode == "constant":
        value = instruction.attributes.value
        return value.tobytes() if value.nbytes <= _LARGEST_COMPARED_CONSTANT else id(value)
    attributes = instruction.attributes
    if instruction.opcode == "native_call":
        op = attributes.native_op
        return op.opcode, op.shape, attribute_key(op)
    key: Hashable = tuple(attributes.items())
    if instruction.opcode == "call":
        return key, instruction.computations  # Spelling out callees that call others may never end.
    if instruction.opcode in _FREE_FORM_ATTRIBUTES or opcodes.is_own(instruction.opcode):
        # Text tells apart numbers that compare equal, such as 1 and 1.0, or 0.0 and -0.0.
        key = key, repr(attributes)
    return (key, *map(structure_key, instruction.computations))


def structure_key(computation: Computation) -> Hashable:
    """A key that is equal for computations that are the same but for their source lines."""
    numbers = {instruction: number for number, instruction in enumerate(computation.instructions)}
    described = [
        (x.opcode, x.shape, attribute_key(x), *map(numbers.__getitem__, x.operands)) for x in numbers
    ]
    return (*described, *[numbers[result] for result in computation.results])
