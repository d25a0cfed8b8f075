"""Converts a parsed module into a `Module`, with what its entry's attributes say, and checks the result."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

from transfer.element_type import TOKEN
from transfer.shape import Shape
from xla_backend.hlo.entry_layouts import normal_layout
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.importer import chlo, specialization
from xla_backend.importer.bindings import (
    entry_function,
    signature_attributes,
    values_of,
)
from xla_backend.importer.rules import RULES
from xla_backend.importer.scope import Importer, flatten_shapes
from xla_backend.importer.types import DynamicShapeError
from xla_backend.support import limits
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError


def convert_fully(
    mlir: ir.Module, convert: Callable[[ir.Module], Module], argument_shapes: Sequence[Shape] | None = None
) -> Module:
    """Convert the module, running MLIR's passes only once it turns out to need them, as few do."""
    is_expanded = is_specialized = False
    while True:
        try:
            return convert(mlir)
        except chlo.NeedsChloExpansion as error:
            if is_expanded:
                raise UnsupportedError(f"{error}: this op is not supported") from None
            chlo.expand(mlir)
            is_expanded = True
        except DynamicShapeError as error:
            if is_specialized:
                raise UnsupportedError(str(error)) from None
            mlir = specialization.specialize(mlir, argument_shapes)
            is_specialized = True


def _array_attributes(function: ir.OpView, kind: str, shapes: Iterable[Shape]) -> list[Any]:
    """The attributes of each flattened argument or result. Those of a tuple itself are dropped."""
    pairs = zip(signature_attributes(function, kind), shapes, strict=True)
    return [{} if shape.is_tuple else entry for entry, shape in pairs for _ in flatten_shapes([shape])]


def convert(mlir: ir.Module, devices: tuple[int, int]) -> Module:
    """Convert a module that, as it stands, is the program of each device."""
    importer = Importer(mlir, RULES, devices)
    return module_of(mlir, importer, importer.function(entry_function(mlir).attributes["sym_name"].value))


def module_of(mlir: ir.Module, importer: Importer, entry: Computation) -> Module:
    """The imported entry, with what the attributes of its function say."""
    function = entry_function(mlir)
    arguments = _array_attributes(function, "arg_attrs", map(importer.shape_of, function.type.inputs))
    results = _array_attributes(function, "res_attrs", map(importer.shape_of, function.type.results))
    requested = values_of(arguments, "tf.aliasing_output")
    donors = [number for number, is_donor in values_of(arguments, "jax.buffer_donor").items() if is_donor]
    if importer.devices[1] > 1:
        # JAX pairs whole arrays, whose shards may differ.
        for parameter, result in list(requested.items()):
            if entry.parameters[parameter].shape not in [x.shape for x in entry.results[result : result + 1]]:
                donors.append(parameter)
                del requested[parameter]
    attributes = mlir.operation.attributes
    return Module(
        name=attributes["sym_name"].value if "sym_name" in attributes else "main",
        entry=entry,
        aliases=_match_donors(entry, requested, donors),
        donated_parameters=frozenset([*requested, *donors]),
        parameter_memory_kinds=values_of(arguments, "mhlo.memory_kind"),
        result_memory_kinds=values_of(results, "mhlo.memory_kind"),
        parameter_layouts=_layouts(arguments, entry.parameters),
        result_layouts=_layouts(results, entry.results),
    )


def _layouts(attributes: list[Any], arrays: Sequence[Instruction]) -> dict[int, str]:
    """The layouts other than row-major that are asked for, by number."""
    modes = values_of(attributes, "mhlo.layout_mode")
    layouts = {number: normal_layout(mode, arrays[number].shape) for number, mode in modes.items()}
    return {number: layout for number, layout in layouts.items() if layout}


def _match_donors(entry: Computation, requested: Mapping[int, int], donors: Sequence[int]) -> dict[int, int]:
    """`Module.aliases`: the requested pairs, then donors matched by shape, then by size alone."""
    aliases: dict[int, int] = {}
    for parameter, result in requested.items():
        if result not in range(len(entry.results)) or result in aliases:
            raise InvalidArgumentError(
                f"argument {parameter} aliases result {result}, which is absent or taken"
            )
        if entry.parameters[parameter].shape.byte_size != entry.results[result].shape.byte_size:
            raise InvalidArgumentError(f"argument {parameter} aliases result {result}, of another size")
        aliases[result] = parameter
    for key in (lambda shape: shape, lambda shape: shape.byte_size):
        taken = set(aliases.values())
        free = collections.defaultdict(list)
        for donor in reversed(donors):
            if donor not in taken and entry.parameters[donor].element_type is not TOKEN:
                free[key(entry.parameters[donor].shape)].append(donor)
        for number, value in enumerate(entry.results):
            if number not in aliases and value.element_type is not TOKEN and free.get(key(value.shape)):
                aliases[number] = free[key(value.shape)].pop()
    return aliases


def check_arguments(module: Module, shapes: Sequence[Shape]) -> None:
    """Refuse shapes that the module does not take. Any empty array may stand for a token."""
    parameters = module.entry.parameters
    shapes = flatten_shapes(shapes)
    if len(shapes) != len(parameters):
        raise InvalidArgumentError(f"the module takes {len(parameters)} arguments, not {len(shapes)}")
    for number, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
        if shape != parameter.shape and not (parameter.element_type is TOKEN and not shape.element_count):
            raise InvalidArgumentError(
                f"argument {number} has the shape {shape}, but the module takes {parameter.shape}"
            )


def check_size(entry: Computation) -> None:
    """Refuse a program that is nested too deeply, or too large once its calls are inlined."""
    measured: dict[Computation, tuple[int, int]] = {}

    def measure(computation: Computation) -> tuple[int, int]:
        """Its instructions with those nested in them, and the levels below it."""
        if computation not in measured:
            inner = [measure(body) for x in computation.instructions for body in x.computations]
            size = len(computation.instructions) + sum(size for size, _ in inner)
            measured[computation] = size, max((depth + 1 for _, depth in inner), default=0)
        return measured[computation]

    size, depth = measure(entry)
    if depth > limits.DEEPEST_NESTING:
        raise limits.too_deep()
    if size > limits.MOST_CALLED_INSTRUCTIONS:
        limit = limits.MOST_CALLED_INSTRUCTIONS
        raise UnsupportedError(f"the module has {size} ops once its calls are inlined: the limit is {limit}")
