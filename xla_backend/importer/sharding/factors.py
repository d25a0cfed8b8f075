"""Reads an op's sharding rule, which names the *factors* of its dimensions, as `einsum` does with letters."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy

from xla_backend.importer.bindings import items

RULE = "sdy.sharding_rule"

Factors = list[list[int]]
"""The factors of each dimension of one array."""


def rule_of(operation: ir.Operation) -> Any:
    return _sdy.OpShardingRuleAttr(operation.attributes[RULE])


def arrays_of(operation: ir.Operation) -> list[ir.Value]:
    """The operands and then the results."""
    return [*items(operation.operands), *items(operation.results)]


def factors_of(rule: Any) -> list[Factors]:
    """The factors of each array, in the order of `arrays_of`."""
    mappings = map(_sdy.TensorMappingAttr, (*rule.operand_mappings, *rule.result_mappings))
    return [[_sdy.DimMappingAttr(x).factor_indices for x in mapping.dim_mappings] for mapping in mappings]
