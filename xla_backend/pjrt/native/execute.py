"""Runs an executable that has a native entry, on the caller's thread and without Python."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

from codegen.ir import BOOL, I32, I64, POINTER, VOID, Builder, Value
from codegen.simd.context import Status
from stream_executor.host import signals, system
from stream_executor.host.launch import OUT_OF_MEMORY
from stream_executor.host.native import call_c, count, return_if, static
from xla_backend.pjrt.api import EXECUTE, EXECUTE_OPTIONS, Code
from xla_backend.pjrt.native import background
from xla_backend.pjrt.native.buffers import error_of, is_only_use, new_buffer, state_of, undo_donation
from xla_backend.pjrt.native.events import succeeded
from xla_backend.pjrt.native.library import NativeLibrary, error, free
from xla_backend.pjrt.native.records import BUFFER, EXECUTABLE, SLOT
from xla_backend.pjrt.native.trampoline import call_python, holding_gil, raise_later, take_exception
from xla_backend.pjrt.table import HANDLER_NUMBERS

INTERRUPTED = "the call that made this array was interrupted"


def is_for_another(arguments: Value) -> Value:
    """Whether a call is anything but that of a native program on one device, with all of its arguments."""
    executable = EXECUTE.load(arguments, "executable")
    return (
        EXECUTABLE.load(executable, "program").eq(0)
        | EXECUTE.load(arguments, "device_count").ne(1)
        | EXECUTE.load(arguments, "argument_count").ne(EXECUTABLE.load(executable, "parameter_count"))
    )


def custom_call_error(text: Value) -> Value:
    """The error for a malloc'd message, which it frees and which may be null."""
    builder = text.builder
    unexplained = static(builder, ctypes.create_string_buffer(b"a custom call failed"))
    failure = error(builder, Code.INTERNAL, builder.select(text.eq(0), unexplained, text))
    free(text)
    return failure


class ExecuteEmitter:
    """Builds `error *(arguments, int64 is_interrupted)`, a method for each of its phases.

    It does what `LoadedExecutable_Execute` does. An interrupted call neither donates nor runs.
    """

    device_count: Value | int = 1

    def __init__(self, library: NativeLibrary, name: str) -> None:
        self.builder = builder = library.define(name, [POINTER, I64], POINTER)
        self.arguments = arguments = builder.parameters[0]
        self.is_interrupted = builder.parameters[1].ne(0)
        usual, abandoning = (HANDLER_NUMBERS[x] for x in ("LoadedExecutable_Execute", "abandon_execution"))
        self.handler = builder.select(self.is_interrupted, builder.index(abandoning), usual)
        self.executable = EXECUTE.load(arguments, "executable")
        self.parameter_count = EXECUTABLE.load(self.executable, "parameter_count")
        self.result_count = EXECUTABLE.load(self.executable, "result_count")
        self.begin()
        self.inputs = system.call(builder, "malloc", (self.parameter_count + self.result_count) * 8)
        self.outputs = builder.offset(self.inputs, self.parameter_count, POINTER)
        self.used = builder.variable(0)

    def begin(self) -> None:
        """Hand on a call that this function cannot serve."""
        builder, arguments = self.builder, self.arguments
        with builder.if_(is_for_another(arguments)):
            for name in ("execute_team", "execute_quickly"):
                other = EXECUTABLE.load(self.executable, name)
                with builder.if_(other.ne(0)):
                    builder.return_(builder.call_indirect(other, POINTER, *builder.parameters))
            builder.return_(call_python(arguments, self.handler))
        self.buffers = builder.load(POINTER, EXECUTE.load(arguments, "argument_lists"))

    def finish(self) -> None:
        self.take_arguments()
        self.hand_over_results(self.launch(self.allocate_results()))
        self.clean_up()
        self.builder.return_(0)

    def run(self, message: Value) -> Value:
        """Run the program, which gives its status and leaves any error's text at `message`."""
        builder = self.builder
        is_timed = EXECUTABLE.load(self.executable, "is_timed").ne(0)
        started_at = builder.variable(0)
        with builder.if_(is_timed):
            started_at.set(system.monotonic_nanoseconds(builder))
        program = EXECUTABLE.load(self.executable, "program")
        status = call_c(builder, "launch", I32, program, self.inputs, self.outputs, message)
        with builder.if_(is_timed & status.eq(Status.OK)):
            duration = system.monotonic_nanoseconds(builder) - started_at.value
            background.consider_queue(self.executable, duration)
            background.note_duration(self.executable, duration)
        return status

    def try_donate(self, buffer: Value) -> Value:
        return call_c(self.builder, "try_donate", I64, buffer).ne(0)

    def copy_argument(self, destination: Value, parameter: Value, byte_size: Value) -> None:
        self.builder.copy(destination, self.builder.load(POINTER, self.inputs, parameter), byte_size)

    def result_place(self, number: Value) -> Value:
        """Where jaxlib expects a result's buffer."""
        buffers = self.builder.load(POINTER, EXECUTE.load(self.arguments, "result_lists"))
        return self.builder.offset(buffers, number, POINTER)

    def slot(self, table: str, number: Value) -> Value:
        return self.builder.offset(EXECUTABLE.load(self.executable, table), number * SLOT.byte_size)

    def buffer(self, number: Value) -> Value:
        return self.builder.load(POINTER, self.buffers, number)

    def is_donatable(self, parameter: Value) -> Value:
        options = EXECUTE.load(self.arguments, "options")
        return call_c(self.builder, "is_donatable", I64, options, parameter).ne(0) & ~self.is_interrupted

    def take_arguments(self) -> None:
        """Begin a use of each argument. If one does not fit, Python finds it again and words the error."""
        builder = self.builder
        is_bad = builder.variable(False, BOOL)
        with builder.loop(0, self.parameter_count) as number, builder.if_(~is_bad.value):
            buffer, slot = self.buffer(number), self.slot("parameters", number)
            with builder.if_(call_c(builder, "begin_use", I64, buffer).eq(0)):
                is_bad.set(True)
            with builder.else_():
                self.used.set(number + 1)
                builder.store(BUFFER.load(buffer, "data"), self.inputs, number)
                byte_size = SLOT.load(slot, "byte_size")
                is_bad.set(
                    BUFFER.load(buffer, "byte_size").ne(byte_size)
                    | (BUFFER.load(buffer, "type").ne(SLOT.load(slot, "type")) & byte_size.ne(0))
                    | BUFFER.load(buffer, "layout").ne(SLOT.load(slot, "layout"))
                    | BUFFER.load(buffer, "owner").ne(0)
                    | (error_of(buffer).ne(0) & ~self.is_interrupted)
                )
        with builder.loop(0, self.result_count) as number:
            parameter = SLOT.load(self.slot("results", number), "alias")
            with builder.if_((parameter >= 0) & ~is_bad.value):
                buffer = self.buffer(parameter)
                with builder.if_(~is_only_use(state_of(buffer))), builder.if_(self.is_donatable(parameter)):
                    with builder.loop(0, self.parameter_count) as other:
                        is_bad.set(is_bad.value | (self.buffer(other).eq(buffer) & other.ne(parameter)))
        with builder.if_(is_bad.value):
            self.clean_up()
            builder.return_(call_python(self.arguments, self.handler))

    def allocate_results(self) -> Value:
        """Give each result donated or new memory, and return whether there was room for all."""
        builder = self.builder
        has_room = builder.variable(True, BOOL)
        with builder.loop(0, self.result_count) as number:
            slot = self.slot("results", number)
            parameter, byte_size = SLOT.load(slot, "alias"), SLOT.load(slot, "byte_size")
            data = builder.variable(0, POINTER)
            with builder.if_(has_room.value & (parameter >= 0)), builder.if_(self.is_donatable(parameter)):
                buffer = self.buffer(parameter)
                with builder.if_(self.try_donate(buffer)):
                    data.set(BUFFER.load(buffer, "data"))
                    BUFFER.store(buffer, "data", 0)
            with builder.if_(has_room.value & data.value.eq(0)):
                data.set(call_c(builder, "heap_allocate", POINTER, byte_size))
                has_room.set(data.value.ne(0))
                with builder.if_(has_room.value & (parameter >= 0)):
                    self.copy_argument(data.value, parameter, byte_size)
                    builder.store(data.value, self.inputs, parameter)
            builder.store(data.value, self.outputs, number)
        return has_room.value

    def launch(self, has_room: Value) -> Value:
        """Run unless interrupted, and give the status. On a failure the built function returns an error."""
        builder = self.builder
        status = builder.variable(OUT_OF_MEMORY, I32)
        message = builder.local(I64, 1)
        with builder.if_(self.is_interrupted):
            status.set(Status.CANCELLED)
        with builder.else_(), builder.if_(has_room):
            status.set(self.run(message))
        with builder.if_(status.value.ne(Status.OK) & status.value.ne(Status.CANCELLED)):
            self.discard_results(is_untouched=status.value.eq(OUT_OF_MEMORY))
            self.clean_up()
            with builder.if_(status.value.eq(OUT_OF_MEMORY)):
                text = EXECUTABLE.load(self.executable, "out_of_memory_message")
                builder.return_(error(builder, Code.RESOURCE_EXHAUSTED, text))
            builder.return_(custom_call_error(builder.load(POINTER, message)))
        return status.value

    def discard_results(self, is_untouched: Value) -> None:
        """Free the results. If nothing has run, donated arguments get their memory back for another try."""
        builder = self.builder
        with builder.loop(0, self.result_count) as number:
            parameter = SLOT.load(self.slot("results", number), "alias")
            data = builder.variable(builder.load(POINTER, self.outputs, number))
            with builder.if_(is_untouched & (parameter >= 0)):
                buffer = self.buffer(parameter)
                with builder.if_(BUFFER.load(buffer, "data").eq(0)):
                    BUFFER.store(buffer, "data", data.value)
                    undo_donation(buffer)
                    data.set(0)
            call_c(builder, "heap_free", VOID, data.value)

    def hand_over_results(self, status: Value) -> None:
        """Make the results' buffers. After Ctrl-C the call succeeds, so that KeyboardInterrupt is seen.

        Its results are then errors, except tokens, which would fail every later call that has an effect.
        """
        builder = self.builder
        with builder.loop(0, self.result_count) as number:
            slot = self.slot("results", number)
            event = builder.variable(0, POINTER)
            with builder.if_(status.eq(Status.CANCELLED) & SLOT.load(slot, "byte_size").ne(0)):
                event.set(call_c(builder, "retain_event", POINTER, call_c(builder, "new_event", POINTER)))
                failure = error(builder, Code.CANCELLED, INTERRUPTED)
                call_c(builder, "complete_event", VOID, event.value, failure)
            data = builder.load(POINTER, self.outputs, number)
            builder.store(new_buffer(slot, data, event.value), self.result_place(number))
        events = EXECUTE.load(self.arguments, "events")
        with builder.if_(events.ne(0)), builder.loop(0, self.device_count) as device:
            builder.store(succeeded(builder), events, device)

    def clean_up(self) -> None:
        with self.builder.loop(0, self.used.value) as number:
            call_c(self.builder, "end_use", VOID, self.buffer(number))
        free(self.inputs)


def _define_is_donatable(library: NativeLibrary) -> None:
    builder = library.define("is_donatable", [POINTER, I64], I64)
    options, parameter = builder.parameters
    with builder.if_(options.ne(0)):
        with builder.loop(0, EXECUTE_OPTIONS.load(options, "non_donatable_count")) as position:
            listed = builder.load(I64, EXECUTE_OPTIONS.load(options, "non_donatable"), position)
            return_if(listed.eq(parameter), 0)
    builder.return_(1)


def _share(builder: Builder, executable: Value) -> list[Value]:
    count(EXECUTABLE, executable, "references", 1)
    return [executable]


def _destroy(builder: Builder, executable: Value) -> None:
    call_c(builder, "release_executable", VOID, executable)


def _define_release(library: NativeLibrary) -> None:
    builder = library.define("release_executable", [POINTER])
    (executable,) = builder.parameters
    with builder.if_(executable.ne(0)):
        with builder.if_(count(EXECUTABLE, executable, "references", -1).eq(0)):
            call_c(builder, "release_later", VOID, EXECUTABLE.load(executable, "python_object"))


def _define_execute(library: NativeLibrary) -> None:
    """`execute` is `execute_now`, but lets the queue of `background` see the calls that may concern it."""
    builder = library.define("execute", [POINTER, I64], POINTER)
    arguments, is_interrupted = builder.parameters
    is_long = EXECUTABLE.load(EXECUTE.load(arguments, "executable"), "expected_time") >= background.LONG
    with builder.if_(is_long | background.shared(builder, "pending").ne(0)):
        route = background.shared(builder, "route")
        with builder.if_(route.ne(0) & is_interrupted.eq(0)):
            builder.return_(builder.call_indirect(route, POINTER, arguments))
    builder.return_(call_c(builder, "execute_now", POINTER, arguments, is_interrupted))


def _execute(builder: Builder, arguments: Value) -> Value:
    own_execute = EXECUTABLE.load(EXECUTE.load(arguments, "executable"), "own_execute")
    with builder.if_(own_execute.ne(0)):
        builder.return_(builder.call_indirect(own_execute, POINTER, arguments))
    return call_c(builder, "execute", POINTER, arguments, builder.index(0))


def define_executables(library: NativeLibrary) -> None:
    """Define the slots of executables. One record serves as both a loaded executable and its executable."""
    _define_is_donatable(library)
    _define_release(library)
    ExecuteEmitter(library, "execute_now").finish()
    _define_execute(library)
    library.entry("LoadedExecutable_Execute", _execute)
    library.method("LoadedExecutable_GetExecutable", _share)
    library.method("LoadedExecutable_Destroy", _destroy)
    library.method("Executable_Destroy", _destroy)


def _execute_donating(builder: Builder, arguments: Value) -> Value:
    """Run the handlers of earlier signals while the arguments are whole, then the call unless one raised."""
    builder.function.is_cold = True  # A quick compile matters more than its few instructions.
    with signals.holding(builder) as has_signal:
        exception = builder.variable(0, POINTER)
        with builder.if_(has_signal), holding_gil(builder):
            with builder.if_(call_c(builder, "PyErr_CheckSignals", I32).ne(0)):
                exception.set(take_exception(builder))
        failure = call_c(builder, "execute", POINTER, arguments, exception.value.ne(0).convert(I64))
        raise_later(exception.value)
    return failure


def load_execute_donating(symbols: Mapping[str, int]) -> int:
    """The address of a `LoadedExecutable_Execute` with which no signal costs the caller its donated arrays.

    It is built when the first program with aliases is compiled. `signals` explains the holds.
    """
    library = NativeLibrary()
    library.entry("execute_donating", _execute_donating)
    return library.load(symbols)["execute_donating"]
