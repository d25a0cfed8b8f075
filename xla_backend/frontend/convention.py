"""Calling conventions: how a call's Python values become a module's arrays, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from transfer import Shape
from xla_backend.runtime.jax_internals import jax_functions
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

Array = np.ndarray[Any, Any]
PLAIN, FLOAT0 = "array", "float0"


def is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def leaves_of(tree: Any, arguments: Sequence[Any]) -> list[Any]:
    """The leaves of a call's positional arguments, which must have the structure of `tree`."""
    leaves, given = jax.tree.flatten((tuple(arguments), {}))
    if given != tree:
        positional, keywords = tree.children()
        if keywords.num_leaves:
            raise UnsupportedError(
                f"the export takes the keyword arguments {keywords}, and a call only "
                "positional ones: export a function that takes them by position"
            )
        hint = "; static arguments are left out" if len(arguments) > len(positional.children()) else ""
        raise InvalidArgumentError(
            f"the arguments must have the structure {positional}, not {given.children()[0]}{hint}"
        )
    return leaves


def leaf_paths(root: str, tree: Any) -> list[str]:
    """Each leaf as Python would spell it, such as `root['w']`."""
    try:
        example = jax.tree.unflatten(tree, [object()] * tree.num_leaves)
        paths = [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(example)]
    except Exception:  # A user's class may check or convert its leaves.
        paths = []
    return paths if len(paths) == tree.num_leaves else [f"{root}[{n}]" for n in range(tree.num_leaves)]


def plain_array(value: Any) -> Any:
    """Another library's array, or one in the other byte order, as NumPy's; anything else as it is."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder())
    if isinstance(value, jax.Array) or not hasattr(value, "__dlpack__"):
        return value
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        pass
    try:
        # JAX also knows bfloat16, the 8-bit floats, and devices.
        return np.asarray(jax.dlpack.from_dlpack(value))
    except Exception as error:
        raise InvalidArgumentError(f"cannot take a {type(value).__name__} through DLPack: {error}") from None


def physical(value: Any, expected: Any) -> Any:
    """The value as a module takes it. As in JAX, a 64-bit NumPy array narrows unless those types are on."""
    value = plain_array(value)
    if is_key(value):
        return jax.random.key_data(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype == jax.dtypes.float0:
        return np.zeros(value.shape, bool)
    narrows = value.dtype.kind in "iufc" and jax.dtypes.canonicalize_dtype(value.dtype.name) == expected
    return value.astype(expected, copy=False) if narrows else value


def result_kind(type: Any) -> Any:
    """What a result's array stands for: `PLAIN`, `FLOAT0`, or the implementation of a random key."""
    if is_key(type):
        return jax_functions.key_implementation(type.dtype)
    return FLOAT0 if type.dtype == jax.dtypes.float0 else PLAIN


def _restore(array: Array, kind: Any) -> Any:
    if kind == FLOAT0:
        return np.zeros(array.shape, jax.dtypes.float0)
    return array if kind == PLAIN else jax.random.wrap_key_data(array, impl=kind)


def _has_type(value: Any, dtype: str, dimensions: Sequence[int]) -> bool:
    """Whether a value has this type. A Python scalar has whichever dtype is wanted."""
    value = plain_array(value)
    if np.shape(value) != tuple(dimensions):
        return False
    if not hasattr(value, "dtype"):
        return True
    narrowed = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return dtype in (str(value.dtype), str(narrowed))


class Convention:
    """The calling convention of a bare module: flat arrays, and one result or a tuple of several."""

    def flatten(self, arguments: Sequence[Any], parameters: Sequence[Shape]) -> list[Any]:
        return list(arguments)

    def unflatten(self, results: list[Array]) -> Any:
        return results[0] if len(results) == 1 else tuple(results)

    def parameter_names(self, count: int) -> list[str]:
        """What errors call the module's parameters."""
        return [f"argument {number}" for number in range(count)]


@dataclass(frozen=True, kw_only=True)
class TreeConvention(Convention):
    """The calling convention of a JAX function, whose arguments and results are pytrees.

    The module takes a token for each ordered effect, and then those of `hidden` and of the arguments' leaves
    whose numbers are in `kept`. It returns the tokens, and then the results' leaves.
    """

    in_tree: Any
    out_tree: Any
    result_kinds: Sequence[Any]
    kept: Sequence[int]
    hidden: Sequence[Array] = ()
    """The constants that JAX turned into parameters."""
    dropped: Sequence[tuple[int, str, tuple[int, ...]]] = ()
    """The number, dtype and dimensions of each leaf that the module does not take, yet may depend on."""

    def _leaf_names(self) -> list[str]:
        positional, keywords = self.in_tree.children()
        trees = {f"argument {number}": tree for number, tree in enumerate(positional.children())}
        return [path for pair in (*trees.items(), ("keyword", keywords)) for path in leaf_paths(*pair)]

    def parameter_names(self, count: int) -> list[str]:
        names = ["a constant"] * len(self.hidden) + self._leaf_names()
        return ["a token"] * (count - len(self.kept)) + [names[number] for number in self.kept]

    def flatten(self, arguments: Sequence[Any], parameters: Sequence[Shape]) -> list[Any]:
        leaves = leaves_of(self.in_tree, arguments)
        for number, dtype, dimensions in self.dropped:
            if not _has_type(leaves[number], dtype, dimensions):
                expected = f"an array of {dtype} with the shape {dimensions}, as it was compiled"
                raise InvalidArgumentError(f"{self._leaf_names()[number]} must be {expected}")
        leaves = [*self.hidden, *leaves]
        tokens = [np.empty(0, bool)] * (len(parameters) - len(self.kept))
        pairs = zip(self.kept, parameters[len(tokens) :], strict=True)
        return tokens + [physical(leaves[number], shape.element_type.dtype) for number, shape in pairs]

    def unflatten(self, results: list[Array]) -> Any:
        pairs = zip(results[len(results) - len(self.result_kinds) :], self.result_kinds, strict=True)
        return jax.tree.unflatten(self.out_tree, [_restore(*pair) for pair in pairs])
