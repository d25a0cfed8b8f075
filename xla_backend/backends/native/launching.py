"""Executables that are one native entry in this process, which PJRT calls without Python. Internal."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from codegen.simd.context import Status
from stream_executor import Stream
from stream_executor.runs import current_run
from transfer import ShapedBuffer
from xla_backend.hlo.ir import Module
from xla_backend.runtime.executable import Executable
from xla_backend.support.errors import ExecutionError


def _addresses(buffers: Sequence[ShapedBuffer]) -> Any:
    return (ctypes.c_void_p * len(buffers))(*[buffer.memory.handle for buffer in buffers])


class HostExecutable(Executable):
    """Its device is a `HostExecutor`, and its arrays are dense and row-major."""

    def __init__(self, module: Module, program: Any) -> None:
        super().__init__(module)
        self.program = program
        """A `stream_executor.host.launch.PROGRAM`."""
        self.workspace_bytes = program.workspace_bytes

    @property
    def out_of_memory_message(self) -> str:
        result_bytes = sum(result.shape.byte_size for result in self.module.entry.results)
        return (
            f"out of memory: {self.module.name} needs {result_bytes} bytes for its results "
            f"and {self.workspace_bytes} bytes of workspace"
        )

    def reserve(self, stream: Stream) -> None:
        """The launch takes its workspace before it touches an argument."""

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
            ctypes.CDLL(None).free(error)
            raise ExecutionError(message)
