"""Decides how each step of a buffer plan runs on a CPU: inlined, by a call of its own, or from a table."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from codegen.simd.schedule import KernelCode
from codegen.targets.target import Target
from transfer.element_type import U64
from transfer.shape import Shape
from xla_backend.backends.native.nodes import (
    Addresses,
    Branch,
    Call,
    Kernel,
    Loop,
    Node,
    Table,
    blocks_of,
)
from xla_backend.backends.native.rounds import in_rounds, one_by_one
from xla_backend.backends.native.tables import MOST_POINTERS
from xla_backend.buffers.plan import Case, Compute, Copy, Slot, Step, While
from xla_backend.hlo import traits
from xla_backend.hlo.cost_analysis import instruction_cost
from xla_backend.passes.fusion.work import own_cost

if TYPE_CHECKING:
    from xla_backend.backends.native.program import ProgramEmitter


class Arranger:
    """Turns the steps of one program into nodes, and has the kernels that are called built on the way."""

    def __init__(self, owner: ProgramEmitter, target: Target, may_use_tables: bool, step_count: int) -> None:
        self._owner = owner
        self._target = target
        self._costs = target.costs.steps
        self._kernels = owner.kernels_for(target)
        self._may_use_tables = may_use_tables
        self._is_long = may_use_tables and step_count > self._costs.short_program_steps
        self._works: dict[KernelCode, float] = {}
        self._trip_works: dict[Loop, float] = {}
        self._swapped: set[Slot] = set()
        self._in_registers: set[Slot] = set()
        """The local slots that inlined kernels use."""

    def arrange(self, steps: Sequence[Step], runs_once: bool) -> list[Node]:
        nodes = self._nodes(steps, runs_once)
        if not self._is_long:
            self._inline(nodes, 0)
        self._settle(nodes, is_quick=False)
        return nodes

    # From steps to nodes

    def _nodes(self, steps: Sequence[Step], runs_once: bool) -> list[Node]:
        nodes: list[Node] = []
        for step in steps:
            if isinstance(step, While):
                nodes.append(self._loop(step))
            elif isinstance(step, Case):
                nodes += self._search(step, 0, len(step.branches), runs_once)
            elif isinstance(step, Compute) and step.instruction.opcode in ("call", "custom_call"):
                nodes += _call(step)
            else:
                nodes.append(self._kernel(step, runs_once))
        return nodes

    def _search(self, case: Case, first: int, stop: int, runs_once: bool) -> list[Node]:
        if stop - first == 1:
            return self._nodes(case.branches[first], runs_once)
        middle = (first + stop) // 2
        halves = self._search(case, first, middle, runs_once), self._search(case, middle, stop, runs_once)
        return [Branch(case, middle, *halves, is_first=stop - first == len(case.branches))]

    def _loop(self, step: While) -> Loop:
        copies = [Copy(spare, carry) for carry, spare in step.swaps]
        self._swapped.update(*step.swaps)
        condition, body, homecoming = (self._nodes(x, False) for x in (step.condition, step.body, copies))
        loop = Loop(step, condition, body, homecoming)
        trip = [*loop.condition, *loop.body]
        self._trip_works[loop] = self._least_work(trip)
        loop.is_quick = self._inline(trip, self._trip_works[loop])
        return loop

    def _kernel(self, step: Compute | Copy, runs_once: bool) -> Kernel:
        code = self._kernels[step]
        if code not in self._works:
            self._works[code] = self._work(step, code)
        kernel = Kernel(step, code, step.slots, self._works[code], runs_once)
        kernel.takes_context = isinstance(step, Compute) and self._owner.takes_context(step.instruction)
        uses_locals = any(slot.kind == "local" for slot in kernel.slots)
        is_serial = all(sweep.task_count == 1 for sweep in code.sweeps)
        if uses_locals and is_serial and code.module is self._owner.module and _writes_little(step):
            kernel.inlined_size = self._inlined_size(kernel)
        else:
            self._build(kernel)
        return kernel

    def _build(self, kernel: Kernel) -> None:
        kernel.functions = [self._owner.task(kernel.code, x, kernel.runs_once) for x in kernel.code.sweeps]

    # Estimates

    def _work(self, step: Compute | Copy, code: KernelCode) -> float:
        """From the schedule where that knows, and else from the arithmetic and the bytes."""
        work = sum(sweep.work for sweep in code.sweeps)
        if work == math.inf and isinstance(step, Compute):
            cost = instruction_cost(step.instruction)
            work = (cost["flops"] / 2 + cost["bytes accessed"] / 4) / self._target.lanes(4)
        return work + self._costs.call_work

    def _inlined_size(self, kernel: Kernel) -> int:
        size = 2 * len(kernel.slots)
        if isinstance(kernel.step, Compute):
            each_point = sum(
                max(own_cost(x), 1) for x in kernel.step.instruction.computations[0].instructions
            )
            unrolled = max(each_point, self._target.costs.simd.unroll_budget)
            size += int(max(each_point, min(kernel.work - self._costs.call_work, unrolled)))
        return size

    def _least_work(self, nodes: Sequence[Node]) -> float:
        """That of the quickest way through the nodes, with one trip of each loop."""
        work = 0.0
        for node in nodes:
            if isinstance(node, Kernel):
                work += node.work
            elif isinstance(node, Loop):
                work += self._trip_works[node]
            elif isinstance(node, Branch):
                work += min(map(self._least_work, blocks_of(node)))
        return work

    # Choices

    def _inline(self, nodes: Sequence[Node], trip_work: float) -> bool:
        """Inline the short kernels outside inner loops where that pays, and tell whether the trip is quick.

        Their arrays then stay in registers. The slower a trip and the rarer a kernel, the shorter it must be
        to repay its copy. That stops at some length, so that a loop of many tiny kernels inlines them all.
        """
        costs = self._costs
        chances = dict(_chances(nodes))
        step_count = sum(chances.values())
        call_share = costs.call_work / max(trip_work, 1)
        room = math.inf if self._is_long else costs.inlined_instructions
        for kernel, chance in chances.items():
            size = kernel.inlined_size
            gain = call_share * max(chance, step_count / costs.long_trip_steps) if self._is_long else math.inf
            if size is not None and gain >= size * costs.gain_per_inlined_instruction and room > 0:
                room -= size
                kernel.is_inlined = True
                self._in_registers.update(slot for slot in kernel.slots if slot.kind == "local")
        return not self._is_long or step_count * call_share >= costs.quick_loop_call_share

    def _settle(self, nodes: list[Node], is_quick: bool) -> None:
        """Build the remaining kernels, and replace runs of kernels by tables."""
        carries = {slot for node in nodes if isinstance(node, Loop) for slot in node.step.results}
        for node in nodes:
            if isinstance(node, Kernel) and node.inlined_size is not None and not node.is_inlined:
                # A carry whose address is passed to a kernel cannot live in registers.
                ends = node.slots if isinstance(node.step, Copy) else ()
                node.is_inlined = any(slot in carries and slot in self._in_registers for slot in ends)
                if not node.is_inlined:
                    self._build(node)
            for block in blocks_of(node):
                self._settle(block, node.is_quick if isinstance(node, Loop) else is_quick)
        if self._may_use_tables:
            settled: list[Node] = []
            for fits_table, group in itertools.groupby(nodes, _fits_table):
                run = list(group)
                settled += self._tables(cast("list[Kernel]", run), is_quick) if fits_table else run
            nodes[:] = settled

    def _tables(self, kernels: list[Kernel], is_quick: bool) -> Sequence[Node]:
        """Consecutive kernels as tables, each of which takes few instructions to call, if that pays."""
        costs = self._costs
        rounds = in_rounds(kernels, self._target)
        if rounds is None:
            fewest = costs.fewest_tabled_steps_when_quick if is_quick else costs.fewest_tabled_steps
            if not self._is_long or len(kernels) < fewest:
                return kernels
            rounds = one_by_one(kernels)
        tables = [Table([])]
        symbols: set[object] = set()
        for strands in rounds:
            if len(symbols) > costs.most_table_symbols:
                tables.append(Table([]))
                symbols = set()
            tables[-1].rounds.append(strands)
            for kernel in itertools.chain(*strands):
                symbols.update(kernel.functions)
                symbols.update(x for x in kernel.slots if x.kind == "constant" or x in self._swapped)
            tables[-1].symbol_count = len(symbols)
        return tables


def _chances(nodes: Sequence[Node], chance: float = 1) -> Iterator[tuple[Kernel, float]]:
    """The kernels outside loops, each with how likely it is to run if every choice is even."""
    for node in nodes:
        if isinstance(node, Kernel):
            yield node, chance
        elif isinstance(node, Branch):
            for block in blocks_of(node):
                yield from _chances(block, chance / 2)


def _call(step: Compute) -> list[Node]:
    """A call. Very many addresses are passed in several nodes, which may then lie in different functions."""
    slots = step.slots
    if len(slots) <= MOST_POINTERS:
        return [Call(step)]
    closure = Slot("temporary", Shape(U64, (len(slots),)))
    starts = range(0, len(slots), MOST_POINTERS)
    return [*(Addresses(closure, x, slots[x : x + MOST_POINTERS]) for x in starts), Call(step, closure)]


def _fits_table(node: Node) -> bool:
    if not isinstance(node, Kernel) or node.takes_context:
        return False
    return bool(node.functions) and len(node.slots) < MOST_POINTERS


def _writes_little(step: Compute | Copy) -> bool:
    """Whether a kernel is so short that calling it would cost about as much as running it."""
    if isinstance(step, Copy):
        return True
    if step.instruction.opcode == "tiled_call":
        return False
    hero = traits.hero_of(step.instruction)
    if hero is not None and traits.in_place_operands(hero):
        return traits.is_small(traits.new_values(hero))
    return all(map(traits.is_small, step.instruction.computations[0].results))
