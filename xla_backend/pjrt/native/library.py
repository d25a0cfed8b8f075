"""Collects native functions, and the pieces of code that all of them use."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from codegen.ir import I64, POINTER, VOID, Builder, Function, KernelModule, Operand, Type, Value
from codegen.ir.record import Record, ctype
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target
from stream_executor.host import system
from stream_executor.host.native import call_c, fill, never_free, static
from xla_backend.pjrt.api import SUBJECT, Code
from xla_backend.pjrt.native.records import NODE

_COMPILING_THREADS = 2


class NativeLibrary:
    """A module under construction, and after `load` its code, which stays until the process ends."""

    def __init__(self, is_cold: bool = False) -> None:
        """For a cold library, a quick compile matters more than the speed of its code."""
        self._is_cold = is_cold
        self._module = KernelModule(
            dataclasses.replace(host_target(), thread_count=1 if is_cold else _COMPILING_THREADS)
        )
        self._functions: dict[str, Function] = {}
        self.addresses: dict[str, int] = {}

    def define(self, name: str, parameter_types: Sequence[Type], result_type: Type = VOID) -> Builder:
        builder = Builder(self._module, name, parameter_types, result_type, exported=True)
        builder.function.is_cold = self._is_cold
        self._functions[name] = builder.function
        # So that `call_c` finds the function, whether it is here or in a library loaded earlier.
        self._module.shared["external", name] = builder.function
        return builder

    def entry(self, name: str, body: Callable[[Builder, Value], Value | None]) -> None:
        """Define a function of the API. `body` gets the arguments' address, and may return an error."""
        builder = self.define(name, [POINTER], POINTER)
        error = body(builder, builder.parameters[0])
        builder.return_(0 if error is None else error)

    def method(self, name: str, body: Callable[[Builder, Value], Sequence[Value] | None]) -> None:
        """Define one whose `body` gets the object that is asked, and returns the answer, a word a value."""

        def answer(builder: Builder, arguments: Value) -> None:
            values = body(builder, SUBJECT.load(arguments, "subject")) or ()
            for number, value in enumerate(values):
                builder.store(value, builder.offset(SUBJECT.address(arguments, "answer"), number, I64))

        self.entry(name, answer)

    def load(self, symbols: Mapping[str, int]) -> dict[str, int]:
        imports = {name: address for name, address in symbols.items() if name not in self._functions}
        library = never_free(load_module(self._module, imports))
        self.addresses = {name: library.address(name) for name in self._functions}
        self._signatures = {
            name: (ctype(function.result_type), *map(ctype, function.parameter_types))
            for name, function in self._functions.items()
        }
        del self._module, self._functions
        return self.addresses

    def function(self, name: str, holds_gil: bool = False) -> Any:
        prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
        return prototype(*self._signatures[name])(self.addresses[name])


def new(builder: Builder, record: Record, extra_bytes: Value | int = 0, **fields: Operand) -> Value:
    """A record from malloc, with room for more bytes after it."""
    address = system.call(builder, "malloc", builder.index(extra_bytes + record.byte_size))
    fill(record, address, **fields)
    return address


def free(address: Value) -> None:
    system.call(address.builder, "free", address)


def error(builder: Builder, code: Code, message: str | Value) -> Value:
    """A new error, from a constant or a NUL-terminated message."""
    if isinstance(message, str):
        message = static(builder, ctypes.create_string_buffer(message.encode()))
    size = system.call(builder, "strlen", message)
    return call_c(builder, "new_error", POINTER, builder.index(code), message, size)


def fail_if(condition: Value, code: Code, message: str | Value) -> None:
    with condition.builder.if_(condition):
        condition.builder.return_(error(condition.builder, code, message))


def try_push(head: Value, first: Value, node: Value) -> Value:
    """Put a node at the front of a list, if that still begins with `first`."""
    NODE.store(node, "next", first)
    return head.builder.compare_exchange(head, first, node)


def consume(first: Value, visit: Callable[[Value], object]) -> None:
    """Visit and free the nodes of a list that no other thread sees any more."""
    builder = first.builder
    cursor = builder.variable(first)
    with builder.forever():
        node = cursor.value
        builder.break_if(node.eq(0))
        cursor.set(NODE.load(node, "next"))
        visit(node)
        free(node)
