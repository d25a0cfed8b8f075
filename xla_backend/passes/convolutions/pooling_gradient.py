"""Turns the gradient of sum pooling over windows that tile their input into a broadcast, which fuses."""

from __future__ import annotations

import itertools
import math
import operator

from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


def _is_positive_zero(value: Instruction) -> bool:
    number = traits.splat_value(value)
    return number is not None and float(number) == 0 and math.copysign(1, float(number)) > 0


def _is_plain_sum(reduce_window: Instruction) -> bool:
    """Whether it adds up every window, from zero, with no stride, dilation or padding."""
    attributes = reduce_window.attributes
    monoids = traits.monoids(reduce_window.computations[0])
    if not monoids or monoids[0].opcode != "add" or not _is_positive_zero(reduce_window.operands[1]):
        return False
    steps = {*attributes.window_strides, *attributes.base_dilations, *attributes.window_dilations}
    return steps == {1} and not any(map(any, attributes.padding))


class PoolingGradientRewriter(RewritePass):
    """Finds JAX's form: values spread out with zeros, and sums of windows that each hold at most one."""

    opcodes = ("reduce_window",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if len(instruction.operands) != 2:
            return None
        spread, initial = instruction.operands
        if spread.opcode != "pad" or not spread.element_type.is_float:
            return None
        values, fill = spread.operands
        window = instruction.attributes.window_dimensions
        if not _is_plain_sum(instruction) or not _is_positive_zero(fill):
            return None
        gaps = spread.attributes.interior_padding
        is_empty = 0 in (*values.dimensions, *instruction.result_dimensions)
        if is_empty or gaps != tuple(size - 1 for size in window):
            return None
        cells = list(zip(values.dimensions, window, strict=True))
        repeated = ops.broadcast(values, [*itertools.chain(*cells)], range(0, 2 * len(cells), 2))
        low, high = (list(map(operator.sub, edges, gaps)) for edges in spread.attributes.pad_amounts[:2])
        whole = ops.pad(ops.reshape(repeated, map(math.prod, cells)), fill, low, high)
        # The sum turns a negative zero into a positive one.
        return ops.make_tuple([ops.elementwise("add", whole, initial)])
