"""Emits a whole program as one native entry, which holds the loops and branches and calls the kernels."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from codegen import ir
from codegen.ir import I32, POINTER, U8, Builder, Function, Value
from codegen.llvm.machine_code import lean_code_generation
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.simd.context import ENTRY_PARAMETERS
from codegen.simd.loops import share
from codegen.simd.schedule import KernelCode, schedule
from codegen.simd.sweeps import SimdSchedule, TaskSweep
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit
from codegen.tensor.expression import Buffer
from codegen.tensor.scope import Scope
from xla_backend.backends.kernel_cache import KernelCache, KernelSubject, lower
from xla_backend.backends.native.arrangement import Arranger
from xla_backend.backends.native.nodes import moments
from xla_backend.backends.native.outlining import outline
from xla_backend.backends.native.steps import NativeStepEmitter, Setting
from xla_backend.buffers.arena import lay_out
from xla_backend.buffers.assignment import MOST_LOCAL_BYTES, assign_slots
from xla_backend.buffers.plan import all_steps
from xla_backend.hlo import traits
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.runtime.timings import Site
from xla_backend.support.compile_times import stage


@dataclass(frozen=True, kw_only=True)
class NativeProgram:
    """A program in the kernel IR, and the memory and custom calls that its caller must provide."""

    kernels: ir.KernelModule
    entry: Function
    """Its calling convention is in `codegen.simd.context`."""
    custom_calls: list[Instruction]
    shared_bytes: int
    private_bytes: int
    promote_locals: bool
    """Whether it has arrays on the stack that LLVM should move to registers."""
    sites: list[Site]
    """What its probes stand for, if it has any."""
    unit: MatrixUnit | None
    """The fastest that any of its kernels multiplies on."""

    def workspace_bytes(self, thread_count: int) -> int:
        return self.shared_bytes + thread_count * self.private_bytes


class ProgramEmitter:
    """Emits programs into one kernel module, in which they share their kernels and constants.

    Freestanding ones cannot be cancelled. Of their context they read only `parallel_for` and `pool`, and only
    if the target has threads.
    """

    def __init__(
        self,
        module: ir.KernelModule,
        is_freestanding: bool = False,
        has_probes: bool = False,
        is_profiled: bool = False,
        on_finished: Callable[[Sequence[Function], bool], None] = lambda *_: None,
        cold_budget: float = 0.0,
    ) -> None:
        self.module = module
        self.is_freestanding = is_freestanding
        self.custom_calls: list[Instruction] = []
        self.has_probes = has_probes
        self.is_profiled = is_profiled
        self.sites: list[Site] = []
        self.on_finished = on_finished
        """It is told of functions as soon as they are built, and whether they have locals to promote."""
        self.has_locals = False
        self._cold_budget = cold_budget
        self._caches: dict[Target, KernelCache[KernelCode]] = {}
        self._callees: dict[tuple[Computation, Target, Setting], NativeProgram] = {}

    def kernels_for(self, target: Target) -> KernelCache[KernelCode]:
        """A tile's body has a target of its own, which has no threads."""
        return self._caches.setdefault(target, KernelCache(functools.partial(self._schedule, target)))

    def _schedule(self, target: Target, subject: KernelSubject) -> KernelCode:
        if isinstance(subject, Instruction) and subject.opcode == "tiled_call":
            return self._tiled(subject, target)
        lowered = lower(subject, target.costs.passes)
        name = lowered.name if isinstance(subject, Instruction) else "copy"
        module = self.module
        if target.integer_vector_bytes and _suits_integer_vectors(subject):
            target = target.for_integers()
            module = self._integer_module
        return KernelCode(name, schedule(lowered.problem, target), list(lowered.positions), module)

    @functools.cached_property
    def _integer_module(self) -> ir.KernelModule:
        """The module as kernels without floats see it. They add to it, but share only their own helpers."""
        return dataclasses.replace(self.module, target=self.module.target.for_integers(), shared={})

    def task(self, code: KernelCode, sweep: TaskSweep, runs_once: bool) -> Function:
        """The function of a sweep, for one more caller."""
        known = len(self.module.functions)
        function = code.task(sweep, is_cold=runs_once and self._affords_cold(sweep.work))
        self.on_finished(self.module.functions[known:], False)
        return function

    def _affords_cold(self, work: float) -> bool:
        """Whether one more call of this much work, as unoptimised code, goes unnoticed."""
        costs = self.module.target.costs.steps
        if work < self._cold_budget * costs.cold_call_share:
            self._cold_budget -= work
            return True
        return work < costs.brief_work

    def constant(self, value: np.ndarray) -> ir.Data:
        """The array as data. Only a freestanding module spends the time to keep one copy of equal arrays."""
        key = "constant", id(value)
        if key not in self.module.shared:
            item_bytes = value.itemsize // (2 if value.dtype.kind == "c" else 1)
            items = value.ravel().view(f"u{item_bytes}")
            content = (item_bytes, hashlib.sha256(items.data).digest()) if self.is_freestanding else key
            if content not in self.module.shared:
                self.module.shared[content] = self.module.add_data(items)
            self.module.shared[key] = self.module.shared[content]
        return self.module.shared[key]

    def takes_context(self, instruction: Instruction) -> bool:
        """Whether its kernel runs loops or calls, which see from the context if they must end."""
        is_tiled = instruction.opcode == "tiled_call"
        return (
            is_tiled and not self.is_freestanding and instruction.computations[0].has_any(("call", "while"))
        )

    def _tiled(self, call: Instruction, target: Target) -> KernelCode:
        """A kernel whose tasks each run the body, a program of its own with no threads, on some tiles."""
        (body,) = call.computations
        count = call.attributes.count
        serial = dataclasses.replace(target, thread_count=1)
        entry = Builder(self.module, "tile", ENTRY_PARAMETERS, I32)
        program = self._program(Module(name="tile", entry=body), serial, entry, Setting(is_tile=True))
        arrays = [*body.parameters, *body.results]
        pieces = [x.shape.byte_size // y.shape.byte_size for x, y in zip(call.operands, arrays, strict=False)]
        walks = [*zip(call.attributes.repeats, pieces, strict=True), *[(1, count)] * len(body.results)]
        # The context follows the arrays, if the body has a loop that may be cancelled.
        buffers = [Buffer(U8, 0) for _ in range(len(arrays) + self.takes_context(call))]
        workspace = Buffer(U8, program.workspace_bytes(1))
        most_tasks = target.costs.steps.tile_tasks_per_thread * target.thread_count
        tasks = 1 if target.thread_count == 1 else min(count, most_tasks)

        def emit(scope: Scope, task: Value) -> None:
            builder = scope.builder
            pointers = builder.local(POINTER, len(arrays))
            with builder.loop(*share(scope, task, tasks, count)) as tile:
                index = scope.bind(tile, count)
                for number, (repeat, piece_count) in enumerate(walks):
                    offset = index // repeat % piece_count * arrays[number].shape.byte_size
                    builder.store(scope.address(buffers[number], offset, {}), pointers, number)
                results = builder.offset(pointers, len(body.parameters), POINTER)
                context = scope.pointers[buffers[-1]] if len(buffers) > len(arrays) else 0
                builder.call(program.entry, pointers, results, scope.pointers[workspace], context)

        scheduled = SimdSchedule([TaskSweep(tasks, emit)], private=[workspace], unit=program.unit)
        return KernelCode("tiles", scheduled, buffers, self.module)

    def program(self, module: Module, target: Target, name: str, exported: bool = False) -> NativeProgram:
        setting = Setting(runs_once=exported, has_probes=exported and self.has_probes)
        return self._program(
            module, target, Builder(self.module, name, ENTRY_PARAMETERS, I32, exported), setting
        )

    def callee(self, call: Instruction, target: Target, setting: Setting) -> NativeProgram:
        """The program that a `call` runs, on its caller's scratch. All calls of a computation share it."""
        (body,) = call.computations
        setting = setting._replace(runs_once=False, loop_site=setting.loop_site if self.is_profiled else None)
        key = body, target, setting
        if key not in self._callees:
            module = Module(name="callee", entry=body, aliases=dict(call.attributes.aliases))
            entry = Builder(self.module, module.name, ENTRY_PARAMETERS, I32)
            self._callees[key] = self._program(module, target, entry, setting)
        return self._callees[key]

    def _program(self, module: Module, target: Target, entry: Builder, setting: Setting) -> NativeProgram:
        # Outlining bounds the locals of each function. A board's small stack has to hold those of all.
        steps = assign_slots(module, MOST_LOCAL_BYTES if self.is_freestanding else math.inf).steps
        may_use_tables = not (setting.is_tile or self.is_freestanding)
        arranger = Arranger(self, target, may_use_tables, sum(1 for _ in all_steps(steps)))
        nodes = arranger.arrange(steps, setting.runs_once)
        outline(nodes, target.costs.steps.function_size)
        arena_bytes = lay_out(moments(nodes))
        emitter = NativeStepEmitter(self, target, arena_bytes, setting)
        emitter.emit_function(entry, nodes)
        used = emitter.used
        return NativeProgram(
            kernels=self.module,
            entry=entry.function,
            custom_calls=self.custom_calls,
            shared_bytes=arena_bytes + max((code.shared_bytes for code in used), default=0),
            private_bytes=max((code.private_bytes for code in used), default=0),
            promote_locals=self.has_locals,
            sites=self.sites,
            unit=max((code.unit for code in used if code.unit), key=lambda x: x.speed, default=None),
        )


def _suits_integer_vectors(subject: KernelSubject) -> bool:
    """Whether a kernel computes no float, and is too long to be inlined among kernels that may."""
    if not isinstance(subject, Instruction):
        return subject.element_count > traits.SMALL_ELEMENT_COUNT
    values = [x for x in subject.computations[0].walk() if not x.shape.is_tuple]
    return not any(x.element_type.is_float for x in values) and not all(map(traits.is_small, values))


def emit_program(module: Module, target: Target) -> NativeProgram:
    """The kernel IR of a module that has been through `cpu_passes`, without probes."""
    return ProgramEmitter(ir.KernelModule(target)).program(module, target, "entry", exported=True)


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
            cold = target.costs.steps.cold_share * _least_work(module, target)
            emitter = ProgramEmitter(
                kernels,
                has_probes=True,
                is_profiled=is_profiled,
                on_finished=compiler.offer,
                cold_budget=cold,
            )
            program = emitter.program(module, target, "entry", exported=True)
        with stage("llvm"):
            return program, compiler.finish(program.promote_locals)
