"""Finds the kernels that may run at the same time, and puts them into rounds of one fork and join each.

Each kernel goes into the earliest round that what it reads and overwrites allows. A serial kernel may also
join the strands that it waits for, so that a chain of small kernels stays in one thread's cache. The order of
kernels never changes a result. Temporaries get their places afterwards, so no two in a round overlap.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from codegen.targets.target import Target
from xla_backend.backends.native.nodes import Kernel, Round
from xla_backend.buffers.plan import Copy

_SCRATCH = "scratch"
"""Stands for the kernels' scratch. Any number may use their workers' own, but a shared one covers those."""


def most_tasks(kernel: Kernel) -> int:
    return max(sweep.task_count for sweep in kernel.code.sweeps)


@dataclass(eq=False)
class _Strand:
    round: int
    positions: list[int]
    work: float
    is_serial: bool
    joined: _Strand | None = None
    """The strand that has taken over its kernels."""

    def current(self) -> _Strand:
        strand = self
        while strand.joined:
            strand = strand.joined
        return strand


def _accesses(kernel: Kernel) -> tuple[list[Hashable], list[Hashable]]:
    """What a kernel reads, and what it writes."""
    read_count = 1 if isinstance(kernel.step, Copy) else len(kernel.step.operands)
    reads: list[Hashable] = [*kernel.slots[:read_count]]
    writes: list[Hashable] = [*kernel.slots[read_count:]]
    if kernel.code.needs_scratch:
        (writes if kernel.code.shared_bytes else reads).append(_SCRATCH)
    return reads, writes


class _Window:
    """Neighbouring kernels, which are reordered among themselves."""

    def __init__(self, target: Target) -> None:
        self._costs = target.costs.steps
        self._filling_tasks = self._costs.filling_tasks_per_thread * target.thread_count
        self._bytes_left = target.l2_bytes * target.thread_count
        self._kernels: list[Kernel] = []
        self._strands: list[_Strand] = []
        self._round_count = 0
        self._writers: dict[Hashable, _Strand] = {}
        self._readers: dict[Hashable, list[_Strand]] = collections.defaultdict(list)
        self._filled_round = -1
        """That of the last kernel that fills the pool. No kernel moves ahead of it."""

    @property
    def is_full(self) -> bool:
        return self._bytes_left < 0 or len(self._kernels) >= self._costs.most_reordered_steps

    def add(self, kernel: Kernel) -> None:
        reads, writes = _accesses(kernel)
        awaited = [self._writers[x] for x in (*reads, *writes) if x in self._writers]
        awaited += [reader for x in writes for reader in self._readers.pop(x, ())]
        strand = self._place(kernel, list(dict.fromkeys(x.current() for x in awaited)))
        for x in reads:
            self._readers[x].append(strand)
        self._writers.update(dict.fromkeys(writes, strand))
        self._strands.append(strand)
        self._kernels.append(kernel)
        self._round_count = max(self._round_count, strand.round + 1)
        if isinstance(kernel.step, Copy):
            self._bytes_left -= kernel.step.destination.shape.byte_size
        else:
            self._bytes_left -= sum(
                x.shape.byte_size for x in {*kernel.step.results} - {*kernel.step.operands}
            )

    def _place(self, kernel: Kernel, awaited: Sequence[_Strand]) -> _Strand:
        tasks = most_tasks(kernel)
        earliest = max(self._filled_round, 0, *(x.round for x in awaited))
        if tasks >= self._filling_tasks:
            earliest = max(self._filled_round + 1, self._round_count - 1)
        strand = _Strand(earliest, [len(self._kernels)], kernel.work, is_serial=tasks == 1)
        beside = [x for x in awaited if x.round == earliest]
        work = kernel.work + sum(x.work for x in beside)
        if work <= self._costs.strand_work and all(x.is_serial for x in (strand, *beside)):
            strand.work = work
            for other in beside:
                strand.positions += other.positions
                other.joined = strand
        elif beside:
            strand.round += 1
        if tasks >= self._filling_tasks:
            self._filled_round = strand.round
        return strand

    def rounds(self) -> list[list[list[Kernel]]]:
        rounds: list[list[list[Kernel]]] = [[] for _ in range(self._round_count)]
        for strand in self._strands:
            if not strand.joined:
                rounds[strand.round].append([self._kernels[number] for number in sorted(strand.positions)])
        return rounds


def _candidates(kernels: Sequence[Kernel], target: Target) -> Iterator[Round]:
    window = _Window(target)
    for kernel in kernels:
        if window.is_full:
            yield from window.rounds()
            window = _Window(target)
        window.add(kernel)
    yield from window.rounds()


def _work(strand: Sequence[Kernel]) -> float:
    return sum(kernel.work for kernel in strand)


def _duration(strands: Round, target: Target) -> float:
    """About the work that the busiest thread does in a round."""
    costs = target.costs.steps
    tasks = [most_tasks(strand[0]) for strand in strands]
    if sum(tasks) == 1:
        return _work(strands[0])
    vector_work = costs.moved_vector_work / (4 * target.lanes(4))
    works = [_work(strand) + vector_work * _temporary_bytes(strand) for strand in strands]
    longest = max(work / count for work, count in zip(works, tasks, strict=True))
    return max(longest, sum(works) / target.thread_count) + costs.fork_work


def _gain(strands: Round, target: Target) -> float:
    """The time that the strands save by running together; or 0, if that is too little to be sure of."""
    if len(strands) < 2:
        return 0
    apart = sum(_duration([strand], target) for strand in strands)
    gain = apart - _duration(strands, target)
    return gain if gain > target.costs.steps.least_round_gain * apart else 0


def _temporary_bytes(strand: Sequence[Kernel]) -> int:
    """Those of the arrays that another thread's cache is likely to hold."""
    slots = {slot for kernel in strand for slot in kernel.slots if slot.kind in ("temporary", "local")}
    return sum(slot.shape.byte_size for slot in slots)


def _dealt(strands: Round, target: Target) -> Round:
    """The strands, with short serial neighbours joined, in the order in which the pool best takes them."""
    serial = [strand for strand in strands if most_tasks(strand[0]) == 1]
    least_work = sum(map(_work, serial)) / (target.costs.steps.shares_per_thread * target.thread_count)
    shares: list[list[Kernel]] = []
    last_work = 0.0
    for strand in serial:
        if not shares or last_work + _work(strand) > least_work:
            shares.append([])
            last_work = 0
        shares[-1] += strand
        last_work += _work(strand)
    # Each thread begins with a range of the tasks, and should begin that with a long one.
    shares.sort(key=_work, reverse=True)
    ranges = (shares[thread :: target.thread_count] for thread in range(target.thread_count))
    return [*itertools.chain(*ranges), *(strand for strand in strands if most_tasks(strand[0]) > 1)]


def one_by_one(kernels: Sequence[Kernel]) -> list[Round]:
    return [[[kernel]] for kernel in kernels]


def in_rounds(kernels: Sequence[Kernel], target: Target) -> list[Round] | None:
    """Consecutive kernels in rounds; or None if running any together gains too little."""
    costs = target.costs.steps
    if target.thread_count == 1 or len(kernels) < 2 or _work(kernels) < 2 * costs.fork_work:
        return None
    rounds: list[Round] = []
    saved = 0.0
    for strands in _candidates(kernels, target):
        # The sweeps of one kernel wait for each other, and so cannot share a fork and join.
        sharing = [x for x in strands if len(x[0].code.sweeps) == 1 or most_tasks(x[0]) == 1]
        gain = _gain(sharing, target)
        if gain:
            saved += gain
            rounds.append(_dealt(sharing, target))
        taken = {strand[0] for strand in sharing if gain}
        rounds += one_by_one([kernel for strand in strands if strand[0] not in taken for kernel in strand])
    duration = sum(_duration(strands, target) for strands in one_by_one(kernels))
    return rounds if saved > max(costs.fork_work, costs.least_reordering_gain * duration) else None
