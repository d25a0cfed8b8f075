"""Drives a backend's four classes on one device: the part of a runtime that all backends share."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from stream_executor import Event, Stream, StreamExecutor
from stream_executor.runs import Run, new_run_id, within
from stream_executor.stream import Follower, ThreadStream
from transfer import Layout, Literal, Shape, ShapedBuffer, TransferManager
from transfer.layout import ROW_MAJOR
from xla_backend.hlo.ir import Module
from xla_backend.runtime.compiler import Compiler
from xla_backend.runtime.executable import Executable
from xla_backend.support.compile_times import take_stage_seconds
from xla_backend.support.errors import InternalError, InvalidArgumentError
from xla_backend.support.garbage_collection import collection_paused
from xla_backend.support.options import Options

Allocated = TypeVar("Allocated")

_MOST_CALLS_IN_FLIGHT = 32
_MOST_BYTES_IN_FLIGHT = 1 << 30
"""The bytes of pending calls' new results. One call of any size may be pending while the next is enqueued."""


@dataclass(eq=False, slots=True)
class DeviceArray:
    """An array on a device, which pending work may still be filling.

    Nobody changes its fields. It is not frozen only because that would slow down every call.
    """

    buffer: ShapedBuffer
    ready: Event
    """The end of the work that fills the buffer."""


Outcome = tuple[list[DeviceArray], Event]
"""A call's results, and its end."""
QuickCall = Callable[[Sequence[DeviceArray], Follower], list[DeviceArray] | None]
QuickPut = Callable[[bytes, Follower], DeviceArray | None]
"""From checked arguments to the results, and from an array's bytes to the array. None means: not at once."""


class _Result(NamedTuple):
    """Where one result of an executable goes. It is worked out once, as a call may have hundreds."""

    shape: Shape
    layout: Layout
    byte_size: int
    parameter: int | None
    """The parameter whose memory it takes, if any."""


class PreparedCall(NamedTuple):
    """A call that has all its memory, and has changed nothing yet."""

    executable: Executable
    arguments: Sequence[DeviceArray]
    inputs: list[ShapedBuffer]
    """The arguments' buffers, but new ones where a result would overwrite one that is not donated."""
    copied: list[int]
    """The numbers of the arguments that have to be copied into those new buffers."""
    results: list[ShapedBuffer]
    new_bytes: int
    reservation: object


def _signature(module: Module) -> list[list[Shape]]:
    return [[value.shape for value in values] for values in (module.entry.parameters, module.entry.results)]


def check_count(module: Module, count: int) -> None:
    expected = len(module.entry.parameters)
    if count != expected:
        raise InvalidArgumentError(f"{module.name} takes {expected} arguments, not {count}")


def check_arguments(module: Module, shapes: Sequence[Shape]) -> None:
    """Refuse arguments whose shapes are not those of the module's parameters."""
    check_count(module, len(shapes))
    for number, (parameter, shape) in enumerate(zip(module.entry.parameters, shapes, strict=True)):
        expected = parameter.shape
        if shape.dimensions == expected.dimensions and shape.element_type is expected.element_type:
            continue
        # Any empty array may stand for a token.
        if not parameter.element_type.bits == 0 == shape.byte_size:
            raise InvalidArgumentError(f"argument {number} of {module.name} must be {expected}, not {shape}")


class Device:
    """Compiles programs for one device, moves arrays to and from it, and runs the programs.

    All work but reads goes to one stream, which orders it. A method returns without waiting for that work,
    except for `read`, `throttle`, and any that finds the memory full.
    """

    def __init__(
        self, platform: str, executor: StreamExecutor, compiler: Compiler, transfers: TransferManager
    ) -> None:
        self.platform = platform
        self.executor = executor
        self.compiler = compiler
        self.transfers = transfers
        self.stream = executor.stream_class(executor)
        self._in_flight = collections.deque[tuple[Event, int]](maxlen=_MOST_CALLS_IN_FLIGHT)
        """The ends of the latest calls, each with `_result_bytes` as it was before the call."""
        self._result_bytes = 0
        self._results: weakref.WeakKeyDictionary[Executable, list[_Result]] = weakref.WeakKeyDictionary()

    @collection_paused()
    def compile(self, module: Module, options: Options) -> Executable:
        executable = self.compiler.compile(self.with_usable_aliases(module), self.executor, options)
        if _signature(executable.module) != _signature(module):
            raise InternalError(f"the {self.platform} compiler changed the signature of {module.name}")
        executable.compile_seconds = take_stage_seconds()
        return executable

    def with_usable_aliases(self, module: Module) -> Module:
        """The module without the aliases between arrays whose sizes differ once the device pads them."""

        def size(shape: Shape) -> int:
            return self.transfers.choose_layout(shape).byte_size(shape)

        aliases = {
            result: parameter
            for result, parameter in module.aliases.items()
            if size(module.entry.results[result].shape) == size(module.entry.parameters[parameter].shape)
        }
        return dataclasses.replace(module, aliases=aliases)

    def _work(self, enqueue: Callable[[], object], inputs: Sequence[DeviceArray], *used: object) -> Event:
        """Enqueue work after its inputs, and return its end. Whatever happens, memory lives until then."""
        try:
            for event in dict.fromkeys([array.ready for array in inputs]):
                if not event.is_ready or event.error is not None:
                    self.stream.wait_for(event)
            enqueue()
        finally:
            done = self.stream.record_event()
            done.keep_alive(inputs, used)
        return done

    def _with_room(self, allocate: Callable[..., Allocated], *arguments: Any) -> Allocated:
        """Call `allocate`, and if memory is short, once more after the pending calls have ended."""
        try:
            return allocate(*arguments)
        except MemoryError:
            # Pending calls hold on to their temporaries, and to arrays that their caller has dropped.
            for done, _ in list(self._in_flight):
                self._await(done)
        return allocate(*arguments)

    def allocate(self, shape: Shape) -> ShapedBuffer:
        return self._with_room(self.transfers.allocate, self.executor, shape)

    def put(self, literal: Literal, buffer: ShapedBuffer | None = None) -> DeviceArray:
        """Start copying a value to the device, into `buffer` or a new one."""
        buffer = buffer or self.allocate(literal.shape)
        done = self._work(lambda: self.transfers.transfer_to_device(self.stream, buffer, literal), (), buffer)
        return DeviceArray(buffer, done)

    def quick_put(self, shape: Shape) -> QuickPut | None:
        """`put` with as little Python as can be, if the stream has an uploader for arrays of this shape."""
        upload = self.stream.uploader(shape.byte_size)
        if upload is None or self.transfers.choose_layout(shape) != ROW_MAJOR:
            return None

        def start(data: bytes, follower: Follower) -> DeviceArray | None:
            memory = self._with_room(self.executor.allocate, len(data))
            done = upload(memory, data, follower)
            return None if done is None else DeviceArray(ShapedBuffer(shape=shape, memory=memory), done)

        return start

    @functools.cached_property
    def _read_stream(self) -> Stream:
        return self.executor.stream_class(self.executor)

    def read(self, array: DeviceArray) -> Literal:
        """Copy an array to the host. It waits for no later work, so a host callback may call it."""
        array.ready.wait()
        try:
            finish = self.transfers.transfer_from_device(self._read_stream, array.buffer)
        finally:
            done = self._read_stream.record_event()
        done.keep_alive(array, finish)
        done.wait()
        return finish()

    def copy(self, array: DeviceArray, buffer: ShapedBuffer | None = None) -> DeviceArray:
        buffer = buffer or self.allocate(array.buffer.shape)
        return DeviceArray(buffer, self._work(lambda: self._copy(buffer, array.buffer), [array], buffer))

    def _copy(self, destination: ShapedBuffer, source: ShapedBuffer) -> None:
        if source.memory.size:
            self.stream.copy_on_device(destination.memory, source.memory)

    def throttle(self) -> None:
        """Wait while many calls are pending, so that a fast caller cannot fill the memory with results."""
        if len(self._in_flight) < 2 or self._in_flight[-2][0].is_ready:
            return
        calls = list(self._in_flight)
        if len(calls) == _MOST_CALLS_IN_FLIGHT:
            self._await(calls[0][0])
        for done, bytes_before in calls[:-1]:
            if self._result_bytes - bytes_before <= _MOST_BYTES_IN_FLIGHT:
                break
            self._await(done)

    def _await(self, done: Event) -> None:
        """Wait for a call, and leave its failure to others. A callback cannot wait for its own stream."""
        if not (isinstance(self.stream, ThreadStream) and self.stream.is_current_thread()):
            with contextlib.suppress(Exception):
                done.wait()

    def run(
        self, executable: Executable, arguments: Sequence[DeviceArray], donated: Collection[int] = ()
    ) -> Outcome:
        """Start a call. The caller gives up the `donated` arguments, which may change."""
        check_arguments(executable.module, [argument.buffer.shape for argument in arguments])
        return self.start(self.prepare(executable, arguments, donated), new_run_id())

    def _results_of(self, executable: Executable) -> list[_Result]:
        results = self._results.get(executable)
        if results is None:
            module = executable.module
            results = []
            for number, result in enumerate(module.entry.results):
                shape = result.shape
                layout = self.transfers.choose_layout(shape)
                results.append(_Result(shape, layout, layout.byte_size(shape), module.aliases.get(number)))
            self._results[executable] = results
        return results

    def prepare(
        self, executable: Executable, arguments: Sequence[DeviceArray], donated: Collection[int]
    ) -> PreparedCall:
        """Get all the memory of a call whose arguments have been checked: the first half of `run`.

        If it raises, the donated arguments are whole.
        """
        allocate = self.executor.allocate
        inputs = [argument.buffer for argument in arguments]
        copied, results, new_bytes = [], [], 0
        for shape, layout, byte_size, parameter in self._results_of(executable):
            if parameter is None:
                new_bytes += byte_size
                try:
                    memory = allocate(byte_size)
                except MemoryError:
                    memory = self.allocate(shape).memory
            else:
                if parameter not in donated:
                    new_bytes += byte_size
                    inputs[parameter] = self.allocate(inputs[parameter].shape)
                    copied.append(parameter)
                memory = inputs[parameter].memory
            results.append(ShapedBuffer(shape=shape, memory=memory, layout=layout))
        reservation = self._with_room(executable.reserve, self.stream)
        return PreparedCall(executable, arguments, inputs, copied, results, new_bytes, reservation)

    def start(self, call: PreparedCall, run_id: int) -> Outcome:
        """Enqueue a call: the second half of `run`. All devices of one execution get one `run_id`."""

        def enqueue() -> None:
            for parameter in call.copied:
                self._copy(call.inputs[parameter], call.arguments[parameter].buffer)
            run = Run(run_id, self.executor.ordinal)
            within(run, call.executable.execute, self.stream, call.inputs, call.results)

        done = self._work(enqueue, call.arguments, call)
        self._in_flight.append((done, self._result_bytes))
        self._result_bytes += call.new_bytes
        return [DeviceArray(buffer, done) for buffer in call.results], done

    def quick_call(self, executable: Executable) -> QuickCall | None:
        """`throttle` and `run` with as little Python as can be, for a program that has a launcher.

        Every argument that a result overwrites must be donated.
        """
        launch = executable.launcher(self.stream)
        if launch is None:
            return None
        results = self._results_of(executable)
        new_bytes = sum(result.byte_size for result in results if result.parameter is None)
        allocate, in_flight = self.executor.allocate, self._in_flight

        def start(arguments: Sequence[DeviceArray], follower: Follower) -> list[DeviceArray] | None:
            self.throttle()
            memories, buffers = [argument.buffer.memory for argument in arguments], []
            try:
                for shape, layout, byte_size, parameter in results:
                    memories.append(allocate(byte_size) if parameter is None else memories[parameter])
                    buffers.append(ShapedBuffer(shape=shape, memory=memories[-1], layout=layout))
            except MemoryError:
                return None
            done = launch([argument.ready for argument in arguments], memories, follower)
            if done is None:
                return None
            in_flight.append((done, self._result_bytes))
            self._result_bytes += new_bytes
            return [DeviceArray(buffer, done) for buffer in buffers]

        return start
