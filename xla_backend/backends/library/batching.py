"""Orders a computation's ops into few batches that each have one side."""

from __future__ import annotations

import collections
import graphlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from xla_backend.hlo.ir import Computation, Instruction


def batches(
    computation: Computation, kind_of: Callable[[Instruction], str]
) -> Iterator[tuple[str, list[Instruction]]]:
    """The batches in order, with their kinds. Each takes all ops of its kind that can run by then.

    Side effects keep their order. Parameters and constants are in no batch.
    """
    ops = [x for x in computation.instructions if x.opcode not in ("constant", "parameter")]
    users = computation.users()
    results = set(computation.results)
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
    """Number each op's batch. When one kind has no op left to run, that of the earliest ready op follows."""
    positions = {op: position for position, op in enumerate(ops)}
    sorter = graphlib.TopologicalSorter({op: [x for x in op.operands if x in positions] for op in ops})
    for earlier, later in itertools.pairwise(computation.effects):
        sorter.add(later, earlier)
    sorter.prepare()
    ready: dict[str, list[Instruction]] = collections.defaultdict(list)
    numbers: dict[Instruction, int] = {}
    kind = ""
    while sorter.is_active():
        for op in sorter.get_ready():
            ready[kind_of(op)].append(op)
        if kind not in ready:
            kind = kind_of(min(itertools.chain(*ready.values()), key=positions.__getitem__))
            number = len(numbers)
        numbers.update(dict.fromkeys(ready[kind], number))
        sorter.done(*ready.pop(kind))
    return numbers
