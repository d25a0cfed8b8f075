"""The short way of a call that only launches work on a device, as nearly every un-jitted op does.

Native code checks the arguments and wraps the results, so that Python has only `Device.quick_call` to do. Any
call that this way cannot serve, which includes each that is refused, takes the usual one afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from codegen.ir import BOOL, I32, I64, POINTER, VOID, Builder, Value
from stream_executor.host import system
from stream_executor.host.float_mode import default_float_mode
from stream_executor.host.native import add_reference, call_c, once, pointer
from xla_backend.pjrt.api import EXECUTE, Code
from xla_backend.pjrt.core import core
from xla_backend.pjrt.native.buffers import undo_donation
from xla_backend.pjrt.native.library import NativeLibrary, error, free
from xla_backend.pjrt.native.records import BUFFER, EXECUTABLE, SLOT
from xla_backend.pjrt.native.trampoline import call_python, holding_gil, raise_later, take_exception
from xla_backend.pjrt.table import HANDLER_NUMBERS, api_table
from xla_backend.runtime.device import DeviceArray, QuickCall

_COMPARED = "type", "rank", "memory", "layout"


def _define_fits(library: NativeLibrary) -> None:
    """`fits(buffer, slot)` tells whether a buffer that is in use is what a parameter asks for."""
    builder = library.define("fits", [POINTER, POINTER], I64)
    buffer, slot = builder.parameters
    differs = BUFFER.load(buffer, "owner").eq(0)
    for name in _COMPARED:
        differs |= BUFFER.load(buffer, name).ne(SLOT.load(slot, name))
    with builder.if_(differs):
        builder.return_(0)
    with builder.loop(0, SLOT.load(slot, "rank")) as axis:
        given = builder.load(I64, BUFFER.load(buffer, "dimensions"), axis)
        with builder.if_(given.ne(builder.load(I64, SLOT.load(slot, "dimensions"), axis))):
            builder.return_(0)
    builder.return_(1)


def _define_events(library: NativeLibrary) -> None:
    """An event has one reference for its maker, and one for the follower `end_quick_call`, which ends it."""
    builder = library.define("new_followed_event", [], POINTER)
    builder.return_(call_c(builder, "retain_event", POINTER, call_c(builder, "new_event", POINTER)))

    # Takes over the maker's reference. A null array says that nothing has started, and gives no buffer.
    builder = library.define("wrap_followed", [POINTER] * 3, POINTER)
    array, slot, event = builder.parameters
    with builder.if_(array.eq(0)):
        free(event)
        builder.return_(0)
    call_c(builder, "Py_IncRef", VOID, array)
    builder.return_(call_c(builder, "new_buffer", POINTER, slot, pointer(builder, 0), array, event))

    builder = library.define("end_quick_call", [POINTER, POINTER])
    event, message = builder.parameters
    failure = builder.variable(0, POINTER)
    with builder.if_(message.ne(0)):
        failure.set(error(builder, Code.INTERNAL, message))
    call_c(builder, "complete_event", VOID, event, failure.value)


class _QuickEmitter:
    """Builds `error *(arguments, int64 is_interrupted)` around the program's `quick_call`."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.arguments = arguments = builder.parameters[0]
        self.is_interrupted = builder.variable(builder.parameters[1])
        self.executable = EXECUTE.load(arguments, "executable")
        self.count = EXECUTABLE.load(self.executable, "parameter_count")
        self.is_served = builder.variable(False, BOOL)
        self.failure = builder.variable(0, POINTER)

    def emit(self) -> Value:
        builder, arguments = self.builder, self.arguments
        has_all = EXECUTE.load(arguments, "argument_count").eq(self.count)
        is_alone = EXECUTE.load(arguments, "device_count").eq(1)
        with builder.if_(has_all & is_alone & self.is_interrupted.value.eq(0)):
            buffers = builder.load(POINTER, EXECUTE.load(arguments, "argument_lists"))
            with holding_gil(builder), default_float_mode(builder):
                call_c(builder, "release_garbage", I32, pointer(builder, 0))
                used, do_fit = self._begin_uses(buffers)
                with builder.if_(do_fit):
                    self._donate_and_call(buffers)
                call_c(builder, "end_uses", VOID, buffers, used)
        with builder.if_(~self.is_served.value):
            usual, abandoning = (
                HANDLER_NUMBERS[x] for x in ("LoadedExecutable_Execute", "abandon_execution")
            )
            handler = builder.select(self.is_interrupted.value.ne(0), builder.index(abandoning), usual)
            self.failure.set(call_python(arguments, handler))
        return self.failure.value

    def _begin_uses(self, buffers: Value) -> tuple[Value, Value]:
        """How many uses began, and whether all arguments fit."""
        builder = self.builder
        used, do_fit = builder.variable(0), builder.variable(True, BOOL)
        with builder.loop(0, self.count) as number, builder.if_(do_fit.value):
            buffer = builder.load(POINTER, buffers, number)
            do_fit.set(call_c(builder, "begin_use", I64, buffer).ne(0))
            with builder.if_(do_fit.value):
                used.set(number + 1)
                slot = builder.offset(EXECUTABLE.load(self.executable, "parameters"), number * SLOT.byte_size)
                do_fit.set(call_c(builder, "fits", I64, buffer, slot).ne(0))
        return used.value, do_fit.value

    @contextmanager
    def _aliased(self, buffers: Value, result_count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over those of the first results that overwrite an argument, with its number and buffer."""
        builder = self.builder
        with builder.loop(0, result_count) as number:
            slot = builder.offset(EXECUTABLE.load(self.executable, "results"), number * SLOT.byte_size)
            parameter = SLOT.load(slot, "alias")
            with builder.if_(parameter >= 0):
                yield number, parameter, builder.load(POINTER, buffers, parameter)

    def _donate_and_call(self, buffers: Value) -> None:
        """Either all donations are taken, or none. After an exception nobody knows what became of them."""
        builder = self.builder
        result_count = EXECUTABLE.load(self.executable, "result_count")
        taken, is_refused = builder.variable(0), builder.variable(False, BOOL)
        with (
            self._aliased(buffers, result_count) as (number, parameter, buffer),
            builder.if_(~is_refused.value),
        ):
            options = EXECUTE.load(self.arguments, "options")
            with builder.if_(call_c(builder, "is_donatable", I64, options, parameter).ne(0)):
                with builder.if_(call_c(builder, "try_donate", I64, buffer).ne(0)):
                    taken.set(number + 1)
            is_refused.set(taken.value <= number)
        with builder.if_(~is_refused.value):
            self.is_interrupted.set((self._call(buffers) & taken.value.ne(0)).convert(I64))
        with builder.if_(~self.is_served.value & self.is_interrupted.value.eq(0)):
            with self._aliased(buffers, taken.value) as (_, _, buffer):
                undo_donation(buffer)

    def _call(self, buffers: Value) -> Value:
        """Gives whether Python raised."""
        builder = self.builder
        event = call_c(builder, "new_followed_event", POINTER)
        answer = self._ask_python(event, buffers)
        with builder.if_(answer.eq(0)):
            # Nobody knows whether the follower will run, so its reference may leak.
            self._take_exception()
            call_c(builder, "release_event", VOID, event)
        with builder.else_():
            self._take_answer(answer, event)
            call_c(builder, "Py_DecRef", VOID, answer)
        return answer.eq(0)

    def _ask_python(self, event: Value, buffers: Value) -> Value:
        builder = self.builder
        words = system.call(builder, "malloc", (self.count + 2) * 8)
        number = call_c(builder, "PyLong_FromVoidPtr", POINTER, event)
        builder.store(EXECUTABLE.load(self.executable, "python_object"), words, 0)
        builder.store(number, words, 1)
        with builder.loop(0, self.count) as position:
            builder.store(BUFFER.load(builder.load(POINTER, buffers, position), "owner"), words, position + 2)
        name = pointer(builder, add_reference(sys.intern("quick_call")))
        no_keywords = pointer(builder, 0)
        answer = call_c(
            builder, "PyObject_VectorcallMethod", POINTER, name, words, self.count + 2, no_keywords
        )
        call_c(builder, "Py_DecRef", VOID, number)
        free(words)
        return answer

    def _take_exception(self) -> None:
        """Raise Ctrl-C and the like later. Any other is a lack of stack, which the usual way reports."""
        builder = self.builder
        is_ordinary = call_c(builder, "PyErr_ExceptionMatches", I32, pointer(builder, id(Exception)))
        with builder.if_(is_ordinary.ne(0)):
            call_c(builder, "PyErr_Clear", VOID)
        with builder.else_():
            raise_later(take_exception(builder))

    def _take_answer(self, answer: Value, event: Value) -> None:
        """It is None if nothing was launched, the address of an error, or a list of the results."""
        builder = self.builder
        self.is_served.set(answer.ne(id(None)))
        with builder.if_(answer.eq(id(None))):
            free(event)
        with builder.else_():
            is_list = call_c(builder, "PyObject_IsInstance", I32, answer, pointer(builder, id(list)))
            with builder.if_(is_list.ne(0)):
                self._hand_over(answer, event)
            with builder.else_():
                self.failure.set(call_c(builder, "PyLong_AsVoidPtr", POINTER, answer))
                call_c(builder, "release_event", VOID, event)

    def _hand_over(self, results: Value, event: Value) -> None:
        builder = self.builder
        places = builder.load(POINTER, EXECUTE.load(self.arguments, "result_lists"))
        count, slots = (EXECUTABLE.load(self.executable, name) for name in ("result_count", "results"))
        with builder.loop(0, count) as number:
            builder.store(call_c(builder, "PyList_GetItem", POINTER, results, number), places, number)
        events = EXECUTE.load(self.arguments, "events")
        with builder.if_(events.ne(0)):
            builder.store(call_c(builder, "retain_event", POINTER, event), events)
        # Each array gives way to its buffer.
        call_c(builder, "wrap_arrays", VOID, places, count, slots, event, places)


class QuickCode(NamedTuple):
    """The native functions: two addresses, and two for Python to call."""

    execute: int
    end: int
    new_event: Callable[[], int]
    wrap: Callable[[int, int, int], int | None]


@once
def quick_code() -> QuickCode:
    core().start_reader()
    library = NativeLibrary()
    _define_fits(library)
    _define_events(library)
    builder = library.define("execute_quickly", [POINTER, I64], POINTER)
    builder.return_(_QuickEmitter(builder).emit())
    addresses = library.load(core().symbols)
    functions = (library.function(name, holds_gil=True) for name in ("new_followed_event", "wrap_followed"))
    return QuickCode(addresses["execute_quickly"], addresses["end_quick_call"], *functions)


def quick_entry(start: QuickCall) -> tuple[int, Callable[..., list[DeviceArray] | int | None]]:
    """The address of the native function, and what it must find as the program's `quick_call`."""
    execute, end, *_ = quick_code()

    def quick_call(event: int, *arguments: DeviceArray) -> list[DeviceArray] | int | None:
        try:
            return start(arguments, (end, event))
        except Exception as failure:
            return api_table().new_error(failure)

    return execute, quick_call
