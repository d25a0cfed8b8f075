"""A collective on a device's own memory, with a thread for each of two devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stream_executor import Collectives
from stream_executor.collectives import NOTHING
from stream_executor.meeting import Meeting, Seat, seated
from transfer import Shape, ShapedBuffer
from transfer.element_type import S32
from xla_backend.backends.interpreter import InterpreterExecutor
from xla_backend.hlo import collective_calls, ops
from xla_backend.runtime.custom_calls.collective_call import CollectiveCall

SHAPE = Shape(S32, (1,))


class _Executor(InterpreterExecutor):
    """Its library shares a handle when it starts, and may then fail."""

    is_broken = False

    def collectives(self, group):
        group.exchange([NOTHING] * group.size)
        if self.is_broken:
            raise OSError("the library cannot start")
        return Collectives(self, group)


def _sum_on(executors):
    """Each device's result, or the text of its error."""
    instruction = collective_calls.all_reduce(ops.parameter(SHAPE), [[0, 1]]).operands[0]
    call = CollectiveCall(instruction, instruction.attributes.collective)
    meeting = Meeting({0: 0, 1: 0}, timeout=60)

    def take_part(number):
        executor, seat, array = executors[number], Seat(meeting, number), np.int32([number + 3])
        source, result = (ShapedBuffer(shape=SHAPE, memory=executor.allocate(array.nbytes)) for _ in range(2))
        executor.copy_to_device(source.memory, array.view(np.uint8))
        try:
            with seated(seat):
                call.run_on_device(executor, [source], [result], lambda: None)
        except Exception as error:
            seat.end(error)
            return str(error)
        seat.end(None)
        executor.copy_to_host(array.view(np.uint8), result.memory)
        return array.item()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(take_part, range(2)))


def test_a_library_that_failed_to_start_on_one_device_starts_again_on_all():
    executors = [_Executor(0), _Executor(1)]
    executors[1].is_broken = True
    assert all("the library cannot start" in error for error in _sum_on(executors))
    executors[1].is_broken = False
    assert _sum_on(executors) == [7, 7]
