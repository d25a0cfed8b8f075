"""Orders a computation's ops into few batches that each have one side."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence

from xla_backend.hlo.ir import Computation, Instruction


def batches(
    computation: Computation, kind_of: Callable[[Instruction], str]
) -> Iterator[tuple[str, list[Instruction]]]:
    """Each batch takes all ops of its kind that can run by then. Side effects keep their order.

    Parameters and constants are in none.
    """
    ops = [x for x in computation.instructions if x.opcode not in ("constant", "parameter")]
    users, results = computation.users(), set(computation.results)
    numbers = _earliest_batches(ops, computation, kind_of)
    for op in reversed(ops):
        # An array that is larger than what it is made from waits for its first user.
        if op.opcode in ("broadcast_in_dim", "iota") and op not in results:
            first_user = min(users[op], key=numbers.__getitem__)
            if kind_of(first_user) == kind_of(op):
                numbers[op] = numbers[first_user]
    for kind, batch in itertools.groupby(sorted(ops, key=numbers.__getitem__), kind_of):
        yield kind, list(batch)


def _earliest_batches(
    ops: Sequence[Instruction], computation: Computation, kind_of: Callable[[Instruction], str]
) -> dict[Instruction, int]:
    positions = {op: position for position, op in enumerate(ops)}
    followers = computation.users()
    for earlier, later in itertools.pairwise(computation.effects):
        followers[earlier].append(later)
    waiting = dict.fromkeys(ops, 0)
    for op in ops:
        for follower in followers[op]:
            waiting[follower] += 1
    ready: dict[str, list[int]] = {kind_of(op): [] for op in ops}
    for op in ops:
        if not waiting[op]:
            ready[kind_of(op)].append(positions[op])

    numbers: dict[Instruction, int] = {}
    while len(numbers) < len(ops):
        heap, number = min(filter(None, ready.values()), key=lambda heap: heap[0]), len(numbers)
        while heap:
            op = ops[heapq.heappop(heap)]
            numbers[op] = number
            for follower in followers[op]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready[kind_of(follower)], positions[follower])
    return numbers
