"""Passes a formula's leaves, in place of its large result, into and out of loops, branches and barriers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, with_window
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.pairwise.recipes import Formula
from xla_backend.passes.pairwise.stacks import LazyStack, contents
from xla_backend.passes.scans.rows import Stack

Formulas = Mapping[int, Formula]
"""By the number of the operand or result that each gives."""


def _remade(formula: Formula, leaves: Iterable[Instruction], shape: Shape, slots: int = 1) -> Instruction:
    return LazyStack(Formula(formula.computation, list(leaves)), slots).array(shape.dimensions)


def first_fixed_operand(call: Instruction) -> int:
    """The operands before it are a loop's carries, or the index of a branch."""
    return {"while": len(call.result_shapes), "case": 1, "optimization_barrier": 0}[call.opcode]


def sunk(call: Instruction, formulas: Formulas) -> Instruction:
    """A loop, branch or barrier that takes the leaves of some fixed operands, which are remade behind it."""
    kept = [number for number in range(len(call.operands)) if number not in formulas]
    operands = [call.operands[number] for number in kept]
    places = {contents(x): place for place, x in enumerate(operands) if place >= first_fixed_operand(call)}
    for leaf in (x for formula in formulas.values() for x in formula.leaves):
        if places.setdefault(contents(leaf), len(operands)) == len(operands):
            operands.append(leaf)

    def originals(passed: Sequence[Instruction]) -> list[Instruction]:
        """The old operands, from what stands for the new ones."""
        values = dict(zip(kept, passed, strict=False))
        for number, formula in formulas.items():
            leaves = (passed[places[contents(x)]] for x in formula.leaves)
            values[number] = _remade(formula, leaves, call.operands[number].shape)
        return [values[number] for number in range(len(values))]

    if call.opcode == "optimization_barrier":
        return ops.make_tuple(originals(ops.unpack(ops.optimization_barrier(operands))))
    skipped = int(call.opcode == "case")
    computations = []
    for body in call.computations:
        parameters = [ops.parameter(x.shape) for x in operands]
        replaced = dict(zip(body.parameters, originals(parameters)[skipped:], strict=True))
        computations.append(substitute(body, replaced, parameters[skipped:]))
    return call.with_operands(operands, computations)


def lifted_from_loop(loop: Instruction, stacks: Sequence[Stack], formulas: Formulas) -> Instruction:
    """A loop that stacks the leaves of some stacks' formulas. Those stacks become lazy."""
    condition, body = loop.computations
    count = len(body.results)
    kept = [number for number in range(count) if number not in formulas]
    carries = [(loop.operands[n], condition.parameters[n], body.parameters[n], body.results[n]) for n in kept]
    places = {(contents(x.value), x.order): kept.index(x.number) for x in stacks if x.number in kept}
    invariants = dict(zip(body.parameters[count:], loop.operands[count:], strict=True))
    lifted = [x for x in stacks if x.number in formulas]
    trips = loop.operands[lifted[0].number].dimensions[0]
    for stack in lifted:
        for leaf in (x for x in formulas[stack.number].leaves if x not in invariants):
            if places.setdefault((contents(leaf), stack.order), len(carries)) == len(carries):
                shape = Shape(leaf.element_type, (trips, *leaf.dimensions))
                carry = ops.parameter(shape)
                updated = with_window(Array(carry), 0, Array(stack.slot), Array(leaf)[None])
                carries.append((ops.full(shape, 0), ops.parameter(shape), carry, updated.instruction))
    starts, tested, parameters, results = zip(*carries, strict=True)
    condition = Computation([*tested, *condition.parameters[count:]], condition.results, _steps(condition))
    body = Computation([*parameters, *invariants], results, _steps(body))
    outputs = ops.unpack(ops.while_(condition, body, [*starts, *invariants.values()]))
    values = dict(zip(kept, outputs, strict=False))
    for stack in lifted:
        formula = formulas[stack.number]
        leaves = (invariants.get(x) or outputs[places[contents(x), stack.order]] for x in formula.leaves)
        values[stack.number] = _remade(formula, leaves, loop.result_shapes[stack.number], trips)
    return ops.make_tuple([values[number] for number in range(count)])


def lifted_from_branches(case: Instruction, formulas: Sequence[Formulas]) -> Instruction:
    """Branches that give the leaves of some results, for which each has a formula. Those are remade after."""
    index, *operands = case.operands
    kept = [number for number in range(len(case.result_shapes)) if number not in formulas[0]]
    sources = [dict(zip(x.parameters, operands, strict=True)) for x in case.computations]
    added = {
        (branch, leaf): None
        for branch, own in enumerate(formulas)
        for formula in own.values()
        for leaf in formula.leaves
        if leaf not in sources[branch]
    }
    branches = []
    for branch, body in enumerate(case.computations):
        leaves = [leaf if owner == branch else ops.full(leaf.shape, 0) for owner, leaf in added]
        branches.append(
            Computation(body.parameters, [*(body.results[n] for n in kept), *leaves], _steps(body))
        )
    outputs = ops.unpack(ops.case(index, branches, operands))
    for (branch, leaf), output in zip(added, outputs[len(kept) :], strict=True):
        sources[branch][leaf] = output
    values = dict(zip(kept, outputs, strict=False))
    for number in formulas[0]:
        *choices, last = (
            _remade(own[number], map(source.__getitem__, own[number].leaves), case.result_shapes[number])
            for own, source in zip(formulas, sources, strict=True)
        )
        for branch, choice in enumerate(choices):
            last = ops.select(ops.compare(index, "EQ", branch), choice, last)
        values[number] = last
    return ops.make_tuple([values[number] for number in range(len(values))])


def _steps(computation: Computation) -> Sequence[Instruction]:
    return computation.instructions[len(computation.parameters) :]
