"""MLIR's refinement of shapes, which also inlines every call.

It evaluates ops on constants too, and not always rightly: it loses the sign of a zero, and clamps booleans
as signed numbers. So it sees no constants but the integers from which it has to work out sizes.
"""

from __future__ import annotations

from jaxlib import _jax
from jaxlib.mlir import ir

from xla_backend.importer.bindings import bytecode_of, operations_of, pass_through, replace_results

_HIDES = "xb.hides_constant"
"""The attribute of a barrier that stands only during the refinement."""


def refine(module: ir.Module, settles_sizes: bool) -> ir.Module:
    """The refined module. The given one is used up. To settle sizes is also to check shape assertions."""
    for constant in operations_of(module, "stablehlo.constant"):
        if not (settles_sizes and isinstance(constant.result.type.element_type, ir.IntegerType)):
            pass_through(constant.result, "stablehlo.optimization_barrier", {_HIDES: ir.UnitAttr.get()})
    bytecode = _jax.mlir.refine_polymorphic_shapes(
        bytecode_of(module),
        enable_shape_assertions=settles_sizes,
        validate_static_shapes=settles_sizes,
        enable_shardy=True,
    )
    refined = ir.Module.parse(bytecode)
    for operation in operations_of(refined):
        if _HIDES in operation.attributes:
            replace_results(operation, [operation.operands[0]])
    return refined
