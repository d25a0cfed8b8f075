"""What the devices of a group do together."""

from __future__ import annotations

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stream_executor.memory import DeviceMemory
from stream_executor.stream import Bytes

if TYPE_CHECKING:
    from stream_executor.executor import StreamExecutor

KINDS = ("all_gather", "all_to_all", "all_reduce", "reduce_scatter", "permute")
NOTHING: Bytes = np.empty(0, np.uint8)
SUMMED_TYPES = tuple(map(np.dtype, ("float32", "float64", "int32", "int64", "uint32", "uint64")))

SMALL_SUM_BYTES = 16 << 10
"""Up to here every member sums the whole array, which saves a round of waiting."""


class Group(ABC):
    """One device's view of the devices that act together, which may be in other processes."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        """This device's place among the members."""
        self.size = size

    @abstractmethod
    def exchange(self, messages: Sequence[Bytes]) -> list[Bytes]:
        """Send each member its message, this one included, and return what each sent here.

        It blocks until all have called it, and raises if one has failed or does not come. No message
        may change afterwards.
        """

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Internal. Poll a library's work that needs all members, and raise as `exchange` would."""
        while not is_done():
            time.sleep(0)


@dataclass(frozen=True, kw_only=True)
class Collective:
    """An operation on flat arrays. A *block* is one of as many equal parts as the group has members.

    all_gather      Block `i` of the destination is the source of member `i`.
    all_to_all      Block `i` of the destination is this member's block of the source of member `i`.
    all_reduce      The destination is the sum of all sources.
    reduce_scatter  The destination is this member's block of that sum.
    permute         The destination is the source of member `senders[rank]`, or zeros for None.
    """

    kind: str
    dtype: np.dtype[Any] | None = None
    """What a sum adds: floats or integers of 32 or 64 bits. The other kinds move bytes."""
    senders: tuple[int | None, ...] = ()
    """A member may send to several, which makes a broadcast, and to itself."""


class Collectives:
    """One device's part in the collectives of one group. This default goes through the host's memory.

    All members make theirs at the same point of a program, so a constructor may use `group.exchange`,
    say to share a library's handle. Each is kept for later programs.
    """

    follows_launches = False
    """Whether `run` is ordered with the device's kernels, so that the caller need not wait for them."""

    def __init__(self, executor: StreamExecutor, group: Group) -> None:
        self.executor = executor
        self.group = group

    def run(self, collective: Collective, destination: DeviceMemory, source: DeviceMemory) -> None:
        """Fill `destination`, which is not empty and does not overlap `source`.

        Each member calls this on a thread of its own, once all are known to have reached the same collective.
        """
        data = np.empty(source.size, np.uint8)
        self.executor.copy_to_host(data, source)
        self.executor.copy_to_device(destination, run_on_host(collective, self.group, data))


def _sum(collective: Collective, terms: Sequence[Bytes]) -> Bytes:
    """Add the terms in the order of the members, so that all get the same bits on every run."""
    assert collective.dtype is not None
    with np.errstate(all="ignore"):
        return functools.reduce(np.add, [term.view(collective.dtype) for term in terms]).view(np.uint8)


def run_on_host(collective: Collective, group: Group, data: Bytes) -> Bytes:
    """Do a collective on host bytes. Others may go on reading source and result, so neither may change."""
    match collective.kind:
        case "all_gather":
            return np.concatenate(group.exchange([data] * group.size))
        case "all_to_all":
            return np.concatenate(group.exchange(list(data.reshape(group.size, -1))))
        case "reduce_scatter":
            return _sum(collective, group.exchange(list(data.reshape(group.size, -1))))
        case "all_reduce" if data.size <= SMALL_SUM_BYTES or group.size <= 2:
            return _sum(collective, group.exchange([data] * group.size))
        case "all_reduce":
            shares = np.array_split(data.view(np.dtype(collective.dtype)), group.size)
            own_sum = _sum(collective, group.exchange([share.view(np.uint8) for share in shares]))
            return np.concatenate(group.exchange([own_sum] * group.size))
        case "permute":
            received = group.exchange([data if x == group.rank else NOTHING for x in collective.senders])
            sender = collective.senders[group.rank]
            return np.zeros_like(data) if sender is None else received[sender]
    raise KeyError(collective.kind)
