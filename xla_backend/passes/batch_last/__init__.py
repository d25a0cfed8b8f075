"""Moves the batch of many small problems to the last axis, so that each lane of a vector has one problem.

`vmap` puts the batch first. Vectors then run along the few elements of each problem, and every slice, join,
broadcast or short sum takes shuffles. `plan` finds the arrays that gain, and `moves` rewrites their ops.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.passes.base import HloPass, with_entry
from xla_backend.passes.standard import cleanup_passes

SHUFFLING = frozenset(
    {"broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "pad", "reduce", "reverse", "scatter"}
    | {"dot_general", "slice", "transpose"}
)
"""The ops that are slow on short rows."""


def row_length(op: Instruction) -> int:
    """How many neighbouring elements an op takes at a time, by its first operand and its result."""
    if op.opcode == "gather":
        return op.attributes.slice_sizes[-1]
    if op.opcode == "scatter":
        indexing = op.attributes.scatter_indexing
        is_dropped = op.operands[0].rank - 1 in indexing.dropped + indexing.operand_batching
        return 1 if is_dropped else op.operands[-1].dimensions[indexing.window[-1]]
    arrays = op.result_dimensions, op.operands[0].dimensions
    return min((rows[-1] for sizes in arrays if (rows := [n for n in sizes if n > 1])), default=1)


def _likely_batch(entry: Computation, costs: PassCosts) -> int | None:
    """The length that most often comes before short rows, if it does so in enough of the program."""
    counts: collections.Counter[int] = collections.Counter()
    shuffled = total = 0
    for x in (x for x in entry.walk() if x.opcode in SHUFFLING and x.operands[0].rank):
        sizes = max(x.operands[0].dimensions, x.result_dimensions, key=math.prod)
        total += math.prod(sizes)
        if row_length(x) < costs.shortest_plain_row:
            leading = [size for size in sizes if size > 1][:-1]
            batches = {size for size in leading if costs.vector_lanes <= size <= costs.largest_last_batch}
            counts.update(batches)
            shuffled += math.prod(sizes) if batches else 0
    size, count = max(counts.items(), key=lambda item: item[::-1], default=(None, 0))
    return (
        size
        if count >= costs.fewest_shuffling_ops and shuffled >= costs.least_shuffled_share * total
        else None
    )


@dataclass(frozen=True)
class BatchLastLayout(HloPass):
    """Takes a simplified module, and leaves it so."""

    costs: PassCosts

    def run(self, module: Module) -> Module:
        size = _likely_batch(module.entry, self.costs)
        if size is None:
            return module
        from xla_backend.passes.batch_last.moves import with_batch_last  # Few programs need to load these.
        from xla_backend.passes.batch_last.plan import batch_axes

        axes = batch_axes(module.entry, size, self.costs)
        if not axes:
            return module
        module = with_entry(module, with_batch_last(module.entry, axes, self.costs))
        for cleanup in cleanup_passes(self.costs):
            module = cleanup.run(module)
        return module
