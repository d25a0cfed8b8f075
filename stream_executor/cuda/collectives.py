"""Collectives through NCCL."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from stream_executor.collectives import Collective, Collectives, Group
from stream_executor.cuda.driver import THREAD_STREAM, CudaError, check, cu
from stream_executor.cuda.library import Library
from stream_executor.memory import DeviceMemory

if TYPE_CHECKING:
    from stream_executor.cuda.executor import CudaExecutor

# The numbers of nccl.h.
_DATA_TYPES = {"int32": 2, "uint32": 3, "int64": 4, "uint64": 5, "float32": 7, "float64": 8}
_BYTES = 1
_SUM = 0

Piece = tuple[int, int]
"""An address, and the member that it is sent to or received from."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("content", ctypes.c_uint8 * 128),)


class _Nccl(Library):
    name, status_text = "nccl", "ncclGetErrorString"
    signatures = {  # noqa: RUF012
        "ncclAllGather": "pplipp",
        "ncclAllReduce": "ppliipp",
        "ncclCommInitRank": "pipi",
        "ncclGetUniqueId": "p",
        "ncclGroupEnd": "",
        "ncclGroupStart": "",
        "ncclRecv": "pliipp",
        "ncclReduceScatter": "ppliipp",
        "ncclSend": "pliipp",
    }

    def __init__(self) -> None:
        super().__init__()
        self.ncclCommInitRank.argtypes = [ctypes.c_void_p, ctypes.c_int, _UniqueId, ctypes.c_int]


_nccl = functools.cache(_Nccl)


def has_nccl() -> bool:
    try:
        _nccl()
    except CudaError:
        return False
    return True


class NcclCollectives(Collectives):
    """They go on the calling thread's own stream, as do the kernels of a program that has them."""

    follows_launches = True

    def __init__(self, executor: CudaExecutor, group: Group) -> None:
        super().__init__(executor, group)
        self._context, self._nccl, self._communicator = executor.context, _nccl(), ctypes.c_void_p()
        identity = _UniqueId()
        if group.rank == 0:
            self._nccl.ncclGetUniqueId(ctypes.byref(identity))
        first = group.exchange([np.frombuffer(bytes(identity), np.uint8)] * group.size)[0]
        identity = _UniqueId.from_buffer_copy(first.tobytes())
        with self._context:
            self._nccl.ncclCommInitRank(ctypes.byref(self._communicator), group.size, identity, group.rank)
        self._where = self._communicator, int(THREAD_STREAM)

    def run(self, collective: Collective, destination: DeviceMemory, source: DeviceMemory) -> None:
        nccl, kind, addresses = self._nccl, collective.kind, (source.handle, destination.handle)
        with self._context:
            if kind == "all_gather":
                nccl.ncclAllGather(*addresses, source.size, _BYTES, *self._where)
            elif kind == "all_to_all":
                block, members = source.size // self.group.size, range(self.group.size)
                sent, received = ([(start + x * block, x) for x in members] for start in addresses)
                self._exchange(sent, received, block)
            elif kind == "permute":
                self._permute(collective, destination, source)
            else:
                dtype = np.dtype(collective.dtype)
                add = nccl.ncclAllReduce if kind == "all_reduce" else nccl.ncclReduceScatter
                count = destination.size // dtype.itemsize
                add(*addresses, count, _DATA_TYPES[dtype.name], _SUM, *self._where)

    def _permute(self, collective: Collective, destination: DeviceMemory, source: DeviceMemory) -> None:
        rank, senders = self.group.rank, collective.senders
        sent = [(source.handle, member) for member, sender in enumerate(senders) if sender == rank]
        sender = senders[rank]
        if sender is None:
            check(cu.cuMemsetD8Async(destination.handle, 0, destination.size, THREAD_STREAM))
        self._exchange(sent, [] if sender is None else [(destination.handle, sender)], source.size)

    def _exchange(self, sent: Iterable[Piece], received: Iterable[Piece], size: int) -> None:
        self._nccl.ncclGroupStart()
        try:
            for move, pieces in ((self._nccl.ncclSend, sent), (self._nccl.ncclRecv, received)):
                for address, member in pieces:
                    move(address, size, _BYTES, member, *self._where)
        finally:
            self._nccl.ncclGroupEnd()
