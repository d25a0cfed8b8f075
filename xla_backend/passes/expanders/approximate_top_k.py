"""The `ApproxTopK` custom call, answered exactly."""

from __future__ import annotations

from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, make_tuple, unpack
from xla_backend.hlo.ir import Instruction
from xla_backend.support.errors import InvalidArgumentError


def expand(instruction: Instruction) -> Instruction:
    """A `top_k` or a sort. The inputs' initial values, which follow them, only matter to an estimate."""
    shapes = instruction.shape.tuple_shapes
    inputs = instruction.operands[: len(shapes)]
    axis = int(dict(instruction.attributes.config).get("reduction_dim", -1))
    _check(instruction, axis)
    count = shapes[0].dimensions[axis]
    direction = _plain_direction(instruction, axis)
    if direction is None:
        ordered = ops.unpack(ops.sort(inputs, axis, instruction.computations[0]))
        return ops.make_tuple([ops.slice_in_dimension(array, axis, 0, count) for array in ordered])
    swap = list(range(inputs[0].rank))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    keys = Array(inputs[0]).transpose(*swap)
    values, indices = unpack(ops.top_k((keys if direction == "GT" else -keys).instruction, count))
    values = values if direction == "GT" else -values
    return make_tuple([values.transpose(*swap), indices.transpose(*swap).astype(shapes[1].element_type)])


def _check(instruction: Instruction, axis: int) -> None:
    shapes, operands = instruction.shape.tuple_shapes, instruction.operands
    if not shapes or len(operands) != 2 * len(shapes) or len(instruction.computations) != 1:
        raise InvalidArgumentError(f"{instruction!r} needs a comparator, and two operands for each result")
    sizes, kept = operands[0].dimensions, shapes[0].dimensions
    if not (0 <= axis < len(sizes) == len(kept) and kept[axis] <= sizes[axis]):
        raise InvalidArgumentError(f"{instruction!r} cannot shorten the dimension {axis}")


def _plain_direction(instruction: Instruction, axis: int) -> str | None:
    """GT or LT, if the call asks for just the largest or smallest floats and their indices."""
    (comparator,) = instruction.computations
    (test,) = comparator.results
    compares_keys = test.opcode == "compare" and test.operands == comparator.parameters[:2]
    if len(instruction.operands) != 4 or not compares_keys:
        return None
    keys, indices = instruction.operands[:2]
    are_positions = indices.opcode == "iota" and indices.attributes.iota_dimension == axis
    is_plain = keys.element_type.is_float and are_positions
    direction = test.attributes.comparison_direction
    return direction if is_plain and direction in ("GT", "LT") else None
