"""Simplifications that move a broadcast past its users, so that what it repeats is never stored.

`vmap` broadcasts a condition to the arrays that it chooses between, and a gradient keeps that of each trip.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.attributes import dot_sides, split_reduction
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import substitute


def _varying_axes(arrays: Iterable[Instruction], *more: int) -> list[int] | None:
    """The axes along which any of some arrays may vary, and some more, if all arrays are broadcasts."""
    axes = set(more)
    for array in arrays:
        if array.opcode != "broadcast_in_dim":
            return None
        axes.update(array.attributes.broadcast_dimensions)
    return sorted(axes)


def _compact(broadcast: Instruction, axes: Sequence[int]) -> Instruction:
    """A broadcast with only these axes, among which are all that its operand has."""
    mapping = (axes.index(axis) for axis in broadcast.attributes.broadcast_dimensions)
    return ops.broadcast(broadcast.operands[0], [broadcast.dimensions[axis] for axis in axes], mapping)


def _repeats(array: Instruction, axes: Collection[int]) -> bool:
    """Whether a large array has a longer axis than one beside these."""
    return not traits.is_small(array) and any(
        n > 1 for axis, n in enumerate(array.dimensions) if axis not in axes
    )


def past_elementwise(instruction: Instruction) -> Instruction | None:
    """An op on broadcasts is done before the axes are added that all its operands lack."""
    axes = _varying_axes(instruction.operands)
    if axes is None:
        return None
    mappings = {operand.attributes.broadcast_dimensions for operand in instruction.operands} - {()}
    if len(mappings) == 1:
        axes = list(mappings.pop())
    elif mappings and not _repeats(instruction, axes):
        return None
    shape = Shape(instruction.element_type, tuple(instruction.dimensions[axis] for axis in axes))
    small = instruction.changed(shape, [_compact(operand, axes) for operand in instruction.operands])
    return ops.broadcast(small, instruction.dimensions, axes)


def past_reshape(reshape: Instruction) -> Instruction | None:
    """For a broadcast of a scalar, or a reshape that only adds and drops axes of size one."""
    (operand,) = reshape.operands
    if operand.opcode != "broadcast_in_dim":
        return None
    (source,) = operand.operands
    old, new = ([(axis, n) for axis, n in enumerate(x.dimensions) if n != 1] for x in (operand, reshape))
    if source.rank and ([n for _, n in old] != [n for _, n in new] or 1 in source.dimensions):
        return None
    places = {before: after for (before, _), (after, _) in zip(old, new, strict=False)}
    return ops.broadcast(
        source, reshape.dimensions, (places[x] for x in operand.attributes.broadcast_dimensions)
    )


def past_slice(read: Instruction) -> Instruction | None:
    """For a static or a dynamic one."""
    operand = read.operands[0]
    if operand.opcode != "broadcast_in_dim" or 1 in operand.operands[0].dimensions:
        return None
    (source,) = operand.operands
    axes = operand.attributes.broadcast_dimensions
    if read.opcode == "slice":
        source = ops.slice_(
            source, *([bounds[axis] for axis in axes] for bounds in read.attributes.slice_bounds)
        )
    elif axes:
        starts = traits.start_operands(read)
        source = ops.dynamic_slice(source, [starts[x] for x in axes], [read.dimensions[x] for x in axes])
    return ops.broadcast(source, read.dimensions, axes)


def past_concatenate(joined: Instruction) -> Instruction | None:
    dimension = joined.attributes.dimension
    axes = _varying_axes(joined.operands, dimension)
    if axes is None or not _repeats(joined, axes):
        return None
    pieces = [_compact(piece, axes) for piece in joined.operands]
    return ops.broadcast(ops.concatenate(pieces, axes.index(dimension)), joined.dimensions, axes)


def past_reduce(reduce: Instruction) -> Instruction | None:
    """Results that would be equal are reduced once."""
    inputs, initial = split_reduction(reduce.operands)
    reduced = reduce.attributes.dimensions
    axes = _varying_axes(inputs, *reduced)
    if axes is None or not _repeats(inputs[0], axes):
        return None
    kept = [axis for axis in range(inputs[0].rank) if axis not in reduced]
    small = ops.reduce(
        [_compact(x, axes) for x in inputs], initial, map(axes.index, reduced), *reduce.computations
    )
    mapping = [kept.index(axis) for axis in axes if axis in kept]
    return ops.make_tuple([ops.broadcast(x, reduce.result_dimensions, mapping) for x in ops.unpack(small)])


def past_product(dot: Instruction) -> Instruction | None:
    """Rows or columns that would be equal are multiplied once."""
    operands = list(dot.operands)
    kept = list(range(dot.rank))
    attributes = {}
    first_free = len(dot.attributes.lhs_batching_dimensions)
    for number, side in enumerate(dot_sides(dot)):
        axes = _varying_axes([operands[number]], *side.batching, *side.contracting)
        if axes is not None and _repeats(operands[number], axes):
            operands[number] = _compact(operands[number], axes)
            repeated = {place for place, axis in enumerate(side.free, first_free) if axis not in axes}
            kept = [place for place in kept if place not in repeated]
            prefix = ("lhs", "rhs")[number]
            attributes[f"{prefix}_batching_dimensions"] = tuple(map(axes.index, side.batching))
            attributes[f"{prefix}_contracting_dimensions"] = tuple(map(axes.index, side.contracting))
        first_free += len(side.free)
    if not attributes:
        return None
    shape = Shape(dot.element_type, tuple(dot.dimensions[axis] for axis in kept))
    return ops.broadcast(dot.changed(shape, operands, None, None, **attributes), dot.dimensions, kept)


def _stack_axes(loop: Instruction, number: int) -> list[int] | None:
    """The axes that a carry needs, if the loop only writes into it what repeats along the others."""
    body = loop.computations[1]
    update = body.results[number]
    if update.opcode != "dynamic_update_slice" or update.operands[0] is not body.parameters[number]:
        return None
    new = update.operands[1]
    cut = (axis for axis in range(update.rank) if new.dimensions[axis] < update.dimensions[axis])
    axes = _varying_axes([loop.operands[number], new], *cut)
    if axes is None or not _repeats(update, axes) or body.results.count(update) > 1:
        return None
    condition = loop.computations[0]
    carries = body.parameters[number], condition.parameters[number], update
    uses = [y for x in loop.computations for user in x.instructions for y in user.operands if y in carries]
    return axes if len(uses) == 1 and body.parameters[number] not in body.results else None


def _is_only_sliced(loop: Instruction, number: int) -> bool:
    parameters = [computation.parameters[number] for computation in loop.computations]
    users = (
        x for each in loop.computations for x in each.instructions if not {*x.operands}.isdisjoint(parameters)
    )
    return all(user.opcode == "dynamic_slice" for user in users)


def past_loop(loop: Instruction) -> Instruction | None:
    """A loop fills a stack of broadcasts without their repeats, and takes its slices of one before them."""
    condition, body = loop.computations
    count = len(body.results)
    compacted: dict[int, list[int]] = {}
    for number, operand in enumerate(loop.operands):
        axes = _varying_axes([operand])
        if axes is None or not _repeats(operand, axes):
            continue
        if number < count and (stack_axes := _stack_axes(loop, number)):
            compacted[number] = stack_axes
        elif number >= count and _is_only_sliced(loop, number):
            compacted[number] = axes
    if not compacted or loop.has_side_effect:
        return None
    operands = [_compact(x, compacted[n]) if n in compacted else x for n, x in enumerate(loop.operands)]
    condition, body = (_taking(x, operands, compacted, x is body) for x in (condition, body))
    results = ops.unpack(ops.while_(condition, body, operands))
    for number in compacted.keys() & range(count):
        results[number] = ops.broadcast(results[number], loop.operands[number].dimensions, compacted[number])
    return ops.make_tuple(results)


def _taking(
    computation: Computation, operands: Sequence[Instruction], compacted: dict[int, list[int]], is_body: bool
) -> Computation:
    """A loop's condition or body, for operands of which some have only certain axes."""
    parameters, results = list(computation.parameters), list(computation.results)
    replaced = {}
    for number, axes in compacted.items():
        old, parameters[number] = parameters[number], ops.parameter(operands[number].shape)
        replaced[old] = ops.broadcast(parameters[number], old.dimensions, axes)
        if is_body and number < len(results):
            _, new, *starts = results[number].operands
            update = ops.dynamic_update_slice(
                parameters[number], _compact(new, axes), [starts[x] for x in axes]
            )
            results[number] = update.changed(location=results[number].location)
    order = computation.instructions[len(parameters) :]
    return substitute(Computation(computation.parameters, results, order), replaced, parameters, order)
