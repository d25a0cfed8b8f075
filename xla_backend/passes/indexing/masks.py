"""Turns the sum of a row of which a mask leaves one element, as in `trace`, into a read of that element."""

from __future__ import annotations

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import S32, S64
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.indexing.replacement import replace_values
from xla_backend.passes.indexing.windows import BatchAxis, Windows


def _counted_axis(value: Instruction) -> int | None:
    """The axis along which a value counts from zero, if that is all that it does."""
    if value.opcode == "iota":
        return value.attributes.iota_dimension
    if value.opcode == "broadcast_in_dim" and (axis := _counted_axis(value.operands[0])) is not None:
        is_repeated = value.operands[0].dimensions[axis] == 1
        return None if is_repeated else value.attributes.broadcast_dimensions[axis]
    return None


def _is_level(value: Instruction, axis: int, depth: int = 3) -> bool:
    """Whether a value is evidently the same all along an axis."""
    if value.opcode == "iota":
        return value.attributes.iota_dimension != axis
    if value.opcode == "broadcast_in_dim":
        return axis not in value.attributes.broadcast_dimensions
    is_pointwise = depth > 0 and value.opcode in opcodes.ELEMENTWISE
    return is_pointwise and all(_is_level(operand, axis, depth - 1) for operand in value.operands)


def _picked(array: Instruction, axis: int, places: Instruction, zeros: Instruction) -> Instruction:
    """Along an axis, which gets the size one, the element at each of these places, or else a zero."""
    places, zeros = (ops.slice_in_dimension(x, axis, 0, 1) for x in (places, zeros))
    starts = tuple(places if each == axis else BatchAxis(each) for each in range(array.rank))
    windows = Windows(array.dimensions, starts, (1,) * array.rank, places.dimensions)
    is_inside = ops.compare(ops.convert(windows.position(axis), places.element_type), "EQ", places)
    return ops.select(is_inside, ops.reshape(windows.read(array), places.dimensions), zeros)


def _shortened(reduce: Instruction, costs: PassCosts) -> Instruction | None:
    masked = reduce.operands[0]
    if masked.opcode != "select" or len(reduce.operands) != 2 or not traits.is_zero(masked.operands[2]):
        return None
    mask, array, zeros = masked.operands
    is_sum = [x.opcode for x in traits.monoids(reduce.computations[0]) or ()] == ["add"]
    if not is_sum or mask.opcode != "compare" or mask.attributes.comparison_direction != "EQ":
        return None
    for counter, places in (mask.operands, mask.operands[::-1]):
        axis = _counted_axis(counter) if counter.element_type in (S32, S64) else None
        is_long = axis is not None and costs.shortest_picked_row <= array.dimensions[axis] < 2**31
        if axis is not None and is_long and axis in reduce.attributes.dimensions and _is_level(places, axis):
            return reduce.with_operands([_picked(array, axis, places, zeros), reduce.operands[1]])
    return None


def pick_from_masked_sums(computation: Computation, costs: PassCosts) -> Computation:
    sums = (x for x in computation.instructions if x.opcode == "reduce")
    return replace_values(computation, {x: new for x in sums if (new := _shortened(x, costs))})
