"""Joins a row reduction and the fusions that go on with its rows into a `call`, which is one kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.grid.rows import can_run
from codegen.targets.grid import Grid
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering.fusion import FusionLowering
from xla_backend.lowering.row_chain import origin, row_chain
from xla_backend.passes.base import ComputationPass

_MOST_FUSIONS = 8
_MOST_OPERANDS = 32
_VIEWS = ("get_tuple_element", "reshape")

Chain = tuple[Instruction, ...]


def _call(
    chain: Chain, outputs: Sequence[Instruction], replaced: dict[Instruction, Instruction]
) -> Instruction:
    parameters: dict[Instruction, Instruction] = {}
    copies: dict[Instruction, Instruction] = {}

    def inside(value: Instruction) -> Instruction:
        fusion, number = origin(value)
        if fusion in copies:
            return ops.reshape(ops.get_tuple_element(copies[fusion], number), value.dimensions)
        return parameters.setdefault(value, ops.parameter(value.shape))

    for fusion in chain:
        copies[fusion] = fusion.with_operands(map(inside, fusion.operands))
    body = Computation(parameters.values(), map(inside, outputs), copies.values())
    call = ops.call(body, [replaced[operand] for operand in parameters])
    call.location = chain[0].location
    return call


@dataclass(frozen=True)
class RowChaining(ComputationPass):
    """It runs on fused computations."""

    grid: Grid
    fewest_elements: int
    """Smaller reductions are left alone."""

    def enters(self, instruction: Instruction) -> bool:
        return instruction.opcode in ("case", "while")

    def _chains(self, computation: Computation) -> list[Chain]:
        """A chain runs in the place of its last fusion, so it stops growing once anything else needs it."""
        lower = functools.cache(FusionLowering)
        positions = {instruction: number for number, instruction in enumerate(computation.instructions)}
        growing: list[Chain] = []
        finished: list[Chain] = []

        def is_valid(chain: Chain) -> bool:
            is_short = len(chain) <= _MOST_FUSIONS and sum(len(x.operands) for x in chain) <= _MOST_OPERANDS
            return is_short and can_run(row_chain(list(map(lower, chain))), self.grid)

        for x in computation.instructions:
            if x.opcode in (*_VIEWS, "constant", "parameter"):
                continue
            producers = {origin(operand)[0] for operand in x.operands}
            is_fence = x.opcode not in ("fusion", "reinterpret")
            feeding = [chain for chain in growing if is_fence or not producers.isdisjoint(chain)]
            growing = [chain for chain in growing if chain not in feeding]
            hero = traits.hero_of(x) if x.opcode == "fusion" else x
            is_reduction = hero is not None and hero.opcode == "reduce"
            joined = (*sorted((y for chain in feeding for y in chain), key=positions.__getitem__), x)
            if feeding and (hero is None or is_reduction) and is_valid(joined):
                growing.append(joined)
                continue
            finished += feeding
            if hero and is_reduction and hero.operands[0].shape.element_count >= self.fewest_elements:
                growing += [(x,)] if is_valid((x,)) else []
        return [chain for chain in (*finished, *growing) if len(chain) > 1]

    def run_on(self, computation: Computation) -> Computation:
        chains = self._chains(computation)
        if not chains:
            return computation
        chain_of = {fusion: chain for chain in chains for fusion in chain}
        outputs: dict[Chain, dict[tuple[Instruction, int], None]] = {chain: {} for chain in chains}
        uses = [(x, y) for x in computation.instructions if x.opcode not in _VIEWS for y in x.operands]
        for user, value in [*uses, *((None, result) for result in computation.results)]:
            chain = chain_of.get(origin(value)[0])
            if chain and user not in chain:
                outputs[chain][origin(value)] = None
        replaced = {parameter: parameter for parameter in computation.parameters}
        postponed: dict[Chain, list[Instruction]] = {chain: [] for chain in chains}
        for x in computation.instructions[len(computation.parameters) :]:
            chain = chain_of.get(origin(x)[0])
            if chain is None:
                replaced[x] = x.with_operands([replaced[operand] for operand in x.operands])
                continue
            if x is chain[-1]:
                call = _call(chain, [ops.get_tuple_element(*output) for output in outputs[chain]], replaced)
                replaced[x] = call
            elif x.opcode in _VIEWS and origin(x) in outputs[chain]:
                postponed[chain].append(x)
            while chain[-1] in replaced and postponed[chain]:
                view = postponed[chain].pop()
                whole = ops.get_tuple_element(replaced[chain[-1]], list(outputs[chain]).index(origin(view)))
                replaced[view] = ops.reshape(whole, view.dimensions)
        results = [replaced[result] for result in computation.results]
        return Computation(computation.parameters, results, replaced.values())
