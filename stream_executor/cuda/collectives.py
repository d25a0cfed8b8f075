"""Collectives through NCCL."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from stream_executor.collectives import Collective, Collectives, Group
from stream_executor.cuda.driver import ContextExecutor, CudaError, Status, check, cu, new_stream
from stream_executor.cuda.library import LibraryError, NvidiaLibrary
from stream_executor.meeting import CollectiveError
from stream_executor.memory import DeviceMemory

# The numbers of nccl.h.
_DATA_TYPES = {"int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}
_BYTES = 1
_SUM = 0
_IN_PROGRESS = 7
_MAGIC = 0xCAFEBEEF
_SETTINGS_VERSION = 21400

Piece = tuple[int, int]
"""An address, and the member that it is sent to or received from."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("content", ctypes.c_uint8 * 128),)


class _Settings(ctypes.Structure):
    """A communicator's settings, as NCCL 2.14 has them. Later releases give defaults to their new fields."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("is_blocking", ctypes.c_int),
    )


class _Nccl(NvidiaLibrary):
    name = "nccl"
    status_text = "ncclGetErrorString"
    signatures = {  # noqa: RUF012
        "ncclAllGather": "pplipp",
        "ncclAllReduce": "ppliipp",
        "ncclCommAbort": "p",
        "ncclCommGetAsyncError": "pp",
        "ncclCommInitRankConfig": "pipip",
        "ncclGetUniqueId": "p",
        "ncclGroupEnd": "",
        "ncclGroupStart": "",
        "ncclRecv": "pliipp",
        "ncclReduceScatter": "ppliipp",
        "ncclSend": "pliipp",
    }

    def __init__(self) -> None:
        super().__init__()
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self.ncclCommInitRankConfig.argtypes = [pointer, number, _UniqueId, number, pointer]

    def _check(self, status: int, function: Any, arguments: object) -> None:
        if status != _IN_PROGRESS:
            super()._check(status, function, arguments)

    def is_idle(self, communicator: ctypes.c_void_p) -> bool:
        """Whether its last call has taken effect. It raises if that failed, or work on the GPU has."""
        status = ctypes.c_int()
        self.ncclCommGetAsyncError(communicator, ctypes.byref(status))
        self._check(status.value, self.ncclCommGetAsyncError, ())
        return status.value != _IN_PROGRESS


_nccl = functools.cache(_Nccl)


def has_nccl() -> bool:
    try:
        _nccl()
    except CudaError:
        return False
    return True


class NcclCollectives(Collectives):
    """One GPU's part in a group. Its calls of NCCL never block, and `run` watches each collective to its end.

    Otherwise NCCL would wait for a lost member for ever, and so would every call that waits for the GPU.
    """

    def __init__(self, executor: ContextExecutor, group: Group) -> None:
        super().__init__(executor, group)
        self._context = executor.context
        self._nccl = _nccl()
        self._communicator = ctypes.c_void_p()
        with self._context:
            # NCCL launches from threads of its own, to which the caller's thread's stream means nothing.
            self._stream = new_stream()
        self._where = self._communicator, int(self._stream)

    def run(self, collective: Collective, destination: DeviceMemory, source: DeviceMemory) -> None:
        # A failure may have reached only some members, and then all need a new communicator.
        is_open = np.array([bool(self._communicator)], np.uint8)
        are_all_open = all(self.group.exchange([is_open] * self.group.size))
        with self._context:
            try:
                if not are_all_open:
                    self._abort()
                    self._open()
                self._start(collective, destination, source)
                self.group.wait_until(self._has_ended)
            except BaseException as error:
                self._abort()
                if isinstance(error, LibraryError):
                    raise CollectiveError(str(error)) from None
                raise

    def _open(self) -> None:
        group = self.group
        identity = _UniqueId()
        if group.rank == 0:
            self._nccl.ncclGetUniqueId(ctypes.byref(identity))
        first = group.exchange([np.frombuffer(bytes(identity), np.uint8)] * group.size)[0]
        identity = _UniqueId.from_buffer_copy(first.tobytes())
        settings = _Settings(ctypes.sizeof(_Settings), _MAGIC, _SETTINGS_VERSION, is_blocking=False)
        self._nccl.ncclCommInitRankConfig(
            ctypes.byref(self._communicator), group.size, identity, group.rank, ctypes.byref(settings)
        )
        group.wait_until(lambda: self._nccl.is_idle(self._communicator))

    def _abort(self) -> None:
        """End the communicator, if there is one. Afterwards its kernels touch no memory."""
        communicator = self._communicator.value
        self._communicator.value = None
        if communicator:
            with contextlib.suppress(LibraryError):
                self._nccl.ncclCommAbort(communicator)
                cu.cuStreamSynchronize(self._stream)

    def _has_ended(self) -> bool:
        if not self._nccl.is_idle(self._communicator):
            return False
        answer = cu.cuStreamQuery(self._stream)
        if answer[0] == Status.CUDA_ERROR_NOT_READY:
            return False
        check(answer)
        return self._nccl.is_idle(self._communicator)  # A kernel may have ended because of a failure.

    def _start(self, collective: Collective, destination: DeviceMemory, source: DeviceMemory) -> None:
        kind = collective.kind
        addresses = source.handle, destination.handle
        if kind == "all_gather":
            self._nccl.ncclAllGather(*addresses, source.size, _BYTES, *self._where)
        elif kind == "all_to_all":
            block = source.size // self.group.size
            sent, received = ([(start + x * block, x) for x in range(self.group.size)] for start in addresses)
            self._exchange(sent, received, block)
        elif kind == "permute":
            self._permute(collective, destination, source)
        else:
            dtype = np.dtype(collective.dtype)
            add = self._nccl.ncclAllReduce if kind == "all_reduce" else self._nccl.ncclReduceScatter
            count = destination.size // dtype.itemsize
            add(*addresses, count, _DATA_TYPES[dtype.name], _SUM, *self._where)

    def _permute(self, collective: Collective, destination: DeviceMemory, source: DeviceMemory) -> None:
        rank = self.group.rank
        sent = [(source.handle, member) for member, sender in enumerate(collective.senders) if sender == rank]
        sender = collective.senders[rank]
        if sender is None:
            check(cu.cuMemsetD8Async(destination.handle, 0, destination.size, self._stream))
        self._exchange(sent, [] if sender is None else [(destination.handle, sender)], source.size)

    def _exchange(self, sent: Iterable[Piece], received: Iterable[Piece], size: int) -> None:
        self._nccl.ncclGroupStart()
        try:
            for move, pieces in ((self._nccl.ncclSend, sent), (self._nccl.ncclRecv, received)):
                for address, member in pieces:
                    move(address, size, _BYTES, member, *self._where)
        finally:
            self._nccl.ncclGroupEnd()
