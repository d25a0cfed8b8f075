"""Ctrl-C and the floating-point mode."""

import pytest

from codegen.ir import VOID, Builder, KernelModule
from codegen.llvm.emitter import emit_llvm
from codegen.llvm.machine_code import emit_assembly
from stream_executor.host.float_mode import default_float_mode
from stream_executor.host.native import call_c
from tests.support.hosts import HOSTS
from tests.support.process import run_python

PRELUDE = """
import ctypes, os, signal, threading, warnings
from codegen.ir import I32, POINTER, Builder, KernelModule
from codegen.targets.host import host_target
from codegen.llvm.jit import load_module
from codegen.simd.context import CONTEXT
from stream_executor.host.launch import PROGRAM, launcher
from stream_executor.host.native import call_c

builder = Builder(KernelModule(host_target()), "entry", [POINTER] * 4, I32, exported=True)
call_c(builder, "raise", I32, builder.constant(signal.SIGINT, I32))
cancelled = ctypes.c_int32()
flag = builder.atomic_load(I32, CONTEXT.load(builder.parameters[3], "cancel"))
builder.store(flag, builder.constant(ctypes.addressof(cancelled), POINTER))
builder.return_(0)
library = load_module(builder.module)

def is_cancelled():
    '''Whether a program that gets Ctrl-C is told to stop.'''
    program, error = PROGRAM.structure(library.address("entry")), ctypes.c_void_p()
    try:
        launcher().launch(ctypes.addressof(program), None, None, ctypes.addressof(error))
        ctypes.pythonapi.PyErr_CheckSignals()  # In a forked thread, Python 3.13 does not look by itself.
    except KeyboardInterrupt:
        pass
    return bool(cancelled.value)
"""

FORK_FROM_A_THREAD = """
def fork():
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        print(is_cancelled(), flush=True)
        os._exit(0)
    os.waitpid(child, 0)

launcher().cancel_on_interrupt()
thread = threading.Thread(target=fork)
thread.start()
thread.join()
"""

HANDLER_OF_ANOTHER_LIBRARY = """
SA_SIGINFO, FLAGS = 4, 17
builder = Builder(KernelModule(host_target()), "handle", [I32, POINTER, POINTER], exported=True)
number = ctypes.c_int32()
builder.store(builder.load(I32, builder.parameters[1]), builder.constant(ctypes.addressof(number), POINTER))
other = load_module(builder.module)
action = (ctypes.c_int64 * 32)(other.address("handle"))
action[FLAGS] = SA_SIGINFO
ctypes.CDLL(None).sigaction(signal.SIGINT, action, None)
launcher().cancel_on_interrupt()
ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
print(bool(action[FLAGS] & SA_SIGINFO and is_cancelled() and number.value == signal.SIGINT))
"""

HANDLER_THAT_CALLS_OURS = """
import faulthandler, time
launcher().cancel_on_interrupt()
faulthandler.register(signal.SIGINT, open(os.devnull, "w"), chain=True)
launcher().cancel_on_interrupt()
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    time.sleep(0.15)
    print(is_cancelled())
"""

SCRIPTS = {"fork": FORK_FROM_A_THREAD, "handler": HANDLER_OF_ANOTHER_LIBRARY, "echo": HANDLER_THAT_CALLS_OURS}


@pytest.mark.parametrize("name", SCRIPTS)
def test_ctrl_c_reaches_a_program(name):
    process = run_python("-c", PRELUDE + SCRIPTS[name])
    assert (process.stdout, process.stderr) == ("True\n", "")


def test_aarch64_sets_and_restores_its_control_register():
    target = HOSTS["aarch64"]
    builder = Builder(KernelModule(target), "guarded", [], exported=True)
    with default_float_mode(builder):
        call_c(builder, "body", VOID)
    lines = [line.split() for line in emit_assembly(emit_llvm(builder.module), target).splitlines()]
    assert [x[0] for x in lines if x and x[0] in ("mrs", "msr", "bl")] == ["mrs", "msr", "bl", "msr"]
