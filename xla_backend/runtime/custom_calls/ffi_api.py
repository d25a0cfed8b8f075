"""The functions that XLA's typed FFI offers to handlers, in native code.

Each takes one structure of arguments, and most return an error or null.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from codegen.ir import I32, I64, POINTER, VOID, Builder, KernelModule, Value
from codegen.ir.record import Record
from codegen.llvm.jit import LoadedCode
from codegen.simd.context import CONTEXT
from stream_executor.host import system
from stream_executor.host.native import fill, never_free, static
from xla_backend.runtime.custom_calls import ffi_records as ffi
from xla_backend.runtime.custom_calls.device_call import DEVICE_CONTEXT
from xla_backend.runtime.custom_calls.ffi_records import ErrorCode, versioned
from xla_backend.runtime.custom_calls.native import join, text

_ERROR_ARGUMENTS = versioned(error=POINTER, message=POINTER, code=I32)
_FUTURE_ARGUMENTS = versioned(future=POINTER, error=POINTER)
_STATE_ARGUMENTS = versioned(invocation=POINTER, stage=I32, type_id=POINTER, value=POINTER)
_QUERY_ARGUMENTS = versioned(invocation=POINTER, answer=POINTER)
_TASK = Record(function=POINTER, data=POINTER)

_running_tasks = ctypes.c_int64()
_no_options = ffi.ATTRIBUTES.structure(ffi.ATTRIBUTES.byte_size)

Body = Callable[[Builder, Value], None]


def _new_error(message: Value, code: Value) -> Value:
    builder = message.builder
    error = system.call(builder, "malloc", ffi.ERROR.byte_size)
    fill(ffi.ERROR, error, message=join(message, text(builder, "")), code=code)
    return error


def _fail(builder: Builder, code: ErrorCode, message: str) -> None:
    builder.return_(builder.call_outlined(_new_error, text(builder, message), builder.constant(code, I32)))


def _refuse(message: str) -> Body:
    return lambda builder, _: _fail(builder, ErrorCode.UNIMPLEMENTED, message)


def destroy_error(error: Value) -> None:
    system.call(error.builder, "free", ffi.ERROR.load(error, "message"))
    system.call(error.builder, "free", error)


def _create_error(builder: Builder, arguments: Value) -> None:
    record = versioned(message=POINTER, code=I32)
    message, code = record.load(arguments, "message"), record.load(arguments, "code")
    builder.return_(builder.call_outlined(_new_error, message, code))


def _describe_error(builder: Builder, arguments: Value) -> None:
    error = _ERROR_ARGUMENTS.load(arguments, "error")
    _ERROR_ARGUMENTS.store(arguments, "message", ffi.ERROR.load(error, "message"))
    has_code = _ERROR_ARGUMENTS.load(arguments, "struct_size") > _ERROR_ARGUMENTS.structure.code.offset
    with builder.if_(has_code):
        _ERROR_ARGUMENTS.store(arguments, "code", ffi.ERROR.load(error, "code"))


def _destroy_error(builder: Builder, arguments: Value) -> None:
    error = _ERROR_ARGUMENTS.load(arguments, "error")
    with builder.if_(error.ne(0)):
        destroy_error(error)


def _site(arguments: Value) -> Value:
    return ffi.INVOCATION.load(_QUERY_ARGUMENTS.load(arguments, "invocation"), "site")


def _context(arguments: Value) -> Value:
    return ffi.INVOCATION.load(_QUERY_ARGUMENTS.load(arguments, "invocation"), "context")


def _is_on_device(arguments: Value) -> Value:
    return ffi.SITE.load(_site(arguments), "is_on_device").ne(0)


def _get_stream(builder: Builder, arguments: Value) -> None:
    with builder.if_(~_is_on_device(arguments)):
        _fail(builder, ErrorCode.UNIMPLEMENTED, "a CPU has no stream")
    _QUERY_ARGUMENTS.store(arguments, "answer", DEVICE_CONTEXT.load(_context(arguments), "stream"))


def _state(builder: Builder, arguments: Value) -> Value:
    """The `STATE` of the stage that the arguments name."""
    stage = _STATE_ARGUMENTS.load(arguments, "stage")
    with builder.if_((stage < 0) | (stage >= ffi.FfiStage.EXECUTE)):
        _fail(builder, ErrorCode.UNIMPLEMENTED, "no such stage has state: rebuild with this jaxlib's headers")
    states = ffi.INVOCATION.load(_STATE_ARGUMENTS.load(arguments, "invocation"), "states")
    of_call = builder.offset(states, (stage - 1) * ffi.STATE.byte_size)
    return builder.select(
        stage.eq(ffi.FfiStage.INSTANTIATE), ffi.SITE.load(_site(arguments), "state"), of_call
    )


def _set_state(builder: Builder, arguments: Value) -> None:
    state, type_id = _state(builder, arguments), _STATE_ARGUMENTS.load(arguments, "type_id")
    with builder.if_(ffi.STATE.load(state, "type_id").ne(0)):
        _fail(builder, ErrorCode.FAILED_PRECONDITION, "its state is already set")
    fill(ffi.STATE, state, type_id=type_id, value=_STATE_ARGUMENTS.load(arguments, "value"))
    site = _site(arguments)
    with builder.loop(0, ffi.SITE.load(site, "state_type_count")) as number:
        known = builder.offset(ffi.SITE.load(site, "state_types"), number * ffi.STATE_TYPE.byte_size)
        with builder.if_(ffi.STATE_TYPE.load(known, "type_id").eq(type_id)):
            ffi.STATE.store(state, "deleter", ffi.STATE_TYPE.load(known, "deleter"))


def _get_state(builder: Builder, arguments: Value) -> None:
    state, type_id = _state(builder, arguments), _STATE_ARGUMENTS.load(arguments, "type_id")
    with builder.if_(ffi.STATE.load(state, "type_id").ne(type_id)):
        _fail(builder, ErrorCode.NOT_FOUND, "no state of that type is set")
    _STATE_ARGUMENTS.store(arguments, "value", ffi.STATE.load(state, "value"))


def _call_device(arguments: Value, function: str, *passed: Value) -> None:
    """Call one of the functions of a `DEVICE_CONTEXT`."""
    address, scratch = (DEVICE_CONTEXT.load(_context(arguments), name) for name in (function, "scratch"))
    arguments.builder.call_indirect(address, VOID, scratch, *passed)


def _allocate(builder: Builder, arguments: Value) -> None:
    record = versioned(invocation=POINTER, size=I64, alignment=I64, data=POINTER)
    alignment = builder.maximum(record.load(arguments, "alignment"), 64)
    data, size = record.address(arguments, "data"), record.load(arguments, "size")
    record.store(arguments, "data", 0)
    with builder.if_(_is_on_device(arguments)):
        _call_device(arguments, "allocate", size, alignment, data)
    with builder.else_():
        with builder.if_(system.call(builder, "posix_memalign", data, alignment, size).eq(0)):
            builder.return_(0)
    with builder.if_(record.load(arguments, "data").eq(0)):
        _fail(builder, ErrorCode.RESOURCE_EXHAUSTED, "its scratch memory cannot be allocated")


def _free(builder: Builder, arguments: Value) -> None:
    data = versioned(invocation=POINTER, size=I64, data=POINTER).load(arguments, "data")
    with builder.if_(_is_on_device(arguments)):
        _call_device(arguments, "free", data)
    with builder.else_():
        system.call(builder, "free", data)


def _count_task(builder: Builder, change: int) -> Value:
    return builder.atomic_update("add", static(builder, _running_tasks), builder.constant(change, I64))


def _run_task(task: Value) -> None:
    task.builder.call_indirect(_TASK.load(task, "function"), VOID, _TASK.load(task, "data"))


def _schedule(builder: Builder, arguments: Value) -> None:
    """Give a task a thread while processors are free, and otherwise run it at once, as the FFI allows.

    A handler may block until its tasks end, which our fork-join pool cannot serve.
    """
    worker = Builder(builder.module, "task_thread", [POINTER], POINTER)
    _run_task(worker.parameters[0])
    system.call(worker, "free", worker.parameters[0])
    _count_task(worker, -1)
    worker.return_(0)

    task = versioned(invocation=POINTER, task=POINTER).address(arguments, "task")
    with builder.if_(_count_task(builder, 1) + 1 < ffi.SITE.load(_site(arguments), "thread_count")):
        copy = system.call(builder, "malloc", _TASK.byte_size)
        thread = builder.local(I64, 1)
        builder.copy(copy, task, _TASK.byte_size)
        with builder.if_(system.start_thread(thread, worker.function, copy)):
            system.call(builder, "pthread_detach", builder.load(POINTER, thread))
            builder.return_(0)
        system.call(builder, "free", copy)
    _count_task(builder, -1)
    _run_task(task)


def _get_thread_count(builder: Builder, arguments: Value) -> None:
    builder.store(ffi.SITE.load(_site(arguments), "thread_count"), _QUERY_ARGUMENTS.load(arguments, "answer"))


def _create_future(builder: Builder, arguments: Value) -> None:
    _FUTURE_ARGUMENTS.store(arguments, "future", system.call(builder, "calloc", 1, ffi.FUTURE.byte_size))


def _complete_future(builder: Builder, arguments: Value) -> None:
    future = _FUTURE_ARGUMENTS.load(arguments, "future")
    builder.atomic_store(builder.constant(1, I32), ffi.FUTURE.address(future, "is_done"))


def _fail_future(builder: Builder, arguments: Value) -> None:
    future = _FUTURE_ARGUMENTS.load(arguments, "future")
    ffi.FUTURE.store(future, "error", _FUTURE_ARGUMENTS.load(arguments, "error"))
    _complete_future(builder, arguments)


def _from_context(field: str) -> Body:
    """A getter of a field of the program's context."""

    def body(builder: Builder, arguments: Value) -> None:
        builder.store(CONTEXT.load(_context(arguments), field), _QUERY_ARGUMENTS.address(arguments, "answer"))

    return body


def _find_extension(builder: Builder, arguments: Value) -> None:
    versioned(invocation=POINTER, kind=I64, extension=POINTER).store(arguments, "extension", 0)


def _get_custom_options(builder: Builder, arguments: Value) -> None:
    _QUERY_ARGUMENTS.store(arguments, "answer", static(builder, _no_options))


_FUNCTIONS: dict[str, Body] = {
    "create_error": _create_error,
    "describe_error": _describe_error,
    "destroy_error": _destroy_error,
    "register_handler": _refuse("register handlers from Python, with jax.ffi.register_ffi_target"),
    "get_stream": _get_stream,
    "register_type": _refuse("register types from Python, with jax.ffi.register_ffi_type"),
    "get_user_data": _refuse("executions carry no user data: pass it as an attribute or an operand"),
    "set_state": _set_state,
    "get_state": _get_state,
    "allocate_scratch": _allocate,
    "free_scratch": _free,
    "schedule": _schedule,
    "get_thread_count": _get_thread_count,
    "create_future": _create_future,
    "complete_future": _complete_future,
    "fail_future": _fail_future,
    "get_run_id": _from_context("run_id"),
    "get_device_ordinal": _from_context("device_id"),
    "find_extension": _find_extension,
    "get_custom_options": _get_custom_options,
}
"""In the order of `XLA_FFI_Api`."""


def build_api(module: KernelModule) -> None:
    """Add the functions to a module. Those that C declares void return a null that nobody reads."""
    for name, body in _FUNCTIONS.items():
        builder = Builder(module, name, [POINTER], POINTER, exported=True)
        builder.function.is_cold = True  # Handlers call them rarely, and a process's first LAPACK call waits.
        body(builder, builder.parameters[0])
        builder.return_(0)


def api_address(library: LoadedCode) -> int:
    """A lasting `XLA_FFI_Api`. The internal API serves only handlers linked into XLA, and stays null."""
    functions = {name: library.address(name) for name in _FUNCTIONS}
    version = ffi.embedded("version", ffi.VERSION)
    record = versioned(**version, internal_api=POINTER, **dict.fromkeys(functions, POINTER))
    table = record.structure(record.byte_size, version_struct_size=ffi.VERSION.byte_size, **functions)
    table.version_major, table.version_minor = ffi.API_VERSION
    return ctypes.addressof(never_free(table))
