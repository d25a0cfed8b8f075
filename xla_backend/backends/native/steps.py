"""Emits the nodes of a CPU program: kernels, tables, calls, probes, and loops that can be cancelled."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from codegen.ir import I32, I64, POINTER, U8, U32, VOID, Builder, Function, Value
from codegen.simd.context import CONTEXT, CUSTOM_CALL, ENTRY_PARAMETERS, Status
from codegen.simd.probes import Probes
from codegen.simd.schedule import KernelCode
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit
from xla_backend.backends.kernel_cache import add_site
from xla_backend.backends.native import tables
from xla_backend.backends.native.nodes import Addresses, Branch, Call, Kernel, Loop, Node, Part, Table, nested
from xla_backend.backends.native.tables import Place, TableWriter
from xla_backend.buffers.plan import Copy, Slot, Step, While
from xla_backend.hlo import traits
from xla_backend.lowering import types

if TYPE_CHECKING:
    from xla_backend.backends.native.program import NativeProgram, ProgramEmitter


class Setting(NamedTuple):
    """Where some nodes run."""

    runs_once: bool = False
    is_tile: bool = False
    """Whether a task of the pool runs them, which can have no tasks of its own."""
    has_probes: bool = False
    in_loop: bool = False
    loop_site: int | None = None
    """That of the innermost loop that has one."""


class _Swaps(NamedTuple):
    """The slots that trade memory after each trip of a loop."""

    partners: Mapping[Slot, Slot]
    parity: Value
    """1 after an odd number of trips, when each lies in its partner's memory, and else 0."""


class NativeStepEmitter:
    """Emits nodes into a function that has the entry's signature. A part gets a copy of its caller's emitter.

    After the entry's parameters, a part takes the parity of each loop around it that swaps slots.
    """

    def __init__(self, owner: ProgramEmitter, target: Target, arena_bytes: int, setting: Setting) -> None:
        self.owner = owner
        self.target = target
        self.arena_bytes = arena_bytes
        self.used: list[KernelCode | NativeProgram] = []
        """All that runs on the scratch behind the arena."""
        self._setting = setting
        self._swaps: list[_Swaps] = []

    def emit_function(self, builder: Builder, nodes: Sequence[Node]) -> None:
        self.builder = builder
        self.arguments, self.results, self.workspace, self.context, *parities = builder.parameters
        self._swaps = [x._replace(parity=y) for x, y in zip(self._swaps, parities, strict=True)]
        self._locals: dict[Slot, Value] = {}
        own = list(nested(nodes, enters_parts=False))
        # The closure holds a step's pointers, and then perhaps the context and the scratch.
        widths = [len(x.slots) for x in own if isinstance(x, Kernel)]
        widths += [len(x.step.slots) for x in own if isinstance(x, Call) and not x.closure]
        self._closure = builder.local(POINTER, max([0, *widths]) + 2)
        self._probes = Probes(self.context, self.owner.is_profiled) if self._setting.has_probes else None
        builder.function.is_cold = self._setting.runs_once and not any(isinstance(x, Loop) for x in own)
        # Long code without loops compiles sooner if it loads these once. Loops need their registers.
        is_shared = builder.function.is_cold and self.target.thread_count > 1 and len(nodes) > 2
        self._pool = self._load_pool() if is_shared and not self.owner.is_freestanding else None
        self._emit(nodes)
        builder.return_(Status.OK)
        if not builder.function.exported:  # Nothing is left to do beside the entry's compile.
            self.owner.on_finished([builder.function], self.owner.has_locals)

    def _emit(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            getattr(self, f"_emit_{type(node).__name__.lower()}")(node)

    def _load_pool(self) -> tuple[Value, Value]:
        return CONTEXT.load(self.context, "parallel_for"), CONTEXT.load(self.context, "pool")

    # Addresses

    def _locate(self, slot: Slot) -> Value:
        """The address of the slot's own memory."""
        builder = self.builder
        if slot.kind == "temporary":
            return builder.offset(self.workspace, slot.place)
        if slot.kind == "constant":
            if not slot.place.size:
                return self.workspace  # An empty array may have any address.
            return builder.address_of(self.owner.constant(slot.place))
        if slot.kind != "local":
            table = self.arguments if slot.kind == "argument" else self.results
            return builder.load(POINTER, table, slot.place)
        self._locals[slot] = self._on_stack(slot)
        return self._locals[slot]

    def _on_stack(self, slot: Slot) -> Value:
        type = types.memory_type(slot.shape.element_type.real_type)
        self.owner.has_locals = True
        return self.builder.local(type, slot.shape.byte_size // type.element_bytes)

    def _address(self, slot: Slot, depth: int | None = None) -> Value:
        """Where the slot lies now, as the outermost `depth` of the loops that swap see it."""
        for level, swaps in reversed(list(enumerate(self._swaps[:depth]))):
            if slot in swaps.partners:
                homes = (self._address(x, level) for x in (swaps.partners[slot], slot))
                return self.builder.select(swaps.parity.ne(0), *homes)
        return self._locals[slot] if slot in self._locals else self._locate(slot)

    def _pointers(self, kernel: Kernel) -> list[Value]:
        pointers = list(map(self._address, kernel.slots)) + [self.context] * kernel.takes_context
        return [*pointers, self._scratch()] if kernel.code.needs_scratch else pointers

    def _scratch(self) -> Value:
        return self.builder.offset(self.workspace, self.arena_bytes)

    def _place(self, table: TableWriter, slot: Slot) -> Place:
        """How a table finds the slot."""
        if slot.kind == "constant" or any(slot in swaps.partners for swaps in self._swaps):
            return table.symbol(slot)
        if slot.kind == "temporary":
            return tables.in_frame("workspace", slot.place)
        return Place(tables.FRAME_FIELDS.index(f"{slot.kind}s"), slot.place)

    def _places(self, table: TableWriter, kernel: Kernel) -> list[Place]:
        places = [self._place(table, slot) for slot in kernel.slots]
        return places + [tables.in_frame("workspace", self.arena_bytes)] * kernel.code.needs_scratch

    def _fill_closure(self, pointers: Sequence[Value]) -> Value:
        for number, pointer in enumerate(pointers):
            self.builder.store(pointer, self._closure, number)
        return self._closure

    # Probes

    @contextlib.contextmanager
    def _probed(self, step: Step, unit: MatrixUnit | None = None, is_inlined: bool = False) -> Iterator[None]:
        """Put probes around the step that is built inside."""
        probes = self._probes
        outer = self._setting
        is_loop = isinstance(step, While)
        if probes is None:
            yield
        # Even a probe that is never called would take registers from a loop whose kernels are all inlined.
        elif probes.is_profiled or not (is_inlined or (is_loop and outer.in_loop)):
            site = add_site(self.owner.sites, step, outer.loop_site, not is_inlined, unit)
            self._setting = outer._replace(loop_site=site)
            probe = probes.timed_loop if is_loop else probes.timed
            with probes.counted(site) if is_inlined else probe(site, outer.in_loop):
                yield
        else:
            yield
            if not _is_brief(step):
                self._lose_track()
        self._setting = outer

    def _lose_track(self) -> None:
        """The next step needs a probe of its own to start from."""
        if self._probes:
            self._probes.follows_probe = False

    def _site(self, kernel: Kernel) -> int:
        if self._probes is None:
            return tables.NO_SITE
        return add_site(self.owner.sites, kernel.step, self._setting.loop_site, unit=kernel.code.unit)

    # Kernels and calls

    def _emit_kernel(self, kernel: Kernel) -> None:
        builder = self.builder
        code = kernel.code
        self.used.append(code)
        pointers = self._pointers(kernel)
        with self._probed(kernel.step, code.unit, kernel.is_inlined):
            if kernel.is_inlined:
                code.emit_inline(builder, pointers)
                return
            closure = self._fill_closure(pointers)
            for sweep, function in zip(code.sweeps, kernel.functions, strict=True):
                if sweep.task_count == 1 or self.target.thread_count == 1:
                    with builder.loop(0, sweep.task_count) as task:
                        builder.call(function, closure, task, 0)
                else:
                    run, pool = self._pool or self._load_pool()
                    task = builder.address_of(function)
                    builder.call_indirect(run, VOID, pool, task, closure, builder.index(sweep.task_count))
        if kernel.takes_context:
            self._end_if_cancelled(CONTEXT.load(self.context, "cancel"))

    def _emit_table(self, node: Table) -> None:
        builder = self.builder
        module = self.owner.module
        self.used += (kernel.code for kernel in node.kernels)
        table = TableWriter(module, self._places, self._site)
        for strands in node.rounds:
            table.add(strands)
        content = builder.address_of(module.add_data(table.content()))
        frame = builder.local(POINTER, len(tables.FRAME_FIELDS) + len(table.symbols))
        fields = [frame, self.arguments, self.results, self.workspace, content]
        for number, pointer in enumerate(itertools.chain(fields, map(self._symbol_address, table.symbols))):
            builder.store(pointer, frame, number)
        if self._probes:
            watch = self._probes.watch(self._setting.in_loop)
        else:
            watch = builder.local(I64, 1)
            builder.store(builder.constant(0, I64), watch)
        builder.call(module.once(tables.build_walker), frame, table.position, self.context, watch)

    def _symbol_address(self, symbol: Hashable) -> Value:
        if isinstance(symbol, Slot):
            return self._address(symbol)
        assert isinstance(symbol, Function)
        return self.builder.address_of(symbol)

    def _emit_addresses(self, node: Addresses) -> None:
        for number, slot in enumerate(node.slots, node.first):
            self.builder.store(self._address(slot), self._address(node.closure), number)

    def _emit_call(self, node: Call) -> None:
        builder = self.builder
        step = node.step
        if node.closure:
            operands = self._address(node.closure)
        else:
            operands = self._fill_closure(list(map(self._address, step.slots)))
        results = builder.offset(operands, len(step.operands), POINTER)
        if step.instruction.opcode == "call":
            callee = self.owner.callee(step.instruction, self.target, self._setting)
            self.used.append(callee)
            self._call_function(callee.entry, operands, results, self._scratch(), self.context)
            if not self.owner.is_freestanding:
                self._end_if_cancelled(CONTEXT.load(self.context, "cancel"))
            return
        with self._probed(step):
            table = CONTEXT.load(self.context, "custom_calls")
            entry = builder.offset(table, len(CUSTOM_CALL.fields) * len(self.owner.custom_calls), POINTER)
            self.owner.custom_calls.append(step.instruction)
            function, data = (CUSTOM_CALL.load(entry, name) for name in ("function", "data"))
            status = builder.call_indirect(function, I32, data, operands, results, self.context)
            with builder.if_(status.ne(0)):
                builder.return_(Status.CUSTOM_CALL_FAILED)

    def _call_function(self, function: Function, *arguments: Value) -> None:
        status = self.builder.call(function, *arguments)
        with self.builder.if_(status.ne(0)):
            self.builder.return_(status)
        self._lose_track()

    def _emit_part(self, part: Part) -> None:
        parities = [swaps.parity for swaps in self._swaps]
        builder = Builder(self.owner.module, "part", [*ENTRY_PARAMETERS, *(x.type for x in parities)], I32)
        copy.copy(self).emit_function(builder, part.nodes)
        self._call_function(builder.function, *self.builder.parameters[: len(ENTRY_PARAMETERS)], *parities)

    # Control flow

    def _emit_branch(self, branch: Branch) -> None:
        builder = self.builder
        self._lose_track()
        with builder.if_(builder.load(U32, self._address(branch.step.index)) < branch.bound):
            self._emit(branch.below)
        self._lose_track()
        with builder.else_():
            self._emit(branch.others)
        self._lose_track()

    def _emit_loop(self, loop: Loop) -> None:
        builder = self.builder
        with self._probed(loop.step), self._caching(loop.cached):
            self._setting = self._setting._replace(runs_once=False, in_loop=True)
            cancel = None if self.owner.is_freestanding else CONTEXT.load(self.context, "cancel")
            if not loop.step.swaps:
                with builder.forever():
                    self._trip(loop, cancel)
            else:
                partners = {x: y for pair in loop.step.swaps for x, y in (pair, pair[::-1])}
                parity = builder.variable(0)
                with builder.forever():
                    self._swaps.append(_Swaps(partners, parity.value))
                    self._trip(loop, cancel)
                    parity.set(self._swaps.pop().parity ^ 1)
                self._lose_track()
                with builder.if_(parity.value.ne(0)):
                    self._emit(loop.homecoming)
            self._lose_track()

    def _trip(self, loop: Loop, cancel: Value | None) -> None:
        """Unless the program is freestanding, each trip ends with a test of whether it was cancelled."""
        builder = self.builder
        if self.owner.is_profiled or not all(map(_is_timed_or_brief, [*loop.condition, *loop.body])):
            self._lose_track()
        self._emit(loop.condition)
        builder.break_if(builder.load(U8, self._address(loop.step.predicate)).eq(0))
        self._emit(loop.body)
        if cancel is not None:
            self._end_if_cancelled(cancel)

    def _end_if_cancelled(self, cancel: Value) -> None:
        with self.builder.if_(self.builder.atomic_load(I32, cancel).ne(0)):
            self.builder.return_(Status.CANCELLED)

    @contextlib.contextmanager
    def _caching(self, slots: Sequence[Slot]) -> Iterator[None]:
        """Let the slots lie on the stack for the code that is built inside."""
        homes = {slot: self._address(slot) for slot in slots if slot not in self._locals}
        kernels = self.owner.kernels_for(self.target)
        for slot, home in homes.items():
            self._locals[slot] = self._on_stack(slot)
            kernels[Copy(slot, slot)].emit_inline(self.builder, [home, self._locals[slot]])
        yield
        for slot, home in homes.items():
            kernels[Copy(slot, slot)].emit_inline(self.builder, [self._locals.pop(slot), home])


def _is_brief(step: Step) -> bool:
    """Whether a step takes so little time that a trace may add it to the next."""
    return not isinstance(step, While) and all(
        slot.shape.element_count <= traits.SMALL_ELEMENT_COUNT for slot in step.slots
    )


def _is_timed_or_brief(node: Node) -> bool:
    """Where this holds for a whole loop, a trip's first kernel can start from the last trip's last probe."""
    if isinstance(node, Kernel):
        return not node.is_inlined or _is_brief(node.step)
    return isinstance(node, Table)
