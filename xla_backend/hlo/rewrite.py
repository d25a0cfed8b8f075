"""The traversals that passes are made of: rewriting a computation by a rule, and copying one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction, post_order

Rule = Callable[[Instruction], Instruction | None]
"""Returns a replacement of the same shape, or None to keep the instruction."""
Nested = Callable[[Instruction], Iterable[Computation]]
"""Gives the computations that an instruction is to have."""
Copy = Callable[[Instruction, list[Instruction]], Instruction]
"""Builds what stands for an instruction, from what stands for its operands."""


def rewrite(computation: Computation, rule: Rule, nested: Nested | None = None) -> Computation:
    """The computation with `rule` applied to each instruction, and again to whatever that builds.

    The rule sees instructions whose operands are already rewritten, and whose computations are those that
    `nested` gives. New instructions take the place in the order, and the source line, of those they replace.
    A computation that nothing changes is returned itself. A graph may be of any depth.
    """
    done: dict[Instruction, Instruction] = {parameter: parameter for parameter in computation.parameters}
    rewritten = done.__getitem__
    order: list[Instruction] = []

    def visit(instruction: Instruction) -> Instruction | None:
        """Rewrite an instruction whose operands are done, or give a replacement that is not done yet."""
        current = instruction
        operands = tuple(map(rewritten, instruction.operands))
        computations = instruction.computations
        if computations and nested and (new := tuple(nested(instruction))) != computations:
            current = instruction.with_operands(operands, new)
        elif operands != instruction.operands:
            current = instruction.with_operands(operands)
        if current.opcode == "get_tuple_element" and operands[0].opcode == "tuple":
            replacement: Instruction | None = operands[0].operands[current.attributes.index]
        else:
            replacement = rule(current)
        if replacement is None or replacement is current:
            done[instruction] = done[current] = current
            order.append(current)
        elif replacement in done:
            done[instruction] = done[replacement]
        else:
            return replacement
        return None

    def replace(original: Instruction, first: Instruction) -> None:
        # An entry with a replacement waits until the entries above it have rewritten that replacement.
        stack: list[tuple[Instruction, Instruction | None]] = [(original, first)]
        stack += [(new, None) for new in post_order([first], done)][::-1]
        while stack:
            instruction, replacement = stack.pop()
            if replacement is not None:
                done[instruction] = done[replacement]
            elif instruction not in done:
                instruction.location = instruction.location or original.location
                if (replacement := visit(instruction)) is not None:
                    stack.append((instruction, replacement))
                    stack += [(new, None) for new in post_order([replacement], done)][::-1]

    for original in computation.instructions:
        if original not in done and (replacement := visit(original)) is not None:
            replace(original, replacement)
    results = tuple(map(rewritten, computation.results))
    if results == computation.results and order == computation.instructions[len(computation.parameters) :]:
        return computation
    return Computation(computation.parameters, results, order)


def substitute(
    computation: Computation,
    replaced: Mapping[Instruction, Instruction],
    parameters: Sequence[Instruction] | None = None,
    order: Sequence[Instruction] | None = None,
) -> Computation:
    """A copy with values replaced, and other parameters or another order if given.

    A replacement may be built on the computation's old values, which are replaced in turn.
    """
    parameters = computation.parameters if parameters is None else parameters
    order = computation.instructions[len(computation.parameters) :] if order is None else order
    copies = {parameter: parameter for parameter in parameters}
    pending = [*order, *computation.results][::-1]
    while pending:
        x = pending[-1]
        needed = [replaced[x]] if x in replaced else x.operands
        if missing := [y for y in needed if y not in copies]:
            pending += missing[::-1]
        elif pending.pop() not in copies:
            new = [copies[y] for y in needed]
            copies[x] = new[0] if x in replaced else x.with_operands(new)
    return Computation(parameters, [copies[x] for x in computation.results], copies.values())


def append_new(order: dict[Instruction, None], roots: Iterable[Instruction], location: str) -> None:
    """For a pass with a traversal of its own: puts what it just built into `order`, with a source line."""
    for new in list(post_order(roots, order)):
        new.location = new.location or location
        order[new] = None


def clone(
    computation: Computation, arguments: Sequence[Instruction], copy: Copy = Instruction.with_operands
) -> dict[Instruction, Instruction]:
    """Copy a computation's instructions onto `arguments`; maps each original, in order, to its copy."""
    copies = dict(zip(computation.parameters, arguments, strict=True))
    for instruction in computation.instructions[len(arguments) :]:
        copies[instruction] = copy(instruction, [*map(copies.__getitem__, instruction.operands)])
    return copies


def inline(
    computation: Computation, arguments: Sequence[Instruction], copy: Copy = Instruction.with_operands
) -> list[Instruction]:
    """The results of a computation without side effects, computed in place from `arguments`."""
    copies = clone(computation, arguments, copy)
    return [copies[result] for result in computation.results]


def inline_elementwise(body: Computation, arguments: Sequence[Instruction]) -> list[Instruction] | None:
    """A computation on scalars applied to each element of arrays; None unless all its ops are elementwise."""

    def on_arrays(x: Instruction, operands: list[Instruction]) -> Instruction:
        if x.opcode == "constant":
            return ops.broadcast(x.with_operands(()), arguments[0].dimensions, ())
        return Instruction(x.opcode, Shape(x.element_type, arguments[0].dimensions), operands, x.attributes)

    return inline(body, arguments, on_arrays) if traits.is_elementwise(body) else None
