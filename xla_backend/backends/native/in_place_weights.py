"""Lays constant weights out for the products of targets that save memory, which read them where they are."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any, NamedTuple

from codegen.simd.products.in_place.plan import summing_units
from codegen.simd.products.in_place.schedule import runs_in_place
from codegen.targets.target import Target
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import substitute
from xla_backend.lowering import types
from xla_backend.lowering.products import formats_of
from xla_backend.passes.base import ComputationPass

Permutation = tuple[int, ...]


class _Wish(NamedTuple):
    """A product, and the order in which it would read the dimensions of one operand."""

    product: Instruction
    number: int
    order: Permutation


def _filter_order(call: Instruction, has_terms_last: bool) -> Permutation:
    config = call.attributes.convolution
    outputs, inputs, *taps = config.w_order
    features, channels = calls.sizes(call)["w"][:2]
    if channels == 1 and features == config.groups > 1:
        return (*taps, inputs, outputs)
    kept, summed = (inputs, outputs) if call.name == calls.BACKWARD_INPUT else (outputs, inputs)
    return (kept, *taps, summed) if has_terms_last else (*taps, summed, kept)


def _wishes(product: Instruction, target: Target) -> list[_Wish]:
    sums = types.register_type(product.result_shapes[0].element_type)
    if not runs_in_place(sums, target):
        return []
    has_terms_last = bool(summing_units(sums, formats_of(product), False, target))
    if product.opcode == "convolution_call":
        has_filter = calls.roles(product)[1] == "w"
        return [_Wish(product, 1, _filter_order(product, has_terms_last))] if has_filter else []
    orders = ((*side.batching, *side.free, *side.contracting) for side in dot_sides(product))
    return [_Wish(product, *pair) for pair in enumerate(orders)] if has_terms_last else []


def _granted(product: Instruction, wish: _Wish, weights: Instruction) -> Instruction:
    """The product on weights whose dimensions are in the order that it wished for."""
    operands = list(product.operands)
    operands[wish.number] = weights
    if product.opcode == "convolution_call":
        w_order = tuple(map(wish.order.index, product.attributes.convolution.w_order))
        return calls.changed(product, operands, w_order=w_order)
    names = [f"{('lhs', 'rhs')[wish.number]}_{kind}_dimensions" for kind in ("batching", "contracting")]
    moved: dict[str, Any] = {name: tuple(map(wish.order.index, product.attributes[name])) for name in names}
    return product.changed(operands=operands, **moved)


@dataclass(frozen=True)
class InPlaceWeightLayout(ComputationPass):
    """Puts a sum's terms next to each other where a unit takes several, and a filter's taps in their order.

    Weights that something else reads too stay as they are, so that no program grows.
    """

    target: Target

    def run_on(self, computation: Computation) -> Computation:
        users = computation.users()
        wishes = collections.defaultdict(list)
        for product in computation.instructions:
            if product.opcode in ("convolution_call", "dot_general"):
                for wish in _wishes(product, self.target):
                    wishes[product.operands[wish.number]].append(wish)
        replaced: dict[Instruction, Instruction] = {}
        for weights, own in wishes.items():
            source = weights
            while (
                source.opcode in ("reshape", "reverse", "transpose") and len(users[source.operands[0]]) == 1
            ):
                source = source.operands[0]
            are_agreed = len({wish.order for wish in own}) == 1 and len(own) == len(users[weights])
            moved = ops.transpose(weights, own[0].order)
            if source.opcode == "constant" and are_agreed and moved is not source:
                laid_out = ops.constant(evaluate_constant(moved))
                for wish in own:
                    replaced[wish.product] = _granted(
                        replaced.get(wish.product, wish.product), wish, laid_out
                    )
        return substitute(computation, replaced) if replaced else computation
