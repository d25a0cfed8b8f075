"""Emits the steps of a buffer plan: loops, branches, custom calls, and kernels called or inlined."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from codegen import ir
from codegen.ir import I32, POINTER, U8, Builder, Value, Variable
from codegen.simd import probes
from codegen.simd.context import CONTEXT, CUSTOM_CALL, Status
from codegen.simd.schedule import KernelCode
from codegen.targets.target import Target
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, Step, While, all_steps
from xla_backend.hlo import traits
from xla_backend.lowering import types
from xla_backend.runtime.timings import Site

if TYPE_CHECKING:
    from xla_backend.backends.native.program import Kernels

_INLINED_BUDGET = 6000
"""The instructions that a function takes from kernels; LLVM's time grows faster than a function does."""


class StepEmitter:
    """Emits steps into a function that has the entry's signature."""

    def __init__(
        self, kernels: Kernels, target: Target, arena_bytes: int, runs_once: bool, builder: Builder
    ) -> None:
        self.kernels, self.target, self.arena_bytes, self.builder = kernels, target, arena_bytes, builder
        self.arguments, self.results, self.workspace, self.context = builder.parameters
        self.used: set[KernelCode] = set()
        self._locals: dict[Slot, Value] = {}
        self._swapped: dict[Slot, Variable] = {}
        self._inlined_size = 0
        self._runs_once = runs_once
        self._sites = kernels.sites if runs_once else None
        self._loop_site: int | None = None

    def emit_function(self, steps: Sequence[Step]) -> None:
        # The closure holds a step's pointers, or a copy's two, and then one to the scratch.
        widths = [len(_slots(step)) for step in all_steps(steps) if isinstance(step, Compute)]
        self._closure = self.builder.local(POINTER, max([2, *widths]) + 1)
        has_loops = any(isinstance(step, While) for step in all_steps(steps))
        self.builder.function.is_cold = self._runs_once and not has_loops
        self._emit(steps)
        self.builder.return_(Status.OK)

    def _address(self, slot: Slot) -> Value:
        builder = self.builder
        if slot in self._swapped:
            return self._swapped[slot].value
        if slot.kind == "temporary":
            return builder.offset(self.workspace, slot.place)
        if slot.kind == "constant":
            if not slot.place.size:
                return self.workspace  # An empty array may have any address.
            return builder.address_of(self.kernels.constant(slot.place))
        if slot.kind != "local":
            table = self.arguments if slot.kind == "argument" else self.results
            return builder.load(POINTER, table, slot.place)
        if slot not in self._locals:
            type = types.memory_type(slot.shape.element_type.real_type)
            self._locals[slot] = builder.local(type, slot.shape.byte_size // type.element_bytes)
            self.kernels.has_locals = True
        return self._locals[slot]

    def _emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, While):
                with self._probed(step):
                    self._while(step)
            elif isinstance(step, Case):
                index = self.builder.load(I32, self._address(step.index))
                self._case(index, step.branches, 0, len(step.branches))
            elif isinstance(step, Compute) and step.instruction.opcode == "custom_call":
                with self._probed(step):
                    self._custom_call(step)
            else:
                slots = _slots(step)
                uses_locals = any(slot.kind == "local" for slot in slots)
                self._kernel(step, list(map(self._address, slots)), uses_locals)

    @contextlib.contextmanager
    def _probed(self, step: Step, is_timed: bool = True) -> Iterator[None]:
        """In a profiled program, count or time the step that is built inside."""
        if self._sites is None:
            yield
            return
        outer, number = self._loop_site, len(self._sites)
        instruction, size = (
            (None, step.source.shape.byte_size) if isinstance(step, Copy) else (step.instruction, 0)
        )
        self._sites.append(Site(instruction=instruction, copied_bytes=size, parent=outer, is_timed=is_timed))
        self._loop_site, profile = number, CONTEXT.load(self.context, "profile")
        with (probes.timed if is_timed else probes.counted)(profile, number):
            yield
        self._loop_site = outer

    def _pass(self, pointers: Sequence[Value]) -> Value:
        for number, pointer in enumerate(pointers):
            self.builder.store(pointer, self._closure, number)
        return self._closure

    def _kernel(self, step: Compute | Copy, pointers: list[Value], uses_locals: bool) -> None:
        builder, code = self.builder, self.kernels.code(step, self.target)
        self.used.add(code)
        if code.needs_scratch:
            pointers.append(builder.offset(self.workspace, self.arena_bytes))
        is_serial = all(sweep.task_count == 1 for sweep in code.sweeps)
        if uses_locals and is_serial and _writes_little(step) and self._inlined_size < _INLINED_BUDGET:
            before = builder.function.size
            with self._probed(step, is_timed=False):
                code.emit_inline(builder, pointers)
            self._inlined_size += builder.function.size - before
            return
        with self._probed(step):
            self._call(code, self._pass(pointers))

    def _call(self, code: KernelCode, closure: Value) -> None:
        builder, functions = self.builder, self.builder.module.functions
        for sweep in code.sweeps:
            known = len(functions)
            function = code.task(sweep, is_cold=self._runs_once and self.kernels.affords_cold(sweep.work))
            self.kernels.on_finished(functions[known:])
            if sweep.task_count == 1 or self.target.thread_count == 1:
                with builder.loop(0, sweep.task_count) as task:
                    builder.call(function, closure, task, 0)
            else:
                run, pool = (CONTEXT.load(self.context, name) for name in ("parallel_for", "pool"))
                task, count = builder.address_of(function), builder.index(sweep.task_count)
                builder.call_indirect(run, ir.VOID, pool, task, closure, count)

    def _custom_call(self, step: Compute) -> None:
        builder = self.builder
        table = CONTEXT.load(self.context, "custom_calls")
        entry = builder.offset(table, len(CUSTOM_CALL.fields) * len(self.kernels.custom_calls), POINTER)
        self.kernels.custom_calls.append(step.instruction)
        operands = self._pass([self._address(slot) for slot in _slots(step)])
        results = builder.offset(operands, len(step.operands), POINTER)
        function, data = (CUSTOM_CALL.load(entry, name) for name in ("function", "data"))
        with builder.if_(builder.call_indirect(function, I32, data, operands, results, self.context).ne(0)):
            builder.return_(Status.CUSTOM_CALL_FAILED)

    def _case(self, index: Value, branches: Sequence[Sequence[Step]], first: int, stop: int) -> None:
        """A binary search, in which a negative index counts as huge and so picks the last branch."""
        if stop - first == 1:
            self._emit(branches[first])
            return
        middle = (first + stop) // 2
        with self.builder.if_(index.convert(ir.U32) < middle):
            self._case(index, branches, first, middle)
        with self.builder.else_():
            self._case(index, branches, middle, stop)

    def _while(self, loop: While) -> None:
        builder, outer, runs_once = self.builder, self._swapped, self._runs_once
        self._runs_once = False
        homes = {slot: self._address(slot) for pair in loop.swaps for slot in pair}
        self._swapped = outer | {slot: builder.variable(home) for slot, home in homes.items()}
        cancel = None if self.kernels.is_freestanding else CONTEXT.load(self.context, "cancel")
        with builder.forever():
            self._emit(loop.condition)
            builder.break_if(builder.load(U8, self._address(loop.predicate)).eq(0))
            self._emit(loop.body)
            for carry, spare in loop.swaps:
                carried, following = self._address(carry), self._address(spare)
                self._swapped[carry].set(following)
                self._swapped[spare].set(carried)
            if cancel is not None:
                with builder.if_(builder.atomic_load(I32, cancel).ne(0)):
                    builder.return_(Status.CANCELLED)
        for carry, spare in loop.swaps:
            with builder.if_(self._address(carry).ne(homes[carry])):
                self._kernel(Copy(spare, carry), [homes[spare], homes[carry]], uses_locals=False)
        self._swapped, self._runs_once = outer, runs_once


def _slots(step: Compute | Copy) -> list[Slot]:
    """In the order of its kernel's pointers."""
    return [step.source, step.destination] if isinstance(step, Copy) else [*step.operands, *step.results]


def _writes_little(step: Compute | Copy) -> bool:
    """Whether a kernel is so short that calling it would cost about as much as running it."""
    if isinstance(step, Copy):
        return True
    hero = traits.hero_of(step.instruction)
    if hero is not None and traits.in_place_operands(hero):
        return traits.is_small(traits.new_values(hero))
    return all(map(traits.is_small, step.instruction.computations[0].results))
