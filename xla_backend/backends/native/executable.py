"""A program that is one native function in this process, which PJRT can call without Python.

Starting JAX imports this module, so whatever loads, launches or prints code is imported when first used.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from codegen.simd.context import Status
from codegen.targets.target import Target
from stream_executor import Stream
from stream_executor.host import system
from stream_executor.runs import current_run
from transfer import ShapedBuffer
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.timings import Timings
from xla_backend.support.errors import ExecutionError

if TYPE_CHECKING:
    from xla_backend.runtime.profiling.labels import Sites


@dataclass(frozen=True, kw_only=True)
class MachineCode:
    """A compiled program, with nothing in it that belongs to one process."""

    objects: Sequence[bytes]
    data: Mapping[str, Any]
    entry: str
    custom_calls: Sequence[Instruction]
    shared_bytes: int
    private_bytes: int
    has_loops: bool
    """Or calls, which may likewise run far longer than the code is, and can be cancelled."""
    sites: Sites
    """What its probes stand for."""
    is_profiled: bool


class NativeExecutable(Executable):
    """Machine code, loaded and ready to launch on a `HostExecutor`. Its arrays are dense and row-major."""

    def __init__(
        self, module: Module, code: MachineCode, target: Target, device_id: int, platform: str
    ) -> None:
        """`platform` is where custom calls look for their targets first."""
        from codegen.llvm.jit import LoadedCode
        from stream_executor.host.launch import PROGRAM, launcher
        from stream_executor.host.thread_pool import shared_thread_pool
        from xla_backend.backends.native.watcher import Watcher

        super().__init__(module)
        self._target = target
        self._pool = shared_thread_pool(target.thread_count)
        self._calls = [_bind(call, platform) for call in code.custom_calls]
        self._call_table = np.array([(call.function(), call.data or 0) for call in self._calls], np.uintp)
        self._watcher = Watcher(module.name, code.sites, code.is_profiled)
        self._library = LoadedCode(code.objects, [code.entry], code.data)
        self.code = dataclasses.replace(code, data=self._library.data)
        self.code_bytes = sum(map(len, code.objects))
        self.workspace_bytes = min(code.shared_bytes + target.thread_count * code.private_bytes, 1 << 63)
        self.program = PROGRAM.structure(
            entry=self._library.address(code.entry),
            parallel_for=self._pool.parallel_for,
            pool=self._pool.address,
            custom_calls=self._call_table.ctypes.data,
            workspace_bytes=self.workspace_bytes,
            profile=self._watcher.address,
            device_id=device_id,
        )
        """All that the native launcher needs to run it."""
        if code.has_loops:
            launcher().cancel_on_interrupt()

    @property
    def out_of_memory_message(self) -> str:
        result_bytes = sum(result.shape.byte_size for result in self.module.entry.results)
        return (
            f"out of memory: {self.module.name} needs {result_bytes} bytes for its results "
            f"and {self.workspace_bytes} bytes of workspace"
        )

    def reserve(self, stream: Stream) -> None:
        """There is nothing to reserve: the launch takes its workspace before it touches an argument."""

    def execute(
        self, stream: Stream, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        stream.enqueue(functools.partial(self._launch, current_run().id, arguments, results))

    def _launch(
        self, run_id: int, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        from stream_executor.host.launch import OUT_OF_MEMORY, launcher

        error = ctypes.c_char_p()
        program = type(self.program).from_buffer_copy(self.program)
        program.run_id = run_id
        arrays = _addresses(arguments), _addresses(results)
        status = launcher().launch(ctypes.addressof(program), *arrays, ctypes.byref(error))
        if status == OUT_OF_MEMORY:
            raise MemoryError(self.out_of_memory_message)
        if status == Status.CANCELLED:
            raise ExecutionError(f"{self.module.name} was interrupted")
        if status != Status.OK:
            message = (error.value or b"a custom call failed").decode(errors="replace")
            system.free(error)
            raise ExecutionError(message)

    def machine_code(self) -> Any:
        from xla_backend.runtime.profiling.labels import pack_labels

        code = self.code
        if code.is_profiled or any(call.computations for call in code.custom_calls):
            return None
        return dataclasses.replace(code, sites=pack_labels(code.sites))

    def timings(self, reset: bool = False) -> Timings | None:
        return self._watcher.timings(reset) if self.code.is_profiled else None

    def text(self, stage: str) -> str:
        """The program at any stage. Kernels take much memory, so they are not kept but emitted again."""
        from codegen.ir.printer import print_kernels
        from codegen.llvm.emitter import emit_llvm
        from codegen.llvm.machine_code import emit_assembly
        from xla_backend.backends.native.program import emit_program

        if stage not in ("kernel", "llvm", "asm"):
            return super().text(stage)
        program = emit_program(self.whole_module(), self._target)
        if stage == "kernel":
            return print_kernels(program.kernels)
        text = emit_llvm(program.kernels)
        return text if stage == "llvm" else emit_assembly(text, self._target, program.promote_locals)


def _bind(call: Instruction, platform: str) -> Any:
    from xla_backend.runtime.call_registry import bind

    return bind(call, platform)


def _addresses(buffers: Sequence[ShapedBuffer]) -> Any:
    return (ctypes.c_void_p * len(buffers))(*[buffer.memory.handle for buffer in buffers])
