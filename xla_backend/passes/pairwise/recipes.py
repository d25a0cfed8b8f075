"""Finds the large arrays that are cheap to remake, and states each as a *formula* of small *leaves*."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.passes.pairwise.seeds import VIEWS, fold_kind, is_short_product, is_short_sum

_POINTWISE = opcodes.ELEMENTWISE | VIEWS | {"iota"}


class Recipe(NamedTuple):
    """What a value can be remade from."""

    leaves: frozenset[Instruction]
    spared_bytes: int = 0
    """The size of the largest array on the way."""
    has_product: bool = False
    """Whether a short product or sum lies on the way."""


class Formula(NamedTuple):
    """A computation with one result, and its arguments."""

    computation: Computation
    leaves: list[Instruction]


def kind_of(value: Instruction) -> Hashable:
    """What an op shares with its copies in other computations."""
    return value.opcode, value.shape, *(x.shape for x in value.operands)


def unshaped(value: Instruction) -> Instruction:
    """The earliest array that has the same elements in the same order."""
    while value.opcode in ("broadcast_in_dim", "reshape"):
        places = value.attributes.get("broadcast_dimensions", ())
        if value.shape.element_count != value.operands[0].shape.element_count or list(places) != sorted(
            places
        ):
            break
        (value,) = value.operands
    return value


def maker_of(value: Instruction) -> Instruction:
    """The op of which the value is a result."""
    return value.operands[0] if value.opcode == "get_tuple_element" else value


def _bytes(values: Iterable[Instruction]) -> int:
    return sum(x.shape.byte_size for x in values)


class Recipes:
    """Those of one computation. Its `lasting` values take memory anyway, and `refused` kinds are stored."""

    def __init__(
        self, costs: PassCosts, lasting: Iterable[Instruction], refused: Container[Hashable]
    ) -> None:
        self._costs = costs
        self._lasting = frozenset(lasting)
        self._refused = refused
        self._known: dict[Instruction, Recipe | None] = {}

    def of(self, value: Instruction) -> Recipe | None:
        """The recipe of an array that is large enough to be over pairs, and is no mere vector beside them."""
        if value.shape.element_count < max(self._costs.fewest_pairs, 2):
            return None
        value = unshaped(value)
        for x in list(post_order([value], self._known)):
            self._known[x] = None if x.shape.is_tuple else self._recipe(x)
        recipe = self._known[value]
        if recipe and all(x.shape.element_count <= value.shape.element_count for x in recipe.leaves):
            return recipe
        return None

    def formula(self, value: Instruction) -> Formula:
        """That of a value with a recipe. It gives the elements in their order, but in any shape."""
        recipe = self.of(value)
        assert recipe is not None
        value = unshaped(value)
        steps = list(post_order([value], recipe.leaves))
        leaves = list(dict.fromkeys(x for step in steps for x in step.operands if x in recipe.leaves))
        copies = {x: ops.parameter(x.shape) for x in leaves}
        for x in steps:
            copy = x.with_operands(copies[operand] for operand in x.operands)
            # With one spelling of each reshape, formulas that came different ways are still equal.
            copies[x] = copy if unshaped(copy) is copy else ops.reshape(unshaped(copy), x.dimensions)
        return Formula(Computation([copies[x] for x in leaves], [copies[value]]), leaves)

    def _recipe(self, value: Instruction) -> Recipe | None:
        op, size = maker_of(value), value.shape.byte_size
        if not size or kind_of(value) in self._refused:
            return None
        if op.opcode == "constant":
            return Recipe(frozenset()) if traits.is_small(op) else None
        if op.opcode == "tiled_call":
            return Recipe(frozenset(op.operands), size)
        if is_short_product(op, self._costs):
            is_compact = _bytes(op.operands) * self._costs.least_remade_gain <= size
            return Recipe(frozenset(op.operands), size, has_product=True) if is_compact else None
        if op.opcode not in _POINTWISE and op.opcode != "reduce":
            return None
        parts = [self._known[x] or Recipe(frozenset([unshaped(x)])) for x in op.operands]
        is_sum = is_short_sum(value, self._costs)
        has_product = is_sum or any(x.has_product for x in parts)
        # A maximum is remade with its scores, so that it bounds them however the new place rounds them.
        if op.opcode == "reduce" and not (is_sum or (has_product and fold_kind(op) == "maximum")):
            return None
        leaves = frozenset().union(*(x.leaves for x in parts))
        spared = max([size, *(x.spared_bytes for x in parts)])
        added = _bytes(leaves - self._lasting if has_product else leaves)
        return (
            Recipe(leaves, spared, has_product) if added * self._costs.least_remade_gain <= spared else None
        )
