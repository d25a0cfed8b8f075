"""Native threads that turn LLVM IR text into objects, and never need the GIL.

A Python thread would wait up to 5 ms for the GIL between any two calls of LLVM, while the caller builds
more kernels. A thread here starts when there is a job for it, and ends when it finds none.
"""

from __future__ import annotations

import ctypes
import functools
from contextlib import ExitStack
from typing import Any, NamedTuple

from llvmlite.binding import ffi

from codegen.ir import I32, I64, POINTER, U8, VOID, Builder, Function, KernelModule, Type, Value
from codegen.ir.record import Record
from codegen.llvm.emitter import emit_llvm_part
from codegen.llvm.linker import LoadedCode
from codegen.llvm.machine_code import data_layout, emit_object, has_quick_machine, read_buffer, target_machine
from codegen.targets.host import host_target
from codegen.targets.target import Target

_JOB = Record(next=POINTER, text=POINTER, promotes=I64, is_quick=I64, buffer=POINTER, is_done=I64)
"""A node of the list of jobs. `buffer` gets the object, and stays null if anything goes wrong."""
_WORKER = Record(cursor=POINTER, machine=POINTER, quick_machine=POINTER, busy=POINTER)
"""`cursor` is the address of the word that points to the last job taken. `busy` is a lock of Python's."""
_LLVMLITE_PREFIX = "LLVMPY_"

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))

_open_queues: set[JobQueue] = set()
"""Their threads may still use their memory, even if Ctrl-C has cut their closing short."""


class Job(NamedTuple):
    """The arguments of `emit_object`, without the target."""

    text: str
    promote_locals: bool
    is_quick: bool


def _call(builder: Builder, name: str, result_type: Type, *arguments: Value) -> Value:
    function = builder.module.external(name, [argument.type for argument in arguments], result_type)
    return builder.call(function, *arguments)


def _call_llvm(builder: Builder, name: str, result_type: Type, *arguments: Value) -> Value:
    """Build a call of llvmlite's C library. Jobs share no context or machine, and so need no lock."""
    return _call(builder, _LLVMLITE_PREFIX + name, result_type, *arguments)


def _promote_locals(module: Value, machine: Value) -> None:
    call = functools.partial(_call_llvm, module.builder)
    options = call("CreatePipelineTuningOptions", POINTER)
    passes = call("CreatePassBuilder", POINTER, machine, options)
    manager = call("CreateNewModulePassManager", POINTER)
    call("module_AddSROAPass", VOID, manager)
    call("RunNewModulePassManager", VOID, manager, module, passes)
    call("DisposeNewModulePassManger", VOID, manager)
    call("DisposePassBuilder", VOID, passes)
    call("DisposePipelineTuningOptions", VOID, options)


def _compile(job: Value, machine: Value) -> None:
    builder = job.builder
    call = functools.partial(_call_llvm, builder)
    null = builder.constant(0, POINTER)
    message = builder.local(POINTER, 1)
    builder.store(null, message)
    context = call("ContextCreate", POINTER)
    module = call("ParseAssembly", POINTER, context, _JOB.load(job, "text"), message)
    with builder.if_(module.ne(0)):
        flaws = builder.variable(call("VerifyModule", U8, module, null))
        with builder.if_(flaws.value.eq(0) & _JOB.load(job, "promotes").ne(0)):
            _promote_locals(module, machine)
            flaws.set(call("VerifyModule", U8, module, null))
        with builder.if_(flaws.value.eq(0)):
            as_object = builder.constant(1, I32)
            buffer = call("TargetMachineEmitToMemory", POINTER, machine, module, as_object, message)
            _JOB.store(job, "buffer", buffer)
        call("DisposeModule", VOID, module)
    call("ContextDispose", VOID, context)
    call("DisposeString", VOID, builder.load(POINTER, message))


def _build_take(module: KernelModule) -> Function:
    """`take(worker)` does the first job that waits, and returns whether there was one."""
    builder = Builder(module, "take", [POINTER], I32, exported=True)
    (worker,) = builder.parameters
    cursor = _WORKER.load(worker, "cursor")
    with builder.forever():
        taken = builder.atomic_load(POINTER, cursor)
        job = builder.atomic_load(POINTER, _JOB.address(taken, "next"))
        builder.break_if(job.eq(0))
        with builder.if_(builder.compare_exchange(cursor, taken, job)):
            machines = (_WORKER.load(worker, name) for name in ("quick_machine", "machine"))
            _compile(job, builder.select(_JOB.load(job, "is_quick").ne(0), *machines))
            _JOB.store(job, "is_done", 1)
            builder.return_(1)
    builder.return_(0)
    return builder.function


def _build_threads(module: KernelModule, take: Function) -> None:
    """`start(worker)` starts a worker's thread, unless that runs, and returns whether it did.

    `join(worker)` awaits the thread's end. Each is one call, so that Ctrl-C cannot leave a lock held.
    """

    def lock(builder: Builder, waits: int) -> Value:
        busy = _WORKER.load(builder.parameters[0], "busy")
        return _call(builder, "PyThread_acquire_lock", I32, busy, builder.constant(waits, I32))

    def unlock(builder: Builder) -> None:
        _call(builder, "PyThread_release_lock", VOID, _WORKER.load(builder.parameters[0], "busy"))

    serve = Builder(module, "serve", [POINTER])
    with serve.forever():
        serve.break_if(serve.call(take, *serve.parameters).eq(0))
    unlock(serve)

    start = Builder(module, "start", [POINTER], I32, exported=True)
    with start.if_(lock(start, waits=0).ne(0)):
        body = start.address_of(serve.function)
        with start.if_(_call(start, "PyThread_start_new_thread", I64, body, *start.parameters).ne(-1)):
            start.return_(1)
        unlock(start)
    start.return_(0)

    join = Builder(module, "join", [POINTER], exported=True)
    lock(join, waits=1)
    unlock(join)


class _NativeCode:
    """The functions behind all queues. `publish(word, pointer)` is an atomic store."""

    def __init__(self) -> None:
        target = host_target()
        module = KernelModule(target)
        _build_threads(module, _build_take(module))
        publish = Builder(module, "publish", [POINTER, POINTER], exported=True)
        publish.atomic_store(publish.parameters[1], publish.parameters[0])

        is_quick = has_quick_machine(target)
        text = emit_llvm_part(module, [x for x in module.functions if x.body], is_quick)
        imports = (x.name for x in module.functions if x.name.startswith(_LLVMLITE_PREFIX))
        symbols = {name: _address(getattr(ffi.lib, name)._cfn) for name in imports}
        exports = {x.name: x for x in module.functions if x.exported}
        library = LoadedCode([emit_object(text, target, is_quick=is_quick)], exports, symbols=symbols)
        self.take, self.join = (library.function(exports[x]) for x in ("take", "join"))
        self.start, self.publish = (
            library.function(exports[x], holds_gil=True) for x in ("start", "publish")
        )


_loaded: list[_NativeCode] = []
"""Threads that race may each load a copy. None is freed, as a helper still runs it after its `join`."""


def _native_code() -> _NativeCode:
    if not _loaded:
        _loaded.append(_NativeCode())
    return _loaded[0]


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


class JobQueue:
    """Compiles jobs in order, on up to `helper_count` threads and, in `finish`, on the caller's too.

    It serves one Python thread, which must `close` it.
    """

    def __init__(self, target: Target, helper_count: int) -> None:
        self._target = target
        self._helper_count = helper_count
        self._code = _native_code()
        self._layout = f'target datalayout = "{data_layout(target)}"\n'
        self._jobs: list[tuple[Job, Any, bytes]] = []
        """Each with its record, and the text that this points to."""
        self._last = self._head = _JOB.structure()
        self._cursor = ctypes.c_void_p(ctypes.addressof(self._head))
        self._counts = {self._cursor.value: 0}
        """By a record's address, how many jobs there are up to it."""
        self._unfinished: list[Any] = []
        self._helpers: list[Any] = []
        self._machines = ExitStack()
        _open_queues.add(self)

    @property
    def waiting_count(self) -> int:
        """How many jobs no thread has taken yet."""
        return len(self._jobs) - self._counts[self._cursor.value]

    @property
    def running_count(self) -> int:
        """About how many jobs are under way."""
        self._unfinished = [record for record in self._unfinished if not record.is_done]
        return len(self._unfinished) - self.waiting_count

    def _new_worker(self) -> Any:
        machine, quick_machine = (
            _address(self._machines.enter_context(target_machine(self._target, is_quick))._ptr)
            for is_quick in (False, True)
        )
        return _WORKER.structure(ctypes.addressof(self._cursor), machine, quick_machine)

    def add(self, job: Job) -> None:
        text = (self._layout + job.text).encode()
        record = _JOB.structure(None, _address(text), job.promote_locals, job.is_quick)
        self._jobs.append((job._replace(text=""), record, text))
        self._counts[ctypes.addressof(record)] = len(self._jobs)
        self._unfinished.append(record)
        previous, self._last = self._last, record
        self._code.publish(ctypes.addressof(previous), ctypes.addressof(record))

    def start_helper(self) -> None:
        """Start one more thread if a job waits, there is room, and the system agrees."""
        if not self.waiting_count or any(self._code.start(ctypes.addressof(x)) for x in self._helpers):
            return
        if len(self._helpers) < self._helper_count:
            worker = self._new_worker()
            worker.busy = _new_lock()
            self._helpers.append(worker)
            self._code.start(ctypes.addressof(worker))

    def finish(self) -> list[bytes]:
        """The objects of all jobs, in order."""
        worker = self._new_worker()
        while self._code.take(ctypes.addressof(worker)):
            pass
        self._join()
        return [self._object(*entry) for entry in self._jobs]

    def _object(self, job: Job, record: Any, text: bytes) -> bytes:
        if not record.buffer:
            # This names the fault, or works around it.
            return emit_object(text.decode(), self._target, job.promote_locals, job.is_quick)
        return read_buffer(ctypes.cast(record.buffer, ffi.LLVMMemoryBufferRef))

    def _join(self) -> None:
        for worker in self._helpers:
            self._code.join(ctypes.addressof(worker))

    def close(self) -> None:
        """Drop the jobs that wait, and await those that run."""
        self._code.publish(ctypes.addressof(self._cursor), ctypes.addressof(self._last))
        self._join()
        for worker in self._helpers:
            _free_lock(worker.busy)
        for _, record, _ in self._jobs:
            if record.buffer:
                ffi.lib.LLVMPY_DisposeMemoryBuffer(ctypes.cast(record.buffer, ffi.LLVMMemoryBufferRef))
        self._machines.close()
        _open_queues.discard(self)
