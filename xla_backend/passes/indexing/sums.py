"""Moves a sum into the loop or branch that makes its sparse terms, so that they can be added in place there.

The gradient of a read inside an inner loop or a `cond` leaves it as a whole array, which is nearly all zeros.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.fusion.work import producer
from xla_backend.passes.indexing.replacement import replace_values

Users = Mapping[Instruction, Sequence[Instruction]]
_KEEP_ZEROS = frozenset({"convert", "negate", "reshape", "reverse", "slice", "transpose"})


def _users(computation: Computation) -> Users:
    """One entry for each use, in which a result uses itself."""
    users: dict[Instruction, list[Instruction]] = {x: [] for x in computation.instructions}
    for x in computation.instructions:
        for operand in x.operands:
            users[operand].append(x)
    for result in computation.results:
        users[result].append(result)
    return users


def _terms(total: Instruction, users: Users) -> list[Instruction]:
    """The terms of a sum, in order, as far as nothing else uses its partial sums."""
    terms, pending = [], [total]
    while pending:
        x = pending.pop()
        if x.opcode == "add" and (x is total or len(users[x]) == 1):
            pending += x.operands[::-1]
        else:
            terms.append(x)
    return terms


def _sum(terms: Sequence[Instruction]) -> Instruction:
    needed = [term for term in terms if not traits.is_zero(term)] or terms[:1]
    return functools.reduce(functools.partial(ops.elementwise, "add"), needed)


class _Sinker:
    def __init__(self, costs: PassCosts) -> None:
        self.costs = costs
        self.sparse_values = functools.cache(self._sparse_values)
        self.users = functools.cache(_users)
        self.sunk = functools.cache(self._sunk)

    def _sparse_values(self, computation: Computation) -> set[Instruction]:
        """The values that are zero but for a few elements."""
        found: set[Instruction] = set()
        for x in computation.instructions:
            if not x.shape.is_tuple and not traits.is_small(x) and self._is_sparse(x, found):
                found.add(x)
        return found

    def _is_sparse(self, x: Instruction, found: Collection[Instruction]) -> bool:
        if x.opcode in ("add", "subtract", "select"):
            return all(operand in found for operand in x.operands[-2:])
        if x.opcode == "multiply":
            factors = [traits.splat_value(operand) for operand in x.operands if operand not in found]
            return len(factors) == 1 and factors[0] is not None and math.isfinite(factors[0])
        if x.opcode == "pad":
            is_little = traits.pads_little_with_zeros(x, self.costs.sparse_divisor, 0)
            return is_little or (x.operands[0] in found and traits.is_zero(x.operands[1]))
        maker = producer(x)
        if maker.opcode == "case":
            return not any(self._dense_counts(maker, [x.attributes.index]))
        if maker.opcode == "while":
            return maker.operands[x.attributes.index] in found and self._accumulates(
                maker, x.attributes.index
            )
        if len(traits.in_place_operands(maker)) == 1:
            is_part = traits.new_values(maker).shape.element_count < x.shape.element_count
            return is_part and maker.operands[0] in found
        return x.operands[0] in found if x.opcode in _KEEP_ZEROS else traits.is_zero(x)

    def _dense_counts(self, case: Instruction, numbers: Sequence[int]) -> list[int]:
        """In each branch, how many of some results are not sparse."""
        return [sum(x.results[n] not in self.sparse_values(x) for n in numbers) for x in case.computations]

    def _accumulates(self, loop: Instruction, number: int) -> bool:
        """Whether all that a loop does with a carry is to add sparse terms to it."""
        condition, body = loop.computations
        users = self.users(body)
        carry, total = body.parameters[number], body.results[number]
        is_private = len(users[carry]) == len(users[total]) == 1
        if not is_private or self.users(condition)[condition.parameters[number]]:
            return False
        return [x for x in _terms(total, users) if x not in self.sparse_values(body)] == [carry]

    def _sunk(self, computation: Computation) -> Computation:
        """Sinks the sums of a computation, and then those of the computations in it."""
        if not any(x.opcode in opcodes.CONTROL_FLOW for x in computation.instructions):
            return computation
        computation = replace_values(computation, self._replacements(computation))

        def nested(x: Instruction) -> Sequence[Computation]:
            return (
                list(map(self.sunk, x.computations)) if x.opcode in opcodes.CONTROL_FLOW else x.computations
            )

        return rewrite(computation, lambda _: None, nested)

    def _replacements(self, computation: Computation) -> dict[Instruction, Instruction]:
        sums = [x for x in computation.instructions if x.opcode == "add" and not traits.is_small(x)]
        if not any(producer(term).opcode in ("case", "while") for x in sums for term in x.operands):
            return {}
        users = self.users(computation)
        positions = {x: number for number, x in enumerate(computation.instructions)}
        replaced: dict[Instruction, Instruction] = {}
        for total in sums:
            if len(users[total]) > 1 or users[total][0].opcode != "add" or users[total][0] is total:
                terms = sorted(_terms(total, users), key=lambda x: positions[producer(x)])
                groups = [list(group) for _, group in itertools.groupby(terms, producer)]
                # With three dense terms, another order would round differently.
                if sum(self._dense_count(group, computation) for group in groups) <= 2:
                    self._sink(total, groups, computation, replaced)
        return replaced

    def _dense_count(self, group: Sequence[Instruction], computation: Computation) -> int:
        """How many terms that one op makes can be dense at once."""
        if producer(group[0]).opcode == "case":
            return max(self._dense_counts(group[0].operands[0], [x.attributes.index for x in group]))
        return sum(x not in self.sparse_values(computation) for x in group)

    def _sink(
        self,
        total: Instruction,
        groups: Sequence[list[Instruction]],
        computation: Computation,
        replaced: dict[Instruction, Instruction],
    ) -> None:
        """Adds the terms in the order in which they are made. A call of sparse ones takes the sum so far."""
        running: list[Instruction] = []
        has_changed = False
        for group in groups:
            call = producer(group[0])
            is_private = all(len(self.users(computation)[x]) == 1 for x in group)
            dense_count = self._dense_count(group, computation)
            addends = [] if dense_count else running
            joined = group if call.opcode == "case" and dense_count <= 1 else group[:1]
            if call.opcode in ("case", "while") and is_private and len(addends) + len(joined) > 1:
                numbers = [x.attributes.index for x in joined]
                replaced[call] = _with_sum(replaced.get(call, call), numbers, addends)
                group, running = [group[0], *group[len(joined) :]], running[len(addends) :]
                has_changed = True
            running = [_sum([*running, *group])]
        if has_changed:
            replaced[total] = running[0]


def _with_sum(call: Instruction, numbers: Sequence[int], addends: Sequence[Instruction]) -> Instruction:
    """A call whose first of some results is the sum of them all and of the addends. The others are void."""
    if call.opcode == "while":
        operands = list(call.operands)
        operands[numbers[0]] = _sum([*addends, operands[numbers[0]]])
        return call.with_operands(operands)
    branches = []
    for branch in call.computations:
        added = [ops.parameter(addend.shape) for addend in addends]
        results = [ops.constant(False) if n in numbers else x for n, x in enumerate(branch.results)]
        results[numbers[0]] = _sum([*added, *(branch.results[number] for number in numbers)])
        order = branch.instructions[len(branch.parameters) :]
        branches.append(Computation([*branch.parameters, *added], results, order))
    return ops.case(call.operands[0], branches, [*call.operands[1:], *addends]).changed(
        location=call.location
    )


def sink_sums(computation: Computation, costs: PassCosts) -> Computation:
    return _Sinker(costs).sunk(computation)
