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
    direction = _scan_direction(instruction)
    (body,) = instruction.computations
    inputs, initial = split_reduction(instruction.operands)
    if direction is None or not is_elementwise(body) or not _is_idempotent(body, initial):
        return None
    # Every window holds the initial value at least once, and how often makes no difference.
    starts = [Array(value).broadcast_to(inputs[0].dimensions) for value in initial]
    started = map_body(body, *starts, *map(Array, inputs))
    return ops.cumulative([array.instruction for array in started], *direction, body)


def _scan_direction(instruction: Instruction) -> tuple[int, bool] | None:
    """The dimension whose prefixes the windows are, and whether they are its suffixes instead."""
    attributes = instruction.attributes
    steps = (*attributes.window_strides, *attributes.base_dilations, *attributes.window_dilations)
    windows = list(zip(attributes.window_dimensions, map(tuple, attributes.padding), strict=True))
    axes = [axis for axis, window in enumerate(windows) if window != (1, (0, 0))]
    if len(axes) != 1 or any(step != 1 for step in steps):
        return None
    (axis,) = axes
    size, padding = windows[axis]
    if size < instruction.operands[0].dimensions[axis] or padding not in ((size - 1, 0), (0, size - 1)):
        return None
    return axis, padding[0] == 0


def _is_idempotent(body: Computation, initial: Sequence[Instruction]) -> bool:
    """Whether the initial values are constants that the body combines with themselves into themselves."""
    if any(source.opcode in ("parameter", "get_tuple_element") for source in post_order(initial)):
        return False
    values = evaluate(Computation([], initial), [])
    return all(map(np.array_equal, evaluate(body, values * 2), values))
