"""Calls a whole program's native entry (see `codegen.simd.context`), with no Python on the way."""

from __future__ import annotations

import ctypes

from codegen.ir import I32, I64, POINTER, U8, U64, VOID, Builder, Function, KernelModule, Value
from codegen.ir.record import Record
from codegen.llvm.jit import load_module
from codegen.simd.context import CONTEXT
from codegen.targets.host import host_target
from stream_executor.host import signals
from stream_executor.host.float_mode import default_float_mode
from stream_executor.host.heap import host_heap
from stream_executor.host.native import call_c, once, pointer, return_if, static
from stream_executor.host.stacks import enlarge_new_stacks

PROGRAM = Record(
    entry=POINTER,
    parallel_for=POINTER,
    pool=POINTER,
    custom_calls=POINTER,
    profile=POINTER,
    workspace_bytes=U64,
    device_id=I32,
    member=POINTER,
    cancel=POINTER,
    run_id=I64,
    workspace=POINTER,
)
"""A compiled program, and what its context gets. If `cancel` is null, only Ctrl-C cancels the call. If
`run_id` is 0, the launch takes a new one, and likewise a `workspace`."""

OUT_OF_MEMORY = -1
"""The status, beside those of the entry itself, when there is no room for the workspace."""

_latest_run_id = ctypes.c_int64()


def take_run_id(builder: Builder) -> Value:
    return builder.atomic_update("add", static(builder, _latest_run_id), builder.index(1)) + 1


class Launcher:
    """Holds `int32 launch(PROGRAM *, arguments, results, char **error)`, which runs a program.

    Native code finds it in `symbols`. A failing custom call leaves a malloc'd message in `*error`, which is
    null otherwise.
    """

    def __init__(self) -> None:
        enlarge_new_stacks()
        module = KernelModule(host_target())
        launch = self._build_launch(module)
        signals.build_install(module)
        library = load_module(module, host_heap().symbols)
        self.launch = library.function(launch)
        self.symbols = {name: library.address(name) for name in (launch.name, signals.INSTALL)}

    def cancel_on_interrupt(self) -> None:
        signals.cancel_on_interrupt(self.symbols[signals.INSTALL])

    def _build_launch(self, module: KernelModule) -> Function:
        builder = Builder(module, "launch", [POINTER] * 4, I32, exported=True)
        program, arguments, results, error = builder.parameters
        builder.store(pointer(builder, 0), error)
        own_workspace = builder.variable(0, POINTER)
        workspace = builder.variable(PROGRAM.load(program, "workspace"))
        workspace_bytes = PROGRAM.load(program, "workspace_bytes")
        with builder.if_(workspace_bytes.ne(0) & workspace.value.eq(0)):
            own_workspace.set(call_c(builder, "heap_allocate", POINTER, workspace_bytes))
            return_if(own_workspace.value.eq(0), OUT_OF_MEMORY)
            workspace.set(own_workspace.value)

        context = builder.local(U8, CONTEXT.byte_size)
        for name in CONTEXT.fields:
            CONTEXT.store(context, name, PROGRAM.load(program, name) if name in PROGRAM.fields else 0)
        with builder.if_(PROGRAM.load(program, "run_id").eq(0)):
            CONTEXT.store(context, "run_id", take_run_id(builder))

        never = builder.local(I32, 1)
        given = PROGRAM.load(program, "cancel")
        builder.store(builder.constant(0, I32), never)
        with signals.cancel_flag(never) as own, default_float_mode(builder):
            CONTEXT.store(context, "cancel", builder.select(given.eq(0), own, given))
            entry = PROGRAM.load(program, "entry")
            status = builder.call_indirect(entry, I32, arguments, results, workspace.value, context)
        call_c(builder, "heap_free", VOID, own_workspace.value)
        builder.store(CONTEXT.load(context, "error"), error)
        builder.return_(status)
        return builder.function


@once
def launcher() -> Launcher:
    return Launcher()
