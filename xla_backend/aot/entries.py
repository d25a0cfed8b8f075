"""The exported functions of an object, which call a program's own entry."""

from __future__ import annotations

from collections.abc import Sequence

from codegen import ir
from codegen.ir import I32, POINTER, U8, Builder, Function, Value
from codegen.simd.context import CONTEXT
from xla_backend.aot.functions import AotFunction


def _copier(module: ir.KernelModule) -> Function:
    """`f(destination, source, byte_count)`, which does nothing if the two are the same."""
    builder = Builder(module, "copy_bytes", [POINTER, POINTER, module.index_type])
    destination, source, byte_count = builder.parameters
    with builder.if_(destination.ne(source)), builder.loop(0, byte_count) as position:
        builder.store(builder.load(U8, source, position), destination, position)
    return builder.function


def _serial_for(module: ir.KernelModule) -> Function:
    """A `parallel_for` that uses only its caller's thread."""
    builder = Builder(module, "serial_for", [POINTER, POINTER, POINTER, module.index_type])
    _, task, closure, count = builder.parameters
    with builder.loop(0, count) as index:
        builder.call_indirect(task, ir.VOID, closure, index, builder.index(0))
    return builder.function


def _call(builder: Builder, function: AotFunction, entry: Function, threading: Sequence[Value]) -> None:
    """Call the entry. It expects a donated argument in its result, so that is copied there if need be."""
    arguments, results, workspace = builder.parameters[:3]
    for result, parameter in function.module.aliases.items():
        pointers = builder.load(POINTER, results, result), builder.load(POINTER, arguments, parameter)
        byte_count = function.module.entry.results[result].shape.byte_size
        builder.call(builder.module.once(_copier), *pointers, byte_count)
    context = builder.constant(0, POINTER)
    if threading:
        context = builder.local(POINTER, len(threading))  # A freestanding program reads no further field.
        for name, value in zip(("parallel_for", "pool"), threading, strict=True):
            CONTEXT.store(context, name, value)
    builder.return_(builder.call(entry, arguments, results, workspace, context))


def export(module: ir.KernelModule, function: AotFunction, entry: Function) -> Function:
    """Add `PREFIX_run`, which is returned, and if the target has threads `PREFIX_run_parallel`."""
    builder = Builder(module, f"{function.prefix}_run", [POINTER] * 3, I32, exported=True)
    if module.target.thread_count == 1:
        _call(builder, function, entry, ())
        return builder.function
    parallel = Builder(module, f"{function.prefix}_run_parallel", [POINTER] * 5, I32, exported=True)
    _call(parallel, function, entry, parallel.parameters[3:])
    serial = builder.address_of(module.once(_serial_for))
    builder.return_(builder.call(parallel.function, *builder.parameters, serial, 0))
    return builder.function
