"""Copies between the host and buffers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from codegen.ir import BOOL, I64, POINTER, U8, VOID, Builder, Value
from stream_executor.host.native import call_c, fill, pointer, return_if, static
from transfer.element_type import PRED
from xla_backend.pjrt.api import FROM_HOST, MEMORY_LAYOUT, TO_HOST, TYPE_NAMES, TYPE_NUMBERS, Code
from xla_backend.pjrt.native.background import settle
from xla_backend.pjrt.native.buffers import new_buffer, pin
from xla_backend.pjrt.native.events import succeeded, wait
from xla_backend.pjrt.native.library import NativeLibrary, fail_if, free, new
from xla_backend.pjrt.native.records import ARRAY, BUFFER, MEMORY, READ, VALUE_READER_GLOBALS
from xla_backend.pjrt.native.trampoline import call_python, call_with_address, holding_gil, out_of_stack
from xla_backend.pjrt.table import HANDLER_NUMBERS

ONLY_ROW_MAJOR = "this copy between the host and a device can only be row-major"


def _define_layout_check(library: NativeLibrary) -> None:
    """`check_layout(layout, dimensions)` is an error unless the layout is null or amounts to row-major."""
    builder = library.define("check_layout", [POINTER, POINTER], POINTER)
    layout, dimensions = builder.parameters
    return_if(layout.eq(0), 0)
    is_other = builder.variable(MEMORY_LAYOUT.load(layout, "is_strided").ne(0))
    with builder.if_(~is_other.value):
        is_other.set(MEMORY_LAYOUT.load(layout, "tile_count").ne(0))
        previous = builder.variable(MEMORY_LAYOUT.load(layout, "rank"))
        with builder.loop(0, previous.value) as position:
            axis = builder.load(I64, MEMORY_LAYOUT.load(layout, "minor_to_major"), position)
            size = builder.load(I64, dimensions, axis)
            return_if(size.eq(0), 0)
            with builder.if_(size > 1):
                is_other.set(is_other.value | (axis > previous.value))
                previous.set(axis)
    fail_if(is_other.value, Code.UNIMPLEMENTED, ONLY_ROW_MAJOR)
    builder.return_(0)


def _check_layout(layout: Value, dimensions: Value) -> None:
    builder = layout.builder
    failure = call_c(builder, "check_layout", POINTER, layout, dimensions)
    return_if(failure.ne(0), failure)


def _element_bytes(builder: Builder, type_number: Value) -> Value:
    """The size of an element whose bytes are copied as they are, and otherwise 0."""
    sizes = (ctypes.c_uint8 * len(TYPE_NAMES))()
    for type, number in TYPE_NUMBERS.items():
        sizes[number] = type.byte_size if type.bits >= 8 or type is PRED else 0
    index = builder.select(type_number < len(sizes), type_number, 0)
    return builder.load(U8, static(builder, sizes), index).convert(I64)


def _from_host(builder: Builder, arguments: Value) -> Value:
    """Make a buffer from a host array: here if it is dense and bound for the host heap, and else in Python.

    It is always a copy, because nothing stops the caller from changing a NumPy array afterwards.
    """
    load = functools.partial(FROM_HOST.load, arguments)
    rank, dimensions, memory = load("rank"), load("dimensions"), load("memory")
    _check_layout(load("layout"), dimensions)
    byte_size = builder.variable(_element_bytes(builder, load("type")))
    is_plain = builder.variable(byte_size.value.ne(0) & memory.ne(0), BOOL)
    with builder.loop(0, rank) as position:
        axis = rank - 1 - position
        size = builder.load(I64, dimensions, axis)
        with builder.if_(load("stride_count").ne(0) & size.ne(1)):
            is_plain.set(is_plain.value & builder.load(I64, load("strides"), axis).eq(byte_size.value))
        byte_size.set(byte_size.value * size)
    with builder.if_(is_plain.value), builder.if_(MEMORY.load(memory, "is_host").ne(0)):
        data = call_c(builder, "heap_allocate", POINTER, byte_size.value)
        with builder.if_(data.ne(0)):
            builder.copy(data, load("data"), byte_size.value)
            array = builder.local(U8, ARRAY.byte_size)
            fill(ARRAY, array, **{name: load(name) for name in ("type", "rank", "dimensions", "memory")})
            fill(ARRAY, array, byte_size=byte_size.value, layout=0)
            buffer = new_buffer(array, data, pointer(builder, 0))
            fill(FROM_HOST, arguments, buffer=buffer, done=succeeded(builder))
            builder.return_(0)
    return call_python(arguments, HANDLER_NUMBERS["Client_BufferFromHostBuffer"])


def _new_read(layout: Value, **fields: Value) -> Value:
    builder = layout.builder
    rank = BUFFER.load(fields["buffer"], "rank")
    request = new(builder, READ, rank * 8, rank=0, **fields)
    with builder.if_(layout.ne(0)):
        READ.store(request, "rank", rank)
        builder.copy(
            builder.offset(request, READ.byte_size), MEMORY_LAYOUT.load(layout, "minor_to_major"), rank * 8
        )
    return request


def _to_host(submit_read: Callable[[int], None], builder: Builder, arguments: Value) -> Value:
    """Copy a buffer to the host. One that Python owns or has to transpose is read by another thread.

    jaxlib may call this holding the GIL. When it reads an array's value it must keep the GIL, or a second
    reader frees the destination, so no bytecode runs here. When it copies to another client it goes on to
    wait with the GIL held, so that wait has to happen here instead.
    """
    buffer, destination = TO_HOST.load(arguments, "buffer"), TO_HOST.load(arguments, "destination")
    byte_size = BUFFER.load(buffer, "byte_size")
    with builder.if_(destination.eq(0)):
        fill(TO_HOST, arguments, size=byte_size, event=succeeded(builder))
        builder.return_(0)
    room = TO_HOST.load(arguments, "size")
    fail_if(room < byte_size, Code.INVALID_ARGUMENT, "the destination is smaller than the array")
    layout, is_row_major = TO_HOST.load(arguments, "layout"), BUFFER.load(buffer, "layout").eq(0)
    with builder.if_(is_row_major):
        _check_layout(layout, BUFFER.load(buffer, "dimensions"))
    pin(buffer)
    with builder.if_(BUFFER.load(buffer, "owner").eq(0) & is_row_major):
        settle(buffer)
        builder.copy(destination, BUFFER.load(buffer, "data"), byte_size)
        event = BUFFER.load(buffer, "event")
        event = builder.select(event.eq(0), succeeded(builder), event)
        TO_HOST.store(arguments, "event", call_c(builder, "retain_event", POINTER, event))
        call_c(builder, "unpin_buffer", VOID, buffer)
        builder.return_(0)

    failure = builder.variable(0, POINTER)
    with holding_gil(builder):
        event = call_c(builder, "retain_event", POINTER, call_c(builder, "new_event", POINTER))
        TO_HOST.store(arguments, "event", event)
        request = _new_read(layout, buffer=buffer, destination=destination, event=event)
        with builder.if_(~call_with_address(builder, submit_read, request)):
            call_c(builder, "PyErr_Clear", VOID)
            call_c(builder, "unpin_buffer", VOID, buffer)
            free(event)
            free(request)
            failure.set(out_of_stack(builder))
        with builder.else_():
            caller = call_c(builder, "PyEval_GetGlobals", POINTER)
            with builder.if_(caller.ne(builder.load(POINTER, static(builder, VALUE_READER_GLOBALS)))):
                thread = call_c(builder, "PyEval_SaveThread", POINTER)
                wait(event)
                call_c(builder, "PyEval_RestoreThread", VOID, thread)
    return failure.value


def define_transfers(library: NativeLibrary, submit_read: Callable[[int], None]) -> None:
    """Define the copies. `submit_read` gets the address of a `READ`, and must be written in C."""
    _define_layout_check(library)
    library.entry("Client_BufferFromHostBuffer", _from_host)
    library.entry("Buffer_ToHostBuffer", functools.partial(_to_host, submit_read))
