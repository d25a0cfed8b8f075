"""Runs one program on several devices.

Host devices of one process are a native team. All others, and host devices whose team is busy or whose
program spans processes, each get a seat at a meeting, where their collectives find one another.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from codegen.simd.context import Status
from stream_executor import Event
from stream_executor.cpu.team import JOB, member_pool, shared_team
from stream_executor.host import system
from stream_executor.host.launch import OUT_OF_MEMORY, PROGRAM, launcher
from stream_executor.meeting import Meeting, Seat, seated
from stream_executor.runs import new_run_id
from stream_executor.stream import ThreadStream
from xla_backend.backends.native.executable import NativeExecutable
from xla_backend.pjrt.core import optional_entry
from xla_backend.pjrt.device_set import DeviceSet
from xla_backend.pjrt.native.execute_team import load_execute_team
from xla_backend.pjrt.table import object_at
from xla_backend.runtime.device import Device, Outcome, PreparedCall
from xla_backend.runtime.executable import Executable
from xla_backend.support.errors import ExecutionError
from xla_backend.support.options import Options

Result = TypeVar("Result")

_order = threading.Lock()
"""Held while a program is enqueued, as devices that took programs in different orders would deadlock."""


@contextlib.contextmanager
def _in_order(timeout: float) -> Iterator[None]:
    """Hold `_order`. It times out, as on an inline stream a callback would wait for its own program."""
    if not _order.acquire(timeout=timeout):
        raise ExecutionError("an earlier program held the devices beyond XLA_BACKEND_COLLECTIVE_TIMEOUT")
    try:
        yield
    finally:
        _order.release()


def _wait_through_signals(locks: Sequence[threading.Lock]) -> None:
    """Wait until each lock has been free, whatever signal handlers raise meanwhile."""
    while True:
        with contextlib.suppress(BaseException):
            for lock in locks:
                with lock:
                    pass
            return


def _on_threads(tasks: Sequence[Callable[[], Result]], interrupt: Callable[[], object]) -> list[Result]:
    """Run the tasks at the same time.

    Even after Ctrl-C it ends only once none runs or can start, as the caller then frees their arrays.
    """
    if len(tasks) == 1:
        return [tasks[0]()]

    futures: list[Future[Result]] = [Future() for _ in tasks]
    running = [threading.Lock() for _ in tasks]
    ends = [Event() for _ in tasks]
    is_called_off = False

    def serve(number: int) -> None:
        with running[number]:
            if is_called_off:
                return
            try:
                futures[number].set_result(tasks[number]())
            except BaseException as error:
                futures[number].set_exception(error)
        ends[number].complete()

    try:
        for number in range(len(tasks)):
            threading.Thread(target=serve, args=(number,), daemon=True).start()
        for end in ends:
            end.wait()
    except BaseException:
        is_called_off = True
        try:
            interrupt()
        finally:
            _wait_through_signals(running)
        raise
    return [future.result() for future in futures]


class Ensemble:
    """One program on a set of devices that is not just one device of this process."""

    def __init__(self, device_set: DeviceSet, executables: Sequence[Executable], record: Any) -> None:
        """For a program with a native entry, it fills in the `EXECUTABLE` record."""
        self._device_set = device_set
        self._processes = {device.id: device.process for device in device_set.devices}
        self._timeout = Options.from_environment().collective_timeout
        hosted = [x for x in executables[: len(device_set.own_devices)] if isinstance(x, NativeExecutable)]
        if not hosted:
            return
        self._programs = (PROGRAM.structure * len(hosted))(*[executable.program for executable in hosted])
        for member, (program, owner) in enumerate(zip(self._programs, device_set.own_devices, strict=True)):
            program.device_id = owner.device.executor.ordinal
            program.pool = member_pool(program.pool, member)
        self._job = JOB.structure(
            team=shared_team(len(hosted)) if len(hosted) == len(device_set.devices) else None,
            programs=ctypes.addressof(self._programs),
            argument_count=record.parameter_count,
            result_count=record.result_count,
            timeout_seconds=self._timeout,
        )
        record.execute_team = optional_entry(load_execute_team)
        record.device_count = len(hosted)
        record.job = ctypes.addressof(self._job)

    def _seats(self) -> list[Seat]:
        meeting = Meeting(self._processes, self._timeout, self._device_set.client.link)
        return [Seat(meeting, number) for number in self._device_set.own_numbers]

    def run(self, prepare: Callable[[], Sequence[PreparedCall]]) -> list[Outcome]:
        """Start the calls that `prepare` gives, one for each device. Other processes learn if it fails."""
        devices = [owner.device for owner in self._device_set.own_devices]
        streams = [device.stream for device in devices if isinstance(device.stream, ThreadStream)]
        if any(stream.is_current_thread() for stream in streams):
            raise ExecutionError("a callback cannot run a program on its own device together with others")
        if not devices:
            return []
        with _in_order(self._timeout):
            seats, run_id = self._seats(), new_run_id()
            try:
                calls = prepare()
            except BaseException as error:
                for seat in seats:
                    seat.end(error)
                raise
            tasks = [functools.partial(_enqueue, *x, run_id) for x in zip(seats, devices, calls, strict=True)]
            if len(streams) < len(devices):  # Such a stream may do its work on the caller's thread.
                return _on_threads(tasks, seats[0].meeting.abandon)
            try:
                return [task() for task in tasks]
            except BaseException:
                seats[0].meeting.abandon()
                raise

    def launch(self, job: Any) -> int:
        """Do a team's `JOB` and return its status. A lone device runs here, where Ctrl-C can cancel it."""
        with _in_order(self._timeout):
            seats = self._seats()
        try:
            pairs = zip(self._device_set.own_devices, self._programs, strict=True)
            workspaces = [owner.device.executor.allocate(program.workspace_bytes) for owner, program in pairs]
        except MemoryError as error:
            for seat in seats:
                seat.end(error)
            return OUT_OF_MEMORY
        cancel = ctypes.c_int32()
        failures = []
        run_id = new_run_id()

        def stop() -> None:
            cancel.value = 1
            seats[0].meeting.abandon()

        def run_member(member: int) -> None:
            program = PROGRAM.structure.from_buffer_copy(self._programs[member])
            program.cancel = ctypes.addressof(cancel) if len(seats) > 1 else None
            program.run_id = run_id
            program.workspace = workspaces[member].handle
            arguments = job.arguments + 8 * member * job.argument_count
            results = job.results + 8 * member * job.result_count
            error = ctypes.c_char_p()
            with seated(seats[member]):
                status = launcher().launch(ctypes.addressof(program), arguments, results, ctypes.byref(error))
            message = error.value
            system.free(error)
            if status != Status.OK:
                failures.append((status, message))
                cancel.value = 1
            cause = (message or b"it was interrupted").decode(errors="replace")
            seats[member].end(None if status == Status.OK else ExecutionError(cause))

        tasks = [functools.partial(run_member, member) for member in range(len(seats))]
        try:
            _on_threads(tasks, stop)
        finally:
            seats[0].meeting.abandon()
        status, message = failures[0] if failures else (Status.OK, None)
        job.error = system.function("strdup")(message) if message else None
        return status


def _enqueue(seat: Seat, device: Device, call: PreparedCall, run_id: int) -> Outcome:
    try:
        with seated(seat):
            device.stream.enqueue(seat.take)
            results, done = device.start(call, run_id)
    except BaseException as error:
        seat.end(error)
        raise
    done.on_ready(seat.end)
    return results, done


def launch_on_threads(call: Any, interrupted: bool) -> None:
    job = JOB.structure.from_address(call.job)
    call.status = Status.CANCELLED if interrupted else object_at(call.executable).ensemble.launch(job)
