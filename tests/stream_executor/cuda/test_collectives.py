"""Two devices whose NCCL loses a member. Functions stand in for the library and the driver."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from stream_executor import Collective, DeviceMemory
from stream_executor.meeting import CollectiveError, Meeting, Seat, seated

cu = pytest.importorskip("cuda.bindings.driver")

from stream_executor.cuda import CudaExecutor, collectives  # noqa: E402

SUM = Collective(kind="all_reduce", dtype=np.dtype(np.int32))
REMOTE_ERROR, IN_PROGRESS = 6, 7


class FakeNccl(collectives._Nccl):
    """A communicator's number is ten times its identity, plus its rank. Only rank 0 meets the fault."""

    status_text = None

    def __init__(self):
        self.fault = None
        self.identities = 0
        self.open = set()
        self.busy_streams = set()
        self.terms = {}

    def ncclGetUniqueId(self, identity):
        self.identities += 1
        identity._obj.content[0] = self.identities

    def ncclCommInitRankConfig(self, communicator, size, identity, rank, settings):
        assert not settings._obj.is_blocking
        communicator._obj.value = 10 * identity.content[0] + rank
        self.open.add(communicator._obj.value)

    def ncclCommGetAsyncError(self, communicator, status):
        assert communicator.value in self.open
        if communicator.value % 10 == 0:
            has_sent = bool(self.busy_streams)
            statuses = {"never starts": IN_PROGRESS, "reports an error": REMOTE_ERROR * has_sent}
            status._obj.value = statuses.get(self.fault, 0)

    def ncclCommAbort(self, communicator):
        self.open.remove(communicator)
        if communicator % 10 == 0:
            self.busy_streams.clear()

    def ncclAllReduce(self, source, destination, count, type, operation, communicator, stream):
        if self.fault and communicator.value % 10 == 0:
            self.busy_streams.add(stream)
        self.terms[communicator.value] = ctypes.c_int32.from_address(source).value


@pytest.fixture
def nccl(answer, monkeypatch):
    nccl, streams, status = FakeNccl(), iter(range(10, 99)), cu.CUresult

    def query(stream):
        return (status.CUDA_ERROR_NOT_READY if stream in nccl.busy_streams else status.CUDA_SUCCESS,)

    monkeypatch.setattr(collectives, "_nccl", lambda: nccl)
    monkeypatch.setattr(cu, "cuStreamCreate", lambda _: (status.CUDA_SUCCESS, next(streams)))
    monkeypatch.setattr(cu, "cuStreamQuery", query)
    answer("cuStreamSynchronize", status.CUDA_SUCCESS)
    return nccl


def errors_of(members, timeout=60, later_failure=None):
    """One collective at a new meeting. With `later_failure`, the second device fails after its part."""
    meeting = Meeting({0: 0, 1: 0}, timeout)

    def take_part(rank):
        seat, array = Seat(meeting, rank), np.int32([rank + 3, 0])
        source, destination = (DeviceMemory(handle=array.ctypes.data + x, size=4) for x in (0, 4))
        try:
            with seated(seat):
                members[rank].run(SUM, destination, source)
        except CollectiveError as error:
            seat.end(error)
            return str(error)
        seat.end(later_failure)
        return None

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(take_part, range(2)))


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("never starts", {"timeout": 0.5}, "XLA_BACKEND_COLLECTIVE_TIMEOUT"),
        ("never ends", {"timeout": 0.5}, "XLA_BACKEND_COLLECTIVE_TIMEOUT"),
        ("never ends", {"later_failure": OSError("no disk")}, "device 1 failed: no disk"),
        ("reports an error", {}, "ncclCommGetAsyncError reports status 6"),
    ],
)
def test_a_lost_member_is_an_error_and_all_then_start_anew(nccl, fault, options, message):
    executor, meeting = CudaExecutor(0), Meeting({0: 0, 1: 0}, 0)
    members = [executor.collectives(Seat(meeting, rank).group([0, 1])) for rank in range(2)]
    nccl.fault = fault
    assert message in errors_of(members, **options)[0]
    assert 10 not in nccl.open and not nccl.busy_streams
    nccl.fault = None
    for _ in range(2):
        nccl.terms.clear()
        assert errors_of(members) == [None, None]
        assert nccl.open == {20, 21} and nccl.terms == {20: 3, 21: 4}
