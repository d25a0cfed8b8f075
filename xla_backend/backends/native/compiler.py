"""The cpu backend's classes. The compiler proper is imported at the first compile, to keep start-up short."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from codegen.targets.host import host_target
from codegen.targets.target import Target
from stream_executor import StreamExecutor
from xla_backend.backends.native.launching import HostExecutable
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.runtime.compiler import Compiler
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.timings import Site, Timings
from xla_backend.support.options import Options


def _target(thread_count: int) -> Target:
    return dataclasses.replace(host_target(), thread_count=thread_count)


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
    sites: Sequence[Site] | None = None
    """What its probes count, if it is profiled."""


def _compile(module: Module, thread_count: int, is_profiled: bool) -> MachineCode:
    from xla_backend.backends.native.program import compile_program

    program, objects = compile_program(module, _target(thread_count), is_profiled)
    return MachineCode(
        objects=objects,
        sites=program.sites,
        data={data.name: data.content for data in program.kernels.data},
        entry=program.entry.name,
        custom_calls=program.custom_calls,
        shared_bytes=program.shared_bytes,
        private_bytes=program.private_bytes,
        has_loops=any(instruction.opcode == "while" for instruction in module.entry.walk()),
    )


class NativeExecutable(HostExecutable):
    def __init__(
        self,
        module: Module,
        device_id: int,
        options: Options,
        code: MachineCode | None = None,
        platform: str = "cpu",
    ) -> None:
        """`platform` is where custom calls look for their targets first."""
        from codegen.llvm.jit import LoadedCode
        from stream_executor.host.launch import PROGRAM, launcher
        from stream_executor.host.thread_pool import shared_thread_pool
        from xla_backend.backends.native.counters import Counters

        self._pool = shared_thread_pool(options.threads)
        code = code or _compile(module, self._pool.thread_count, options.is_profiled)
        self._counters = None if code.sites is None else Counters(code.sites)
        self._bind_custom_calls(code.custom_calls, platform)
        self._library = LoadedCode(code.objects, [code.entry], code.data)
        self._code = dataclasses.replace(code, data=self._library.data)
        self.code_bytes = sum(map(len, code.objects))
        launch = PROGRAM.structure(
            entry=self._library.address(code.entry),
            parallel_for=self._pool.parallel_for,
            pool=self._pool.address,
            custom_calls=self._call_table.ctypes.data,
            workspace_bytes=min(code.shared_bytes + self._pool.thread_count * code.private_bytes, 1 << 63),
            profile=self._counters.address if self._counters else None,
            device_id=device_id,
        )
        super().__init__(module, launch)
        if code.has_loops:
            launcher().cancel_on_interrupt()

    def _bind_custom_calls(self, instructions: Sequence[Instruction], platform: str) -> None:
        self._calls = []
        if instructions:
            from xla_backend.runtime.call_registry import bind

            self._calls = [bind(instruction, platform) for instruction in instructions]
        self._call_table = np.array([(call.function, call.data or 0) for call in self._calls], np.uintp)

    def machine_code(self) -> Any:
        has_bodies = any(call.computations for call in self._code.custom_calls)
        return None if has_bodies or self._counters else vars(self._code)

    def timings(self, reset: bool = False) -> Timings | None:
        return self._counters.read(reset) if self._counters else None

    def text(self, stage: str) -> str:
        """Kernels take much memory, so they are not kept but emitted again."""
        from codegen.llvm.emitter import emit_llvm
        from codegen.llvm.machine_code import emit_assembly
        from xla_backend.backends.native.program import emit_program

        if stage not in ("kernel", "llvm", "asm"):
            return super().text(stage)
        program = emit_program(self.whole_module(), _target(self._pool.thread_count))
        if stage == "kernel":
            from codegen.ir.printer import print_kernels

            return print_kernels(program.kernels)
        text = emit_llvm(program.kernels)
        return text if stage == "llvm" else emit_assembly(text, host_target(), program.promote_locals)


class NativeCompiler(Compiler):
    def run_hlo_passes(self, module: Module, executor: StreamExecutor, options: Options) -> Module:
        from xla_backend.backends.native.algorithm_picker import AlgorithmPicker
        from xla_backend.backends.native.pipeline import cpu_passes

        target = host_target()
        timed_on = executor if options.time_convolutions else None
        picker = AlgorithmPicker(target, options.winograd, timed_on, options.cache_dir)
        return self.run_pipeline(cpu_passes(target, picker=picker), module, options)

    def run_backend(self, module: Module, executor: StreamExecutor, options: Options) -> Executable:
        if options.verify:
            from xla_backend.buffers.verifier import verify_buffers

            verify_buffers(module)
        return NativeExecutable(module, executor.ordinal, options, platform=self.platform)

    def describe_device(self, executor: StreamExecutor) -> dict[str, str]:
        target = host_target()
        return {"triple": target.triple, "cpu": target.cpu, "features": target.features}

    def restore(self, signature: Module, code: Any, executor: StreamExecutor, options: Options) -> Executable:
        return NativeExecutable(signature, executor.ordinal, options, MachineCode(**code))
