"""Runs the passes that a backend writes, which are functions from an instruction to its replacement."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from xla_backend.hlo.ir import Computation, Instruction, post_order
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass, HloPass
from xla_backend.support.errors import InvalidArgumentError

PassFunction = Callable[[Instruction], Instruction | None]


@dataclass(frozen=True)
class OwnPass(ComputationPass):
    """A backend's function as a pass. It sees each op on arrays once, operands first.

    It sees neither what it has built itself, nor ops with side effects, which a replacement would lose.
    """

    function: PassFunction

    @property
    def name(self) -> str:
        return re.sub(r"[^\w-]", "", getattr(self.function, "__name__", type(self.function).__name__))

    def run_on(self, computation: Computation) -> Computation:
        seen = set(computation.parameters)

        def apply_once(instruction: Instruction) -> Instruction | None:
            is_skipped = instruction in seen or instruction.has_side_effect
            seen.add(instruction)
            replacement = None if is_skipped else self.function(instruction)
            if replacement is None:
                return None
            if not isinstance(replacement, Instruction) or replacement.shape != instruction.shape:
                raise InvalidArgumentError(
                    f"the pass {self.name} must give None or an instruction of the same shape "
                    f"for {instruction!r}, not {replacement!r}"
                )
            built = list(post_order([replacement], seen))
            seen.update(built)
            if not any(instruction in x.operands for x in built):
                return replacement
            # The traversal redirects every use of a replaced op, so what builds on the op gets a copy of it.
            copies = {instruction: instruction.with_operands(instruction.operands)}
            for x in built:
                copies[x] = x.with_operands([copies.get(operand, operand) for operand in x.operands])
            seen.update(copies.values())
            return copies[replacement]

        return rewrite(computation, apply_once)


def own_passes(passes: Iterable[PassFunction | HloPass]) -> list[HloPass]:
    return [x if isinstance(x, HloPass) else OwnPass(x) for x in passes]
