"""Turns whatever a user may compile into a module's source, with a way to call it."""

from __future__ import annotations

import dataclasses
import operator
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transfer import Literal, Shape
from transfer.element_type import PRED
from transfer.shape import TOKEN_SHAPE
from xla_backend.frontend.convention import (
    Convention,
    TreeConvention,
    is_key,
    leaves_of,
    physical,
    plain_array,
    result_kind,
)
from xla_backend.importer import foreign
from xla_backend.runtime.jax_internals import jax_functions
from xla_backend.runtime.source import Source
from xla_backend.saved import container, executables
from xla_backend.support import limits
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError
from xla_backend.support.validation import as_path

_SCALAR_TYPES = (bool, int, float, complex)
_PIECE_BYTES = 16 << 20
_EXPORT_FILE = re.compile(rb".\0\0\0.*?ML\xefR", re.DOTALL)
"""The start of a serialised export: a flatbuffer, which opens with a small offset, around MLIR bytecode."""


@dataclass(frozen=True, kw_only=True)
class UserProgram:
    """A module, with what we know of the function that it came from."""

    source: Source
    convention: Convention = field(default_factory=Convention)
    leaves: Sequence[Any] = ()
    """For JAX's programs, an example of each leaf of the arguments, whether or not the module takes it."""
    traced: Any = None
    origin: object = None
    """What must stay alive for the module's host callbacks to be found."""


def read_program(source: Any, examples: Sequence[Any], platform: str) -> UserProgram:
    """Read a function, an export, a module or a path. `examples` give the arguments' shapes."""
    examples = [_plain_leaves(example) for example in examples]
    for leaf in jax.tree.leaves(examples):
        if isinstance(leaf, jax.ShapeDtypeStruct) and any(map(jax.export.is_symbolic_dim, leaf.shape)):
            raise InvalidArgumentError(f"an example gives the sizes to compile for, unlike {leaf}")
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        source = _read_file(as_path("the module", source))
    if isinstance(source, str | bytes | bytearray):
        if not isinstance(source, str) and source.startswith(container.MAGIC):
            return UserProgram(source=executables.source_in(bytes(source)))
        content = source if isinstance(source, str) else bytes(source)
        if isinstance(content, bytes):
            foreign.refuse_other_formats(content)
        shapes = [shape_of(number, example) for number, example in enumerate(examples)] or None
        if isinstance(content, bytes) and _EXPORT_FILE.match(content):
            return UserProgram(source=_read_export_file(content, shapes, platform))
        return UserProgram(source=Source(content=content, argument_shapes=shapes, is_trusted=False))

    if isinstance(source, jax.export.Exported):
        return _from_exported(source, examples, platform)
    if isinstance(source, jax.stages.Traced | jax.stages.Lowered | jax.stages.Compiled):
        raise InvalidArgumentError(
            f"cannot compile a {type(source).__name__}: give the jitted function itself, with its examples"
        )
    if not callable(source):
        raise InvalidArgumentError(
            f"cannot compile a {type(source).__name__}: give a function, an export, a module or a path"
        )
    return _from_function(source, examples, platform)


def _is_path(text: str) -> bool:
    """Whether text is a path rather than a module. Every module that does anything has a brace."""
    return os.path.exists(text) or (bool(text) and not any(mark in text for mark in "{\n\0"))


def _read_file(path: Path) -> bytes:
    """A file's or a pipe's bytes. Reading stops as soon as they are known to exceed the limit."""
    pieces, size = [], 0
    try:
        with path.open("rb") as file:
            while max(size, os.fstat(file.fileno()).st_size) <= limits.MOST_FILE_BYTES:
                pieces.append(file.read(_PIECE_BYTES))
                size += len(pieces[-1])
                if not pieces[-1]:
                    return b"".join(pieces)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    raise UnsupportedError(f"{path} is too large for a module: the limit is {limits.MOST_FILE_BYTES} bytes")


def _plain_leaves(example: Any) -> Any:
    """The example with other libraries' arrays as NumPy's. One without any stays the same object."""
    leaves, tree = jax.tree.flatten(example)
    plain = list(map(plain_array, leaves))
    return example if all(map(operator.is_, plain, leaves)) else tree.unflatten(plain)


def as_literal(name: str, value: Any, expected: Shape | None = None) -> Literal:
    """A value as a literal. A Python scalar takes the expected type, if that is of its kind or wider."""
    try:
        if expected is not None and type(value) in _SCALAR_TYPES:
            element_type = expected.element_type
            is_inexact = element_type.is_float or element_type.is_complex
            fits = {
                bool: True,
                int: is_inexact or element_type.is_integer,
                float: is_inexact,
                complex: element_type.is_complex,
            }
            if fits[type(value)]:
                value = np.asarray(value, element_type.dtype)
        return Literal.of(np.asarray(plain_array(value)))
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} is no usable array: {error}") from None


def shape_of(number: int, example: Any) -> Shape:
    """The shape of an argument's example, which need only have a `shape` and a `dtype`."""
    name = f"argument {number}"
    if is_key(example):
        example = jax.eval_shape(jax.random.key_data, example)
    if hasattr(example, "shape") and hasattr(example, "dtype"):
        if example.dtype == jax.dtypes.float0:
            return Shape(PRED, tuple(example.shape))
        return Shape(as_literal(name, np.empty(0, example.dtype)).shape.element_type, tuple(example.shape))
    if type(example) in _SCALAR_TYPES:
        return Shape.of(jax.eval_shape(lambda: example))
    return as_literal(name, example).shape


def without_static(source: Any, examples: Sequence[Any]) -> list[Any]:
    """The examples as the arguments of a call, which takes no static ones."""
    static = set(jax_functions.static_positions(source))
    return [x for position, x in enumerate(examples) if not static & {position, position - len(examples)}]


def _dropped(leaves: Sequence[Any], kept: set[int]) -> list[tuple[int, str, tuple[int, ...]]]:
    return [(number, str(x.dtype), tuple(x.shape)) for number, x in enumerate(leaves) if number not in kept]


def _snapshot(constant: Any) -> np.ndarray:
    """A copy of a value that a function closed over, whose owner may later change, donate or delete it."""
    return np.array(physical(constant, jax.typeof(constant).dtype), order="C")


def _from_function(function: Callable[..., Any], examples: Sequence[Any], platform: str) -> UserProgram:
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function, keep_unused=True)
    traced = jax_functions.trace(jitted, examples, platform)
    lowered = jax_functions.lower(traced, platform)
    out_types, out_tree = jax.tree.flatten(lowered.out_info)
    kept, hidden = jax_functions.parameters(lowered)
    leaves = jax.tree.leaves(lowered.args_info)
    convention = TreeConvention(
        in_tree=lowered.in_tree,
        out_tree=out_tree,
        result_kinds=list(map(result_kind, out_types)),
        kept=kept,
        hidden=list(map(_snapshot, hidden)),
        dropped=_dropped(leaves, {number - len(hidden) for number in kept}),
    )
    source = Source(content=jax_functions.bytecode(lowered))
    return UserProgram(source=source, convention=convention, leaves=leaves, traced=traced, origin=lowered)


def _example_for(example: Any, declared: Any) -> Any:
    if type(example) in _SCALAR_TYPES:
        return jax.ShapeDtypeStruct((), declared.dtype)
    return example if is_key(example) else physical(example, declared.dtype)


def _from_exported(exported: Any, examples: Sequence[Any], platform: str) -> UserProgram:
    if exported.nr_devices != 1:
        raise UnsupportedError(f"{exported.fun_name} was exported for {exported.nr_devices} devices, not one")
    kept = exported.module_kept_var_idx
    leaves = exported.in_avals
    shapes = None
    if examples:
        leaves = list(map(_example_for, leaves_of(exported.in_tree, examples), exported.in_avals))
        shapes = [TOKEN_SHAPE] * len(exported.ordered_effects)
        shapes += [shape_of(number, leaves[number]) for number in kept]
    choices = [name for name in (f"xb_{platform}", "cpu", *exported.platforms) if name in exported.platforms]
    source = Source(
        content=bytes(exported.mlir_module_serialized),
        argument_shapes=shapes,
        platform_index=exported.platforms.index(choices[0]),
    )
    convention = TreeConvention(
        in_tree=exported.in_tree,
        out_tree=exported.out_tree,
        result_kinds=list(map(result_kind, exported.out_avals)),
        kept=kept,
        dropped=_dropped(exported.in_avals, set(kept)),
    )
    return UserProgram(source=source, convention=convention, leaves=leaves)


def _read_export_file(content: bytes, shapes: Sequence[Shape] | None, platform: str) -> Source:
    """Read a serialised export, whose module then takes an array for each leaf, even an unused one."""
    try:
        exported = jax.export.deserialize(bytearray(content))
    except Exception as error:  # JAX's reader checks little.
        raise InvalidArgumentError(f"cannot read the file of jax.export: {error!r}") from None
    source = _from_exported(exported, (), platform).source
    kept, leaves = exported.module_kept_var_idx, exported.in_avals
    if len(kept) < len(leaves):
        from xla_backend.importer.specialization import with_unused_arguments  # Loading MLIR is slow.

        unused = [None if number in kept else shape_of(number, leaf) for number, leaf in enumerate(leaves)]
        module = with_unused_arguments(bytes(exported.mlir_module_serialized), unused)
        return dataclasses.replace(source, content=module, argument_shapes=shapes)
    return dataclasses.replace(source, argument_shapes=shapes, is_trusted=False)
