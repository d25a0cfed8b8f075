"""Drops the carries of loops, and the results of branches, on which nothing depends."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence

from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.rewrite import rewrite, substitute
from xla_backend.passes.base import HloPass, with_entry


def _live_carries(loop: Instruction, used: Collection[int]) -> list[int]:
    """Those that are used after the loop or tested, and those that these or side effects are made of."""
    condition, body = loop.computations
    tested = {*condition.results, *(operand for x in condition.instructions for operand in x.operands)}
    following = dict(zip(body.parameters, body.results, strict=False))
    pending = [x for n, x in enumerate(following) if n in used or condition.parameters[n] in tested]
    pending += body.effects
    live = set(pending)
    while pending:
        x = pending.pop()
        new = [y for y in ([following[x]] if x in following else x.operands) if y not in live]
        live.update(new)
        pending += new
    return [number for number, x in enumerate(following) if x in live]


def _with_only(computation: Computation, parameters: Iterable[int], results: Iterable[int]) -> Computation:
    order = computation.instructions[len(computation.parameters) :]
    leaner = Computation(computation.parameters, (computation.results[n] for n in results), order)
    order = leaner.instructions[len(leaner.parameters) :]
    return Computation((leaner.parameters[n] for n in parameters), leaner.results, order)


def _with_results(op: Instruction, kept: Sequence[int]) -> Instruction:
    if op.opcode == "case":
        branches = [_with_only(x, range(len(x.parameters)), kept) for x in op.computations]
        return ops.case(op.operands[0], branches, op.operands[1:]).changed(location=op.location)
    condition, body = op.computations
    numbers = [*kept, *range(len(body.results), len(op.operands))]
    computations = _with_only(condition, numbers, [0]), _with_only(body, numbers, kept)
    return ops.while_(*computations, [op.operands[n] for n in numbers]).changed(location=op.location)


def _pruned(computation: Computation) -> Computation:
    """From the results backwards, so that what only a dead carry started from is dead too."""
    live = {*computation.results, *computation.effects}
    parts: dict[Instruction, list[Instruction]] = {}
    replaced: dict[Instruction, Instruction] = {}
    for x in reversed(computation.instructions):
        if x not in live:
            continue
        if x.opcode == "get_tuple_element":
            parts.setdefault(x.operands[0], []).append(x)
        elif x.opcode in ("case", "while") and not x.has_side_effect:
            used = {part.attributes.index for part in parts[x]}
            is_whole = len(used) == len(x.result_shapes)
            kept = sorted(used) if is_whole or x.opcode == "case" else _live_carries(x, used)
            if len(kept) < len(x.result_shapes):
                new = _with_results(x, kept)
                replaced |= {y: ops.get_tuple_element(new, kept.index(y.attributes.index)) for y in parts[x]}
                x = new
        live.update(x.operands)
    return substitute(computation, replaced) if replaced else computation


class DeadResultElimination(HloPass):
    """Goes from the outside in. JAX keeps such results where it differentiates or maps a loop."""

    def run(self, module: Module) -> Module:
        def nested(x: Instruction) -> Iterable[Computation]:
            return map(visit, x.computations) if x.opcode in opcodes.CONTROL_FLOW else x.computations

        @functools.cache
        def visit(computation: Computation) -> Computation:
            if not computation.has_any(("case", "while")):
                return computation
            computation = _pruned(computation)
            outer = (x for x in computation.instructions if x.computations)
            has_changed = any(tuple(nested(x)) != x.computations for x in outer)
            return rewrite(computation, lambda _: None, nested) if has_changed else computation

        entry = visit(module.entry)
        visit.cache_clear()  # It refers to itself, and would keep the old graph until a collection.
        return with_entry(module, entry)
