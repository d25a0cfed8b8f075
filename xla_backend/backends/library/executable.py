"""Cuts a program into parts, some of which may be the cpu backend's, and runs them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from codegen.targets.costs import CPU_COSTS
from stream_executor import Stream, StreamExecutor
from stream_executor.cpu.executor import HostExecutor
from stream_executor.runs import in_current_run
from transfer import ShapedBuffer, TransferManager
from xla_backend.backends.library import report
from xla_backend.backends.library.placement import CPU, DEVICE, Placement, unshared, working_ops
from xla_backend.backends.library.planner import PartPlanner
from xla_backend.backends.library.steps import Part, Placed, Side, Steering, StepBlock
from xla_backend.backends.native.compiler import NativeCompiler
from xla_backend.hlo.ir import Module
from xla_backend.runtime.executable import Executable, try_room
from xla_backend.support.options import Options

if TYPE_CHECKING:
    from xla_backend.backends.library.compiler import LibraryCompiler

_host_executor = functools.cache(HostExecutor)


def _cpu_side(platform: str, ordinal: int, options: Options) -> Side:
    compiler = NativeCompiler()
    compiler.platform = platform  # Its custom calls have that platform's targets.
    executor = _host_executor(ordinal)
    build = functools.partial(compiler.compile, executor=executor, options=options)
    return Side(name=CPU, executor=executor, transfers=TransferManager(), build=build)


def partition(
    module: Module, compiler: LibraryCompiler, executor: StreamExecutor, options: Options
) -> Executable:
    entry = unshared(module.entry)
    is_supported = {op: bool(compiler.supports(op, executor)) for op in working_ops(entry.instructions)}
    lacking = [op for op in is_supported if not is_supported[op]]
    report.refuse(compiler.platform, lacking, options.cpu_fallback)
    for value in (*entry.parameters, *entry.results):
        compiler.transfers.choose_layout(value.shape)  # It may refuse the type.
    device = Side(
        name=compiler.platform,
        executor=executor,
        transfers=compiler.transfers,
        build=lambda part: compiler.build(part, executor),
    )
    sides = {DEVICE: device, CPU: _cpu_side(compiler.platform, executor.ordinal, options)}
    placement = Placement(entry, is_supported.__getitem__, CPU_COSTS.steps)
    block = PartPlanner(module.name, placement, sides).plan(entry, [DEVICE] * len(entry.results))
    report.log(module.name, device.name, block)
    return PartitionedExecutable(module, block, device)


def _peak_bytes(block: StepBlock, device: Side, excluded: Collection[Placed] = ()) -> int:
    """The most that the block's own values and its parts' temporaries take on the device at once."""
    sizes: dict[Placed, int] = {}
    in_use = peak = 0
    for step, dying in zip(block.steps, block.dying, strict=True):
        for value, side in step.outputs:
            if side == DEVICE and (value, side) not in excluded:
                sizes[value, side] = device.transfers.choose_layout(value.shape).byte_size(value.shape)
                in_use += sizes[value, side]
        inner = [_peak_bytes(nested, device) for nested in step.blocks] if isinstance(step, Steering) else []
        if isinstance(step, Part) and step.side is device:
            inner.append(step.executable.workspace_bytes)
        peak = max(peak, in_use + max(inner, default=0))
        in_use -= sum(sizes.get(placed, 0) for placed in dying)
    return peak


class PartitionedExecutable(Executable):
    """A program in parts. Each call is one piece of work on the stream, which waits for every step."""

    def __init__(self, module: Module, block: StepBlock, device: Side) -> None:
        super().__init__(module)
        self.block = block
        self.device = device
        self.parts = [step for _, step in block.walk() if isinstance(step, Part)]
        self.code_bytes = sum(part.executable.code_bytes for part in self.parts)
        self.workspace_bytes = _peak_bytes(block, device, set(block.results))

    def reserve(self, stream: Stream) -> None:
        """Try for room even without donations: results that fail later may feed a call that has some."""
        try_room(stream.executor, self.workspace_bytes)

    def execute(
        self, stream: Stream, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]
    ) -> None:
        stream.enqueue(in_current_run(self._run, arguments, results))

    def _run(self, arguments: Sequence[ShapedBuffer], results: Sequence[ShapedBuffer]) -> None:
        ports = {(number, DEVICE): buffer for number, buffer in enumerate(arguments)}
        made = self.block.run(ports, dict(zip(self.block.results, results, strict=True)))
        misplaced = [number for number, x in enumerate(made) if x.memory is not results[number].memory]
        # A result may be a donated argument, whose memory is about to take another result.
        overwritten = {results[number].memory for number in misplaced}
        for number in misplaced:
            if made[number].memory in overwritten:
                spare = self.device.allocate(results[number].shape)
                self.device.copy([spare], [made[number]])
                made[number] = spare
        self.device.copy([results[number] for number in misplaced], [made[number] for number in misplaced])

    def text(self, stage: str) -> str:
        """`optimized` starts with each op's side and each transfer. Other stages are the device's parts'."""
        if stage == "optimized":
            return f"{report.describe(self.module.name, self.device.name, self.block)}\n{super().text(stage)}"
        return "\n".join(part.executable.text(stage) for part in self.parts if part.side is self.device)
