"""Emits a whole program as one native entry, which holds the loops and branches and calls the kernels."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from codegen import ir
from codegen.ir import I32, POINTER, U8, Builder, Function, Value
from codegen.llvm.machine_code import lean_code_generation
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.simd.context import Status
from codegen.simd.loops import share
from codegen.simd.schedule import KernelCode, schedule
from codegen.simd.sweeps import SimdSchedule, TaskSweep
from codegen.targets.target import Target
from codegen.tensor.expression import Buffer
from codegen.tensor.scope import Scope
from xla_backend.backends.native.steps import StepEmitter
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Compute, Copy, Step, all_steps
from xla_backend.hlo import traits
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.lowering.fusion import FusionLowering, copy_problem
from xla_backend.runtime.timings import Site
from xla_backend.support.compile_times import stage

_STEPS_PER_FUNCTION = 200
"""LLVM's time grows faster than a function does."""
_BRIEF_WORK = 300
"""Vector instructions that even unoptimised code runs in less time than a call from Python takes."""
_COLD_SHARE = 0.01
"""The part of a program's work that may be left unoptimised, to compile sooner."""
_TILE_TASKS_PER_THREAD = 16
_ENTRY_PARAMETERS = [POINTER] * 4

OnFinished = Callable[[Sequence[Function]], None]
"""Is told of kernels as soon as they are built."""


@dataclass(frozen=True, kw_only=True)
class NativeProgram:
    kernels: ir.KernelModule
    entry: Function
    """Its calling convention is in `codegen.simd.context`."""
    custom_calls: list[Instruction]
    shared_bytes: int
    private_bytes: int
    promote_locals: bool
    sites: list[Site] | None
    """What its probes count, if it is profiled."""

    def workspace_bytes(self, thread_count: int) -> int:
        return self.shared_bytes + thread_count * self.private_bytes


def _kernel_key(step: Compute | Copy) -> Hashable:
    """Equal for steps that one kernel serves. A tiled call's body does not give its operands' sizes."""
    if isinstance(step, Copy):
        return step.source.shape
    return traits.attribute_key(step.instruction), *(operand.shape for operand in step.instruction.operands)


class Kernels:
    """Compiles each distinct kernel of a module once."""

    def __init__(
        self,
        module: ir.KernelModule,
        is_freestanding: bool = False,
        is_profiled: bool = False,
        on_finished: OnFinished = lambda _: None,
    ) -> None:
        self.module, self.is_freestanding = module, is_freestanding
        self.custom_calls: list[Instruction] = []
        self.sites: list[Site] | None = [] if is_profiled else None
        self.on_finished = on_finished
        self.has_locals = False
        self.cold_budget = 0.0
        self._known: dict[Hashable, KernelCode] = {}

    def _make(self, step: Compute | Copy, target: Target) -> KernelCode:
        if isinstance(step, Copy):
            problem, buffers = copy_problem(step.source.shape)
            return KernelCode("copy", schedule(problem, target), buffers, self.module)
        if step.instruction.opcode == "tiled_call":
            return self._tiled(step.instruction, target)
        lowering = FusionLowering(step.instruction)
        name = type(lowering.problem).__name__.lower()
        buffers = [*lowering.operands, *lowering.results]
        return KernelCode(name, schedule(lowering.problem, target), buffers, self.module)

    def code(self, step: Compute | Copy, target: Target) -> KernelCode:
        key = target, _kernel_key(step)
        code = self._known.get(key)
        if code is None:
            code = self._known[key] = self._make(step, target)
        return code

    def affords_cold(self, work: float) -> bool:
        """Whether one more call of this much work, as unoptimised code, goes unnoticed."""
        is_negligible = work < self.cold_budget / 8
        self.cold_budget -= work if is_negligible else 0
        return is_negligible or work < _BRIEF_WORK

    def constant(self, value: np.ndarray) -> ir.Data:
        key = "constant", id(value)
        if key not in self.module.shared:
            item_bytes = value.itemsize // (2 if value.dtype.kind == "c" else 1)
            self.module.shared[key] = self._data(value.ravel().view(f"u{item_bytes}"))
        return self.module.shared[key]

    def _data(self, items: np.ndarray) -> ir.Data:
        """Only a freestanding module spends the time to keep one copy of equal arrays."""
        if not self.is_freestanding:
            return self.module.add_data(items)
        key = "content", items.itemsize, hashlib.sha256(items.data).digest()
        if key not in self.module.shared:
            self.module.shared[key] = self.module.add_data(items)
        return self.module.shared[key]

    def _tiled(self, call: Instruction, target: Target) -> KernelCode:
        """Each task runs the body, a program of its own with no threads, on some of the tiles."""
        (body,), count = call.computations, call.attributes.count
        program = self.program(
            Module(name="tile", entry=body), dataclasses.replace(target, thread_count=1), "tile"
        )
        arrays = [*body.parameters, *body.results]
        pieces = [x.shape.byte_size // y.shape.byte_size for x, y in zip(call.operands, arrays, strict=False)]
        walks = [*zip(call.attributes.repeats, pieces, strict=True), *[(1, count)] * len(body.results)]
        buffers = [Buffer(U8, 0) for _ in arrays]
        workspace = Buffer(U8, program.workspace_bytes(1))
        tasks = 1 if target.thread_count == 1 else min(count, _TILE_TASKS_PER_THREAD * target.thread_count)

        def emit(scope: Scope, task: Value) -> None:
            builder = scope.builder
            pointers = builder.local(POINTER, len(arrays))
            with builder.loop(*share(scope, task, tasks, count)) as tile:
                index = scope.bind(tile, count)
                for number, (repeat, piece_count) in enumerate(walks):
                    offset = index // repeat % piece_count * arrays[number].shape.byte_size
                    builder.store(scope.address(buffers[number], offset, {}), pointers, number)
                results = builder.offset(pointers, len(body.parameters), POINTER)
                builder.call(program.entry, pointers, results, scope.pointers[workspace], 0)

        return KernelCode(
            "tiles", SimdSchedule([TaskSweep(tasks, emit)], private=[workspace]), buffers, self.module
        )

    def program(self, module: Module, target: Target, name: str, exported: bool = False) -> NativeProgram:
        plan = assign_buffers(module)
        start = functools.partial(StepEmitter, self, target, plan.arena_bytes, exported)
        entry = start(Builder(self.module, name, _ENTRY_PARAMETERS, I32, exported))
        parts = _parts(plan.steps)
        if len(parts) == 1:
            emitters = [entry]
            entry.emit_function(plan.steps)
        else:
            emitters = []
            for steps in parts:
                emitters.append(start(Builder(self.module, "part", _ENTRY_PARAMETERS, I32)))
                emitters[-1].emit_function(steps)
            for emitter in emitters:
                status = entry.builder.call(emitter.builder.function, *entry.builder.parameters)
                with entry.builder.if_(status.ne(0)):
                    entry.builder.return_(status)
            entry.builder.return_(Status.OK)
        used = [code for emitter in emitters for code in emitter.used]
        return NativeProgram(
            kernels=self.module,
            entry=entry.builder.function,
            custom_calls=self.custom_calls,
            shared_bytes=plan.arena_bytes + max((code.shared_bytes for code in used), default=0),
            private_bytes=max((code.private_bytes for code in used), default=0),
            promote_locals=self.has_locals,
            sites=self.sites,
        )


def _parts(steps: Sequence[Step]) -> list[list[Step]]:
    """Runs of steps, each for a function. The copies around a loop stay with it, as they use its locals."""
    parts: list[list[Step]] = []
    size = _STEPS_PER_FUNCTION
    for step in steps:
        if size >= _STEPS_PER_FUNCTION and (not parts or isinstance(step, Compute)):
            parts.append([])
            size = 0
        parts[-1].append(step)
        size += sum(1 for _ in all_steps([step]))
    return parts


def emit_program(module: Module, target: Target) -> NativeProgram:
    """The module has been through `cpu_passes`."""
    return Kernels(ir.KernelModule(target)).program(module, target, "entry", exported=True)


def _least_work(module: Module, target: Target) -> float:
    """The vector instructions that the arithmetic of the entry's products alone takes."""
    fusions = (x for x in module.entry.instructions if x.opcode == "fusion")
    fused = (x for fusion in fusions for x in fusion.computations[0].instructions)
    return sum(flops_of(x) for x in fused if traits.is_hero(x)) / (2 * target.lanes(4))


def compile_program(module: Module, target: Target, is_profiled: bool) -> tuple[NativeProgram, list[bytes]]:
    """The program and its machine code, which other threads make while this one emits."""
    kernels = ir.KernelModule(target)
    with lean_code_generation(), ParallelCompiler(kernels) as compiler:
        with stage("kernels"):
            emitter = Kernels(kernels, is_profiled=is_profiled, on_finished=compiler.offer)
            emitter.cold_budget = _COLD_SHARE * _least_work(module, target)
            program = emitter.program(module, target, "entry", exported=True)
        with stage("llvm"):
            return program, compiler.finish(program.promote_locals)


def emit_freestanding_programs(modules: Sequence[Module], target: Target) -> list[NativeProgram]:
    """Programs that share one kernel module, export nothing, and cannot be cancelled.

    Of their context they read only `parallel_for` and `pool`, and only if the target has threads.
    """
    kernels = Kernels(ir.KernelModule(target), is_freestanding=True)
    return [kernels.program(module, target, "entry") for module in modules]
