"""Holds 64-bit constants in 32 bits where those suffice."""

from __future__ import annotations

import numpy as np

from transfer.element_type import S64
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


class ConstantNarrowing(RewritePass):
    """For 32-bit processors: widens a broadcast constant, such as fixed-point multipliers, as it is read.

    A product with it is then known to be one of two words. No simplification may follow, as it would fold.
    """

    opcodes = ("broadcast_in_dim",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        (source,) = instruction.operands
        if source.opcode != "constant" or source.element_type is not S64 or not source.rank:
            return None
        words = source.attributes.value.astype(np.int32)
        if not np.array_equal(words, source.attributes.value):
            return None
        mapping = instruction.attributes.broadcast_dimensions
        return ops.convert(ops.broadcast(ops.constant(words), instruction.dimensions, mapping), S64)
