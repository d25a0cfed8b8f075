"""Gives each convolution call a padding that DNN libraries take, and pads or slices x for the rest."""

from __future__ import annotations

from dataclasses import dataclass

from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


@dataclass(frozen=True)
class ConvolutionPaddingLegalization(RewritePass):
    """Afterwards no padding is negative, and it is even wherever that costs nothing."""

    opcodes = ("convolution_call",)

    even_for_gradients: bool = False
    """Whether the library's backward calls take only one number for both ends of a dimension."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        config = instruction.attributes.convolution
        places = calls.sizes(instruction)["y"][2:]
        is_even = self.even_for_gradients and calls.roles(instruction)[2] != "y"
        padding = list(config.padding)
        before, after = ([0] * len(config.x_order) for _ in range(2))
        for number, ((low, high), axis) in enumerate(zip(config.padding, config.x_order[2:], strict=True)):
            # The high end can change freely for as long as the number of windows stays.
            for candidate in (max(low, 0), max(high, 0), high):
                padding[number] = low, candidate
                if calls.output_places(instruction, padding) == places:
                    break
            high = padding[number][1]
            kept = (max(min(low, high), 0),) * 2 if is_even else (max(low, 0), max(high, 0))
            padding[number] = kept
            before[axis], after[axis] = low - kept[0], high - kept[1]
        if tuple(padding) == config.padding:
            return None
        if instruction.name != calls.BACKWARD_INPUT:
            x, *others = instruction.operands
            return calls.changed(instruction, [ops.pad(x, 0, before, after), *others], padding=tuple(padding))
        dimensions = list(map(sum, zip(instruction.result_dimensions, before, after, strict=True)))
        (gradient,) = ops.unpack(calls.changed(instruction, None, dimensions, padding=tuple(padding)))
        return ops.make_tuple([ops.pad(gradient, 0, [-x for x in before], [-x for x in after])])
