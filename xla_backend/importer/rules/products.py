"""Dots, convolutions, linear algebra, FFTs and random bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.bindings import items, pairs_of, read_enum
from xla_backend.importer.scope import Op, Rule, checked
from xla_backend.importer.types import read_element_type

_PRECISIONS = ("DEFAULT", "HIGH", "HIGHEST")
_CONVOLUTION_NUMBERS = """
    input_batch_dimension input_feature_dimension input_spatial_dimensions
    kernel_input_feature_dimension kernel_output_feature_dimension kernel_spatial_dimensions
    output_batch_dimension output_feature_dimension output_spatial_dimensions
"""


def highest_precision(attribute: ir.ArrayAttr) -> str:
    """Of a `precision_config`, which a composite holds as strings."""
    return max((read_enum(x).strip('"') for x in items(attribute)), key=_PRECISIONS.index, default="DEFAULT")


def _precision(op: Op) -> str:
    return op.decode("precision_config", highest_precision, "DEFAULT")


def _dot_numbers(attribute: ir.Attribute) -> tuple[Any, Any]:
    numbers = stablehlo.DotDimensionNumbers(attribute)
    return (
        (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions),
        (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions),
    )


def _dot_general(op: Op) -> Instruction:
    lhs, rhs = op.operands
    contracting, batching = op.decode("dot_dimension_numbers", _dot_numbers)
    result_type = accumulator = op.shape.element_type
    precision = _precision(op)
    algorithm = op.decode("algorithm", stablehlo.DotAlgorithm)
    if algorithm is not None and result_type.is_float:
        # TF32, and sums of several narrow products, stand in for f32: f32 itself serves for them.
        is_tf32 = str(algorithm.lhs_precision_type) == "tf32"
        is_single = algorithm.num_primitive_operations == 1
        if is_single and not is_tf32:
            lhs = ops.convert(lhs, read_element_type(algorithm.lhs_precision_type))
            rhs = ops.convert(rhs, read_element_type(algorithm.rhs_precision_type))
        # One product of narrow operands is what a matrix unit does, and HIGHEST would rule those out.
        is_narrow = is_tf32 or max(lhs.element_type.bits, rhs.element_type.bits) < 32
        precision = "DEFAULT" if is_single and is_narrow else "HIGHEST"
        accumulator = max(result_type, read_element_type(algorithm.accumulation_type), key=lambda x: x.bits)
    return ops.convert(ops.dot_general(lhs, rhs, contracting, batching, accumulator, precision), result_type)


def _dot(op: Op) -> Instruction:
    lhs, rhs = op.operands
    return ops.dot_general(lhs, rhs, ([lhs.rank - 1], [0]), ((), ()), op.shape.element_type, _precision(op))


def _convolution_numbers(attribute: ir.Attribute) -> dict[str, Any]:
    numbers = stablehlo.ConvDimensionNumbers(attribute)
    values = {name: getattr(numbers, name) for name in _CONVOLUTION_NUMBERS.split()}
    return {name: value if isinstance(value, int) else tuple(value) for name, value in values.items()}


def _convolution(op: Op, flat_padding: Sequence[int]) -> Instruction:
    lhs, rhs = op.operands[:2]
    ones = (1,) * (lhs.rank - 2)
    attributes = {
        **{name: op.integers(name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")},
        "padding": pairs_of(flat_padding),
        **op.decode("dimension_numbers", _convolution_numbers),
        "feature_group_count": op.value("feature_group_count"),
        "batch_group_count": op.value("batch_group_count"),
        "precision": _precision(op),
    }
    reversal = zip(attributes["kernel_spatial_dimensions"], op.integers("window_reversal"), strict=False)
    rhs = ops.reverse(rhs, [axis for axis, is_reversed in reversal if is_reversed])
    return ops.convolution(lhs, rhs, attributes, op.shape.element_type)


def _rng_bit_generator(op: Op) -> Instruction:
    return ops.rng_bit_generator(op.operands[0], op.shapes[1], op.enum("rng_algorithm"))


def _triangular_solve(op: Op) -> Instruction:
    flags = {name: op.value(name) for name in ("left_side", "lower", "unit_diagonal")}
    return ops.triangular_solve(op.operands[0], op.operands[1], transpose_a=op.enum("transpose_a"), **flags)


RULES: dict[str, Rule] = {
    "cholesky": lambda op: ops.cholesky(op.operands[0], op.value("lower", False)),
    "convolution": lambda op: _convolution(op, op.integers("padding", (0, 0) * (op.shape.rank - 2))),
    "dot": _dot,
    "dot_general": _dot_general,
    "dynamic_conv": checked(lambda op: _convolution(op, op.known_integers(2))),
    "fft": lambda op: ops.fft(op.operands[0], op.enum("fft_type"), op.integers("fft_length")),
    "rng_bit_generator": checked(_rng_bit_generator),
    "triangular_solve": _triangular_solve,
}
