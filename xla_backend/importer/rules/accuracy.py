"""Hands an op's `result_accuracy` on to the compiler, which knows what the device can do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from jaxlib.mlir.dialects import stablehlo

from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import AccuracyRequest
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.bindings import read_enum
from xla_backend.importer.chlo import accuracy_of
from xla_backend.importer.rules import derived_math
from xla_backend.importer.scope import Op, Rule, Value
from xla_backend.support.errors import UnsupportedError

_OPCODES = (
    "cbrt cosine erf exponential exponential_minus_one log log_plus_one logistic rsqrt sine sqrt tan tanh"
)
FUNCTIONS: dict[str, Callable[[Instruction], Instruction]] = {
    **{opcode: functools.partial(ops.elementwise, opcode) for opcode in _OPCODES.split()},
    "exp2": derived_math.exp2,
    "log2": derived_math.log2,
}
_STANDARD_DIALECTS = ("chlo", "mhlo", "stablehlo")


def _request(name: str, asked: stablehlo.ResultAccuracyAttr) -> AccuracyRequest:
    dialect, _, function = name.partition(".")
    function = function if dialect in _STANDARD_DIALECTS else name
    return AccuracyRequest(
        function=function, atol=asked.atol, rtol=asked.rtol, ulps=asked.ulps, build=FUNCTIONS.get(function)
    )


def keeping_accuracy(rule: Rule) -> Rule:
    """Wrap the rule of a composite, or of an op that may ask for an accuracy, so that a request is kept.

    The modes `DEFAULT` and `HIGHEST` both get our one function for the type. JAX asks for `HIGHEST` inside
    common functions such as `gelu`, which must not come to need f64.
    """

    def apply(op: Op) -> Instruction | Sequence[Value]:
        attribute = accuracy_of(op.mlir)
        asked = None if attribute is None else stablehlo.ResultAccuracyAttr(attribute)
        if asked is None or read_enum(asked.mode) != "TOLERANCE":
            return rule(op)
        request = _request(op.value("name", op.mlir.operation.name), asked)
        is_unary = len(op.shapes) == 1 and [getattr(x, "shape", None) for x in op.operands] == op.shapes
        if not is_unary or not (op.shape.element_type.is_float or op.shape.element_type.is_complex):
            raise UnsupportedError("only a function from one float to another can promise a result_accuracy")
        if request.build is None:
            usual = op.scope.importer.function(op.value("decomposition"))
        else:
            usual = ops.trace(request.build, op.shapes)
        attributes = {"result_accuracy": request}
        return Instruction("call", Shape.tuple_of(op.shapes), op.operands, attributes, [usual])

    return apply
