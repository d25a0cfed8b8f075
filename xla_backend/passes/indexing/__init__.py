"""Makes reading or writing a few elements of an array cost a few elements, however the program spells it."""

from __future__ import annotations

from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.algebraic_simplifier import AlgebraicSimplifier
from xla_backend.passes.base import ComputationPass, with_entry
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination

_TOUCH_PARTS = frozenset({"dynamic_slice", "dynamic_update_slice", "gather", "pad", "scatter", "slice"})


def _is_masked_by_equality(value: Instruction) -> bool:
    return value.opcode == "select" and value.operands[0].attributes.get("comparison_direction") == "EQ"


def _touches_part(instruction: Instruction) -> bool:
    if instruction.opcode not in _TOUCH_PARTS:
        return instruction.opcode == "reduce" and _is_masked_by_equality(instruction.operands[0])
    is_small = traits.is_small(instruction.operands[0]) and traits.is_small(instruction)
    return not is_small or bool(traits.in_place_operands(instruction))


@dataclass(frozen=True)
class SparseIndexing(ComputationPass):
    """Takes a simplified module, and leaves it so."""

    simplifier: AlgebraicSimplifier

    @property
    def costs(self) -> PassCosts:
        return self.simplifier.costs

    def run(self, module: Module) -> Module:
        if not any(map(_touches_part, module.entry.walk())):
            return module
        from xla_backend.passes.indexing.sums import sink_sums  # Few small programs need to load it.

        return super().run(with_entry(module, sink_sums(module.entry, self.costs)))

    def run_on(self, computation: Computation) -> Computation:
        from xla_backend.passes.indexing.columns import transpose_column_carries
        from xla_backend.passes.indexing.masks import pick_from_masked_sums
        from xla_backend.passes.indexing.ordering import read_before_updates
        from xla_backend.passes.indexing.reads import narrow_reads
        from xla_backend.passes.indexing.updates import lift_updates

        changed = transpose_column_carries(computation, self.costs)
        changed = pick_from_masked_sums(changed, self.costs)
        changed = narrow_reads(lift_updates(changed, self.costs), self.costs)
        if changed is not computation:
            changed = CommonSubexpressionElimination().run_on(rewrite(changed, self.simplifier.rewrite))
        return read_before_updates(changed, self.costs)
