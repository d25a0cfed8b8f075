"""Replaces calls by the bodies that they call, unless the copies would take too long to compile."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.costs.steps import StepCosts
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.locations import as_called
from xla_backend.hlo.opcodes import CONTROL_FLOW
from xla_backend.hlo.rewrite import clone
from xla_backend.passes.base import HloPass, with_entry
from xla_backend.support import limits
from xla_backend.support.errors import UnsupportedError


def _copy(call_location: str, op: Instruction, operands: Sequence[Instruction]) -> Instruction:
    location = as_called(op.location, call_location)
    return Instruction(op.opcode, op.shape, operands, op.attributes, op.computations, location)


class _Budget:
    """Says which callees stay: those whose copies would add more ops than inlining them is likely to repay.

    A call hides its operands and results from fusion, and from what hoists or packs them. That matters as far
    as they are a large part of its data, and as the callee is heavy or runs in a loop.
    """

    def __init__(self, entry: Computation, costs: StepCosts) -> None:
        self._costs = costs
        nested = (x for body in entry.distinct_computations() for x in body.instructions if x.computations)
        self._call_counts: collections.Counter[Computation] = collections.Counter()
        self._in_loops: set[Computation] = set()
        pending: list[Computation] = []
        for instruction in nested:
            if instruction.opcode == "call":
                self._call_counts.update(instruction.computations)
            elif instruction.opcode == "while":
                pending += instruction.computations
        while pending:
            if (body := pending.pop()) not in self._in_loops:
                self._in_loops.add(body)
                pending += (inner for x in body.instructions for inner in x.computations)

    def keeps(self, callee: Computation, flattened: Computation, size: int) -> bool:
        """`flattened` is the callee with its own calls dealt with, after which it has `size` ops."""
        costs = self._costs
        boundary = [*flattened.parameters, *flattened.results]
        growth = (size - len(boundary) - costs.call_ops) * (self._call_counts[callee] - 1)
        if growth <= costs.least_inlining_growth:
            return False
        crossing = sum(x.shape.element_count for x in boundary)
        arrays = [x.shape.element_count for x in flattened.instructions if not x.shape.is_tuple]
        stake = min(1, crossing / (costs.wide_call_share * sum(arrays) or 1))
        if callee not in self._in_loops:
            stake *= min(1, sum(arrays) / (costs.heavy_op_elements * len(arrays) or 1))
        return growth > costs.least_inlining_growth + stake * costs.most_inlining_growth


class _Inliner:
    """Flattens each computation once, from the innermost outwards."""

    def __init__(self, budget: _Budget | None) -> None:
        self._budget = budget
        self._done: dict[tuple[Computation, bool], Computation] = {}
        self._sizes: dict[tuple[Computation, bool], int] = {}
        self._is_kept: dict[Computation, bool] = {}

    def flatten(self, computation: Computation, may_keep: bool) -> Computation:
        """`may_keep` is false within the bodies of reductions and the like, which become parts of kernels."""
        if "call" not in computation.opcodes:
            return computation
        if (computation, may_keep) not in self._done:
            if not may_keep and (size := self._size(computation, True)) > limits.MOST_INSTRUCTIONS:
                limit = limits.MOST_INSTRUCTIONS
                raise UnsupportedError(
                    f"the module has {size} ops once its calls are inlined: the limit is {limit}"
                )
            self._done[computation, may_keep] = self._rebuilt(computation, may_keep)
        return self._done[computation, may_keep]

    def _size(self, computation: Computation, with_callees: bool) -> int:
        """Its ops, and those nested in them."""
        if (computation, with_callees) not in self._sizes:
            holders = (x for x in computation.instructions if x.computations)
            bodies = (body for x in holders if with_callees or x.opcode != "call" for body in x.computations)
            nested = sum(self._size(body, with_callees) for body in bodies)
            self._sizes[computation, with_callees] = len(computation.instructions) + nested
        return self._sizes[computation, with_callees]

    def _keeps(self, callee: Computation) -> bool:
        if self._budget and callee not in self._is_kept:
            flattened = self.flatten(callee, may_keep=True)
            self._is_kept[callee] = self._budget.keeps(callee, flattened, self._size(flattened, False))
        return self._is_kept.get(callee, False)

    def _rebuilt(self, computation: Computation, may_keep: bool) -> Computation:
        # A plain rewrite would lose the callee's side effects, which no result depends on.
        order: list[Instruction] = []
        copies = {parameter: parameter for parameter in computation.parameters}
        returned: dict[Instruction, list[Instruction]] = {}
        for instruction in computation.instructions[len(copies) :]:
            if instruction.opcode == "get_tuple_element" and instruction.operands[0] in returned:
                copies[instruction] = returned[instruction.operands[0]][instruction.attributes.index]
                continue
            operands = [copies[operand] for operand in instruction.operands]
            on_arrays = may_keep and instruction.opcode in CONTROL_FLOW
            bodies = [self.flatten(body, on_arrays) for body in instruction.computations]
            if instruction.opcode == "call" and not (may_keep and self._keeps(*instruction.computations)):
                (callee,) = bodies
                inlined = clone(callee, operands, functools.partial(_copy, instruction.location))
                order += list(inlined.values())[len(operands) :]
                returned[instruction] = [inlined[result] for result in callee.results]
            else:
                copies[instruction] = instruction.with_operands(operands, bodies)
                order.append(copies[instruction])
        return Computation(computation.parameters, [copies[result] for result in computation.results], order)


@dataclass(frozen=True)
class CallInliner(HloPass):
    """Inlines calls, in the bodies of reductions too, and keeps the order of side effects."""

    costs: StepCosts | None = None
    """For a backend that can run a `call`, which then stays where these say so. Otherwise none does."""

    def run(self, module: Module) -> Module:
        if "call" not in module.entry.opcodes:
            return module
        budget = _Budget(module.entry, self.costs) if self.costs else None
        return with_entry(module, _Inliner(budget).flatten(module.entry, may_keep=budget is not None))
