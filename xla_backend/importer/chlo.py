"""Has MLIR expand CHLO, the dialect of the ops that StableHLO lacks, but for those that we have ourselves."""

from __future__ import annotations

from jaxlib.mlir import ir

from xla_backend.importer.bindings import operations_of, replace_op, run_passes

_KEPT = {"chlo.erf": "mhlo.erf", "chlo.ragged_dot": "mhlo.ragged_dot", "chlo.top_k": "mhlo.topk"}
"""The ops that we have ourselves, and the custom calls that hide them from MLIR's expansion."""
_KEPT_ATTRIBUTES = ("composite_attributes", "precision_config", "ragged_dot_dimension_numbers")
TARGETS = {f"mhlo.{x}": f"chlo.{x}" for x in ("acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh")}
"""The custom calls that stand for other ops in a portable artifact."""


class NeedsChloExpansion(Exception):
    """The module holds a CHLO op that MLIR has to expand first."""


def accuracy_of(operation: ir.Operation | ir.OpView) -> ir.Attribute | None:
    """The `result_accuracy` of an op or a composite."""
    attributes = operation.attributes
    if "composite_attributes" in attributes and "result_accuracy" in attributes["composite_attributes"]:
        attributes = attributes["composite_attributes"]
    return attributes["result_accuracy"] if "result_accuracy" in attributes else None  # noqa: SIM401


def hide_kept_ops(module: ir.Module) -> None:
    """Turn the CHLO ops that we have ourselves, and their composites, into custom calls."""
    for operation in operations_of(module):
        is_composite = operation.name == "stablehlo.composite" and accuracy_of(operation) is None
        target = _KEPT.get(operation.attributes["name"].value if is_composite else operation.name)
        if target is not None:
            kept = {
                name: operation.attributes[name] for name in _KEPT_ATTRIBUTES if name in operation.attributes
            }
            replace_op(
                operation, "stablehlo.custom_call", {"call_target_name": ir.StringAttr.get(target), **kept}
            )


def expand(module: ir.Module) -> None:
    """Rewrite CHLO ops as StableHLO, in place."""
    for call in operations_of(module, "stablehlo.custom_call"):
        if (name := TARGETS.get(call.attributes["call_target_name"].value)) is not None:
            replace_op(call, name, {})
    hide_kept_ops(module)
    run_passes(module, "func.func(chlo-legalize-to-stablehlo)", "a CHLO op has no expansion")
