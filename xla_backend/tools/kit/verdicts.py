"""Whether a sample's results are within a device's tolerances of the evaluator's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from transfer.element_type import C128, F32, F64, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.evaluator.interpreter import RULES
from xla_backend.hlo.evaluator.numbers import convert, double
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.runtime.tolerances import Tolerances
from xla_backend.tools.kit.catalog.control_flow import custom_call_target
from xla_backend.tools.testing.comparison import describe, identical, is_approximate, where_right
from xla_backend.tools.testing.differential import Failure
from xla_backend.tools.testing.sample import Sample

Arrays = Sequence[np.ndarray]

_PRODUCTS = ("dot_general", "ragged_dot", "convolution")
_ALGORITHMS = ("cholesky", "triangular_solve", "fft")
_INNER_ARITHMETIC = ("add", "multiply", "divide", "sqrt", "rsqrt")
"""The ops from which those algorithms are made."""
_SUM_EPSILONS = 16
"""A product's error, in epsilons of its accumulator, relative to the sum of its terms' magnitudes."""
_ALGORITHM_EPSILONS = {16: 4, 32: 32, 64: 32}
"""By a type's width: an algorithm's error, relative to its largest result."""
_MODEL_EPSILONS = {16: 8, 32: 256, 64: 256}
_MODEL_DEPTH = 8
"""About how many times a model compounds the error that a device states for one op."""
_COMPLEX_GROWTH: dict[str, Callable[..., np.ndarray]] = {
    "atan2": lambda result, y, x: 1 / np.abs(result),
    "power": lambda result, base, exponent: np.abs(exponent * np.log(base)),
}
"""Both are defined through a logarithm. This is by how much their formulas magnify its rounding error."""


def _is_inexact(element_type: ElementType) -> bool:
    return element_type.is_float or element_type.is_complex


def _epsilon(element_type: ElementType) -> float:
    return float(ml_dtypes.finfo(element_type.dtype).eps)


def _operand_error(tolerances: Tolerances) -> float:
    """The relative error of an f32 operand of a product, which a device may truncate."""
    return 2.0 ** (1 - tolerances.product_bits) - _epsilon(F32)


def _between(actual: np.ndarray, exact: np.ndarray, bound: np.ndarray | float) -> np.ndarray:
    """Where `actual` is what some number within `bound` of `exact` rounds to."""
    if actual.dtype.kind == "c":
        return _between(actual.real, exact.real, bound) & _between(actual.imag, exact.imag, bound)
    low, high = (convert(exact + offset, ElementType.from_dtype(actual.dtype)) for offset in (-bound, bound))
    is_inside = (double(low) <= double(actual)) & (double(actual) <= double(high))
    return is_inside | identical(actual, low) | identical(actual, high)


def _right_product(
    op: Instruction, actual: np.ndarray, operands: Arrays, tolerances: Tolerances
) -> np.ndarray:
    real_type = op.element_type.real_type
    error = _SUM_EPSILONS * _epsilon(F64 if real_type is F64 else F32)
    if op.operands[0].element_type.real_type is F32 and op.attributes.precision != "HIGHEST":
        error += 2 * _operand_error(tolerances)
    wide_shape = Shape(C128 if op.element_type.is_complex else F64, op.dimensions)
    wide = Instruction(op.opcode, wide_shape, op.operands, op.attributes)
    rule = RULES[op.opcode]
    magnitudes = rule(wide, *(np.abs(double(operand)) for operand in operands[:2]), *operands[2:]).real
    return _between(actual, rule(wide, *operands), error * magnitudes)


def _near(actual: np.ndarray, expected: np.ndarray, error: float) -> np.ndarray:
    """Where the error is small relative to the largest element: others may be left by cancellation."""
    wanted = double(expected)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return identical(actual, expected) | (np.abs(double(actual) - wanted) <= error * largest)


def _only_op(entry: Computation) -> Instruction | None:
    """The program's result, if it has one, made by one op straight from the parameters in order."""
    is_one_op = len(entry.results) == 1 and entry.results[0].operands == entry.parameters
    return entry.results[0] if is_one_op else None


def _right(
    sample: Sample, actual: np.ndarray, expected: np.ndarray, arguments: Arrays, tolerances: Tolerances
) -> np.ndarray:
    """Which elements of one result are within the bound for this kind of sample."""
    entry = sample.module.entry
    element_type = ElementType.from_dtype(expected.dtype)
    if not _is_inexact(element_type):
        return identical(actual, expected)
    op = _only_op(entry)
    epsilon = _epsilon(element_type)
    bits = max(element_type.real_type.bits, 16)
    stated_ulps = max((tolerances.ulps.get(x.opcode, 0) for x in entry.walk()), default=0)
    if sample.is_approximate or (op is None and stated_ulps):
        has_product = any(x.opcode in _PRODUCTS for x in entry.walk())
        stated = stated_ulps * _epsilon(F32) + (_operand_error(tolerances) if has_product else 0)
        return _near(actual, expected, _MODEL_EPSILONS[bits] * epsilon + _MODEL_DEPTH * stated)
    if op is None:
        return identical(actual, expected)
    if op.opcode in _PRODUCTS:
        return _right_product(op, actual, arguments, tolerances)
    if op.opcode in _ALGORITHMS:
        inner_ulps = max(tolerances.ulps.get(opcode, 0) for opcode in _INNER_ARITHMETIC)
        return _near(actual, expected, (_ALGORITHM_EPSILONS[bits] + _MODEL_DEPTH * inner_ulps) * epsilon)
    if op.opcode in opcodes.ELEMENTWISE and (stated_ulps or is_approximate(op)):
        growth = _COMPLEX_GROWTH.get(op.opcode) if element_type.is_complex else None
        factors = np.fmax(growth(*map(double, (expected, *arguments))), 1) if growth else 1
        return where_right(actual, expected, arguments, tolerances.ulps.get(op.opcode), factors)
    return identical(actual, expected)


def _flushed(array: np.ndarray) -> np.ndarray:
    """The array with zeros for the subnormals of f32 and narrower floats."""
    element_type = ElementType.from_dtype(array.dtype)
    if not _is_inexact(element_type) or element_type.real_type is F64:
        return array
    if element_type.is_complex:
        return _flushed(array[..., None].view(np.float32)).view(array.dtype)[..., 0]
    is_subnormal = np.abs(double(array)) < float(ml_dtypes.finfo(array.dtype).smallest_normal)
    return np.where(is_subnormal, convert(double(array) * 0, element_type), array)


def reference(entry: Computation, arguments: Arrays) -> list[np.ndarray]:
    return evaluate(entry, arguments, lambda _, operands: [custom_call_target(*operands)])


def judge(sample: Sample, results: Arrays, tolerances: Tolerances) -> Failure | None:
    """The first wrong result. A device that flushes subnormals may do so to operands, results or neither."""
    entry, arguments = sample.module.entry, sample.arguments
    op = _only_op(entry)
    shown = arguments if op is not None and op.opcode in opcodes.ELEMENTWISE else ()
    with np.errstate(all="ignore"):
        readings = [arguments] if tolerances.keeps_subnormals else [arguments, list(map(_flushed, arguments))]
        references = [reference(entry, reading) for reading in readings]
        for number, actual in enumerate(results):
            expected = references[0][number]
            is_right = np.zeros(actual.shape, np.bool_)
            if Shape.of(actual) != Shape.of(expected):
                return Failure("wrong result", f"got {Shape.of(actual)}, expected {Shape.of(expected)}")
            for reading, wanted in zip(readings, references, strict=True):
                is_right |= _right(sample, actual, wanted[number], reading, tolerances)
                if not tolerances.keeps_subnormals:
                    is_right |= identical(_flushed(actual), _flushed(wanted[number]))
            if not is_right.all():
                which = f"result {number}: " if len(results) > 1 else ""
                detail = which + describe(is_right, actual, expected, shown)
                return Failure("wrong result", detail, int(np.argmin(is_right)))
    return None
