"""Carries an array transposed through a loop that fills it column by column, so that a column is one run.

Gram-Schmidt, Krylov methods and dynamic programs are often written so. Each element of a column would
otherwise take a line of memory, and an instruction, of its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.fusion.work import producer
from xla_backend.passes.indexing.patches import Patch, patch_of
from xla_backend.passes.indexing.reads import windows_read_by
from xla_backend.passes.indexing.replacement import replace_values
from xla_backend.passes.trip_counting import trip_count

Chain = list[tuple[Instruction, Patch]]
"""The versions of a carry within a trip, each with the patch that makes it."""


def _chain(body: Computation, number: int) -> Chain:
    chain: Chain = []
    value = body.results[number]
    while update := patch_of(value):
        chain.append((value, update[1]))
        value = update[0]
    return chain[::-1] if value is body.parameters[number] else []


def _is_by_columns(
    carry: Instruction, chain: Chain, users: Mapping[Instruction, Sequence[Instruction]], costs: PassCosts
) -> bool:
    """Whether only products and windows touch the carry, and the windows that matter are columns."""
    windows = [patch.windows for _, patch in chain]
    updates = {producer(version) for version, _ in chain}
    for version in (carry, *(version for version, _ in chain)):
        for user in users[version]:
            if traits.reads_part(user, 1) and user.operands[0] is version:
                windows.append(windows_read_by(user))
            elif user.opcode != "dot_general" and (user not in updates or version in user.operands[1:]):
                return False
    in_columns = sum(x.element_count for x in windows if x.sizes[-1] == 1 and max(x.sizes) > 1)
    in_rows = sum(x.element_count for x in windows if x.sizes[-1] > 1)
    return in_columns >= max(costs.shortest_transposed_column, costs.sparse_divisor * in_rows)


def _repays_transposing(loop: Instruction, carry: Instruction, costs: PassCosts) -> bool:
    """Whether the trips will touch about as many lines of memory as two transposes do."""
    width = carry.dimensions[-1] if carry.rank > 1 else 0
    trips = trip_count(loop) or costs.assumed_column_trips
    return 1 < width <= trips * costs.sparse_divisor


def _transposed_results(loop: Instruction, costs: PassCosts) -> list[Instruction] | None:
    """The results of a loop that carries such arrays transposed, if it has any."""
    condition, body = loop.computations
    chains = {n: _chain(body, n) for n, x in enumerate(body.results) if _repays_transposing(loop, x, costs)}
    if not any(chains.values()):
        return None
    users = body.users() | condition.users()
    operands = list(loop.operands)
    orders = {}
    for number, chain in chains.items():
        carry = body.parameters[number]
        is_private = sum(x in body.results for x in (carry, *dict(chain))) == 1
        is_private &= (
            body.results.count(body.results[number]) == 1 and not users[condition.parameters[number]]
        )
        if chain and is_private and _is_by_columns(carry, chain, users, costs):
            orders[number] = [carry.rank - 1, *range(carry.rank - 1)]
            operands[number] = ops.transpose(operands[number], orders[number])
    if not orders:
        return None
    computations = [_taking(x, operands, orders, chains if x is body else {}) for x in (condition, body)]
    results = ops.unpack(
        ops.while_(computations[0], computations[1], operands).changed(location=loop.location)
    )
    return [_last_again(x) if n in orders else x for n, x in enumerate(results)]


def _last_again(array: Instruction) -> Instruction:
    return ops.transpose(array, [*range(1, array.rank), 0])


def _taking(
    computation: Computation,
    operands: Sequence[Instruction],
    orders: Mapping[int, Sequence[int]],
    chains: Mapping[int, Chain],
) -> Computation:
    """A loop's condition or body, for carries that are transposed by these permutations."""
    parameters, results = list(computation.parameters), list(computation.results)
    replaced = {}
    for number, order in orders.items():
        parameters[number] = array = ops.parameter(operands[number].shape)
        replaced[computation.parameters[number]] = _last_again(array)
        for version, patch in chains.get(number, ()):
            results[number] = array = patch.transposed(order).write(array)
            replaced[version] = _last_again(array)
    return replace_values(computation, replaced, parameters, results)


def transpose_column_carries(computation: Computation, costs: PassCosts) -> Computation:
    loops = (x for x in computation.instructions if x.opcode == "while" and not x.has_side_effect)
    results = {loop: new for loop in loops if (new := _transposed_results(loop, costs))}
    parts = (
        x for x in computation.instructions if x.opcode == "get_tuple_element" and producer(x) in results
    )
    return replace_values(computation, {x: results[producer(x)][x.attributes.index] for x in parts})
