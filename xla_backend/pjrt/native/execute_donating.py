"""Runs an executable that takes donated arguments, so that no signal costs the caller those arrays.

It is built when the first such program is compiled. `stream_executor.host.signals` explains the holds.
"""

from __future__ import annotations

from collections.abc import Mapping

from codegen.ir import I32, I64, POINTER, Builder, Value
from stream_executor.host import signals
from stream_executor.host.native import call_c
from xla_backend.pjrt.native.library import NativeLibrary
from xla_backend.pjrt.native.trampoline import holding_gil, raise_later, take_exception


def _execute(builder: Builder, arguments: Value) -> Value:
    """Run the handlers of earlier signals while the arguments are whole, then the call unless one raised."""
    builder.function.is_cold = True  # A quick compile matters more than its few instructions.
    with signals.holding(builder) as has_signal:
        exception = builder.variable(0, POINTER)
        with builder.if_(has_signal), holding_gil(builder):
            with builder.if_(call_c(builder, "PyErr_CheckSignals", I32).ne(0)):
                exception.set(take_exception(builder))
        error = call_c(builder, "execute", POINTER, arguments, exception.value.ne(0).convert(I64))
        raise_later(exception.value)
    return error


def load_execute_donating(symbols: Mapping[str, int]) -> int:
    """The address of a function like `LoadedExecutable_Execute`."""
    library = NativeLibrary()
    library.entry("execute_donating", _execute)
    return library.load(symbols)["execute_donating"]
