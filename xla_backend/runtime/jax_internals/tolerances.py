"""Keeps a `lax.Tolerance` in the module where JAX's own rule would drop it, or apply it to only a part."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax import lax as lax_internals
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_OPS = {"cos": stablehlo.cosine, "logistic": stablehlo.logistic, "sin": stablehlo.sine}
_COMPOSITES = {"erfc": "jax.erfc", "exp2": "stablehlo.exp2", "log2": "stablehlo.log2"}
"""For functions whose op some or all versions of StableHLO lack."""


def _lower(primitive: Any, usual: Callable[..., Any], ctx: Any, operand: Any, **params: Any) -> Any:
    accuracy = params.get("accuracy")
    if not isinstance(accuracy, lax.Tolerance):
        return usual(ctx, operand, **params)
    if primitive.name in _OPS:
        return lax_internals._nary_lower_hlo(_OPS[primitive.name], ctx, operand, accuracy=accuracy)
    function = lax.composite(lambda x: primitive.bind(x, accuracy=None), _COMPOSITES[primitive.name])
    (result,) = mlir.lower_fun(function, multiple_results=False)(ctx, operand)
    attributes = {"result_accuracy": lax_internals.accuracy_attr(accuracy)}
    result.owner.attributes["composite_attributes"] = ir.DictAttr.get(attributes)
    return [result]


def install(rules: dict[Any, Any]) -> None:
    """Wrap a platform's lowering rules, which go by primitive."""
    for primitive, generic in list(mlir._lowerings.items()):
        if primitive.name in _OPS or primitive.name in _COMPOSITES:
            usual = rules.get(primitive, generic)
            rules[primitive] = dataclasses.replace(
                usual, rule=functools.partial(_lower, primitive, usual.rule)
            )
