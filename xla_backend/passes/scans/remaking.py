"""Drops the stacks of a loop that follow cheaply from its other stacks, and that only later loops slice.

A gradient stacks a sigmoid's slope beside the sigmoid. The later loop now computes the one from the other,
with the same ops and so the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import rewrite, substitute
from xla_backend.lowering.elementwise import elementwise_cost
from xla_backend.passes.loop_invariant_motion import without_unused_operands
from xla_backend.passes.scans.rows import Scan, Stack, stacks_of


class _Recipe(NamedTuple):
    """How a row of a stack follows from values that are the rows of other `stacks`."""

    value: Instruction
    stacks: Mapping[Instruction, Instruction]

    def applied(self, pieces: Mapping[Instruction, Instruction], dimensions: tuple[int, ...]) -> Instruction:
        """A piece of the stack, from the same piece of each other one."""
        copies = {row: pieces[stack] for row, stack in self.stacks.items()}
        for x in post_order([self.value], self.stacks):
            shape = Shape(x.element_type, dimensions)
            number = traits.splat_value(x)
            copies[x] = (
                x.changed(shape, [copies[y] for y in x.operands])
                if number is None
                else ops.full(shape, number)
            )
        return copies[self.value]


def _row(stack: Stack) -> Instruction:
    return stack.value.operands[0] if stack.value.opcode == "reshape" else stack.value


def _recipe(value: Instruction, kept: Mapping[Instruction, Instruction], costs: PassCosts) -> _Recipe | None:
    cone, stacks, work = [value], {}, 0
    for x in cone:
        if x in kept:
            stacks[x] = kept[x]
        elif traits.splat_value(x) is None:
            if x.opcode not in opcodes.ELEMENTWISE or (work := work + elementwise_cost(x)) > costs.cheap_work:
                return None
            cone += [operand for operand in dict.fromkeys(x.operands) if operand not in cone]
    return _Recipe(value, stacks) if stacks else None


def _only_slices(loop: Instruction, array: Instruction) -> bool:
    """Whether an op is a loop that takes an array as an invariant, and only slices it."""
    if loop.opcode != "while" or array in loop.operands[: len(loop.result_shapes)]:
        return False
    pairs = (pair for x in loop.computations for pair in zip(x.parameters, loop.operands, strict=True))
    parameters = {parameter for parameter, operand in pairs if operand is array}
    condition, body = loop.computations
    if not parameters.isdisjoint([*body.results, *(x for y in condition.instructions for x in y.operands)]):
        return False
    return all(x.opcode == "dynamic_slice" or parameters.isdisjoint(x.operands) for x in body.instructions)


def _recipes(
    loop: Instruction,
    users: Mapping[Instruction, Sequence[Instruction]],
    computation: Computation,
    costs: PassCosts,
) -> Iterator[tuple[Instruction, _Recipe]]:
    """The results of a loop that need no stack. A value can only follow from earlier ones."""
    results = {x.attributes.index: x for x in users[loop]}
    if len(results) < len(users[loop]):
        return
    positions = {x: number for number, x in enumerate(loop.computations[1].instructions)}
    kept: dict[tuple[bytes, tuple[int, ...]], dict[Instruction, Instruction]] = {}
    for stack in sorted(stacks_of(loop), key=lambda x: positions[_row(x)]):
        if (result := results.get(stack.number)) is None:
            continue
        alike = kept.setdefault((stack.order, result.dimensions), {})
        recipe = _recipe(_row(stack), alike, costs)
        if (
            recipe
            and result not in computation.results
            and all(_only_slices(x, result) for x in users[result])
        ):
            yield result, recipe
        else:
            alike.setdefault(_row(stack), result)


def _remaking(loop: Instruction, recipes: Mapping[Instruction, _Recipe]) -> Instruction:
    """A loop that computes its slices of some invariants from slices of others."""
    condition, body = loop.computations
    count = len(body.results)
    parameters = dict(zip(loop.operands[count:], body.parameters[count:], strict=True))
    remade = {
        x: recipes[operand]
        for x, operand in zip(body.parameters, loop.operands, strict=True)
        if operand in recipes
    }
    added = {
        x: ops.parameter(x.shape) for y in remade.values() for x in y.stacks.values() if x not in parameters
    }
    parameters |= added
    replaced = {}
    for read in body.instructions:
        if read.opcode == "dynamic_slice" and (recipe := remade.get(read.operands[0])):
            starts = read.operands[1:]
            pieces = {
                x: ops.dynamic_slice(parameters[x], starts, read.dimensions) for x in recipe.stacks.values()
            }
            replaced[read] = recipe.applied(pieces, read.dimensions)
    condition = substitute(condition, {}, [*condition.parameters, *(ops.parameter(x.shape) for x in added)])
    body = substitute(body, replaced, [*body.parameters, *added.values()])
    return without_unused_operands(loop.with_operands([*loop.operands, *added], [condition, body]))


def remake_stacks(computation: Computation, loops: Sequence[Instruction], costs: PassCosts) -> Computation:
    """The computation, with fewer stacks in some of its loops."""
    users = computation.users()
    recipes = dict(pair for loop in loops for pair in _recipes(loop, users, computation, costs))
    if not recipes:
        return computation
    readers = {loop: _remaking(loop, recipes) for loop in dict.fromkeys(x for y in recipes for x in users[y])}
    dropped: dict[Computation, set[int]] = {}
    for result in recipes:
        loop = readers.get(result.operands[0], result.operands[0])
        # Loops may share a body, so this one gets its own.
        if loop.computations[1] not in dropped:
            condition, body = loop.computations
            loop = loop.with_operands(loop.operands, [condition, substitute(body, {})])
            readers[result.operands[0]] = loop
        dropped.setdefault(loop.computations[1], set()).add(result.attributes.index)

    def without_dropped(loop: Instruction) -> Instruction | None:
        if loop.opcode != "while" or not (numbers := dropped.get(loop.computations[1])):
            return None
        kept = [number for number in range(len(loop.result_shapes)) if number not in numbers]
        trips = loop.result_shapes[min(numbers)].dimensions[0]
        results = dict(zip(kept, ops.unpack(Scan(loop, trips).rebuilt(kept)), strict=True))
        return ops.make_tuple([results.get(x, loop.operands[x]) for x in range(len(loop.result_shapes))])

    return rewrite(substitute(computation, readers), without_dropped)
