"""The compiler for this machine's CPU. To start quickly, it imports passes and emitters when first used."""

from __future__ import annotations

import dataclasses
from typing import Any

from codegen.targets.target import Target
from stream_executor import StreamExecutor
from stream_executor.host.processor import usable_target
from xla_backend.backends.native.executable import MachineCode, NativeExecutable
from xla_backend.hlo.ir import Module
from xla_backend.runtime.compiler import Compiler
from xla_backend.runtime.executable import Executable
from xla_backend.support.options import Options


def _threaded_target(options: Options) -> Target:
    from stream_executor.host.thread_pool import shared_thread_pool

    return dataclasses.replace(usable_target(), thread_count=shared_thread_pool(options.threads).thread_count)


class NativeCompiler(Compiler):
    """Compiles a whole module, with its loops and branches, into one native function."""

    code_records = (MachineCode,)
    knows_ragged_dot = True

    def run_hlo_passes(self, module: Module, executor: StreamExecutor, options: Options) -> Module:
        from xla_backend.backends.native.algorithm_picker import AlgorithmPicker
        from xla_backend.backends.native.pipeline import cpu_passes

        target = usable_target()
        picker = AlgorithmPicker(target, options.winograd, options.time_convolutions, options.cache_dir)
        return self.run_pipeline(cpu_passes(target, picker=picker), module, options)

    def run_backend(self, module: Module, executor: StreamExecutor, options: Options) -> Executable:
        from xla_backend.backends.native.program import compile_program

        if options.verify:
            from xla_backend.buffers.verifier import verify_buffers

            verify_buffers(module)
        target = _threaded_target(options)
        program, objects = compile_program(module, target, options.is_profiled)
        code = MachineCode(
            objects=objects,
            sites=program.sites,
            is_profiled=options.is_profiled,
            data={data.name: data.content for data in program.kernels.data},
            entry=program.entry.name,
            custom_calls=program.custom_calls,
            shared_bytes=program.shared_bytes,
            private_bytes=program.private_bytes,
            has_loops=module.entry.has_any(("call", "while")),
        )
        return NativeExecutable(module, code, target, executor.ordinal, self.platform)

    def describe_device(self, executor: StreamExecutor) -> dict[str, str]:
        target = usable_target()
        described = {"triple": target.triple, "cpu": target.cpu, "features": target.features}
        permissions = {unit.tiles.permission for unit in target.matrix_units if unit.tiles}
        return described | dict.fromkeys(permissions, "permitted")

    def restore(self, signature: Module, code: Any, executor: StreamExecutor, options: Options) -> Executable:
        target = _threaded_target(options)
        return NativeExecutable(signature, code, target, executor.ordinal, self.platform)
