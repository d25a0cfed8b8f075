"""Exact arithmetic on constants, for the builder."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from typing import Any

from codegen.ir.types import Type

INTEGER_OPS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "minimum": min,
    "maximum": max,
    "shift_left": lambda value, count: value << count % 64,
    "shift_right": lambda value, count: value >> count % 64,
}

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

RIGHT_IDENTITIES = dict.fromkeys(["add", "subtract", "or", "xor", "shift_left", "shift_right"], 0)
RIGHT_IDENTITIES |= {"multiply": 1, "divide": 1}
"""For integers, the right operand that leaves the left one as it is."""

COMMUTATIVE = frozenset({"add", "multiply", "and", "or", "xor", "minimum", "maximum"})


def normalize(value: Any, type: Type) -> int | float:
    """The number as the type holds it: integers wrap and floats round."""
    if type.is_float:
        return ctypes.c_float(float(value)).value if type.bits == 32 else float(value)
    if isinstance(value, float):
        raise TypeError(f"the float {value} is no constant of type {type}")
    if type.kind == "pointer":
        return int(value)
    wrapped = int(value) & ((1 << type.bits) - 1)
    return wrapped - (1 << type.bits) if type.kind == "signed" and wrapped >> (type.bits - 1) else wrapped
