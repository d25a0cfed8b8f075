"""What the trampolines share: the C library, messages, and loading for good."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

from codegen.ir import I32, I64, POINTER, U8, VOID, Builder, KernelModule, Operand, Type, Value
from codegen.llvm.jit import LoadedCode, load_module
from codegen.simd.context import CONTEXT
from codegen.targets.host import host_target
from stream_executor.host.stacks import call_with_large_stack

_C_FUNCTIONS: Mapping[str, tuple[list[Type], Type]] = {
    "malloc": ([I64], POINTER),
    "calloc": ([I64, I64], POINTER),
    "posix_memalign": ([POINTER, I64, I64], I32),
    "free": ([POINTER], VOID),
    "strlen": ([POINTER], I64),
    "usleep": ([I32], I32),
    "pthread_create": ([POINTER] * 4, I32),
    "pthread_detach": ([POINTER], I32),
}


def call_c(builder: Builder, name: str, *arguments: Operand) -> Value:
    return builder.call(builder.module.external(name, *_C_FUNCTIONS[name]), *arguments)


def null(builder: Builder) -> Value:
    return builder.constant(0, POINTER)


def is_set(pointer: Value) -> Value:
    return pointer.convert(I64).ne(0)


def text(builder: Builder, content: str) -> Value:
    """The address of a constant C string."""
    return builder.address_of(builder.module.add_data(content.encode() + b"\0"))


def _join(first: Value, second: Value) -> Value:
    builder = first.builder
    first_length, second_length = call_c(builder, "strlen", first), call_c(builder, "strlen", second)
    joined = call_c(builder, "malloc", first_length + second_length + 1)
    builder.copy(joined, first, first_length)
    builder.copy(builder.offset(joined, first_length, U8), second, second_length + 1)
    return joined


def join(first: Value, second: Value) -> Value:
    """Two C strings as one, in memory from malloc."""
    return first.builder.call_outlined(_join, first, second)


def report(context: Value, prefix: Value, message: Value) -> None:
    """Leave a message for the program's caller."""
    CONTEXT.store(context, "error", join(prefix, message))


def start_trampoline() -> Builder:
    """Begin a module's function `call`, with the signature of a `CUSTOM_CALL`."""
    return Builder(KernelModule(host_target()), "call", [POINTER] * 4, I32, exported=True)


def start_foreign_trampoline() -> Builder:
    """As `start_trampoline`, for a body that calls a library, and so gets a large stack."""
    outer = start_trampoline()
    body = Builder(outer.module, "body", [POINTER] * 4, I32)
    outer.return_(call_with_large_stack(outer, body.function, *outer.parameters))
    return body


def load_for_good(module: KernelModule) -> LoadedCode:
    """Load code that is never unloaded, since other threads may be in it when Python exits."""
    library = load_module(module)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library


def failure_prefix(description: str) -> ctypes.Array[ctypes.c_char]:
    """What comes before a target's own message."""
    return ctypes.create_string_buffer(f"{description} failed: ".encode(errors="replace"))
