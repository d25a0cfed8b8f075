"""Stores the values that describe machine code as JSON and sections. Reading them runs no code.

Only the release that wrote this form ever reads it, so it may change freely.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from transfer import Shape
from transfer.element_type import ELEMENT_TYPES, ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.ir import ArrayAttribute, Instruction


def _custom_call(
    shape: Shape, operands: Sequence[Shape], attributes: dict[str, Any], location: str
) -> Instruction:
    return Instruction("custom_call", shape, map(ops.parameter, operands), attributes, (), location)


_FORMS: dict[str, tuple[Any, Callable[[Any], Any], Callable[..., Any]]] = {
    "scalar": (
        np.generic,
        lambda x: (ElementType.from_dtype(x.dtype), x.tobytes()),
        lambda element_type, data: np.frombuffer(data, element_type.dtype)[0],
    ),
    "list": (list, iter, lambda *items: list(items)),
    "tuple": (tuple, iter, lambda *items: items),
    "set": (frozenset, sorted, lambda *items: frozenset(items)),
    "map": (Mapping, lambda x: x.items(), lambda *pairs: dict(pairs)),
    "bytes": (bytes, lambda x: [memoryview(x)], bytes),
    "type": (ElementType, lambda x: [x.name], ELEMENT_TYPES.__getitem__),
    "shape": (Shape, lambda x: (x.element_type, x.dimensions, x.tuple_shapes), Shape),
    "array": (ArrayAttribute, lambda x: (x.element_type, x.data), ArrayAttribute),
    "call": (
        Instruction,
        lambda x: (x.shape, [y.shape for y in x.operands], x.attributes, x.location),
        _custom_call,
    ),
}
"""By tag: a class, a function that takes an instance apart, and one that makes it from those parts."""


def encode(value: Any, sections: list[memoryview]) -> Any:
    """Buffers are added to `sections`, and come back as plain bytes in a `memoryview`."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, memoryview | np.ndarray):
        sections.append(np.frombuffer(value, np.uint8).data)
        return ["section", len(sections) - 1]
    for tag, (kind, take_apart, _) in _FORMS.items():
        if isinstance(value, kind):
            return [tag, *(encode(part, sections) for part in take_apart(value))]
    raise TypeError(f"cannot store a {type(value).__name__}")


def decode(value: Any, sections: Sequence[memoryview]) -> Any:
    if not isinstance(value, list):
        return value
    tag, *parts = value
    return sections[parts[0]] if tag == "section" else _FORMS[tag][2](*(decode(x, sections) for x in parts))
