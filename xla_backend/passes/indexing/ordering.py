"""Reads parts of an array before the array is updated in place, which would otherwise need a copy of it."""

from __future__ import annotations

import collections
import itertools

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.passes.fusion.work import arrays_behind

_STAYS = opcodes.CONTROL_FLOW | opcodes.OPAQUE_CALLS | {"optimization_barrier"}


def _can_precede(read: Instruction, update: Instruction, done: dict[Instruction, None], most: int) -> bool:
    """Whether a read needs only a few ops that have yet to run, and not the update."""
    needed = [read]
    for x in itertools.islice(needed, most):
        if x is update or x.opcode in _STAYS:
            return False
        needed += [y for y in dict.fromkeys(x.operands) if y not in done and y not in needed]
    return len(needed) <= most


def read_before_updates(computation: Computation, costs: PassCosts) -> Computation:
    if not any(map(traits.updated_operands, computation.instructions)):
        return computation
    readers = collections.defaultdict(list)
    for x in computation.instructions:
        if traits.reads_part(x, costs.sparse_divisor):
            for array in arrays_behind(x, costs):
                readers[array].append(x)
    epochs = traits.epochs(computation)
    order: dict[Instruction, None] = {}
    for x in computation.instructions:
        for array in traits.updated_operands(x):
            for read in readers.pop(traits.viewed(array), ()):
                is_late = read not in order and epochs[read] == epochs[x]
                if is_late and _can_precede(read, x, order, costs.most_traced_producers):
                    order |= dict.fromkeys(list(post_order([read], order)))
        order[x] = None
    if list(order) == computation.instructions:
        return computation
    return Computation(computation.parameters, computation.results, order)
