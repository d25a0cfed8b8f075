"""Carries a meeting's messages between processes. It needs the extra `mpi`."""

from __future__ import annotations

import atexit
import json
import sys
import threading
import time
from collections import defaultdict, deque
from typing import Any

import numpy as np
from mpi4py import MPI

from stream_executor.collectives import NOTHING
from stream_executor.meeting import CollectiveError, Message
from stream_executor.stream import Bytes

_HEADER_BYTES = 4 * 8
"""A channel's number, and a message's sender, receiver and purpose."""
_LONGEST_PIECE = 1 << 30
"""Before MPI 4, and so in Open MPI, a count is an `int`. A longer message goes in several pieces."""
_LAST_PIECE, _EARLIER_PIECE = 0, 1
"""Their tags."""
_LEAVING = -1
"""The channel of a process's last message."""
_GRACE_SECONDS = 5
"""How long a process that has failed lets the others report it, before it ends them."""
_EXIT_POLL_SECONDS = 2e-3

_lock = threading.RLock()
"""One for all links, as MPI need only serve one thread at a time."""


class Channel:
    """The messages of one meeting, to and from one process."""

    def __init__(self, link: Link, process: int, number: int) -> None:
        self._link = link
        self.process = process
        self._number = number
        self.has_left = False
        """Whether the process has exited, and all its messages have been received."""

    def send(self, message: Message) -> None:
        self._link.send(self.process, self._number, message)

    def is_sending(self) -> bool:
        """Whether the sender must go on polling, as MPI moves a large message only while both ends do."""
        return self._link.is_sending(self.process, self._number)

    def receive(self) -> list[Message]:
        messages, self.has_left = self._link.receive(self.process, self._number)
        return messages

    def close(self) -> None:
        self._link.close(self.process, self._number)


class Link:
    """This process's connection to all others. Each must make one. Any thread may use it."""

    def __init__(self, process: int, process_count: int, facts: Any, timeout: float) -> None:
        """`facts` is JSON data, and `self.facts` gets that of every process."""
        world = MPI.COMM_WORLD
        if world.size != process_count:
            raise CollectiveError(
                f"JAX has {process_count} processes and MPI has {world.size}: start them with "
                f"`mpiexec -n {process_count}`, from the MPI library that mpi4py uses"
            )
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise CollectiveError("MPI was initialised without support for threads")
        self.process = process
        self.is_broken = False
        """Set once some process does not answer, so that this one never waits for it again."""
        self._world = self._duplicate(world, timeout)
        shared = [json.loads(text) for text in self._world.allgather(json.dumps([process, facts]))]
        self._processes = [number for number, _ in shared]
        """The process numbers by MPI's ranks, which need not be the same."""
        if sorted(self._processes) != list(range(process_count)):
            raise CollectiveError(f"the ranks of MPI have the process ids {self._processes}")
        self.facts = [shared[self._processes.index(number)][1] for number in range(process_count)]
        self._opened = [0] * process_count
        self._inboxes: dict[tuple[int, int], list[Message]] = defaultdict(list)
        self._open: set[tuple[int, int]] = set()
        self._sends: list[tuple[tuple[int, int], Any, Any]] = []
        """The sends in progress, each with its channel, its request, and the bytes that MPI still reads."""
        self._arriving: dict[int, deque[tuple[Any, Bytes, int]]] = defaultdict(deque)
        """By process and in order, the pieces that are on their way: a request, its bytes and its tag."""
        self._pieces: dict[int, list[Bytes]] = defaultdict(list)
        """By process, what has arrived of its next message."""
        self._left: set[int] = set()
        if not _links:
            atexit.register(_leave_all)
        _links.append(self)

    @staticmethod
    def _duplicate(world: Any, timeout: float) -> Any:
        """A communicator that the program's own use of MPI cannot disturb."""
        duplicate, request = world.Idup()
        deadline = time.monotonic() + timeout
        while not request.Test():
            if time.monotonic() > deadline:
                atexit.register(world.Abort, 1)
                raise CollectiveError("not all processes started within XLA_BACKEND_COLLECTIVE_TIMEOUT")
            time.sleep(_EXIT_POLL_SECONDS)
        return duplicate

    def open(self, process: int) -> Channel:
        """The next channel. Both ends count them, which is how they find each other."""
        with _lock:
            number = self._opened[process]
            self._opened[process] += 1
            self._open.add((process, number))
        return Channel(self, process, number)

    def close(self, process: int, number: int) -> None:
        with _lock:
            self._open.discard((process, number))
            self._inboxes.pop((process, number), None)
            self._poll()  # Programs without collectives would otherwise never clear their last messages.

    def send(self, process: int, number: int, message: Message) -> None:
        header = np.array([number, message.sender, message.receiver, message.purpose], np.int64)
        data = np.concatenate([header.view(np.uint8), message.data])
        with _lock:
            for start in range(0, data.size, _LONGEST_PIECE):
                piece = data[start : start + _LONGEST_PIECE]
                tag = _LAST_PIECE if start + piece.size == data.size else _EARLIER_PIECE
                request = self._world.Isend([piece, MPI.BYTE], self._processes.index(process), tag)
                self._sends.append(((process, number), request, piece))

    def is_sending(self, process: int, number: int) -> bool:
        with _lock:
            return any(channel == (process, number) for channel, _, _ in self._sends)

    def receive(self, process: int, number: int) -> tuple[list[Message], bool]:
        with _lock:
            self._poll()
            return self._inboxes.pop((process, number), []), process in self._left

    def _poll(self) -> None:
        self._sends = [send for send in self._sends if not send[1].Test()]
        status = MPI.Status()
        while (matched := self._world.Improbe(status=status)) is not None:
            data = np.empty(status.Get_count(MPI.BYTE), np.uint8)
            # A blocking receive would never end if the sender stalled in the middle.
            request = matched.Irecv([data, MPI.BYTE])
            self._arriving[self._processes[status.source]].append((request, data, status.tag))
        for process, queue in self._arriving.items():
            while queue and queue[0][0].Test():
                _, piece, tag = queue.popleft()
                self._pieces[process].append(piece)
                if tag == _LAST_PIECE:
                    pieces = self._pieces.pop(process)
                    self._file(process, np.concatenate(pieces) if len(pieces) > 1 else piece)

    def _file(self, process: int, data: Bytes) -> None:
        """Put a whole message in its channel's inbox, or drop it if that channel has closed."""
        number, sender, receiver, purpose = data[:_HEADER_BYTES].view(np.int64).tolist()
        if number == _LEAVING:
            self._left.add(process)
        elif number >= self._opened[process] or (process, number) in self._open:
            self._inboxes[process, number].append(Message(sender, receiver, purpose, data[_HEADER_BYTES:]))

    def leave(self, has_failed: bool) -> bool:
        """Take a step towards exit without blocking. It returns whether every process has left."""
        with _lock:
            if self.process not in self._left and (has_failed or not self._open):
                self._left.add(self.process)
                for process in set(self._processes) - {self.process}:
                    self.send(process, _LEAVING, Message(0, 0, 0, NOTHING))
            self._poll()
            return not self._sends and len(self._left) == len(self._processes)


_links: list[Link] = []


def _leave_all() -> None:
    """At exit, tell the others, who might be waiting on any link, and wait for them as MPI would."""
    if MPI.Is_finalized():
        return
    has_failed = hasattr(sys, "last_value") or any(link.is_broken for link in _links)
    deadline = time.monotonic() + _GRACE_SECONDS
    while [link for link in _links if not link.leave(has_failed)]:
        if has_failed and time.monotonic() > deadline:
            sys.stdout.flush()
            MPI.COMM_WORLD.Abort(1)
        time.sleep(_EXIT_POLL_SECONDS)
