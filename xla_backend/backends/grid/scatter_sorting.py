"""Sorts the indices of a scatter once, where its grid schedule would sort the same ones again and again."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass
from typing import NamedTuple

from codegen.grid.scatter.choice import needs_sorting
from codegen.targets.grid import Grid
from transfer.element_type import U16, U32, U64
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import HloPass, RewritePass
from xla_backend.passes.loop_invariant_motion import LoopInvariantMotion, invariants
from xla_backend.passes.standard import cleanup_passes


class _Sort(NamedTuple):
    """What decides the order of a scatter's updates."""

    indices: Instruction
    target_count: int


def _sort_of(scatter: Instruction) -> _Sort:
    (dimension,) = scatter.attributes.scatter_dims_to_operand_dims
    return _Sort(scatter.operands[len(scatter.operands) // 2], scatter.operands[0].dimensions[dimension])


def _is_candidate(x: Instruction, grid: Grid) -> bool:
    """Whether this scatters one list of slices along one dimension, and its schedule would sort them."""
    if x.opcode != "scatter" or x.attributes.is_sorted or x.attributes.input_batching_dims:
        return False
    indexed = x.attributes.scatter_dims_to_operand_dims
    window = x.attributes.update_window_dims
    update = x.operands[-1]
    if len(indexed) != 1 or indexed[0] not in x.attributes.inserted_window_dims:
        return False
    indices, targets = _sort_of(x)
    count = indices.shape.element_count
    width = math.prod(update.dimensions[axis] for axis in window)
    is_one_list = update.rank == len(window) + 1
    return is_one_list and max(count, targets) < 2**31 and needs_sorting(count, 1, width, grid)


def _permuted(update: Instruction, order: Instruction, dimension: int, depth: int) -> Instruction:
    """The updates in the new order.

    Single elements are costly to gather. So the sources of an update such as `x[senders] * weights` are
    permuted instead, which happens before the loop for those that it keeps.
    """
    if depth and update.rank == 1:
        if update.opcode in opcodes.ELEMENTWISE:
            return update.with_operands([_permuted(x, order, 0, depth - 1) for x in update.operands])
        is_gather = update.opcode == "gather" and not update.attributes.operand_batching_dims
        if is_gather and not update.attributes.offset_dims and update.attributes.index_vector_dim:
            return update.with_operands([update.operands[0], ops.take(update.operands[1], order, 0)])
    return ops.take(update, order, dimension)


def _sorted(scatter: Instruction, depth: int) -> Instruction:
    """The scatter with sorted indices. The sort is stable, so each element's updates keep their order."""
    indices, targets = _sort_of(scatter)
    count = len(scatter.operands) // 2
    inputs, updates = scatter.operands[:count], scatter.operands[count + 1 :]
    flat = ops.reshape(indices, [indices.shape.element_count])
    # A negative index wraps around, so all that are outside become the one past the end.
    unsigned = ops.convert(flat, U64 if flat.element_type.bits > 32 else U32)
    keys = ops.convert(ops.elementwise("minimum", unsigned, targets), U16 if targets < 2**16 else U32)
    order = ops.argsort([keys], keys.dimensions[0])
    (dimension,) = set(range(updates[0].rank)) - set(scatter.attributes.update_window_dims)
    return ops.scatter(
        inputs,
        ops.take(keys, order, 0),
        [_permuted(update, order, dimension, depth) for update in updates],
        scatter.computations[0],
        **{**scatter.attributes, "index_vector_dim": 1, "is_sorted": True},
    )


def _repeated_sorts(module: Module, grid: Grid) -> set[_Sort]:
    """The sorts that several scatters share, or that are the same throughout a loop."""
    instructions = [x for body in module.entry.distinct_computations() for x in body.instructions]
    uses = collections.Counter(_sort_of(x) for x in instructions if _is_candidate(x, grid))
    bodies = [x.computations[1] for x in instructions if uses and x.opcode == "while"]
    invariant = set().union(*map(invariants, bodies))
    return {sort for sort, count in uses.items() if count > 1 or sort.indices in invariant}


@dataclass(frozen=True)
class _SortUpdates(RewritePass):
    opcodes = ("scatter",)

    grid: Grid
    repeated: set[_Sort]

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        is_chosen = _is_candidate(instruction, self.grid) and _sort_of(instruction) in self.repeated
        return _sorted(instruction, self.grid.costs.steps.permuted_update_depth) if is_chosen else None


@dataclass(frozen=True)
class ScatterSorting(HloPass):
    """Makes repeated sorts ops of their own, which then merge, and leave their loops."""

    grid: Grid

    def run(self, module: Module) -> Module:
        if repeated := _repeated_sorts(module, self.grid):
            costs = self.grid.costs.passes
            sorting = _SortUpdates(self.grid, repeated)
            for step in (sorting, LoopInvariantMotion(costs), *cleanup_passes(costs)):
                module = step.run(module)
        return module
