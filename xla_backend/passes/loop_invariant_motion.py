"""Moves invariant work out of loops, and constants into the loops and branches that use them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.base import RewritePass
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination

_STAYS = opcodes.CONTROL_FLOW | opcodes.OPAQUE_CALLS | {"optimization_barrier", "parameter"}
"""Ops that may not end, may fail, or must not move. The loop might never have run them."""
_UNIFORM = opcodes.ELEMENTWISE | {"broadcast_in_dim", "reshape"}
"""Ops whose elements are all equal if those of each operand are."""
_FREE = frozenset({"broadcast_in_dim", "constant", "iota", "reshape", "slice"})
"""Ops that cost nothing inside a kernel, and would cost memory outside."""
_UNPACKING = frozenset({"and", "shift_left", "shift_right_arithmetic", "shift_right_logical"})
"""With a uniform operand these take a field from each word, and so need only a part of what they read."""


def _is_literal(operand: Instruction) -> bool:
    if operand.opcode == "iota" or traits.splat_value(operand) is not None:
        return True
    return operand.opcode == "constant" and traits.is_small(operand)


def _sink_literals(instruction: Instruction, skipped: int, fixed: int) -> Instruction | None:
    """Drop the unused operands and copy literals inside. The computations do not take the first `skipped`
    operands, and their first `fixed` parameters are carries."""
    operands = instruction.operands[skipped:]
    computations = instruction.computations
    used = {x for body in computations for user in body.instructions for x in user.operands}
    used.update(result for body in computations for result in body.results)
    kept = [
        number
        for number, operand in enumerate(operands)
        if number < fixed
        or (not _is_literal(operand) and any(body.parameters[number] in used for body in computations))
    ]
    if len(kept) == len(operands):
        return None
    literals = {number: x for number, x in enumerate(operands) if number >= fixed and _is_literal(x)}
    rebuilt = []
    for body in computations:
        sunk = {body.parameters[number]: literal for number, literal in literals.items()}
        rebuilt.append(substitute(body, sunk, [body.parameters[number] for number in kept]))
    return instruction.with_operands([*instruction.operands[:skipped], *(operands[n] for n in kept)], rebuilt)


def invariants(body: Computation) -> set[Instruction]:
    """The values of a loop's body that could be computed before the loop."""
    found = set(body.parameters[len(body.results) :])
    for x in body.instructions:
        if x.opcode not in _STAYS and found.issuperset(x.operands):
            found.add(x)
    return found


def _worth_hoisting(body: Computation, costs: PassCosts) -> list[Instruction]:
    """The invariant values that take work, are no larger than what they read, and that variant work uses."""
    bytes_read = {parameter: parameter.shape.byte_size for parameter in body.parameters[len(body.results) :]}
    takes_work: set[Instruction] = set()
    unknown = set(bytes_read)
    uniform: set[Instruction] = set()
    invariant = invariants(body)
    for x in body.instructions[len(body.parameters) :]:
        if x in invariant:
            largest_source = max((bytes_read[operand] for operand in x.operands), default=0)
            if x.opcode in _UNPACKING and not uniform.isdisjoint(x.operands):
                largest_source //= 2
            bytes_read[x] = size = x.shape.byte_size if x.opcode == "constant" else largest_source
            if x.opcode in _UNIFORM and all(operand in uniform or not operand.rank for operand in x.operands):
                uniform.add(x)
            if not unknown.isdisjoint(x.operands):
                unknown.add(x)
            elif traits.is_small(x):
                continue  # It folds to a constant, which is worth more inside.
            if x in uniform and not traits.is_small(x):
                continue  # It becomes a broadcast of a scalar, which costs nothing inside.
            is_compact = x.shape.byte_size <= max(size, costs.negligible_hoisted_bytes)
            if x.opcode not in _FREE and (traits.is_hero(x) or is_compact):
                takes_work.add(x)
    pending = [x for user in body.instructions if user not in bytes_read for x in user.operands]
    pending += body.results
    hoisted, seen = set(), set()
    while pending:
        x = pending.pop()
        if x in bytes_read and x not in seen:
            seen.add(x)
            if x in takes_work or (x.opcode == "get_tuple_element" and x.operands[0] in takes_work):
                hoisted.add(x)
            else:
                pending += x.operands
    return [x for x in body.instructions if x in hoisted and not x.shape.is_tuple]


def computed_outside(call: Instruction, hoisted: Sequence[Instruction]) -> Instruction:
    """A loop or tiled call with some invariant values of its body computed before it, as further operands."""
    *others, body = call.computations
    pairs = zip(body.parameters, call.operands, strict=True)
    needed = set(post_order(hoisted, ()))
    outside = {x: ops.reshape(operand, x.dimensions) for x, operand in pairs if x in needed}
    for x in post_order(hoisted, outside):
        outside[x] = x.with_operands([outside[operand] for operand in x.operands])
    added = {x: ops.parameter(x.shape) for x in hoisted}
    others = [substitute(x, {}, [*x.parameters, *(ops.parameter(y.shape) for y in hoisted)]) for x in others]
    body = substitute(body, added, [*body.parameters, *added.values()])
    call = call.with_operands([*call.operands, *(outside[x] for x in hoisted)], [*others, body])
    if call.opcode == "tiled_call":
        return call.changed(repeats=(*call.attributes.repeats, *[1] * len(hoisted)))
    return call


def without_unused_operands(call: Instruction) -> Instruction:
    """A loop or tiled call that takes only what it reads."""
    if call.opcode == "while":
        return _sink_literals(call, skipped=0, fixed=len(call.result_shapes)) or call
    (body,) = call.computations
    users = body.users()
    kept = [number for number, x in enumerate(body.parameters) if users[x] or x in body.results]
    body = substitute(body, {}, [body.parameters[number] for number in kept])
    repeats = tuple(call.attributes.repeats[number] for number in kept)
    return call.changed(None, [call.operands[number] for number in kept], [body], repeats=repeats)


def _hoist(loop: Instruction, costs: PassCosts) -> Instruction | None:
    """The loop with the values that are worth hoisting computed before it, as further invariant operands."""
    condition, body = loop.computations
    if not _worth_hoisting(body, costs):
        return None
    # As parameters, twins could no longer be told to be equal.
    body = CommonSubexpressionElimination().run_on(body)
    return computed_outside(
        loop.with_operands(loop.operands, [condition, body]), _worth_hoisting(body, costs)
    )


@dataclass(frozen=True)
class LoopInvariantMotion(RewritePass):
    """Rewrites each loop and branch until no literal can sink into it, and no work can leave it."""

    opcodes = ("case", "while")

    costs: PassCosts
    hoists: bool = True
    """Whether work moves out of loops, where its results take memory."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode == "case":
            return _sink_literals(instruction, skipped=1, fixed=0)
        leaner = _sink_literals(instruction, skipped=0, fixed=len(instruction.result_shapes))
        return _hoist(instruction, self.costs) if leaner is None and self.hoists else leaner
