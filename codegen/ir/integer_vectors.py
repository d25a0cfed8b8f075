"""Other spellings of some ops on vectors, for a target with `integer_vector_bytes`, where LLVM does badly.

Each function gives None where the op is best left as it is.
"""

from __future__ import annotations

import itertools

from codegen.ir.nodes import Value
from codegen.ir.types import Type


def binary(op: str, left: Value, right: Value) -> Value | None:
    builder = left.builder
    lanes = left.type.lanes
    if op == "add" and right.op == "convert" and right.operands[0].type.kind == "bool":
        # It becomes one predicated addition, where the mask's ones and zeros would take three registers.
        return builder.select(right.operands[0], left + 1, left)
    if op in ("divide", "remainder") and (right.op != "constant" or lanes % 4):
        # LLVM would hold two lanes in 64 bits each, and call a support routine to divide those.
        pairs = ([builder.extract(x, lane) for x in (left, right)] for lane in range(lanes))
        return builder.pack([builder.binary(op, *pair) for pair in pairs])
    return None


def convert(value: Value, type: Type) -> Value | None:
    """Widen a register at a time. For Helium, LLVM never returns from widening some shuffles at once."""
    builder = value.builder
    lanes = builder.target.integer_vector_bytes // type.element_bytes
    if not value.type.bits < type.bits < 64 or type.lanes <= lanes or value.op == "load":
        return None
    pieces = [
        builder.shuffle(value, [min(start + lane, type.lanes - 1) for lane in range(lanes)]).convert(type)
        for start in range(0, type.lanes, lanes)
    ]
    while len(pieces) > 1:
        pairs = itertools.zip_longest(pieces[::2], pieces[1::2])
        pieces = [builder.shuffle(low, range(2 * low.type.lanes), high) for low, high in pairs]
    return builder.shuffle(pieces[0], range(type.lanes))
