"""Rewrites MHLO as StableHLO. JAX once printed it, and jaxlib gives it for the ops of an optimised dump."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from jaxlib import _jax
from jaxlib.mlir import ir

from xla_backend.importer.bindings import bytecode_of, operations_of, replace_op, replace_results, reporting
from xla_backend.importer.hlo_proto import ACCURACY_KEY
from xla_backend.support.errors import UnsupportedError

_FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"


def _inline_fusion(fusion: ir.Operation) -> None:
    block = fusion.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, fusion.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *body, terminator = block.operations
    for operation in body:
        operation.move_before(fusion)
    replace_results(fusion, list(terminator.operands))


def _major_to_minor(bitcast: ir.Operation, name: str, rank: int) -> list[int]:
    given = [int(axis) for axis in bitcast.attributes[name]] if name in bitcast.attributes else []
    order = given[::-1] or list(range(rank))
    if sorted(order) != list(range(rank)):
        raise ValueError(f"the {name} of a bitcast is no permutation of its dimensions")
    return order


def _spell_out_bitcast(bitcast: ir.Operation) -> None:
    """Rewrite a bitcast, which keeps the bytes, as a reshape between the two arrays' stored orders."""
    value = bitcast.operands[0]
    result = bitcast.result.type
    source = value.type
    is_tiled = "xla_shape" in bitcast.attributes and "T(" in bitcast.attributes["xla_shape"].value
    if is_tiled or math.prod(source.shape) != math.prod(result.shape):
        raise UnsupportedError(
            f"the bitcast from {source} to {result} depends on how XLA's device stores them: "
            "use the module from before XLA's optimisations"
        )

    def apply(name: str, operand: ir.Value, result_type: ir.Type, **attributes: ir.Attribute) -> ir.Value:
        place = {"loc": bitcast.location, "ip": ir.InsertionPoint(bitcast)}
        return ir.Operation.create(f"stablehlo.{name}", [result_type], [operand], attributes, **place).result

    def with_sizes(sizes: Sequence[int]) -> ir.Type:
        return ir.RankedTensorType.get(sizes, source.element_type, loc=bitcast.location)

    def transpose(operand: ir.Value, axes: list[int]) -> ir.Value:
        sizes = [operand.type.shape[axis] for axis in axes]
        return apply("transpose", operand, with_sizes(sizes), permutation=ir.DenseI64ArrayAttr.get(axes))

    order = _major_to_minor(bitcast, "result_layout", result.rank)
    value = transpose(value, _major_to_minor(bitcast, "source_layout", source.rank))
    value = apply("reshape", value, with_sizes([result.shape[axis] for axis in order]))
    value = transpose(value, [order.index(axis) for axis in range(result.rank)])
    replace_results(bitcast, [value if value.type == result else apply("bitcast_convert", value, result)])


def _keep_first_operand(operation: ir.Operation) -> None:
    replace_results(operation, [operation.operands[0]])


def _call_at_once(start: ir.Operation) -> None:
    """Asynchronous work, such as `copy-start`, becomes a call. Its bundle leads to the op that ends it."""
    chain = [start]
    while chain[-1].name != "mhlo.async_done":
        users = [use.owner.operation for use in chain[-1].result.uses]
        if [user.name for user in users] not in (["mhlo.async_update"], ["mhlo.async_done"]):
            return
        chain += users
    done = chain.pop()
    types = [result.type for result in done.results]
    callee = {"callee": start.attributes["called_computation"]}
    with ir.InsertionPoint(start), start.location:
        replace_results(done, ir.Operation.create("func.call", types, list(start.operands), callee).results)
    for operation in reversed(chain):
        operation.erase()


def _keep_accuracy(operation: ir.Operation, module: ir.Module) -> None:
    """Move an op that has no attribute for its accuracy into a composite, which has."""
    type = operation.result.type
    symbol = f"xb.decomposition.{len(module.body.operations)}"
    holder = ir.Module.parse(f"""
        func.func private @{symbol}(%x: {type}) -> {type} {{
          %y = {operation.name} %x : {type}
          return %y : {type}
        }}""")
    module.body.append(holder.body.operations[0])
    accuracy = ir.Attribute.parse(operation.attributes[_FRONTEND_ATTRIBUTES][ACCURACY_KEY].value)
    attributes = {
        "name": ir.StringAttr.get(operation.name),
        "composite_attributes": ir.DictAttr.get({"result_accuracy": accuracy}),
        "decomposition": ir.FlatSymbolRefAttr.get(symbol),
    }
    replace_op(operation, "stablehlo.composite", attributes)


_REWRITES: dict[str, Callable[[ir.Operation], None]] = {
    "mhlo.add_dependency": _keep_first_operand,
    "mhlo.async_start": _call_at_once,
    "mhlo.bitcast": _spell_out_bitcast,
    "mhlo.copy": _keep_first_operand,
    "mhlo.domain": _keep_first_operand,
    "mhlo.fusion": _inline_fusion,
}
"""For the ops that StableHLO lacks, and that jaxlib therefore refuses."""


def as_stablehlo(module: ir.Module) -> ir.Module:
    """The module with StableHLO for its MHLO. The given one is used up."""
    for operation in operations_of(module, *_REWRITES):
        _REWRITES[operation.name](operation)
    remaining = [x for x in operations_of(module) if x.name.startswith("mhlo.")]
    for operation in remaining:
        attributes = operation.attributes
        if _FRONTEND_ATTRIBUTES in attributes and ACCURACY_KEY in attributes[_FRONTEND_ATTRIBUTES]:
            _keep_accuracy(operation, module)
    module.operation.verify()
    if not remaining:
        return module
    with reporting("the module has an op of XLA's that StableHLO lacks", UnsupportedError):
        return ir.Module.parse(_jax.mlir.mhlo_to_stablehlo(bytecode_of(module)))
