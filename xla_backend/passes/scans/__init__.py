"""Makes loops with a known number of trips, such as recurrent networks, fit many cores.

`products` takes thin products out of a scan, and makes each once for all trips. `tiling` then gives each
thread some rows of the batch for the whole loop, if `batch_axes` finds that the rows never meet.
`remaking` spares a scan the outputs that a later one can work out from the others, and no output is filled
before its loop. To keep start-up short, each is imported only where it may apply.
"""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import ops, traits
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass, HloPass, with_entry
from xla_backend.passes.standard import cleanup_passes


def _is_pure_loop(instruction: Instruction) -> bool:
    return instruction.opcode == "while" and not instruction.has_side_effect


@dataclass(frozen=True)
class ScanProductGathering(ComputationPass):
    """Runs before products with few terms are turned into sums."""

    costs: PassCosts

    def run_on(self, computation: Computation) -> Computation:
        loops = {
            x.computations[1]
            for x in filter(_is_pure_loop, computation.instructions)
            if "dot_general" in x.computations[1].opcodes
        }
        if not loops:
            return computation
        from xla_backend.passes.scans.products import gather_products

        def gather(x: Instruction) -> Instruction | None:
            return gather_products(x, self.costs) if _is_pure_loop(x) and x.computations[1] in loops else None

        return rewrite(computation, gather)


def _stacking_loops(computation: Computation) -> list[Instruction]:
    loops = filter(_is_pure_loop, computation.instructions)
    return [x for x in loops if any(y.opcode == "dynamic_update_slice" for y in x.computations[1].results)]


@dataclass(frozen=True)
class StackRemaking(ComputationPass):
    """A gradient's first loop stacks fewer of the values that its second one needs."""

    costs: PassCosts

    def run_on(self, computation: Computation) -> Computation:
        if sum(x.opcode == "while" for x in computation.instructions) < 2:
            return computation
        from xla_backend.passes.scans.remaking import remake_stacks

        return remake_stacks(computation, _stacking_loops(computation), self.costs)


class StackAllocation(ComputationPass):
    """Starts each stack from memory that nothing has filled. No pass that merges values may follow."""

    def run_on(self, computation: Computation) -> Computation:
        if not (bodies := {x.computations[1] for x in _stacking_loops(computation)}):
            return computation
        from xla_backend.passes.scans.rows import stacks_of

        def allocated(loop: Instruction) -> Instruction | None:
            if loop.opcode != "while" or loop.computations[1] not in bodies or not _is_pure_loop(loop):
                return None
            operands = list(loop.operands)
            numbers = [x.number for x in stacks_of(loop) if _is_worth_sparing(operands[x.number])]
            arrays = ops.unpack(ops.allocate([operands[number].shape for number in numbers]))
            for number, array in zip(numbers, arrays, strict=True):
                operands[number] = array
            return loop.with_operands(operands) if numbers else None

        return rewrite(computation, allocated)


def _is_worth_sparing(start: Instruction) -> bool:
    """Whether it is a large array of one number. Any other may be memory that the loop should take over."""
    return traits.splat_value(start) is not None and not traits.is_small(start)


@dataclass(frozen=True)
class LoopTiling(HloPass):
    """Turns loops into tiled calls of loops, the outermost first."""

    costs: PassCosts
    cache_bytes: int
    """The size of the cache that is private to a core."""

    def _tiled(self, instruction: Instruction) -> Instruction | None:
        fewest = 2 * self.costs.fewest_loop_tile_elements
        if not _is_pure_loop(instruction) or all(x.element_count < fewest for x in instruction.result_shapes):
            return None
        from xla_backend.passes.scans.tiling import tile_loop

        return tile_loop(instruction, self.costs, self.cache_bytes)

    def _run_on(self, computation: Computation) -> Computation:
        if not any(x.opcode in ("case", "while") for x in computation.instructions):
            return computation
        return rewrite(
            rewrite(computation, self._tiled),
            lambda _: None,
            lambda x: map(self._run_on, x.computations) if x.opcode in ("case", "while") else x.computations,
        )

    def run(self, module: Module) -> Module:
        tiled = with_entry(module, self._run_on(module.entry))
        # One loop's results often are the next one's operands, and then stay in the tiles' order.
        for cleanup in () if tiled is module else cleanup_passes(self.costs):
            tiled = cleanup.run(tiled)
        return tiled
