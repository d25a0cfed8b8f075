"""Helpers for the parts of the runtime that are written in the kernel IR, and for keeping them alive."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from codegen.ir import POINTER, Builder, Operand, Type, Value
from codegen.ir.record import Record
from stream_executor.host.system import LINE_BYTES

Result = TypeVar("Result")

_lock = threading.RLock()


def call_c(builder: Builder, name: str, result_type: Type, *arguments: Value) -> Value:
    """Build a call of a function of ours, Python's or LLVM's, declared with these arguments' types."""
    function = builder.module.external(name, [argument.type for argument in arguments], result_type)
    return builder.call(function, *arguments)


def pointer(builder: Builder, address: Operand) -> Value:
    return builder.coerce(address, POINTER)


def static(builder: Builder, memory: Any) -> Value:
    """The address of a ctypes object, which from now on is never freed."""
    return pointer(builder, ctypes.addressof(never_free(memory)))


def static_lines(byte_count: int) -> int:
    """The address of zeroed memory that starts a cache line and is never freed."""
    address = ctypes.addressof(never_free(ctypes.create_string_buffer(byte_count + LINE_BYTES)))
    return address + -address % LINE_BYTES


def return_if(condition: Value, result: Operand | None = None) -> None:
    with condition.builder.if_(condition):
        condition.builder.return_(result)


def fill(record: Record, address: Value, /, **fields: Operand) -> None:
    """Build a plain store to each of these fields, in this order."""
    for name, value in fields.items():
        record.store(address, name, value)


def count(record: Record, address: Value, field: str, change: int) -> Value:
    """Build an atomic change of a counter, and give its new value."""
    builder = address.builder
    return builder.atomic_update("add", record.address(address, field), builder.index(change)) + change


def add_reference(value: object) -> int:
    """The address of an object, with a reference that native code now owns."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


def never_free(value: Result) -> Result:
    """Keep an object even through the interpreter's shutdown, when native code may still use it."""
    add_reference(value)
    return value


def once(load: Callable[..., Result]) -> Callable[..., Result]:
    """Run `load` once for the same arguments, whichever threads race for it, and never free its result."""
    cached = functools.cache(lambda *arguments: never_free(load(*arguments)))

    @functools.cache  # So that later calls take no lock.
    @functools.wraps(load)
    def get(*arguments: object) -> Result:
        with _lock:
            return cached(*arguments)

    return get
