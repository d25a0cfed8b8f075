"""LLVM IR text to object files and assembly.

Kernels arrive vectorised and tiled, so LLVM only selects instructions, unless a target asks to `optimize`.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager

from codegen.targets.target import Target

_idle_machines: dict[tuple[str, str, str, bool], list[llvm.TargetMachine]] = {}


@functools.cache
def initialize_targets() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def target_machine(target: Target, is_quick: bool = False) -> Iterator[llvm.TargetMachine]:
    """A machine for this thread alone. A quick one compiles four times as fast, to code half as fast."""
    idle = _idle_machines.setdefault((target.triple, target.cpu, target.features, is_quick), [])
    try:
        machine = idle.pop()
    except IndexError:
        initialize_targets()
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            cpu=target.cpu, features=target.features, opt=0 if is_quick else 2, reloc="pic", codemodel="small"
        )
    yield machine
    idle.append(machine)


_LEAN_SWITCHES = ("disable-lsr", "disable-cgp", "disable-post-ra")
_lean_lock = threading.Lock()
_lean_users = 0


def _count_lean_user(change: int) -> None:
    global _lean_users
    with _lean_lock:
        was_lean, _lean_users = _lean_users > 0, _lean_users + change
        if was_lean != (_lean_users > 0):
            for name in _LEAN_SWITCHES:
                llvm.set_option("", f"-{name}={int(not was_lean)}")


@contextmanager
def lean_code_generation() -> Iterator[None]:
    """Leave out passes that take a fifth of LLVM's time and gain our kernels little on an out-of-order CPU.

    The switches belong to the whole process, other users of llvmlite included, so they are put back.
    """
    _count_lean_user(1)
    try:
        yield
    finally:
        _count_lean_user(-1)


def _dispose(manager: NewPassManager) -> None:
    """The manager's own clean-up is empty, because of the order of its base classes."""
    NewPassManager._dispose(manager)
    manager.detach()


def _keep_locals_in_registers(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        manager.run(module, builder)
    _dispose(manager)


def optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, level: int) -> None:
    """Run LLVM's usual passes, which some targets' grid kernels need."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=level) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        manager = builder.getModulePassManager()
        manager.run(module, builder)
        _dispose(manager)


@contextmanager
def parsed(text: str, machine: llvm.TargetMachine, promote_locals: bool) -> Iterator[llvm.ModuleRef]:
    # A context of its own is freed whole; the global one only grows.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        if promote_locals:
            _keep_locals_in_registers(module, machine)
        yield module


class ObjectJob:
    """The making of one object, in three steps so that another thread can take the long one, `run`.

    `promote_locals` moves the stack arrays that are only read at known offsets into registers.
    """

    def __init__(
        self, text: str, target: Target, promote_locals: bool = False, is_quick: bool = False
    ) -> None:
        with ExitStack() as stack:
            self._machine = stack.enter_context(target_machine(target, is_quick))
            self._module = stack.enter_context(parsed(text, self._machine, promote_locals))
            self._error = stack.enter_context(ffi.OutputString())
            self._resources = stack.pop_all()
        self._buffer = None

    def run(self, as_text: bool = False) -> None:
        """It skips llvmlite's global lock, which threads that share no context or machine do not need."""
        self._buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(
            self._machine, self._module, int(not as_text), self._error
        )
        if self._buffer:
            self._resources.callback(ffi.lib.LLVMPY_DisposeMemoryBuffer, self._buffer)

    def result(self) -> bytes:
        """The object. This closes the job."""
        with self._resources:
            if not self._buffer:
                raise RuntimeError(str(self._error))
            start = ffi.lib.LLVMPY_GetBufferStart(self._buffer)
            return ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(self._buffer))

    def close(self) -> None:
        self._resources.close()


def emit_assembly(text: str, target: Target, promote_locals: bool = False) -> str:
    with target_machine(target) as machine, parsed(text, machine, promote_locals) as module:
        return machine.emit_assembly(module)
