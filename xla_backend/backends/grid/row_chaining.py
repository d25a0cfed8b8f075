"""Joins a row reduction and the fusions that go on with its rows into a `call`, which is one kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.grid.rows import can_run
from codegen.targets.costs.passes import PassCosts
from codegen.targets.grid import Grid
from codegen.tensor.problems import RowChain
from xla_backend.backends.kernel_cache import StepProblem
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering.fusion import FusionLowering, origin, row_chain
from xla_backend.passes.base import ComputationPass

_VIEWS = ("get_tuple_element", "reshape")

Chain = tuple[Instruction, ...]
"""Fusions in their order, of which the first reduces rows."""


def lower_chain(body: Computation, costs: PassCosts) -> StepProblem[RowChain]:
    """The problem of a call that this pass made."""
    lowerings = [FusionLowering(x, costs) for x in body.instructions if x.opcode == "fusion"]
    chain = row_chain(lowerings, body.results)
    positions = {buffer: position for position, buffer in enumerate(chain.outputs, len(body.parameters))}
    for lowering in lowerings:
        for buffer, operand in zip(lowering.operands, lowering.fusion.operands, strict=True):
            if buffer not in chain.sources:
                positions[buffer] = body.parameters.index(origin(operand)[0])
    return StepProblem(chain, positions)


def _call(
    chain: Chain, outputs: Sequence[Instruction], replaced: dict[Instruction, Instruction]
) -> Instruction:
    """A call that computes the chain's outputs, from what has replaced its operands."""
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
    return call.changed(location=chain[0].location)


@dataclass(frozen=True)
class RowChaining(ComputationPass):
    """Chains a computation's fusions, but no reduction so small that it will share a kernel anyway."""

    grid: Grid

    def enters(self, instruction: Instruction) -> bool:
        return instruction.opcode in ("case", "while")

    def _chains(self, computation: Computation) -> list[Chain]:
        """Find them. Each runs in the place of its last fusion, so it ends once anything else needs it."""
        costs = self.grid.costs.steps
        lower = functools.cache(lambda fusion: FusionLowering(fusion, self.grid.costs.passes))
        positions = {instruction: number for number, instruction in enumerate(computation.instructions)}
        growing: list[Chain] = []
        finished: list[Chain] = []

        def is_valid(chain: Chain) -> bool:
            operands = sum(len(x.operands) for x in chain)
            is_short = len(chain) <= costs.most_chained_fusions and operands <= costs.most_chained_operands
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
            reduced = hero.operands[0].shape.element_count if hero and is_reduction else 0
            if reduced > costs.most_merged_points and is_valid((x,)):
                growing.append((x,))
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
                replaced[x] = _call(chain, [ops.get_tuple_element(*y) for y in outputs[chain]], replaced)
            elif x.opcode in _VIEWS and origin(x) in outputs[chain]:
                postponed[chain].append(x)
            while chain[-1] in replaced and postponed[chain]:
                view = postponed[chain].pop()
                whole = ops.get_tuple_element(replaced[chain[-1]], list(outputs[chain]).index(origin(view)))
                replaced[view] = ops.reshape(whole, view.dimensions)
        results = [replaced[result] for result in computation.results]
        return Computation(computation.parameters, results, replaced.values())
