"""Turns a `reduce_window` that computes prefixes, in quadratic time, into `cumulative`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, map_body
from xla_backend.hlo.attributes import split_reduction
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.traits import is_elementwise


def expand(instruction: Instruction) -> Instruction | None:
    (body,) = instruction.computations
    initial = split_reduction(instruction.operands)[1]
    inputs, padding = _without_pads(instruction)
    direction = _scan_direction(instruction, inputs[0].dimensions, padding)
    if direction is None or not is_elementwise(body) or not is_idempotent(body, initial):
        return None
    # Every window holds the initial value at least once, and how often makes no difference.
    starts = [Array(value).broadcast_to(inputs[0].dimensions) for value in initial]
    started = map_body(body, *starts, *map(Array, inputs))
    return ops.cumulative([array.instruction for array in started], *direction, body)


def _without_pads(instruction: Instruction) -> tuple[Sequence[Instruction], ops.Pairs]:
    """The inputs and their padding. Pads that all add the initial values count as padding."""
    inputs, initial = split_reduction(instruction.operands)
    padding = instruction.attributes.padding
    amounts = {x.attributes.pad_amounts if x.opcode == "pad" else None for x in inputs}
    if len(amounts) > 1 or (shared := amounts.pop()) is None:
        return inputs, padding
    low, high, interior = shared
    if any(interior) or min((*low, *high), default=0) < 0 or any(map(any, padding)):
        return inputs, padding
    fills, starts = constant_values([x.operands[1] for x in inputs]), constant_values(initial)
    if fills is None or starts is None or [x.tobytes() for x in fills] != [x.tobytes() for x in starts]:
        return inputs, padding
    return [x.operands[0] for x in inputs], list(zip(low, high, strict=True))


def _scan_direction(
    instruction: Instruction, sizes: Sequence[int], paddings: ops.Pairs
) -> tuple[int, bool] | None:
    """The dimension whose prefixes the windows are, and whether they are its suffixes instead."""
    attributes = instruction.attributes
    steps = (*attributes.window_strides, *attributes.base_dilations, *attributes.window_dilations)
    windows = list(zip(attributes.window_dimensions, map(tuple, paddings), strict=True))
    axes = [axis for axis, window in enumerate(windows) if window != (1, (0, 0))]
    if len(axes) != 1 or any(step != 1 for step in steps):
        return None
    (axis,) = axes
    size, padding = windows[axis]
    if size < sizes[axis] or padding not in ((size - 1, 0), (0, size - 1)):
        return None
    return axis, padding[0] == 0


def constant_values(scalars: Sequence[Instruction]) -> list[np.ndarray] | None:
    """Their values, if they follow from constants alone."""
    if any(source.opcode in ("parameter", "get_tuple_element") for source in post_order(scalars)):
        return None
    return evaluate(Computation([], scalars), [])


def is_idempotent(body: Computation, initial: Sequence[Instruction]) -> bool:
    """Whether the initial values are constants that the body combines with themselves into themselves."""
    values = constant_values(initial)
    return values is not None and all(map(np.array_equal, evaluate(body, values * 2), values))
