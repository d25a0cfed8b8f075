"""Calls a whole program's native entry (see `codegen.simd.context`), with no Python on the way."""

from __future__ import annotations

import ctypes
import os
import signal
import threading

from codegen.ir import I32, POINTER, U8, U64, VOID, Builder, Function, Module, Value
from codegen.ir.record import Record
from codegen.llvm.host import host_target
from codegen.llvm.jit import load_module
from codegen.simd.context import CONTEXT
from stream_executor.host.float_mode import default_float_mode
from stream_executor.host.heap import host_heap
from stream_executor.host.native import call_c, once, pointer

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
)
"""What a launch needs to know. If `cancel` is null, only Ctrl-C cancels the call."""

OUT_OF_MEMORY = -1
"""The status, beside those of the entry itself, when there is no room for the workspace."""

_INTERRUPTS = Record(python_handler=POINTER, main_thread=POINTER, seen=I32, never=I32)
_SIGACTION_WORDS = 32
"""More than any system's `struct sigaction` takes. Its first word is the handler."""


class Launcher:
    """Native code calls `int32 launch(PROGRAM *, arguments, results, char **error)`, found in `symbols`.

    A failing custom call leaves a malloc'd message in `*error`, which is null otherwise.
    """

    def __init__(self) -> None:
        self._interrupts = _INTERRUPTS.structure(main_thread=threading.main_thread().ident)
        module = Module(host_target())
        launch, handler = self._build_launch(module), self._build_interrupt_handler(module)
        library = load_module(module, host_heap().symbols)
        self.launch = library.function(launch)
        self.symbols = {launch.name: library.address(launch.name)}
        self._handler = library.address(handler.name)
        os.register_at_fork(after_in_child=self._adopt_main_thread)

    def _adopt_main_thread(self) -> None:
        """A child's main thread is whichever forked."""
        self._interrupts.main_thread = threading.get_ident()

    def cancel_on_interrupt(self) -> None:
        """Let Ctrl-C end the main thread's call, as long as it would raise KeyboardInterrupt.

        Our handler runs in front of Python's. Any later `signal.signal` replaces both, so a program that
        handles the signal itself never has a call cancelled.
        """
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        # Only the handler changes: another library's may stand in for Python's, and depend on its flags.
        sigaction, action = ctypes.PyDLL(None).sigaction, (ctypes.c_void_p * _SIGACTION_WORDS)()
        sigaction(signal.SIGINT, None, action)
        current = action[0]
        is_function = (current or 0) > max(signal.SIG_DFL, signal.SIG_IGN)
        # A handler that another library has since put in front may call ours, which must not call it back.
        if is_function and self._interrupts.python_handler in (None, current):
            self._interrupts.python_handler, action[0] = current, self._handler
            sigaction(signal.SIGINT, action, None)

    def cancel_flag(self, otherwise: Value) -> Value:
        """Builds code that gives the flag which Ctrl-C sets, cleared, if it runs on the main thread."""
        builder = otherwise.builder
        interrupts, flag = pointer(builder, ctypes.addressof(self._interrupts)), builder.variable(otherwise)
        thread = call_c(builder, "pthread_self", POINTER)
        with builder.if_(thread.eq(_INTERRUPTS.load(interrupts, "main_thread"))):
            _INTERRUPTS.store(interrupts, "seen", 0)
            flag.set(_INTERRUPTS.address(interrupts, "seen"))
        return flag.value

    def _build_interrupt_handler(self, module: Module) -> Function:
        builder = Builder(module, "on_interrupt", [I32, POINTER, POINTER], exported=True)
        interrupts = pointer(builder, ctypes.addressof(self._interrupts))
        builder.call_indirect(_INTERRUPTS.load(interrupts, "python_handler"), VOID, *builder.parameters)
        builder.atomic_store(builder.constant(1, I32), _INTERRUPTS.address(interrupts, "seen"))
        return builder.function

    def _build_launch(self, module: Module) -> Function:
        builder = Builder(module, "launch", [POINTER] * 4, I32, exported=True)
        program, arguments, results, error = builder.parameters
        builder.store(pointer(builder, 0), error)
        workspace = builder.variable(0, POINTER)
        workspace_bytes = PROGRAM.load(program, "workspace_bytes")
        with builder.if_(workspace_bytes.ne(0)):
            workspace.set(call_c(builder, "heap_allocate", POINTER, workspace_bytes))
            with builder.if_(workspace.value.eq(0)):
                builder.return_(OUT_OF_MEMORY)

        context = builder.local(U8, CONTEXT.byte_size)
        for name in CONTEXT.fields:
            CONTEXT.store(context, name, PROGRAM.load(program, name) if name in PROGRAM.fields else 0)
        with builder.if_(PROGRAM.load(program, "cancel").eq(0)):
            never = _INTERRUPTS.address(pointer(builder, ctypes.addressof(self._interrupts)), "never")
            CONTEXT.store(context, "cancel", self.cancel_flag(never))

        with default_float_mode(builder):
            entry = PROGRAM.load(program, "entry")
            status = builder.call_indirect(entry, I32, arguments, results, workspace.value, context)
        call_c(builder, "heap_free", VOID, workspace.value)
        builder.store(CONTEXT.load(context, "error"), error)
        builder.return_(status)
        return builder.function


@once
def launcher() -> Launcher:
    return Launcher()
