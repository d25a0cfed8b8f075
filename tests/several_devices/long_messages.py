"""One of two processes in test_processes.py, whose MPI refuses long messages as Open MPI does from 2 GiB."""

import numpy as np
from mpi4py import MPI

from stream_executor import mpi
from stream_executor.meeting import Meeting

LIMIT = 1 << 16


class Limited(MPI.Intracomm):
    def Isend(self, message, *arguments):
        assert message[0].size <= LIMIT
        return super().Isend(message, *arguments)


def data(sender, size):
    return np.random.default_rng([sender, size]).integers(0, 256, size, np.uint8)


assert mpi._LONGEST_PIECE < 2**31
mpi._LONGEST_PIECE = LIMIT
link = mpi.Link(MPI.COMM_WORLD.rank, 2, None, timeout=60)
link._world = Limited(link._world)
meeting, own = Meeting({0: 0, 1: 1}, 60, link), link.process
for size in (0, LIMIT - 33, LIMIT - 32, LIMIT - 31, 2 * LIMIT - 32, 5 * LIMIT, 1):
    for sender, received in enumerate(meeting.exchange(own, [0, 1], 0, [data(own, size)] * 2)):
        assert np.array_equal(received, data(sender, size))
meeting.end(own, None)
print("passed")
