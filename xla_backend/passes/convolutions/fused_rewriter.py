"""Folds a scale, a bias, a side input and an activation into forward calls. It changes no bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transfer.element_type import ElementType
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.base import ComputationPass

_COMMUTATIVE = ("add", "maximum", "minimum", "multiply")
_WITH_COEFFICIENT = ("clipped_relu", "elu", "swish")
_LONGEST_ACTIVATION = 9
"""The most ops in any pattern, which ends the search."""

Activations = Mapping[str, Callable[[Instruction, float], Instruction]]


def _number(value: Instruction) -> float | None:
    """The finite number that all elements equal. Negative zero counts as none, since it compares as zero."""
    splat = traits.splat_value(value)
    if splat is None or not math.isfinite(splat) or (splat == 0 and math.copysign(1, splat) < 0):
        return None
    return float(splat)


def _is_same(actual: Instruction, pattern: Instruction, x: Instruction) -> bool:
    """Whether two short expressions of `x` are the same."""
    if pattern is x or actual is x:
        return pattern is actual
    if (number := _number(pattern)) is not None:
        return _number(actual) == number
    if (actual.opcode, actual.attributes) != (pattern.opcode, pattern.attributes):
        return False
    orders = [actual.operands, actual.operands[::-1]] if actual.opcode in _COMMUTATIVE else [actual.operands]
    pairings = (zip(order, pattern.operands, strict=True) for order in orders)
    return any(all(_is_same(*pair, x) for pair in pairs) for pairs in pairings)


class EpilogueMatcher:
    """Finds the ops after a convolution or product that its call can take in.

    It grows one call at a time along its users. `value` is the last op that the call has taken in, and
    `fields` are the changes to its config.
    """

    def __init__(self, computation: Computation, activations: Activations) -> None:
        self.activations = activations
        self.users = computation.users()
        self.results = set(computation.results)
        self.positions = {x: number for number, x in enumerate(computation.instructions)}
        self.epochs = traits.epochs(computation)
        self.taken: set[Instruction] = set()
        self.value = computation.instructions[0]
        self.fields: dict[str, Any] = {}

    def _free_users(self, value: Instruction) -> list[Instruction]:
        """All users, if each is elementwise, in no other call, and not behind a barrier."""
        users = self.users[value]
        are_free = all(
            x.opcode in opcodes.ELEMENTWISE and x not in self.taken and self.epochs[x] == self.epochs[value]
            for x in users
        )
        return users if are_free and value not in self.results else []

    def _operand_beside(self, opcode: str) -> Instruction | None:
        """The other operand of the only user of `value`, if that is such an op."""
        users = self._free_users(self.value)
        if len(users) != 1 or users[0].opcode != opcode:
            return None
        return next((x for x in users[0].operands if x is not self.value), None)

    def _take(self, **fields: Any) -> None:
        (self.value,) = self.users[self.value]
        self.taken.add(self.value)
        self.fields |= fields

    def _scaled(self, side_input: Instruction) -> tuple[Instruction, float]:
        if side_input.opcode == "multiply" and len(self.users[side_input]) == 1:
            for operand, factor in (side_input.operands, side_input.operands[::-1]):
                if (number := _number(factor)) and side_input not in self.taken:
                    self.taken.add(side_input)
                    return operand, number
        return side_input, 1.0

    def _closed_expressions(self) -> Iterator[list[Instruction]]:
        """Ever longer runs of ops after `value`, of which only the last one has other users."""
        members: list[Instruction] = []
        pending = list(self._free_users(self.value))
        while pending and len(members) < _LONGEST_ACTIVATION:
            members.append(min(pending, key=self.positions.__getitem__))
            pending.remove(members[-1])
            if not pending:
                yield members
            users = self._free_users(members[-1])
            if not users:
                return
            pending += [user for user in users if user not in pending]

    def _take_activation(self) -> None:
        best = None
        for members in self._closed_expressions():
            numbers = (_number(operand) for member in members for operand in member.operands)
            coefficients = {1.0, *(number for number in numbers if number is not None)}
            for name, activation in self.activations.items():
                for coefficient in sorted(coefficients) if name in _WITH_COEFFICIENT else [0.0]:
                    if _is_same(members[-1], activation(self.value, coefficient), self.value):
                        best = list(members), {"activation": name, "coefficient": coefficient}
        if best:
            self.taken.update(best[0])
            self.value = best[0][-1]
            self.fields |= best[1]

    def _take_bias(self, feature: int) -> list[Instruction]:
        """Takes in the addition of a vector along the features, if that comes next, and gives the vector."""
        addend = self._operand_beside("add")
        if addend is None or addend.opcode != "broadcast_in_dim":
            return []
        (bias,) = addend.operands
        mapping = addend.attributes.broadcast_dimensions
        if mapping != (feature,) or bias.dimensions != (addend.dimensions[feature],):
            return []
        self._take(has_bias=True)
        return [bias]

    def match_scales(
        self, product: Instruction, types: Collection[ElementType]
    ) -> tuple[Instruction, list[Instruction]]:
        """The last of a product's multiplications by scalars and conversions to `types`, and the scalars."""
        self.value = product
        scales: list[Instruction] = []
        while len(users := self._free_users(self.value)) == 1:
            factor = self._operand_beside("multiply")
            if factor and factor.opcode == "broadcast_in_dim" and factor.operands[0].shape.element_count == 1:
                scales += factor.operands
            elif users[0].opcode != "convert" or users[0].element_type not in types:
                break
            self._take()
        return self.value, scales

    def match_product(self, product: Instruction) -> tuple[Instruction, list[Instruction], dict[str, Any]]:
        """As `match`, for a matrix product: only a bias along its last dimension, and an activation."""
        self.value = product
        self.fields = {}
        extras = self._take_bias(product.rank - 1)
        self._take_activation()
        return self.value, extras, self.fields

    def match(self, result: Instruction) -> tuple[Instruction, list[Instruction], dict[str, Any]]:
        """The last op to fold in, the further operands and the changes to the call's configuration."""
        self.value = result
        self.fields = {}
        # A scale of 0 stays outside, since a library may then skip what it scales, NaNs included.
        factor = self._operand_beside("multiply")
        if factor is not None and (scale := _number(factor)):
            self._take(result_scale=scale)
        extras = self._take_bias(result.operands[0].attributes.convolution.y_order[1])
        addend = self._operand_beside("add")
        if addend is not None and addend.opcode != "broadcast_in_dim":
            side_input, scale = self._scaled(addend)
            extras.append(side_input)
            self._take(side_input_scale=scale)
        self._take_activation()
        return self.value, extras, self.fields


@dataclass(frozen=True)
class FusedConvolutionRewriter(ComputationPass):
    """Makes forward calls fused ones, with the activations that the library has."""

    activations: tuple[str, ...] = tuple(calls.ACTIVATIONS)
    fuses_groups: bool = True

    def run_on(self, computation: Computation) -> Computation:
        forward = [
            x
            for x in computation.instructions
            if x.opcode == "convolution_call"
            and x.name == calls.FORWARD
            and calls.result_type(x).is_float
            and (self.fuses_groups or x.attributes.convolution.groups == 1)
        ]
        if not forward:
            return computation
        matcher = EpilogueMatcher(computation, {name: calls.ACTIVATIONS[name] for name in self.activations})
        replaced = {}
        # Where two convolutions are added, the later one takes the earlier as its side input.
        for call in reversed(forward):
            if len(matcher.users[call]) == 1:
                last, extras, fields = matcher.match(matcher.users[call][0])
                if fields:
                    extended = calls.changed(call, [*call.operands, *extras], **fields)
                    fused = extended.changed(call_target_name=calls.BIAS_ACTIVATION_FORWARD)
                    replaced[last] = ops.get_tuple_element(fused, 0)
        return substitute(computation, replaced)
