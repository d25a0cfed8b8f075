"""The pass that brings a plane's arrays into the computations that fold them.

A gradient's forward loop stacks arrays over pairs for its backward loop, and masks are made outside both.
Here only the leaves of such arrays cross loops, branches and barriers. That stands only if `PairwiseFolding`
then stores the array nowhere, so nothing is computed twice for no gain.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import traits
from xla_backend.hlo.ir import Computation, Instruction, Module, post_order
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import HloPass, with_entry
from xla_backend.passes.loop_invariant_motion import may_start_table
from xla_backend.passes.pairwise import crossings
from xla_backend.passes.pairwise.recipes import Formula, Recipe, Recipes, kind_of
from xla_backend.passes.pairwise.rewriter import PairwiseFolding
from xla_backend.passes.pairwise.seeds import BOUNDARIES
from xla_backend.passes.pairwise.stacks import LazyStack, chained, lazy_stack, sliced
from xla_backend.passes.scans.rows import stacks_of


def _telling_kinds(formula: Computation) -> Iterator[Hashable]:
    """Those of its result and products. Where none of them is left, the formula has been folded."""
    yield kind_of(formula.results[0])
    yield from (kind_of(x) for x in formula.walk() if x.opcode == "dot_general")


class _Attempt:
    """Moves every array that has a recipe, but for those of the `refused` kinds."""

    def __init__(self, costs: PassCosts, refused: Set[Hashable]) -> None:
        self.moved: set[Hashable] = set()
        """The kinds that have to vanish."""
        self._costs = costs
        self._refused = refused
        self._done: dict[Computation, Computation] = {}

    def visit(self, computation: Computation, carries: int = 0) -> Computation:
        if computation not in self._done:
            recipes = self._recipes(computation, carries)
            first: dict[Hashable, Instruction] = {}

            def rule(x: Instruction) -> Instruction | None:
                if x.opcode in BOUNDARIES:
                    return self._sink(x, recipes) or self._enter(x) or self._lift(x)
                if x.opcode in ("dynamic_slice", "slice") and (new := sliced(x)):
                    return new
                if x.opcode == "concatenate" and (new := self._chain(x, recipes)):
                    return new
                if not self.moved or x.has_side_effect:
                    return None
                # Formulas that overlap have to share their steps again, before they move on.
                return first.setdefault((x.opcode, x.shape, x.operands, traits.attribute_key(x)), x)

            result = rewrite(computation, rule)
            self._done[computation] = self._done[result] = result
        return self._done[computation]

    def _recipes(self, computation: Computation, carries: int = 0) -> Recipes:
        return Recipes(self._costs, computation.parameters[carries:], self._refused)

    def _take(self, recipes: Recipes, value: Instruction) -> Formula:
        formula = recipes.formula(value)
        self.moved.update(_telling_kinds(formula.computation))
        return formula

    def _sink(self, call: Instruction, recipes: Recipes) -> Instruction | None:
        """A product or a table stays out of a loop, which would compute it on every trip in place of once."""
        formulas = {}
        for number in range(crossings.first_fixed_operand(call), len(call.operands)):
            recipe = recipes.of(call.operands[number])
            if recipe and not (call.opcode == "while" and self._is_costly(call.operands[number], recipe)):
                formulas[number] = self._take(recipes, call.operands[number])
        return crossings.sunk(call, formulas) if formulas else None

    def _is_costly(self, value: Instruction, recipe: Recipe) -> bool:
        steps = post_order([value], recipe.leaves)
        return recipe.has_product or any(may_start_table(x, self._costs) for x in steps)

    def _enter(self, call: Instruction) -> Instruction | None:
        carries = len(call.result_shapes) if call.opcode == "while" else 0
        computations = tuple(self.visit(x, carries) for x in call.computations)
        return None if computations == call.computations else call.with_operands(call.operands, computations)

    def _lift(self, call: Instruction) -> Instruction | None:
        if call.opcode == "while":
            return self._lift_stacks(call)
        return self._lift_results(call) if call.opcode == "case" and not call.has_side_effect else None

    def _lift_stacks(self, loop: Instruction) -> Instruction | None:
        body = loop.computations[1]
        recipes = self._recipes(body, len(body.results))
        if not any(x.opcode == "dynamic_update_slice" and recipes.of(x.operands[1]) for x in body.results):
            return None
        stacks = list(stacks_of(loop))
        formulas = {x.number: self._take(recipes, x.value) for x in stacks if recipes.of(x.value)}
        return crossings.lifted_from_loop(loop, stacks, formulas) if formulas else None

    def _lift_results(self, case: Instruction) -> Instruction | None:
        branches = [(self._recipes(x), x.results) for x in case.computations]
        numbers = [
            number
            for number in range(len(case.result_shapes))
            if all(recipes.of(results[number]) for recipes, results in branches)
        ]
        formulas = [{n: self._take(recipes, results[n]) for n in numbers} for recipes, results in branches]
        return crossings.lifted_from_branches(case, formulas) if numbers else None

    def _chain(self, concatenation: Instruction, recipes: Recipes) -> Instruction | None:
        pieces = concatenation.operands
        if concatenation.attributes.dimension or not all(map(recipes.of, pieces)):
            return None
        stack = chained([lazy_stack(x) or LazyStack(recipes.formula(x), 1) for x in pieces])
        if stack is None:
            return None
        self.moved.update(_telling_kinds(stack.formula.computation))
        return stack.array(concatenation.dimensions)


def _computations(computation: Computation) -> Iterator[Computation]:
    """Those on arrays, without the formulas of lazy stacks."""
    yield computation
    for x in computation.instructions:
        for nested in x.computations if x.opcode in BOUNDARIES else ():
            yield from _computations(nested)


@dataclass(frozen=True)
class PairwiseRemaking(HloPass):
    """Remakes large arrays where they are folded, in place of passing them there."""

    folding: PairwiseFolding
    """The pass that follows."""

    def run(self, module: Module) -> Module:
        if any(x.opcode == "tiled_call" for x in module.entry.walk()):
            return module  # It would be taken for a lazy stack.
        refused: set[Hashable] = set()
        while True:
            attempt = _Attempt(self.folding.costs, refused)
            entry = attempt.visit(module.entry)
            left = set(self._stored(entry, attempt.moved)) if attempt.moved else set()
            if left <= refused:
                return with_entry(module, entry) if attempt.moved and not left else module
            refused |= left

    def _stored(self, entry: Computation, moved: Set[Hashable]) -> Iterator[Hashable]:
        """The kinds of moved arrays that folding would leave."""
        for computation in dict.fromkeys(_computations(entry)):
            for x in computation.instructions:
                if x.opcode == "tiled_call":
                    yield from _telling_kinds(x.computations[0])
            if not moved.isdisjoint(map(kind_of, computation.instructions)):
                folded = self.folding.run_on(computation)
                yield from (kind for kind in map(kind_of, folded.instructions) if kind in moved)
