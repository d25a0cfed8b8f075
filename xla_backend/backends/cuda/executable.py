"""Executables for NVIDIA GPUs: code that can be saved, and the same once it is on a GPU."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from codegen.llvm.ptx import ptx_overlap
from codegen.targets.costs.libraries import LibraryCosts
from stream_executor.cuda.assembler import Binary, needs_ptx
from stream_executor.cuda.driver import THREAD_STREAM
from stream_executor.cuda.executor import CudaExecutor
from stream_executor.cuda.graphs import RecordingError
from stream_executor.cuda.kernels import load_kernels
from stream_executor.cuda.solver import Routine
from stream_executor.cuda.stream import CudaStream
from stream_executor.event import Event
from stream_executor.memory import DeviceMemory
from stream_executor.stream import Follower, Stream
from transfer import ShapedBuffer
from xla_backend.backends.cuda.clock import EventClock
from xla_backend.backends.cuda.library_calls import LibraryCall, is_library_call, library_call_of
from xla_backend.backends.cuda.plans import FORWARD_COMPATIBILITY_IS_OFF, DnnPlan, make_plans
from xla_backend.backends.cuda.replay import Replay, has_control_flow, own_workspace_bytes
from xla_backend.backends.grid.executable import KernelExecutable
from xla_backend.backends.grid.program import Call, DeviceStep, Kernel, KernelProgram, Loop, nested_steps
from xla_backend.backends.grid.stopwatch import Clock
from xla_backend.runtime.executable import Executable, Launcher
from xla_backend.runtime.profiling import tracing
from xla_backend.runtime.profiling.labels import pack_labels
from xla_backend.support.errors import UnsupportedError
from xla_backend.support.options import Options

_logger = logging.getLogger("xla_backend")
_RECORDING_ATTEMPTS = 3
"""A failure may pass: another thread that waits for the whole GPU spoils any recording."""
_WORKSPACE = -1
"""The number of the temporary that libraries and graphs use, one after another, when the host steers."""


@dataclass(frozen=True, kw_only=True)
class CudaCode:
    """A program's steps, with its kernels assembled for one architecture."""

    program: KernelProgram
    architecture: int
    binaries: Sequence[Binary]
    algorithms: Mapping[LibraryCall, str] = field(default_factory=dict)
    """The one picked for each call of cuDNN, if the code has been on a GPU."""

    def with_targets(self, targets: Mapping[int, Any]) -> CudaCode:
        """The same code, unprofiled, with other targets for its calls on the host."""
        sites = pack_labels(self.program.sites)
        program = replace(self.program, bound_calls=targets, sites=sites, is_profiled=False)
        return replace(self, program=program)


class UnloadedExecutable(Executable):
    """Code for a GPU that need not be here. It can be shown and saved."""

    def __init__(self, code: CudaCode) -> None:
        Executable.__init__(self, code.program.module)
        self.code = code
        self.code_bytes = sum(len(binary.machine_code) for binary in code.binaries)

    def execute(
        self, stream: Stream, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        raise UnsupportedError(f"{self.module.name} was only compiled for sm_{self.code.architecture}")

    def text(self, stage: str) -> str:
        """The stages `kernel` and `llvm` are LLVM IR, and `asm` is PTX."""
        if stage == "asm":
            return "\n".join(binary.ptx.decode() for binary in self.code.binaries)
        return self.code.program.source if stage in ("kernel", "llvm") else Executable.text(self, stage)

    def machine_code(self) -> CudaCode:
        return self.code.with_targets({})


class CudaExecutable(UnloadedExecutable, KernelExecutable):
    """Code on a GPU. The host steps only through the parts that need it, or through all to time them."""

    executor: CudaExecutor

    def __init__(self, code: CudaCode, executor: CudaExecutor, options: Options, costs: LibraryCosts) -> None:
        """Load the kernels and plan the library calls. For a newer GPU, the driver compiles the PTX."""
        program = code.program
        from_ptx = needs_ptx(code.architecture, executor.architecture)
        if from_ptx and options.forward_compat_disable:
            raise UnsupportedError(
                f"{program.module.name} has machine code for sm_{code.architecture}, the GPU is "
                f"sm_{executor.architecture}, and {FORWARD_COMPATIBILITY_IS_OFF}: compile it for this GPU"
            )
        KernelExecutable.__init__(self, program, executor)
        group_sizes = {kernel.name: kernel.group_size for kernel in program.kernels}
        self._functions = load_kernels(code.binaries, group_sizes, executor.context, from_ptx)
        self._plans = make_plans(program.steps, code.algorithms, executor, options)
        algorithms = {call: x.algorithm for call, x in self._plans.items() if isinstance(x, DnnPlan)}
        UnloadedExecutable.__init__(self, replace(code, algorithms=algorithms))
        given_count = len(program.module.entry.parameters) + len(program.module.entry.results)
        self._entry_count = 1 + max([given_count, *program.constants, *program.temporaries])
        overlaps = ptx_overlap(code.architecture) is not None
        self._replay = functools.partial(
            Replay, self._functions, self._plans, executor.context, costs, overlaps, self._entry_count
        )
        self._temporary_sizes[_WORKSPACE] = own_workspace_bytes(program.steps, self._plans)
        self._attempts_left = 0 if program.is_profiled else _RECORDING_ATTEMPTS
        self._whole: Replay | None = None
        self._parts: dict[tuple[int, int | None], Replay | None] = {}
        """By the site and the trip count of a loop or branch, its replay, or None if it needs the host."""
        if self._uses_graphs and not _needs_host(program.steps):
            constants = {number: memory.handle or 0 for number, memory in self._constants.items()}
            self._whole = self._replay(program.steps, constants, program.temporaries)
            self.workspace_bytes = self._whole.workspace_bytes

    @property
    def _uses_graphs(self) -> bool:
        return self._attempts_left > 0

    @property
    def _launches_whole(self) -> bool:
        return self._attempts_left > 0 and tracing.current is None

    def _note_failure(self, error: RecordingError) -> None:
        _logger.warning("%s runs without a CUDA graph: %s", self.module.name, error)
        self._attempts_left -= 1

    def reserve(self, stream: Stream) -> object:
        if self._whole is None or not self._launches_whole or not isinstance(stream, CudaStream):
            return KernelExecutable.reserve(self, stream)
        return stream.reserve_workspace(self._whole.workspace_bytes) if self._whole.workspace_bytes else None

    def execute(
        self, stream: Stream, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        whole = self._whole
        if whole is None or not self._launches_whole or not isinstance(stream, CudaStream):
            KernelExecutable.execute(self, stream, arguments, results)
            return
        memories = [buffer.memory for buffer in (*arguments, *results)]

        def launch() -> None:
            workspace = stream.workspace(whole.workspace_bytes).handle if whole.workspace_bytes else 0
            try:
                whole.launch(stream.handle, [memory.handle or 0 for memory in memories], workspace)
            except RecordingError as error:
                self._note_failure(error)
                stream.synchronize()
                self._run(stream, memories)

        stream.launch(launch)

    def launcher(self, stream: Stream) -> Launcher | None:
        whole = self._whole
        if whole is None or self.program.bound_calls or not isinstance(stream, CudaStream):
            return None

        def start(
            after: Sequence[Event], memories: Sequence[DeviceMemory], follower: Follower
        ) -> Event | None:
            if not self._launches_whole:
                return None
            try:
                workspace = stream.reserve_workspace(whole.workspace_bytes) if whole.workspace_bytes else None
            except MemoryError:
                return None
            addresses = [memory.handle or 0 for memory in memories]
            launch = functools.partial(
                whole.launch, stream.handle, addresses, workspace.handle if workspace else 0
            )
            try:
                return stream.launch_followed(after, launch, (self, memories, workspace), follower)
            except RecordingError as error:
                self._note_failure(error)
                return None

        return start

    # Step by step, on the calling thread's own stream

    def launch(self, kernel: Kernel, arguments: Sequence[DeviceMemory]) -> None:
        with self.executor.context:
            addresses = [memory.handle or 0 for memory in arguments]
            self._functions[kernel.name].launch(THREAD_STREAM, kernel.group_count, addresses)

    def run_whole(self, step: DeviceStep, table: Mapping[int, DeviceMemory]) -> bool:
        workspace = table[_WORKSPACE].handle or 0
        if isinstance(step, Call):
            if not is_library_call(step.instruction):
                return False
            addresses = [table[number].handle for number in (*step.operands, *step.results)]
            with self.executor.context:
                self._plans[library_call_of(step.instruction)].launch(THREAD_STREAM, addresses, workspace)
            return True
        key = step.site, step.trip_count if isinstance(step, Loop) else None
        if self._uses_graphs and key not in self._parts:
            self._parts[key] = None if _needs_host([step]) else self._replay([step], {}, {})
        part = self._parts[key] if self._uses_graphs else None
        if part is None:
            return False
        addresses = [(table[x].handle or 0) if x in table else 0 for x in range(self._entry_count)]
        try:
            with self.executor.context:
                part.launch(THREAD_STREAM, addresses, workspace)
        except RecordingError as error:
            self._note_failure(error)
            return False
        return True

    def new_clock(self) -> Clock:
        return EventClock(self.executor.context)

    def synchronize(self) -> None:
        self.executor.synchronize()


def _needs_host(steps: Sequence[DeviceStep]) -> bool:
    """Whether any is a call that waits, or that the graph for their loops and branches could not hold."""
    calls = [step.instruction for step in nested_steps(steps) if isinstance(step, Call)]
    if not all(map(is_library_call, calls)):
        return True
    routines = [call for call in map(library_call_of, calls) if isinstance(call, Routine)]
    return any(x.waits or (has_control_flow(steps) and not x.suits_graphs) for x in routines)
