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
    """Whether the op stands for an elided constant of HLO, or names a resource that the module lacks."""
    if operation.name == "stablehlo.custom_call":
        return operation.attributes["call_target_name"].value == ELIDED_TARGET
    value = operation.attributes["value"]
    is_resource = not isinstance(value, ir.DenseElementsAttr) and str(value).startswith("dense_resource")
    return is_resource and not constants.raw_elements(operation)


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


def make_up(module: ir.Module, sizes_too: bool) -> None:
    """Give values to the elided constants, and with `sizes_too` give each bounded dimension its bound."""
    candidates = operations_of(module, "stablehlo.custom_call", "stablehlo.constant", "sdy.constant")
    elided = list(filter(_is_elided, candidates))
    random = np.random.default_rng(0)
    for operation in elided:
        with ir.InsertionPoint(operation), operation.location:
            replace_results(operation, [_random_value(result.type, random) for result in operation.results])
    if elided:
        _logger.warning("the values of elided constants are made up, %d in all", len(elided))
    if sizes_too and bounds.has_bounds(module):
        bounds.remove_bounds(module, fills=True)
        _logger.warning("the sizes of bounded dimensions are made up: each is its bound")
