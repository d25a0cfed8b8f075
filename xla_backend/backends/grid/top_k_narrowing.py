"""Narrows the search for a long row's first few elements down to a few of its blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from codegen.targets.costs.grid import GridCosts
from codegen.tensor.integers import ceil_divide, power_below
from transfer.element_type import U32
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass


def _first(keys: Array, count: int) -> Array:
    return Array(ops.argsort([keys.instruction], count))


def _take(rows: Array, positions: Array) -> Array:
    return Array(ops.take(rows.instruction, positions.instruction, 1))


@dataclass(frozen=True)
class TopKNarrowing(RewritePass):
    """The first k elements lie in the k blocks whose least keys come first, so only those need sorting.

    That holds for equal keys too, since both sorts are stable and the blocks keep their order.
    """

    opcodes = ("argsort",)

    costs: GridCosts

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.computations or len(instruction.operands) > 1:
            return None
        keys, count = Array(instruction.operands[0]), instruction.dimensions[-1]
        *outer, length = keys.shape
        shortest = max(self.costs.shortest_narrowed_row, count * self.costs.least_narrowing)
        if length < shortest or keys.type.bits < 8:
            return None
        # The two sorts are then about equally long.
        size = max(power_below(math.isqrt(length // count)), 2)
        rows, block_count = math.prod(outer), ceil_divide(length, size)
        greatest = (1 << keys.type.bits) - 1
        flat = keys.reshape(rows, length).instruction
        padded = Array(ops.pad(flat, greatest, [0, 0], [0, block_count * size - length]))
        blocks = padded.reshape(rows, block_count, size)
        chosen = _first(blocks.reduce("minimum", greatest, 2)[..., 0], count)
        chosen = _take(chosen, _first(chosen.astype(U32), count))
        places = _first(_take(blocks, chosen).reshape(rows, count * size), count)
        numbers = places / size
        positions = (_take(chosen, numbers) - numbers) * size + places
        return positions.reshape(*outer, count).instruction
