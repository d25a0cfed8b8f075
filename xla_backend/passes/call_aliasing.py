"""Lets a call that was not inlined update its operands in place, as its body would have."""

from __future__ import annotations

import functools

from xla_backend.buffers.liveness import Liveness, in_place_pairs
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass


def _aliases_of(callee: Computation) -> tuple[tuple[int, int], ...]:
    return tuple(in_place_pairs([Liveness(callee)]).items())


class CallAliasing(ComputationPass):
    """Gives each `call` of a fused module its `aliases`, which all calls of a computation share."""

    def run_on(self, computation: Computation) -> Computation:
        if "call" not in computation.opcodes:
            return computation
        aliases_of = functools.cache(_aliases_of)

        def aliased(x: Instruction) -> Instruction | None:
            aliases = aliases_of(*x.computations) if x.opcode == "call" else x.attributes.aliases
            return None if aliases == x.attributes.aliases else x.changed(aliases=aliases)

        return rewrite(computation, aliased)
