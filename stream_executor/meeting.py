"""Where the devices of one run of a program leave messages for one another."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stream_executor.collectives import NOTHING, Group
from stream_executor.stream import Bytes

if TYPE_CHECKING:
    from stream_executor.mpi import Link

MISMATCHED = "mismatched collectives: another device of its group is at a different one"
ABSENT = "mismatched collectives: another device of its group ended the program without it"
TIMED_OUT = "another device of its group did not reach it within XLA_BACKEND_COLLECTIVE_TIMEOUT"

ENDED, FAILED = -1, -2
"""The purposes of a device's last message. Any other is not negative, and stands for a collective."""

_BUSY_SECONDS = 2e-3
_POLL_SECONDS = 2e-4


class CollectiveError(RuntimeError):
    """A collective cannot be completed."""


@dataclass(frozen=True)
class Message:
    """Bytes from one device to another. Its `purpose` stands for a collective, or is `ENDED` or `FAILED`."""

    sender: int
    receiver: int
    purpose: int
    data: Bytes


class Meeting:
    """The mailboxes of one run's devices, which are known by their ids among all processes.

    Each local device must `end`, whatever happens. With a link, all processes must make the meetings that
    they share in the same order.
    """

    def __init__(self, processes: Mapping[int, int], timeout: float, link: Link | None = None) -> None:
        """`processes` has each device's process, in the order in which the program numbers the devices."""
        self.devices = list(processes)
        self._timeout = timeout
        self._link = link
        self._remote = {x: process for x, process in processes.items() if link and process != link.process}
        self._local = [device for device in processes if device not in self._remote]
        self._channels = [link.open(process) for process in set(self._remote.values())] if link else []
        self._changed = threading.Condition()
        self._mail: dict[tuple[int, int], deque[Message]] = defaultdict(deque)
        self._ended: set[int] = set()
        self.failure: str | None = None
        """The first failure of any device, which is the cause of all others."""

    def exchange(
        self, device: int, peers: Sequence[int], purpose: int, parts: Sequence[Bytes]
    ) -> list[Bytes]:
        """As `Group.exchange`. Every peer must give the same purpose."""
        messages = [Message(device, peer, purpose, data) for peer, data in zip(peers, parts, strict=True)]
        with self._changed:
            for message in messages:
                self._send(message)
            start = time.monotonic()
            while not self._has_mail(device, peers, purpose) or any(x.is_sending() for x in self._channels):
                self._wait(time.monotonic() - start)
            return [self._mail[peer, device].popleft().data for peer in peers]

    def wait_until(self, peers: Sequence[int], is_done: Callable[[], bool]) -> None:
        """As `Group.wait_until`. A peer that has ended has done its part."""
        start = time.monotonic()
        while not is_done():
            with self._changed:
                self._receive()
                self._check_processes([peer for peer in peers if peer not in self._ended])
                waited = time.monotonic() - start
                self._check_time(waited)
            time.sleep(_POLL_SECONDS if waited > _BUSY_SECONDS else 0)

    def end(self, device: int, error: BaseException | None) -> None:
        """The device has left the program. If it failed, so does every collective from now on."""
        cause = "" if error is None else self.failure or f"device {device} failed: {error}"
        data = np.frombuffer(cause.encode(errors="replace"), np.uint8)
        message = Message(device, device, FAILED if cause else ENDED, data)
        with self._changed:
            if device in self._ended:
                return
            self._deliver(message)
            for channel in self._channels:
                channel.send(message)
                if self._ended.issuperset(self._local):
                    channel.close()

    def abandon(self) -> None:
        """Fail on behalf of the local devices that have not ended, some of which may never start."""
        for device in self._local:
            if device not in self._ended:
                self.end(device, CollectiveError("the call was abandoned"))

    def _send(self, message: Message) -> None:
        if message.receiver not in self._remote:
            self._deliver(message)
        for channel in self._channels:
            if channel.process == self._remote.get(message.receiver):
                channel.send(message)

    def _deliver(self, message: Message) -> None:
        if message.purpose >= 0:
            self._mail[message.sender, message.receiver].append(message)
        else:
            self._ended.add(message.sender)
        if message.purpose == FAILED:
            self.failure = self.failure or message.data.tobytes().decode(errors="replace")
        self._changed.notify_all()

    def _receive(self) -> None:
        """Take in the messages of other processes, and raise if any device has failed."""
        for channel in self._channels:
            for message in channel.receive():
                self._deliver(message)
        if self.failure is not None:
            raise CollectiveError(self.failure)

    def _check_processes(self, awaited: Sequence[int]) -> None:
        gone = {channel.process for channel in self._channels if channel.has_left}
        for peer in awaited:
            if self._remote.get(peer) in gone:
                raise CollectiveError(f"process {self._remote[peer]} has exited")

    def _check_time(self, waited: float) -> None:
        if waited > self._timeout:
            if self._link is not None:
                self._link.is_broken = True
            raise CollectiveError(TIMED_OUT)

    def _has_mail(self, device: int, peers: Sequence[int], purpose: int) -> bool:
        """Whether every peer's message has arrived. It raises if one never will."""
        self._receive()
        boxes = {peer: self._mail[peer, device] for peer in peers}
        if any(box and box[0].purpose != purpose for box in boxes.values()):
            raise CollectiveError(MISMATCHED)
        awaited = [peer for peer, box in boxes.items() if not box]
        if not self._ended.isdisjoint(awaited):
            raise CollectiveError(ABSENT)
        self._check_processes(awaited)
        return not awaited

    def _wait(self, waited: float) -> None:
        """Wait for news. MPI has to be polled, which at first is done without a pause."""
        self._check_time(waited)
        if not self._channels:
            self._changed.wait(self._timeout - waited)
        elif waited > _BUSY_SECONDS or len(self._local) > 1:
            self._changed.wait(_POLL_SECONDS)


@dataclass
class Seat:
    """A device's place at a meeting. It belongs to the thread that runs the device's program."""

    meeting: Meeting
    number: int
    """The device's number in the program."""
    purpose: int = 0
    """What it is at: the same number on all devices that are at the same collective."""

    def take(self) -> None:
        _threads.seat = self

    def end(self, error: BaseException | None) -> None:
        self.meeting.end(self.meeting.devices[self.number], error)

    def group(self, numbers: Sequence[int]) -> MeetingGroup:
        return MeetingGroup(numbers.index(self.number), [self.meeting.devices[x] for x in numbers])


_threads = threading.local()


@contextlib.contextmanager
def seated(seat: Seat) -> Iterator[None]:
    """Give the thread a seat inside the block, and afterwards the one that it had before."""
    before = getattr(_threads, "seat", None)
    seat.take()
    try:
        yield
    finally:
        _threads.seat = before


def current_seat() -> Seat:
    """The calling thread's seat. Outside any meeting, a thread is a device that is alone."""
    return getattr(_threads, "seat", None) or Seat(Meeting({0: 0}, 0), 0)


class MeetingGroup(Group):
    """A group that exchanges through whichever meeting the calling thread attends, and so outlives each."""

    def __init__(self, rank: int, devices: Sequence[int]) -> None:
        super().__init__(rank, len(devices))
        self.devices = tuple(devices)

    def exchange(self, messages: Sequence[Bytes]) -> list[Bytes]:
        if self.size == 1:
            return list(messages)
        seat = current_seat()
        return seat.meeting.exchange(self.devices[self.rank], self.devices, seat.purpose, messages)

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        if self.size == 1:
            super().wait_until(is_done)
        else:
            current_seat().meeting.wait_until(self.devices, is_done)

    def meet(self) -> None:
        """Wait until all members are at the same collective."""
        self.exchange([NOTHING] * self.size)
