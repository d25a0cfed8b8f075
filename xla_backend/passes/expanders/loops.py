"""Loops over arrays, written as Python functions.

Computations are closed, so a body must get every array that it uses as a carry or an invariant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from transfer.element_type import S32
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, constant, unpack

Index = Array | int
"""A number in an unrolled loop, and otherwise an s32 scalar."""
Body = Callable[..., Sequence[Array]]


def while_loop(
    condition: Callable[..., Array], body: Body, carries: Sequence[Array], invariants: Sequence[Array] = ()
) -> list[Array]:
    """A loop. Both functions take the carries and then the invariants; the body gives the next carries."""
    operands = [array.instruction for array in (*carries, *invariants)]
    shapes = [operand.shape for operand in operands]
    test = ops.trace(lambda *values: condition(*map(Array, values)).instruction, shapes)
    step = ops.trace(lambda *values: [array.instruction for array in body(*map(Array, values))], shapes)
    return unpack(ops.while_(test, step, operands))


def for_loop(
    count: int, body: Body, carries: Sequence[Array], invariants: Sequence[Array] = (), unroll: bool = False
) -> list[Array]:
    """A loop of `count` trips. The body takes an `Index`, the carries and the invariants."""
    if unroll or count <= 1:
        for index in range(count):
            carries = body(index, *carries, *invariants)
        return list(carries)
    return while_loop(
        lambda index, *_: index < count,
        lambda index, *arrays: [index + 1, *body(index, *arrays)],
        [constant(0, S32), *carries],
        invariants,
    )[1:]


def window(array: Array, axis: int, start: Index, size: int = 1) -> Array:
    """`size` places along an axis, all of them inside the array."""
    if isinstance(start, int):
        return array[(slice(None),) * axis + (slice(start, start + size),)]
    starts = [start.instruction if each == axis else 0 for each in range(array.rank)]
    sizes = [size if each == axis else whole for each, whole in enumerate(array.shape)]
    return Array(ops.dynamic_slice(array.instruction, starts, sizes))


def with_window(array: Array, axis: int, start: Index, update: Array) -> Array:
    """The array with `update` in place of the window from `start` along an axis."""
    if update.shape == array.shape:
        return update
    offset = start if isinstance(start, int) else start.instruction
    starts = [offset if each == axis else 0 for each in range(array.rank)]
    return Array(ops.dynamic_update_slice(array.instruction, update.instruction, starts))
