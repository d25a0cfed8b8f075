"""LLVM IR text to object files and assembly.

Kernels arrive vectorised and tiled, so LLVM only selects instructions, unless a target asks to `optimize`.
This module imports little, so that a child process for `run_llc` starts fast.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager

from codegen.targets.target import Target

T = TypeVar("T")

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


def has_quick_machine(target: Target) -> bool:
    """A quick machine for AArch64 uses GlobalISel, which aborts or never ends on some odd vectors."""
    return target.architecture == "x86_64"


def data_layout(target: Target) -> str:
    with target_machine(target) as machine:
        return str(machine.target_data)


_LEAN_SWITCHES = ("disable-lsr", "disable-cgp", "disable-post-ra")
_lean_lock = threading.Lock()
_lean_users = 0


def _count_lean_user(change: int) -> None:
    global _lean_users
    with _lean_lock:
        was_lean = _lean_users > 0
        _lean_users += change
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


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine, is_full: bool) -> None:
    """Run LLVM's usual optimiser, or else only the pass that moves stack arrays into registers."""
    with (
        llvm.create_pipeline_tuning_options(speed_level=2) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        if is_full:
            manager = builder.getModulePassManager()
        else:
            manager = llvm.create_new_module_pass_manager()
            manager.add_sroa_pass()
        manager.run(module, builder)
        # The manager's own clean-up is empty, because of the order of its base classes.
        NewPassManager._dispose(manager)
        manager.detach()


def _parse(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, context)
    module.data_layout = str(machine.target_data)
    return module


def _is_valid(module: llvm.ModuleRef) -> bool:
    try:
        module.verify()
    except RuntimeError:
        return False
    return True


@contextmanager
def parsed(
    text: str, machine: llvm.TargetMachine, promote_locals: bool, optimize: bool = False
) -> Iterator[llvm.ModuleRef]:
    """The text as a verified module, for as long as the block lasts. Some GPUs' kernels need `optimize`."""
    # A context of its own is freed whole; the global one only grows.
    with llvm.create_context() as context, ExitStack() as modules:
        module = modules.enter_context(_parse(text, machine, context))
        module.verify()
        if promote_locals:
            _run_passes(module, machine, is_full=False)
            # Where an array's parts are stored in descending order, this pass may use one before it exists.
            if not _is_valid(module):
                module = modules.enter_context(_parse(text, machine, context))
                optimize = False
        if optimize:
            _run_passes(module, machine, is_full=True)
        yield module


def read_buffer(buffer: Any) -> bytes:
    """The contents of one of LLVM's memory buffers."""
    return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))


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
        """Generate code without llvmlite's global lock, since jobs share no context or machine."""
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
            return read_buffer(self._buffer)


def emit_object(text: str, target: Target, promote_locals: bool = False, is_quick: bool = False) -> bytes:
    job = ObjectJob(text, target, promote_locals, is_quick)
    job.run()
    return job.result()


def balanced_parts(items: Sequence[T], most_parts: int, cost: Callable[[T], int]) -> list[list[T]]:
    """Deal functions into parts of similar cost, for jobs that run at the same time."""
    parts: list[list[T]] = [[] for _ in range(min(most_parts, len(items)))]
    costs = [0] * len(parts)
    for item in sorted(items, key=cost, reverse=True):
        lightest = costs.index(min(costs))
        parts[lightest].append(item)
        costs[lightest] += cost(item)
    return parts


def emit_assembly(text: str, target: Target, promote_locals: bool = False) -> str:
    with target_machine(target) as machine, parsed(text, machine, promote_locals) as module:
        return machine.emit_assembly(module)


def run_llc(text: str, options: dict[str, str], optimize: bool) -> bytes:
    """Make an object or assembly for any target as LLVM's `llc` does, given its options by name.

    It also moves small stack arrays into registers, and optimises on request, which `llc` leaves to `opt`.
    LLVM warns on standard error and aborts on what it cannot compile, so this is meant for a child process.
    """
    initialize_targets()
    machine = llvm.Target.from_triple(options["mtriple"]).create_target_machine(
        cpu=options["mcpu"],
        features=options["mattr"],
        opt=int(options["O"]),
        reloc=options["relocation-model"],
        codemodel="small",
        abiname=options.get("target-abi", ""),
    )
    with parsed(text, machine, promote_locals=True, optimize=optimize) as module:
        if options["filetype"] == "obj":
            return machine.emit_object(module)
        return machine.emit_assembly(module).encode()
