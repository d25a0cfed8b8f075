"""What the trampolines share. A trampoline is the native function through which a program calls a target."""

from __future__ import annotations

import dataclasses

from codegen.ir import I32, POINTER, U8, Builder, KernelModule, Value
from codegen.llvm.jit import LoadedCode, load_module
from codegen.simd.context import CONTEXT
from codegen.targets.host import host_target
from stream_executor.host import system
from stream_executor.host.native import never_free
from stream_executor.host.stacks import call_with_large_stack

_COMPILING_THREADS = 2


def text(builder: Builder, content: str) -> Value:
    """The address of a constant C string."""
    return builder.address_of(builder.module.add_data(content.encode() + b"\0"))


def _join(first: Value, second: Value) -> Value:
    builder = first.builder
    first_length = system.call(builder, "strlen", first)
    second_length = system.call(builder, "strlen", second)
    joined = system.call(builder, "malloc", first_length + second_length + 1)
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
    target = dataclasses.replace(host_target(), thread_count=_COMPILING_THREADS)
    return Builder(KernelModule(target), "call", [POINTER] * 4, I32, exported=True)


def start_foreign_trampoline() -> Builder:
    """As `start_trampoline`, for a body that calls a library, and so gets a large stack.

    That may take another thread. The module's `call_here` is the body alone.
    """
    outer = start_trampoline()
    body = Builder(outer.module, "call_here", [POINTER] * 4, I32, exported=True)
    outer.return_(call_with_large_stack(outer, body.function, *outer.parameters))
    return body


def load_for_good(module: KernelModule) -> LoadedCode:
    """Load code that is never unloaded, since other threads may be in it when Python exits."""
    return never_free(load_module(module))
