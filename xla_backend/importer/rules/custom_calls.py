"""Custom calls: the markers that the importer settles itself, and calls of real targets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from transfer.element_type import F32, F64, PRED, S8, S16, S32, S64
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import ArrayAttribute, Instruction
from xla_backend.importer import chlo
from xla_backend.importer.bindings import items
from xla_backend.importer.call_layouts import call_on_stored, from_stored, layouts_of
from xla_backend.importer.lapack_shapes import check_lapack_shapes
from xla_backend.importer.older_jax import custom_calls as older_calls
from xla_backend.importer.older_jax.lapack_calls import current_operands
from xla_backend.importer.rules import ragged_dot
from xla_backend.importer.rules.control_flow import erf, top_k
from xla_backend.importer.scope import Op, Rule, Value, flatten, flatten_shapes, unflatten
from xla_backend.importer.sharding.exchanges import on_one_device
from xla_backend.importer.sharding.mesh import ONLY_DEVICE
from xla_backend.importer.types import read_element_type
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_TYPED_API_VERSION = 4
_XLA_LIBRARIES = ("__cublas$", "__cudnn$conv", "__onednn$", "__triton")
"""How the targets begin that only XLA's optimiser calls. We use some such names, with other attributes."""
_DENSE_ARRAY_TYPES = {
    ir.DenseBoolArrayAttr: PRED,
    ir.DenseI8ArrayAttr: S8,
    ir.DenseI16ArrayAttr: S16,
    ir.DenseI32ArrayAttr: S32,
    ir.DenseI64ArrayAttr: S64,
    ir.DenseF32ArrayAttr: F32,
    ir.DenseF64ArrayAttr: F64,
}
MARKERS = (
    "AssumeGatherIndicesInBound",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "Sharding",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
    "xla.sdy.PropagationBarrier",
)
"""Targets that return their operands, and only say where or how to store them."""


def _config_value(attribute: ir.Attribute) -> Any:
    """An attribute of a call's configuration as a plain, hashable value."""
    if isinstance(attribute, ir.DictAttr):
        return tuple(sorted((named.name, _config_value(named.attr)) for named in items(attribute)))
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return np.asarray(attribute.value).astype(read_element_type(attribute.type).dtype)[()]
    if type(attribute) in _DENSE_ARRAY_TYPES:
        element_type = _DENSE_ARRAY_TYPES[type(attribute)]
    elif isinstance(attribute, ir.DenseIntElementsAttr | ir.DenseFPElementsAttr):
        element_type = read_element_type(attribute.type.element_type)
        if element_type.dtype.isbuiltin == 1 and len(attribute):
            return ArrayAttribute(element_type, np.asarray(memoryview(attribute)).tobytes())
    else:
        return str(attribute).encode()  # XLA's FFI has no such type, but a Python target can read this.
    return ArrayAttribute(element_type, np.array(items(attribute), element_type.dtype).tobytes())


def _leaf_numbers(shapes: Sequence[Shape], path: Sequence[int]) -> range:
    """The places, among the flattened shapes, of the arrays under a path of tuple indices."""
    start = 0
    for index in path:
        start += len(flatten_shapes(shapes[:index]))
        shapes = shapes[index].tuple_shapes if shapes[index].is_tuple else [shapes[index]]
    return range(start, start + len(flatten_shapes(shapes)))


def _aliases(op: Op) -> list[tuple[int, int]]:
    """Pairs of a result and the operand whose memory it takes, both counted as flattened arrays."""
    attribute = op.attribute("output_operand_aliases")
    if attribute is None:
        return []
    operand_shapes = [op.scope.importer.shape_of(operand.type) for operand in items(op.mlir.operands)]
    pairs: list[tuple[int, int]] = []
    for alias in map(stablehlo.OutputOperandAlias, items(attribute)):
        result_path = [0, *alias.output_tuple_indices] if len(op.shapes) == 1 else alias.output_tuple_indices
        operands = _leaf_numbers(operand_shapes, [alias.operand_index, *alias.operand_tuple_indices])
        pairs += zip(_leaf_numbers(op.shapes, result_path), operands, strict=True)
    return pairs


def _results_of(op: Op, call: Instruction) -> list[Instruction]:
    """The call's results on every device, even if only one device is to make it."""
    device = op.value(ONLY_DEVICE)
    if device is None:
        return op.scope.unpack(call)
    branch, results = on_one_device(call, device, op.scope.importer.device_count)
    op.scope.order.append(branch)
    return results


def _call_target(op: Op) -> list[Value]:
    """A call of a real target, which stays a custom call."""
    name = op.value("call_target_name")
    operand_layouts, result_layouts = layouts_of(op)
    config = op.decode("backend_config", _config_value, b"")
    typed_config = op.decode("mhlo.backend_config", _config_value, config)
    is_typed = isinstance(typed_config, tuple)
    operands = current_operands(name, flatten(op.operands), has_options=bool(typed_config))
    attributes = typed_config if is_typed else ()
    shapes = flatten_shapes(op.shapes)
    check_lapack_shapes(name, dict(attributes), [operand.shape for operand in operands], shapes)
    called = op.attribute("called_computations")
    call = call_on_stored(
        name,
        operands,
        shapes,
        (operand_layouts[: len(operands)], result_layouts),
        config=attributes,
        backend_config=config if isinstance(config, bytes) else b"",
        api_version=_TYPED_API_VERSION if is_typed else op.value("api_version", 1),
        has_side_effect=op.value("has_side_effect", False),
        aliases=_aliases(op),
        computations=[op.scope.importer.function(symbol.value) for symbol in items(called or ())],
    )
    return unflatten(from_stored(_results_of(op, call), result_layouts), op.shapes)


def _shape_assertion(op: Op) -> list[Value]:
    holds, *numbers = (op.known_integers(position)[0] for position in range(len(op.operands)))
    if not holds:
        texts = {str(place): str(number) for place, number in enumerate(numbers)}
        message = op.value("error_message", "a shape assertion failed")
        raise InvalidArgumentError(re.sub(r"\{(\d+)\}", lambda match: texts.get(match[1], match[0]), message))
    return []


def _top_k(op: Op) -> Instruction | Sequence[Value]:
    config = dict(op.decode("mhlo.attributes", _config_value, ()))
    if not config.get("largest", True):
        raise UnsupportedError("a top-k of the smallest values is not supported")
    return top_k(op)


def _expand_as_chlo(op: Op) -> NoReturn:
    raise chlo.NeedsChloExpansion(op.value("call_target_name"))


_SETTLED_TARGETS: dict[str, Rule] = {
    **dict.fromkeys(chlo.TARGETS, _expand_as_chlo),
    **dict.fromkeys(MARKERS, lambda op: op.operands),
    **older_calls.TARGETS,
    "AllocateBuffer": lambda op: ops.full(op.shape, 0),
    "TopK": _top_k,
    "mhlo.erf": erf,
    "mhlo.ragged_dot": ragged_dot.from_chlo,
    "mhlo.topk": _top_k,
    "shape_assertion": _shape_assertion,
    "xla.sdy.ShardingGroup": lambda op: [],
}
"""The rules for the targets that need no call at run time, or another one."""


def _custom_call(op: Op) -> Instruction | Sequence[Value]:
    name = op.value("call_target_name")
    if name.startswith(_XLA_LIBRARIES):
        raise UnsupportedError(
            f"{name} is part of XLA's runtime: use the module from before its optimisations"
        )
    return _SETTLED_TARGETS.get(name, _call_target)(op)


RULES: dict[str, Rule] = {"custom_call": _custom_call}
