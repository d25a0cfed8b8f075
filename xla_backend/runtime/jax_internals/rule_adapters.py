"""Wrappers that fit JAX's lowering rules to our platforms.

Each takes the rule, the name under which JAX lowers for us, and then the rule's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax import lax
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lax import lax as lax_internals
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from xla_backend.runtime.jax_internals import callbacks

_TOLERANCE_OPS = {"cos": stablehlo.cosine, "logistic": stablehlo.logistic, "sin": stablehlo.sine}
_TOLERANCE_COMPOSITES = {"erfc": "jax.erfc", "exp2": "stablehlo.exp2", "log2": "stablehlo.log2"}
"""For functions whose op some or all versions of StableHLO lack."""
_MOST_UNROLLED_SWAPS = 16


def loses_tolerance(primitive_name: str, params: Mapping[str, Any]) -> bool:
    """Whether JAX's own rule would drop the op's `lax.Tolerance`, or apply it to only a part."""
    is_listed = primitive_name in _TOLERANCE_OPS or primitive_name in _TOLERANCE_COMPOSITES
    return is_listed and isinstance(params.get("accuracy"), lax.Tolerance)


def lower_with_tolerance(ctx: Any, operand: Any, *, accuracy: Any) -> Any:
    """A whole rule for such an op, which keeps the tolerance in the module."""
    primitive = ctx.primitive
    if primitive.name in _TOLERANCE_OPS:
        return lax_internals._nary_lower_hlo(_TOLERANCE_OPS[primitive.name], ctx, operand, accuracy=accuracy)
    function = lax.composite(
        lambda x: primitive.bind(x, accuracy=None), _TOLERANCE_COMPOSITES[primitive.name]
    )
    (result,) = mlir.lower_fun(function, multiple_results=False)(ctx, operand)
    attributes = {"result_accuracy": lax_internals.accuracy_attr(accuracy)}
    result.owner.attributes["composite_attributes"] = ir.DictAttr.get(attributes)
    return [result]


def _lower_unpartitioned(_: Callable[..., Any], __: str, ctx: Any, /, *operands: Any, **params: Any) -> Any:
    """Lower a `custom_partitioning` as its plain function, since only XLA can call its rules."""
    return mlir.lower_fun(core.jaxpr_as_fun(params["call"]), multiple_results=True)(ctx, *operands)


def _lower_ragged_dot(rule: Callable[..., Any], _: str, ctx: Any, /, *operands: Any, **params: Any) -> Any:
    """Wrap the masked product that JAX makes of a `ragged_dot` in a composite, which tells what it is.

    `chlo.ragged_dot` would lose a dot algorithm, and jaxlib fails or crashes as it serialises many of its
    forms. No other composite can have its shapes refined, so the product stays bare in an export that has
    symbolic sizes or several platforms.
    """
    if ctx.dim_var_values:
        return rule(ctx, *operands, **params)
    types = [operand.type for operand in operands]
    function = func.FuncOp("ragged_dot", (types, []), visibility="private", ip=ctx.module_context.ip)
    ctx.module_context.symbol_table.insert(function)
    block = function.add_entry_block()
    with ir.InsertionPoint(block):
        (result,) = rule(ctx, *block.arguments, **params)
        func.ReturnOp([result])
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, [result.type]))
    numbers = params["ragged_dot_dimension_numbers"]
    contracting, batching = numbers.dot_dimension_numbers
    lists = (*batching, *contracting, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions)
    encoded = ir.ArrayAttr.get([ir.DenseElementsAttr.get(np.array(axes, np.int64)) for axes in lists])
    return stablehlo.CompositeOp(
        [result.type],
        operands,
        name="xla_backend.ragged_dot",
        decomposition=function.name.value,
        composite_attributes=ir.DictAttr.get({"ragged_dot_dimension_numbers": encoded}),
    ).results


def _lower_pivots(rule: Callable[..., Any], _: str, ctx: Any, swaps: Any, *, permutation_size: Any) -> Any:
    """Follow each row back through a few swaps. That is elementwise, where JAX has a loop of scatters."""
    shape = ctx.avals_in[0].shape
    if not (core.is_constant_shape((*shape, permutation_size)) and shape[-1] <= _MOST_UNROLLED_SWAPS):
        return rule(ctx, swaps, permutation_size=permutation_size)

    def permutation(swaps: Any) -> Any:
        rows = lax.broadcasted_iota(np.int32, (*shape[:-1], permutation_size), len(shape) - 1)
        for top in reversed(range(shape[-1])):
            pivot = lax.broadcast_in_dim(swaps[..., top], rows.shape, range(len(shape) - 1))
            swapped = lax.select(rows == pivot, lax.full_like(rows, top), rows)
            rows = lax.select(rows == top, pivot, swapped)
        return rows

    return mlir.lower_fun(permutation, multiple_results=False)(ctx, swaps)


def _lower_pallas(rule: Callable[..., Any], _: str, ctx: Any, /, *operands: Any, **params: Any) -> Any:
    from xla_backend.runtime.jax_internals import pallas  # Lazy, as it imports Pallas.

    return pallas.lower(rule, ctx, *operands, **params)


def _lower_as(platform: str, rule: Callable[..., Any], ctx: Any, /, *operands: Any, **params: Any) -> Any:
    own_ctx = callbacks.as_platform(ctx, platform)
    results = rule(own_ctx, *operands, **params)
    if own_ctx.tokens_out is not ctx.tokens_out:
        ctx.set_tokens_out(own_ctx.tokens_out)
    return results


def lower_as_cpu(rule: Callable[..., Any], _: str, /, *arguments: Any, **params: Any) -> Any:
    """Run a rule as if for `cpu`, since it may choose its target by the platform's name."""
    return _lower_as("cpu", rule, *arguments, **params)


def _lower_buffer_callback(rule: Callable[..., Any], platform: str, /, *arguments: Any, **params: Any) -> Any:
    """The callback gets the GPU's memory if it can tell that it runs on one, and otherwise the host's."""
    return _lower_as("cuda" if platform == "cuda" else "cpu", rule, *arguments, **params)


ADAPTERS: dict[str, Callable[..., Any]] = {
    "buffer_callback": _lower_buffer_callback,
    "custom_partitioning": _lower_unpartitioned,
    "lu_pivots_to_permutation": _lower_pivots,
    "mpmd_map": _lower_pallas,
    "pallas_call": _lower_pallas,
    "ragged_dot_general": _lower_ragged_dot,
}
"""Wrappers for the generic rules that look at the platform's name, need XLA or hide an op, by primitive."""
