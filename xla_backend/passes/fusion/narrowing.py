"""Finds where a chain of elementwise ops is narrowest, since that is the cheapest place to store it."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.fusion import work

_POINTWISE = opcodes.ELEMENTWISE | {"get_tuple_element", "reshape"}


def _is_large(value: Instruction) -> bool:
    return not value.shape.is_tuple and not traits.is_small(value)


def _bottlenecks(
    hero: Instruction,
    computation: Computation,
    users: Mapping[Instruction, Sequence[Instruction]],
    positions: Mapping[Instruction, int],
) -> Iterator[Instruction]:
    """The values, computed point by point from a hero's results, through which all their uses pass."""
    pending = [positions[hero]]
    while pending:
        value = computation.instructions[heapq.heappop(pending)]
        if not pending:
            yield value
        if value in computation.results or any(user.opcode not in _POINTWISE for user in users[value]):
            return
        for position in {positions[user] for user in users[value]}.difference(pending):
            heapq.heappush(pending, position)


def narrowest_epilogues(
    computation: Computation,
    users: Mapping[Instruction, Sequence[Instruction]],
    positions: Mapping[Instruction, int],
    costs: PassCosts,
) -> dict[Instruction, Instruction]:
    """The values that take less memory than a hero's results and can stand in for them, with that hero."""
    found = {}
    for hero in filter(work.has_epilogue, computation.instructions):
        if not _is_large(hero) and not any(map(_is_large, users[hero])):
            continue
        chain = _bottlenecks(hero, computation, users, positions)
        limited = itertools.islice(chain, costs.most_traced_producers)
        candidates = [x for x in limited if x.opcode in opcodes.ELEMENTWISE and _is_large(x)]
        narrowest = min(candidates, key=lambda x: x.shape.byte_size, default=None)
        if narrowest and narrowest.shape.byte_size < sum(x.byte_size for x in hero.result_shapes):
            found[narrowest] = hero
    return found


def widens_cheaply(value: Instruction, costs: PassCosts) -> bool:
    """Whether little work makes a value from one array of a narrower type, as in dequantising."""
    source = value
    cost = 0
    while _is_large(source) and source.opcode in opcodes.ELEMENTWISE:
        cost += work.own_cost(source)
        arrays = {x for x in source.operands if x.opcode != "broadcast_in_dim" and x.rank}
        if len(arrays) != 1 or cost > costs.cheap_work:
            return False
        (source,) = arrays
        if source.shape.byte_size < value.shape.byte_size:
            return True
    return False
