"""A calling convention as JSON, in the form that docs/aot.md specifies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from transfer import Shape
from xla_backend.frontend.convention import FLOAT0, PLAIN, Convention, TreeConvention
from xla_backend.hlo.ir import Module
from xla_backend.runtime.jax_internals import jax_functions
from xla_backend.saved.executables import decode_shape, encode_shape
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_LEAF = "leaf"
_KEY = "key:"
_SEQUENCES = {"tuple": tuple, "list": list}
_HOW_TO_REGISTER = "jax.export.register_namedtuple_serialization or register_pytree_node_serialization"


def _encode_tree(tree: Any) -> Any:
    if tree.node_data() is None:
        return _LEAF
    kind, data = tree.node_data()
    children = list(map(_encode_tree, tree.children()))
    if kind is type(None):
        return None
    if kind in _SEQUENCES.values():
        return {"node": kind.__name__, "children": children}
    if kind is dict:
        if any(type(key) not in (str, int, bool) for key in data):
            raise UnsupportedError(f"a saved function's dicts have strings or integers as keys, not {data}")
        return {"node": "dict", "keys": list(data), "children": children}
    serializer = jax_functions.node_serializers()[0].get(kind)
    if serializer is None:
        raise UnsupportedError(
            f"to save a function of a {kind.__name__}, first call {_HOW_TO_REGISTER} on it"
        )
    name, serialize = serializer
    return {"node": "custom", "name": name, "data": serialize(data).hex(), "children": children}


def _example(stored: Any) -> Any:
    """A value that has the stored structure."""
    if stored is None or stored == _LEAF:
        return stored and object()
    children = list(map(_example, stored["children"]))
    if stored["node"] == "dict":
        # Keys without an order must fail here: each time that jaxlib fails on them, the thread's recursion
        # limit shrinks for good.
        values = dict(zip(stored["keys"], children, strict=True))
        return {key: values[key] for key in sorted(values)}
    if stored["node"] != "custom":
        return _SEQUENCES[stored["node"]](children)
    deserializer = jax_functions.node_serializers()[1].get(stored["name"])
    if deserializer is None:
        raise InvalidArgumentError(
            f"to load a function of a {stored['name']}, first call {_HOW_TO_REGISTER} on it"
        )
    _, deserialize, build = deserializer
    return build(deserialize(bytes.fromhex(stored["data"])), children)


def encode_convention(convention: Convention, sections: list[memoryview]) -> dict[str, Any] | None:
    """The manifest's entry for a convention, or None for a flat one. Constants join the `sections`."""
    if not isinstance(convention, TreeConvention):
        return None
    constants = []
    for array in convention.hidden:
        constants.append({"shape": encode_shape(Shape.of(array)), "section": len(sections)})
        sections.append(array.ravel().view(np.uint8).data)
    return {
        "arguments": _encode_tree(convention.in_tree),
        "results": _encode_tree(convention.out_tree),
        "result_kinds": [
            kind if kind in (PLAIN, FLOAT0) else _KEY + jax_functions.key_implementation_name(kind)
            for kind in convention.result_kinds
        ],
        "kept": list(convention.kept),
        "dropped": list(convention.dropped),
        "constants": constants,
    }


def decode_convention(stored: dict[str, Any] | None, sections: Sequence[memoryview]) -> Convention:
    if stored is None:
        return Convention()
    constants = [(decode_shape(x["shape"]), sections[x["section"]]) for x in stored["constants"]]
    return TreeConvention(
        in_tree=jax.tree.structure(_example(stored["arguments"])),
        out_tree=jax.tree.structure(_example(stored["results"])),
        result_kinds=[kind.removeprefix(_KEY) for kind in stored["result_kinds"]],
        kept=stored["kept"],
        dropped=[(number, dtype, tuple(sizes)) for number, dtype, sizes in stored.get("dropped", ())],
        hidden=[np.frombuffer(data, x.element_type.dtype).reshape(x.dimensions) for x, data in constants],
    )


def check_convention(convention: Convention, module: Module) -> None:
    """Raise ValueError or TypeError if a stored convention does not fit its module."""
    if not isinstance(convention, TreeConvention):
        return
    kinds, results = convention.result_kinds, module.entry.results
    leaves = range(convention.in_tree.num_leaves)
    values = range(len(convention.hidden) + len(leaves))
    if not (
        len(convention.in_tree.children()) == 2
        and all(type(number) is int and number in values for number in convention.kept)
        and all(type(number) is int and number in leaves for number, _, _ in convention.dropped)
        and len(convention.kept) <= len(module.entry.parameters)
        and convention.out_tree.num_leaves == len(kinds) <= len(results)
    ):
        raise ValueError("its trees do not fit its module")
    for kind, result in zip(reversed(kinds), reversed(results), strict=False):
        if kind not in (PLAIN, FLOAT0):
            data = jax.ShapeDtypeStruct(result.dimensions, result.element_type.dtype)
            jax.eval_shape(functools.partial(jax.random.wrap_key_data, impl=kind), data)
