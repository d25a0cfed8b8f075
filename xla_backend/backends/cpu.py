"""The cpu backend: the native base, on as many host devices as the user asks for."""

from __future__ import annotations

from typing import Any

from stream_executor.cpu.executor import HostExecutor
from xla_backend.backends.native.compiler import NativeCompiler
from xla_backend.backends.native.executable import NativeExecutable
from xla_backend.runtime.registry import Backend
from xla_backend.support.options import cpu_device_count


class CpuExecutor(HostExecutor):
    @classmethod
    def device_count(cls) -> int:
        return cpu_device_count()

    def dnn_support(self) -> Any:
        from stream_executor.dnn.cpu import host_dnn_support  # Lazy, so that a start loads no schedule.

        return host_dnn_support()


BACKEND = Backend(executor=CpuExecutor, compiler=NativeCompiler, executable=NativeExecutable)
