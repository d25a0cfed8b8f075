"""MLIR's refinement of shapes, which also inlines every call.

It evaluates ops on constants too, and not always rightly: it loses the sign of a zero, and clamps booleans
as signed numbers. So it sees no constants but the integers from which it has to work out sizes.
"""

from __future__ import annotations

from jaxlib.mlir import ir

from xla_backend.importer.parsing import bytecode_of, operations_of

_HIDES = "xb.hides_constant"
"""The attribute of a barrier that stands only during the refinement."""


def _hide(constant: ir.Operation) -> None:
    value, mark = constant.result, {_HIDES: ir.UnitAttr.get()}
    with ir.InsertionPoint.after(constant), constant.location:
        barrier = ir.Operation.create("stablehlo.optimization_barrier", [value.type], [value], mark)
    value.replace_all_uses_except(barrier.result, barrier)


def _is_integer(constant: ir.Operation) -> bool:
    return isinstance(constant.result.type.element_type, ir.IntegerType)


def refine(module: ir.Module, settles_sizes: bool) -> ir.Module:
    """It changes `module`, and returns another. To settle sizes is also to check shape assertions."""
    from jaxlib import _jax

    for operation in operations_of(module):
        if operation.name == "stablehlo.constant" and not (settles_sizes and _is_integer(operation)):
            _hide(operation)
    bytecode = _jax.mlir.refine_polymorphic_shapes(
        bytecode_of(module),
        enable_shape_assertions=settles_sizes,
        validate_static_shapes=settles_sizes,
        enable_shardy=True,
    )
    refined = ir.Module.parse(bytecode)
    for operation in operations_of(refined):
        if _HIDES in operation.attributes:
            operation.result.replace_all_uses_with(operation.operands[0])
            operation.erase()
    return refined
