"""The one traversal that applies a rule to every instruction of a computation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction, post_order

Rule = Callable[[Instruction], Instruction | None]
"""Returns a replacement of the same shape, or None to keep the instruction."""


def rewrite(
    computation: Computation, rule: Rule, nested: Callable[[Computation], Computation] | None = None
) -> Computation:
    """Apply `rule` to each instruction, operands first, and again to whatever it builds.

    The rule sees instructions whose operands are already rewritten, and whose computations went
    through `nested`. New instructions take the place in the order, and the source line, of the one
    they replace. A computation that nothing changes is returned itself.
    """
    done: dict[Instruction, Instruction] = {parameter: parameter for parameter in computation.parameters}
    order: list[Instruction] = []

    def rebuild(instruction: Instruction) -> Instruction:
        operands = tuple([done[operand] for operand in instruction.operands])
        computations = instruction.computations
        if computations and nested:
            computations = tuple(map(nested, computations))
        if operands == instruction.operands and computations == instruction.computations:
            return instruction
        return instruction.with_operands(operands, computations)

    for original in computation.instructions:
        # An entry with a replacement waits until the entries above it have rewritten that replacement.
        stack: list[tuple[Instruction, Instruction | None]] = [(original, None)]
        while stack:
            instruction, replacement = stack.pop()
            if replacement is not None:
                done[instruction] = done[replacement]
                continue
            if instruction in done:
                continue
            instruction.location = instruction.location or original.location
            current = rebuild(instruction)
            if current.opcode == "get_tuple_element" and current.operands[0].opcode == "tuple":
                replacement = current.operands[0].operands[current.attributes.index]
            else:
                replacement = rule(current)
            if replacement is None or replacement is current:
                done[instruction] = done[current] = current
                order.append(current)
            else:
                stack.append((instruction, replacement))
                stack.extend((new, None) for new in reversed(list(post_order([replacement], done))))
    if order == computation.instructions[len(computation.parameters) :] and all(
        done[result] is result for result in computation.results
    ):
        return computation
    return Computation(computation.parameters, [done[result] for result in computation.results], order)


def clone(computation: Computation, arguments: Sequence[Instruction]) -> dict[Instruction, Instruction]:
    """Copy a computation's instructions onto `arguments`; maps each original, in order, to its copy."""
    copies = dict(zip(computation.parameters, arguments, strict=True))
    for instruction in computation.instructions[len(arguments) :]:
        copies[instruction] = instruction.with_operands([copies[operand] for operand in instruction.operands])
    return copies


def inline(computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """The results of a computation without side effects, computed in place from `arguments`."""
    copies = clone(computation, arguments)
    return [copies[result] for result in computation.results]


def inline_elementwise(body: Computation, arguments: Sequence[Instruction]) -> list[Instruction] | None:
    """A computation on scalars applied to each element of arrays; None unless all its ops are elementwise."""
    if not traits.is_elementwise(body):
        return None
    dimensions = arguments[0].dimensions
    arrays = dict(zip(body.parameters, arguments, strict=True))
    for x in body.instructions[len(arguments) :]:
        if x.opcode == "constant":
            arrays[x] = ops.broadcast(x.with_operands(()), dimensions, ())
        else:
            operands = [arrays[operand] for operand in x.operands]
            arrays[x] = Instruction(x.opcode, Shape(x.element_type, dimensions), operands, x.attributes)
    return [arrays[result] for result in body.results]
