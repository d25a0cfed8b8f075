"""Moves invariant work out of loops, and constants into the loops and branches that use them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.evaluator.elementwise import APPROXIMATE_OPCODES
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.base import RewritePass
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination
from xla_backend.passes.fusion.work import is_inlinable, only_indexes, own_cost
from xla_backend.passes.trip_counting import trip_count

_CALLS = opcodes.CONTROL_FLOW | opcodes.OPAQUE_CALLS | {"optimization_barrier"}
"""Ops that may not end, may fail, or must not move."""
_UNIFORM = opcodes.ELEMENTWISE | {"broadcast_in_dim", "reshape"}
"""Ops whose elements are all equal if those of each operand are."""
_FREE = frozenset({"broadcast_in_dim", "constant", "iota", "parameter", "reshape", "slice"})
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


def _always_ends(instruction: Instruction) -> bool:
    """Whether a loop, branch or call may run although the program might never have run it."""
    if instruction.opcode == "custom_call":
        return instruction.name.startswith("lapack_")
    if instruction.opcode != "case" and (instruction.opcode != "while" or trip_count(instruction) is None):
        return False
    inner = (x for computation in instruction.computations for x in computation.instructions)
    return all(x.opcode not in _CALLS or _always_ends(x) for x in inner)


def invariants(computation: Computation, carry_count: int | None = None) -> set[Instruction]:
    """The values of a loop's body, or else of its condition, that could be computed before the loop."""
    found = set(computation.parameters[len(computation.results) if carry_count is None else carry_count :])
    for x in computation.instructions[len(computation.parameters) :]:
        if (
            found.issuperset(x.operands)
            and not x.has_side_effect
            and (x.opcode not in _CALLS or _always_ends(x))
        ):
            found.add(x)
    return found


def may_start_table(x: Instruction, costs: PassCosts) -> bool:
    """Whether an op is so costly that a loop had better read its result than compute it on every trip."""
    is_sized = costs.negligible_hoisted_bytes < x.shape.byte_size <= costs.most_table_bytes
    return is_sized and x.opcode in opcodes.ELEMENTWISE and own_cost(x) >= costs.least_table_work


def _takes_work(
    ordered: Sequence[Instruction], costs: PassCosts
) -> tuple[set[Instruction], set[Instruction]]:
    """The invariant values that cost something inside a loop: all that may be stored, and the tables."""
    tables: set[Instruction] = set()
    bytes_read: dict[Instruction, int] = {}
    takes_work: set[Instruction] = set()
    folds: set[Instruction] = set()
    uniform: set[Instruction] = set()
    for x in ordered:
        if not x.operands:
            bytes_read[x] = 0 if x.opcode == "iota" else x.shape.byte_size
        else:
            is_unpacking = x.opcode in _UNPACKING and not uniform.isdisjoint(x.operands)
            bytes_read[x] = max(bytes_read[operand] for operand in x.operands) // (1 + is_unpacking)
        if x.opcode in _UNIFORM and all(operand in uniform or not operand.rank for operand in x.operands):
            uniform.add(x)
        has_loops = traits.is_hero(x) or x.opcode in _CALLS
        may_fold = x.opcode != "parameter" and x.opcode not in APPROXIMATE_OPCODES and not has_loops
        if may_fold and traits.is_small(x) and folds.issuperset(x.operands):
            folds.add(x)  # As a constant it is worth more inside.
        elif x in uniform and not traits.is_small(x):
            pass  # It becomes a broadcast of a scalar, which costs nothing inside.
        elif x.opcode not in _FREE and (
            has_loops or x.shape.byte_size <= max(bytes_read[x], costs.negligible_hoisted_bytes)
        ):
            takes_work.add(x)
        elif x.opcode not in _FREE and (may_start_table(x, costs) or not tables.isdisjoint(x.operands)):
            is_table = costs.least_table_growth * bytes_read[x] <= x.shape.byte_size <= costs.most_table_bytes
            tables.update([x] if is_table else ())
    return takes_work | tables, tables


def _is_better_inside(
    x: Instruction, users: Sequence[Instruction], trips: int | None, costs: PassCosts
) -> bool:
    """Whether products read a large value for nothing as it is made, or all trips read only a part of it."""
    if x.shape.byte_size <= costs.negligible_hoisted_bytes or x.opcode in _CALLS:
        return False
    if all(user.opcode == "dot_general" for user in users):
        return x.opcode == "transpose" or (x.opcode == "convert" and only_indexes(x))
    if trips is None or traits.is_hero(x) or not is_inlinable(x):
        return False
    read = sum(user.shape.element_count for user in users)
    is_in_parts = all(traits.reads_part(user, costs.sparse_divisor) for user in users)
    return is_in_parts and trips * read * costs.sparse_divisor <= x.shape.element_count


def _worth_hoisting(
    computation: Computation, loop: Instruction, costs: PassCosts, only_tables: bool
) -> list[Instruction]:
    """The invariant values of a loop's body or condition that take work, and that variant work uses."""
    invariant = invariants(computation, len(loop.result_shapes))
    takes_work, tables = _takes_work([x for x in computation.instructions if x in invariant], costs)
    takes_work = tables if only_tables else takes_work
    if not takes_work:
        return []
    trips = trip_count(loop)
    inner_users: dict[Instruction, list[Instruction]] = {x: [x] for x in computation.results}
    """The ops that use each value, or a view of it, and stay inside."""
    hoisted = []
    for x in reversed(computation.instructions):
        users = inner_users.get(x, [])
        if x in invariant and not users:
            continue
        is_work = x in takes_work or (x.opcode == "get_tuple_element" and x.operands[0] in takes_work)
        if is_work and not x.shape.is_tuple and not _is_better_inside(x, users, trips, costs):
            hoisted.append(x)
            continue
        # What stays inside for its users' sake leaves the same choice to its operands.
        is_passed_on = x in invariant and (is_work or x.opcode == "reshape")
        for operand in x.operands:
            inner_users.setdefault(operand, []).extend(users if is_passed_on else [x])
    return hoisted[::-1]


def computed_outside(call: Instruction, hoisted: Sequence[Instruction], number: int = -1) -> Instruction:
    """A loop or tiled call with some invariant values of one of its computations, by default the body,
    computed before it as further operands."""
    inner = call.computations[number]
    pairs = zip(inner.parameters, call.operands, strict=True)
    needed = set(post_order(hoisted, ()))
    outside = {x: ops.reshape(operand, x.dimensions) for x, operand in pairs if x in needed}
    for x in post_order(hoisted, outside):
        outside[x] = x.with_operands([outside[operand] for operand in x.operands])
    computations = []
    for computation in call.computations:
        added = {x: ops.parameter(x.shape) for x in hoisted}
        parameters = [*computation.parameters, *added.values()]
        computations.append(substitute(computation, added if computation is inner else {}, parameters))
    call = call.with_operands([*call.operands, *(outside[x] for x in hoisted)], computations)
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


def _hoist(loop: Instruction, costs: PassCosts, only_tables: bool = False) -> Instruction | None:
    """The loop with the values that are worth hoisting computed before it, as further invariant operands."""
    for number, computation in enumerate(loop.computations):
        if _worth_hoisting(computation, loop, costs, only_tables):
            # As parameters, twins could no longer be told to be equal.
            computations = list(loop.computations)
            computations[number] = merged = CommonSubexpressionElimination().run_on(computation)
            hoisted = _worth_hoisting(merged, loop, costs, only_tables)
            return computed_outside(loop.with_operands(loop.operands, computations), hoisted, number)
    return None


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


@dataclass(frozen=True)
class TableHoisting(RewritePass):
    """Takes only the tables out of loops, before a pairwise fold could remake them on every trip."""

    opcodes = ("while",)

    costs: PassCosts

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        inner = (x for computation in instruction.computations for x in computation.instructions)
        may_have_one = any(x.opcode in APPROXIMATE_OPCODES and may_start_table(x, self.costs) for x in inner)
        return _hoist(instruction, self.costs, only_tables=True) if may_have_one else None
