"""Finds what a function really computes, since C compilers warn about the rest."""

from __future__ import annotations

from collections import defaultdict

from codegen.ir.nodes import Block, Value, Variable

_ASSIGNMENTS = frozenset({"declare", "set"})
_EFFECTS_WITH_RESULTS = frozenset(
    {"call", "call_indirect", "atomic_load", "atomic_update", "compare_exchange"}
)


def has_effect(value: Value) -> bool:
    """Whether the instruction must stay even if nothing uses it."""
    if value.type.kind == "void":
        return value.op not in _ASSIGNMENTS
    return value.op in _EFFECTS_WITH_RESULTS


def needed_values(body: Block) -> set[Value]:
    """The values and the assignments that some effect depends on."""
    assignments: dict[Variable, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for value in body.walk():
        if value.op in _ASSIGNMENTS:
            assignments[value.attribute].append(value)
        elif has_effect(value):
            pending += value.operands
    needed = set()
    while pending:
        value = pending.pop()
        if value not in needed:
            needed.add(value)
            pending += assignments.pop(value.attribute, ()) if value.op == "get" else value.operands
    return needed
