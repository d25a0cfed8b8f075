"""Makes up what a module leaves open, so that it can be shown and timed. Its results then mean nothing."""

from __future__ import annotations

import logging

import numpy as np
from jaxlib.mlir import ir

from transfer.element_type import PRED
from xla_backend.importer import bounds, constants
from xla_backend.importer.bindings import operations_of, replace_results
from xla_backend.importer.text import ELIDED_TARGET
from xla_backend.importer.types import read_shape

_logger = logging.getLogger("xla_backend")


def _is_elided(operation: ir.Operation) -> bool:
    if operation.name == "stablehlo.custom_call":
        return operation.attributes["call_target_name"].value == ELIDED_TARGET
    return operation.name in ("stablehlo.constant", "sdy.constant") and constants.is_elided(operation)


def _random_value(type: ir.Type, random: np.random.Generator) -> ir.Value:
    """A constant of floats from 0 to 1. Other types may be indices, so they get 0 or 1: zeros would fold."""
    if isinstance(type, ir.TupleType):
        elements = [_random_value(type.get_type(index), random) for index in range(type.num_types)]
        return ir.Operation.create("stablehlo.tuple", [type], elements).result
    shape = read_shape(type)
    element_type = shape.element_type
    values = random.random(shape.dimensions, np.float32)
    is_inexact = element_type.is_float or element_type.is_complex
    array = np.asarray(values if is_inexact else values < 0.5).astype(element_type.dtype)
    if element_type is PRED:
        attribute = ir.DenseElementsAttr.get(array)
    else:
        attribute = ir.DenseElementsAttr.get(array.ravel().view(np.uint8), type=type)
    return ir.Operation.create("stablehlo.constant", [type], attributes={"value": attribute}).result


def fill_elided_constants(module: ir.Module) -> None:
    elided = list(filter(_is_elided, operations_of(module)))
    random = np.random.default_rng(0)
    for operation in elided:
        with ir.InsertionPoint(operation), operation.location:
            replace_results(operation, [_random_value(result.type, random) for result in operation.results])
    if elided:
        _logger.warning("the values of elided constants are made up, %d in all", len(elided))


def size_by_bounds(module: ir.Module) -> None:
    if bounds.has_bounds(module):
        bounds.remove_bounds(module, fills=True)
        _logger.warning("the sizes of bounded dimensions are made up: each is its bound")
