"""Puts what a rewrite has built into its computation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import append_new, substitute


def replace_values(
    computation: Computation,
    replaced: Mapping[Instruction, Instruction],
    parameters: Sequence[Instruction] | None = None,
    results: Sequence[Instruction] | None = None,
) -> Computation:
    """A copy with values replaced. New instructions take the place and the source line of the old one."""
    if not replaced:
        return computation
    known = dict.fromkeys(computation.instructions)
    for old, new in replaced.items():
        append_new(known, [new], old.location)
    order = computation.instructions[len(computation.parameters) :]
    if results is not None:
        computation = Computation(computation.parameters, results, order)
    return substitute(computation, replaced, parameters, order)
