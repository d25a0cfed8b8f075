"""One of two processes in test_processes.py. The second stalls with a large message half sent."""

import signal

import numpy as np
from mpi4py import MPI

from stream_executor.meeting import Meeting, Message
from stream_executor.mpi import Link

LARGE = np.zeros(8 << 20, np.uint8)

link = Link(MPI.COMM_WORLD.rank, 2, None, timeout=60)
if link.process == 1:
    link.open(0).send(Message(1, 0, 0, LARGE))
    signal.pause()
Meeting({0: 0, 1: 1}, 1, link).exchange(0, [0, 1], 0, [LARGE, LARGE])
