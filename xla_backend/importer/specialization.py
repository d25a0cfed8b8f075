"""Fits the entry function to its caller: sizes for symbolic dimensions, a platform, unused arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from jaxlib import _jax
from jaxlib.mlir import ir

from transfer.shape import Shape
from xla_backend.importer import bindings, bounds, chlo, parsing
from xla_backend.importer.bindings import entry_function, items, only_block, reporting, signature_attributes
from xla_backend.importer.rules import RULES
from xla_backend.importer.scope import Importer
from xla_backend.importer.types import SPELLINGS, read_element_type
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_HIDES = "xb.hides_constant"
"""The attribute of a barrier that stands only during the refinement."""


def _is_dynamic(mlir_type: ir.Type) -> bool:
    return isinstance(mlir_type, ir.RankedTensorType) and not mlir_type.has_static_shape


def _static_type(number: int, declared: ir.Type, shape: Shape) -> ir.Type:
    sizes = zip(declared.shape, shape.dimensions, strict=False)
    if (
        read_element_type(declared.element_type) is not shape.element_type
        or declared.rank != shape.rank
        or any(size >= 0 and size != actual for size, actual in sizes)
    ):
        raise InvalidArgumentError(
            f"argument {number} has the shape {shape}, but the module takes {declared}"
        )
    return ir.RankedTensorType.get(shape.dimensions, declared.element_type)


def _update_signature(function: ir.OpView) -> None:
    arguments = items(only_block(function.regions[0]).arguments)
    results = function.attributes["function_type"].value.results
    signature = ir.FunctionType.get([argument.type for argument in arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)


def choose_platform(module: ir.Module, platform_index: int, shapes: Sequence[Shape] | None) -> None:
    """Make the first argument of an export for several platforms a constant, unless `shapes` counts it."""
    function = entry_function(module)
    attributes = signature_attributes(function, "arg_attrs")
    takes_index = bindings.values_of(attributes[:1], "jax.global_constant").get(0) == "_platform_index"
    if not takes_index or (shapes is not None and len(shapes) >= len(attributes)):
        return
    block = only_block(function.regions[0])
    argument = block.arguments[0]
    element = ir.IntegerAttr.get(argument.type.element_type, platform_index)
    value = ir.DenseElementsAttr.get_splat(argument.type, element)
    with ir.InsertionPoint.at_block_begin(block):
        constant = ir.Operation.create("stablehlo.constant", [argument.type], attributes={"value": value})
    argument.replace_all_uses_with(constant.result)
    block.erase_argument(0)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes[1:])
    _update_signature(function)


def _add_unused_arguments(function: ir.OpView, shapes: Sequence[Shape | None]) -> None:
    """Make the function's last arguments one for each of `shapes`. None stands for the next that it has."""
    block = only_block(function.regions[0])
    count = len(block.arguments)
    if shapes.count(None) > count:
        raise InvalidArgumentError(f"the module takes {count} arguments, not {shapes.count(None)}")
    existing = zip(items(block.arguments), signature_attributes(function, "arg_attrs"), strict=True)
    attributes = []
    # Arguments can only be appended, so all are made anew.
    for shape in [*[None] * (count - shapes.count(None)), *shapes]:
        if shape is None:
            argument, kept = next(existing)
            argument.replace_all_uses_with(block.add_argument(argument.type, ir.Location.unknown()))
            attributes.append(kept)
        else:
            tensor = ir.RankedTensorType.get(shape.dimensions, ir.Type.parse(SPELLINGS[shape.element_type]))
            block.add_argument(tensor, ir.Location.unknown())
            attributes.append(ir.DictAttr.get({}))
    for _ in range(count):
        block.erase_argument(0)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(attributes)
    _update_signature(function)


def with_unused_arguments(source: bytes, shapes: Sequence[Shape | None]) -> bytes:
    """A user's module as bytecode, with an argument added for each of the shapes that is not None."""
    with parsing.borrowed_context(len(source)):
        module = parsing.parse(source, is_trusted=False)
        _add_unused_arguments(entry_function(module), shapes)
        return bindings.bytecode_of(module)


def _check_assertions(module: ir.Module, function: ir.OpView) -> None:
    """Import the entry as far as its sizes are known, which is past the shape assertions that lead it.

    MLIR checks them only after refining, which fails less clearly on the shapes that they rule out.
    """
    with contextlib.suppress(UnsupportedError, chlo.NeedsChloExpansion):
        Importer(module, RULES, (1, 1)).function(function.attributes["sym_name"].value)


def refine(module: ir.Module, settles_sizes: bool) -> ir.Module:
    """The refined module. The given one is used up. To settle sizes is also to check shape assertions.

    MLIR's refinement of shapes also inlines every call. It evaluates ops on constants too, and not always
    rightly: it loses the sign of a zero, and clamps booleans as signed numbers. So it sees no constants but
    the integers from which it has to work out sizes.
    """
    mark = {_HIDES: ir.UnitAttr.get()}
    for constant in bindings.operations_of(module, "stablehlo.constant"):
        if not (settles_sizes and isinstance(constant.result.type.element_type, ir.IntegerType)):
            bindings.pass_through(constant.result, "stablehlo.optimization_barrier", mark)
    bytecode = _jax.mlir.refine_polymorphic_shapes(
        bindings.bytecode_of(module),
        enable_shape_assertions=settles_sizes,
        validate_static_shapes=settles_sizes,
        enable_shardy=True,
    )
    refined = ir.Module.parse(bytecode)
    for operation in bindings.operations_of(refined):
        if _HIDES in operation.attributes:
            bindings.replace_results(operation, [operation.operands[0]])
    return refined


def specialize(module: ir.Module, shapes: Sequence[Shape] | None) -> ir.Module:
    """A module of static shapes whose entry takes `shapes`. It checks shape assertions."""
    function = entry_function(module)
    block = only_block(function.regions[0])
    arguments = items(block.arguments)
    if shapes is not None and len(shapes) != len(arguments):
        raise InvalidArgumentError(f"the module takes {len(arguments)} arguments, not {len(shapes)}")
    failure = reporting(f"the module cannot be specialised to the argument shapes {list(shapes or ())}")
    types = [argument.type for argument in arguments]
    if (shapes is not None or not any(map(_is_dynamic, types))) and bounds.has_bounds(module):
        bounds.fit_to_arguments(module, types, shapes or ())
        failure = reporting(bounds.REFUSAL, UnsupportedError)
    symbolic = {number: x.type for number, x in enumerate(arguments) if _is_dynamic(x.type)}
    for number, declared in symbolic.items():
        if shapes is None:
            raise InvalidArgumentError(f"argument {number} is {declared}: give example arguments to size it")
        arguments[number].set_type(_static_type(number, declared, shapes[number]))
    _update_signature(function)
    _check_assertions(module, function)
    for number, declared in symbolic.items():
        # The ops that read the argument go on seeing its declared type, until MLIR refines them.
        start = ir.InsertionPoint.at_block_begin(block)
        cast = ir.Operation.create("stablehlo.convert", [declared], [arguments[number]], ip=start)
        arguments[number].replace_all_uses_except(cast.result, cast.operation)
    with failure:
        return refine(module, settles_sizes=True)
