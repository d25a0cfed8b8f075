"""Meets the accuracy that a program asks of a math function, or refuses a bound that the device cannot keep.

Where the usual function of f32 or c64 is too far off, that of f64 or c128 computes the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes

from transfer.element_type import C64, C128, F32, F64, ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import AccuracyRequest
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import RewritePass
from xla_backend.support.errors import UnsupportedError

REAL_ULPS = {
    "acos": (3, 3),
    "acosh": (4, 4),
    "asin": (3, 3),
    "asinh": (3, 3),
    "atanh": (2, 2),
    "cbrt": (0.97, 0.96),
    "cosh": (26, 500),
    "cosine": (1.59, 1.50),
    "erf": (1.44, 1.52),
    "exp2": (0.80, 0.87),
    "exponential": (1.28, 1.30),
    "exponential_minus_one": (1.21, 1.18),
    "jax.erfc": (8, 10),
    "log": (0.97, 1.30),
    "log2": (2, 3),
    "log_plus_one": (1.27, 1.33),
    "logistic": (1.75, 1.71),
    "rsqrt": (1.50, 1.50),
    "sine": (1.55, 1.52),
    "sinh": (26, 500),
    "sqrt": (0.5, 0.5),
    "tan": (1.25, 1.26),
    "tanh": (1.63, 1.52),
}
"""The largest errors in f32 and in f64, with or without FMA, as docs/measurements.md gives them."""

_COMPLEX_FUNCTIONS = (
    "cbrt cosine exponential exponential_minus_one log log2 log_plus_one rsqrt sine sqrt tan tanh"
)
COMPLEX_ULPS = {**dict.fromkeys(_COMPLEX_FUNCTIONS.split(), (4, 4)), "logistic": (1, math.inf)}
"""Likewise in c64 and in c128, in epsilons of the result's modulus. Beside its poles, `logistic` cancels."""


def _largest_log2(limits: Any) -> float:
    return max(limits.maxexp + 1, limits.nmant - limits.minexp)


def _largest_log(limits: Any) -> float:
    return math.log(2) * _largest_log2(limits)


_LARGEST_RESULTS: dict[str, Callable[[Any], float]] = {
    **dict.fromkeys(["cosine", "erf", "logistic", "sine", "tanh"], lambda limits: 1),
    **dict.fromkeys(["acos", "asin"], lambda limits: math.pi),
    **dict.fromkeys(["acosh", "asinh", "atanh", "log", "log_plus_one"], _largest_log),
    "log2": _largest_log2,
}
"""Each function's largest magnitude, given a real type's `finfo`. Others are taken to fill the type."""

_WIDER = {F32: F64, C64: C128}
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
"""The ops that our functions are made of."""


def _epsilon(element_type: ElementType) -> float:
    return float(ml_dtypes.finfo(element_type.dtype).eps)


def _allowed_ulps(request: AccuracyRequest, element_type: ElementType) -> float:
    """The request in ulps. It holds for every operand, so `atol` counts only at the largest result."""
    limits = ml_dtypes.finfo(element_type.dtype)
    epsilon = _epsilon(element_type)
    top_exponent = limits.maxexp
    if element_type.is_float and request.function in _LARGEST_RESULTS:
        top_exponent = math.ceil(math.log2(_LARGEST_RESULTS[request.function](limits)))
    largest_ulp = math.ldexp(epsilon, top_exponent - 1)
    return max(request.ulps, request.rtol / epsilon, request.atol / largest_ulp)


def asks_for_accuracy(module: Module) -> bool:
    bodies = module.entry.distinct_computations()
    return any(x.attributes.result_accuracy for body in bodies for x in body.instructions)


class IgnoreAccuracy(RewritePass):
    """Leaves the usual function in place of each request."""

    opcodes = ("call",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        is_request = instruction.attributes.result_accuracy is not None
        return ops.call(instruction.computations[0], instruction.operands) if is_request else None


@dataclass(frozen=True)
class ResultAccuracy(RewritePass):
    """Replaces each request by a function that meets it. It runs before any other pass."""

    may_widen: bool
    """Whether the device computes in f64."""
    stated_ulps: Mapping[str, int]
    """As in `Tolerances`: by how much the device's own ops may miss the correctly rounded result."""
    opcodes = ("call",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        request = instruction.attributes.result_accuracy
        if request is None:
            return None
        (operand,) = instruction.operands
        element_type = operand.element_type
        wider = _WIDER.get(element_type) if self.may_widen and request.build else None
        usual = self._error(request, element_type)
        best = min(usual, self._rounded_error(request, wider, element_type)) if wider else usual
        allowed = _allowed_ulps(request, element_type)
        if usual <= allowed:
            return ops.call(instruction.computations[0], [operand])
        if wider and request.build and best <= allowed:
            return ops.make_tuple([ops.convert(request.build(ops.convert(operand, wider)), element_type)])
        error = f"may be {best:.3g} ulps off" if math.isfinite(best) else "has no known bound on its error"
        place = instruction.location and f" at {instruction.location}"
        bound = f"atol={request.atol:g}, rtol={request.rtol:g}, ulps={request.ulps}"
        raise UnsupportedError(
            f"{request.function} of {operand.shape}{place} {error} on this device, so it cannot keep the "
            f"result_accuracy {bound} for every operand: allow more, or leave the accuracy out"
        )

    def _error(self, request: AccuracyRequest, element_type: ElementType) -> float:
        """The largest error of the usual implementation, in ulps."""
        function, bits = request.function, element_type.real_type.bits
        if bits < F32.bits:
            # Each op of a decomposition would round to the narrow type.
            return self._rounded_error(request, F32, element_type) if request.build else math.inf
        table = COMPLEX_ULPS if element_type.is_complex else REAL_ULPS
        ours = table.get(function, (math.inf, math.inf))[bits == F64.bits]
        return ours + max(self.stated_ulps.get(opcode, 0) for opcode in (function, *_ARITHMETIC))

    def _rounded_error(self, request: AccuracyRequest, wider: ElementType, result: ElementType) -> float:
        """The largest error, in ulps, of computing in a wider type and rounding."""
        return 0.5 + self._error(request, wider) * _epsilon(wider) / _epsilon(result)
