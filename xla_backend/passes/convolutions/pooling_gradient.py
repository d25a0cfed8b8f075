"""Turns the gradient of sum pooling over windows that tile their input into a broadcast, which fuses."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


def _is_positive_zero(value: Instruction) -> bool:
    number = traits.splat_value(value)
    return number is not None and float(number) == 0 and math.copysign(1, float(number)) > 0


def _is_plain_sum(reduce_window: Instruction) -> bool:
    """Whether it adds up every window, from zero, with no stride, dilation or padding."""
    attributes, monoids = reduce_window.attributes, traits.monoids(reduce_window.computations[0])
    if not monoids or monoids[0].opcode != "add" or not _is_positive_zero(reduce_window.operands[1]):
        return False
    steps = {*attributes.window_strides, *attributes.base_dilations, *attributes.window_dilations}
    return steps == {1} and not any(map(any, attributes.padding))


@dataclass(frozen=True)
class PoolingGradientRewriter(RewritePass):
    """JAX spreads the values out with zeros and sums windows, of which each then holds at most one value."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode != "reduce_window" or len(instruction.operands) != 2:
            return None
        (spread, initial), attributes = instruction.operands, instruction.attributes
        if spread.opcode != "pad" or not spread.element_type.is_float:
            return None
        (values, fill), window = spread.operands, attributes.window_dimensions
        if not _is_plain_sum(instruction) or not _is_positive_zero(fill):
            return None
        is_tiling = tuple(size - 1 for size in window) == spread.attributes.interior_padding
        is_empty = not (values.shape.element_count and instruction.shape.tuple_shapes[0].element_count)
        if is_empty or not is_tiling:
            return None
        cells = list(zip(values.dimensions, window, strict=True))
        repeated = ops.broadcast(values, [*itertools.chain(*cells)], range(0, 2 * len(cells), 2))
        low, high = (
            [edge - size + 1 for edge, size in zip(spread.attributes[name], window, strict=True)]
            for name in ("edge_padding_low", "edge_padding_high")
        )
        whole = ops.pad(ops.reshape(repeated, map(math.prod, cells)), fill, low, high)
        # The sum turns a negative zero into a positive one.
        return ops.make_tuple([ops.elementwise("add", whole, initial)])
