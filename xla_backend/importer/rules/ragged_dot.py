"""Ragged products, in each form that modules have them, as the two cases of our `ragged_dot`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _chlo

from transfer.element_type import F32, PRED, ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.widening import counting_to, largest_integers
from xla_backend.importer.bindings import items, read_integers
from xla_backend.importer.rules.products import highest_precision
from xla_backend.importer.scope import Op, Rule, checked
from xla_backend.support.errors import InvalidArgumentError

JAX_COMPOSITE = "xla_backend.ragged_dot"
_NUMBERS = "ragged_dot_dimension_numbers"


class _Numbers(NamedTuple):
    """CHLO's dimension numbers, in the order in which a composite lists them."""

    lhs_batching_dimensions: Sequence[int]
    rhs_batching_dimensions: Sequence[int]
    lhs_contracting_dimensions: Sequence[int]
    rhs_contracting_dimensions: Sequence[int]
    lhs_ragged_dimensions: Sequence[int]
    rhs_group_dimensions: Sequence[int]


def _read_numbers(attribute: ir.Attribute) -> _Numbers:
    if isinstance(attribute, ir.ArrayAttr):
        return _Numbers(*map(read_integers, items(attribute)))
    record = _chlo.RaggedDotDimensionNumbers(attribute)
    return _Numbers(*(tuple(getattr(record, name)) for name in _Numbers._fields))


def _sizes(operand: Instruction, axes: Sequence[int]) -> list[int]:
    return [operand.dimensions[axis] for axis in axes]


def _as_matrices(
    operand: Instruction, stack: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> Instruction:
    sizes = [*_sizes(operand, stack), math.prod(_sizes(operand, rows)), math.prod(_sizes(operand, columns))]
    return ops.reshape(ops.transpose(operand, [*stack, *rows, *columns]), sizes)


def _ends(sizes: Instruction, batch: Sequence[int], length: int, step: int) -> Instruction:
    """Where each group ends, if each of `length` places along the ragged dimension stands for `step`."""
    ends = sizes
    count = sizes.dimensions[-1]
    if count > 1:
        ones = [1] * sizes.rank
        sums = ops.reduce_window(
            [sizes],
            [ops.constant(0, sizes.element_type)],
            ops.combiner("add", sizes.element_type),
            window_dimensions=[*ones[1:], count],
            window_strides=ones,
            padding=[*[(0, 0)] * (sizes.rank - 1), (count - 1, 0)],
            base_dilations=ones,
            window_dilations=ones,
        )
        ends = ops.get_tuple_element(sums, 0)
    if step > 1:
        ends = ops.convert(ends, counting_to(length * step, ends.element_type))
        ends = ops.elementwise("multiply", ops.elementwise("clamp", 0, ends, length), step)
    return ops.broadcast(ends, [*batch, count], range(len(batch) + 1 - ends.rank, len(batch) + 1))


def _split(axes: Sequence[int], ragged: int, sizes: Instruction) -> tuple[list[int], list[int]]:
    """The axes whose points each have sizes of their own, and the others with the ragged one first."""
    separate = list(axes[: axes.index(ragged)]) if sizes.rank > 1 else []
    return separate, [ragged, *(axis for axis in axes if axis != ragged and axis not in separate)]


def _with_ragged_rows(dot: Instruction, sizes: Instruction, ragged: int, group: int) -> Instruction:
    lhs, rhs = dot.operands
    left, right = dot_sides(dot)
    separate, rows = _split(left.free, ragged, sizes)
    columns = [axis for axis in right.free if axis != group]
    stack = [*left.batching, *separate]
    batch = _sizes(lhs, stack)
    weights = _as_matrices(rhs, [*right.batching, group], right.contracting, columns)
    mapping = [*range(len(left.batching)), *range(len(stack), len(stack) + 3)]
    product = ops.ragged_dot(
        _as_matrices(lhs, stack, rows, left.contracting),
        ops.broadcast(weights, [*batch, *weights.dimensions[-3:]], mapping),
        _ends(sizes, batch, lhs.dimensions[ragged], math.prod(_sizes(lhs, rows[1:]))),
        "rows",
        dot.element_type,
        dot.attributes.precision,
    )
    product = ops.reshape(product, [*batch, *_sizes(lhs, rows), *_sizes(rhs, columns)])
    order = [[*stack, *rows].index(axis) for axis in (*left.batching, *left.free)]
    return ops.transpose(product, [*order, *range(len(order), product.rank)])


def _with_ragged_terms(dot: Instruction, sizes: Instruction, ragged: int) -> Instruction:
    lhs, rhs = dot.operands
    left, right = dot_sides(dot)
    separate, terms = _split(left.contracting, ragged, sizes)
    partners = dict(zip(left.batching + left.contracting, right.batching + right.contracting, strict=True))
    stack = [*left.batching, *separate]
    batch = _sizes(lhs, stack)
    type = dot.element_type
    product = ops.ragged_dot(
        _as_matrices(lhs, stack, left.free, terms),
        _as_matrices(rhs, [partners[x] for x in stack], [partners[x] for x in terms], right.free),
        _ends(sizes, batch, lhs.dimensions[ragged], math.prod(_sizes(lhs, terms[1:]))),
        "terms",
        F32 if separate and type.is_float and type.bits < 32 else type,
        dot.attributes.precision,
    )
    if separate:
        axes = range(1 + len(left.batching), 1 + len(stack))
        product = ops.reduce_with("or" if type is PRED else "add", product, 0, axes)
    return ops.reshape(ops.convert(product, type), [sizes.dimensions[-1], *dot.dimensions])


def _ragged_product(
    operands: Sequence[Instruction], numbers: _Numbers, type: ElementType, precision: str
) -> Instruction:
    lhs, rhs, sizes = operands
    batching = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    contracting = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    dot = ops.dot_general(lhs, rhs, contracting, batching, type, precision)
    (ragged,) = numbers.lhs_ragged_dimensions
    if ragged in batching[0]:  # Each batch position is a product of its own, whatever its group.
        return dot
    if not sizes.element_type.is_integer:
        raise InvalidArgumentError("the groups' sizes are not integers")
    if ragged in contracting[0]:
        return _with_ragged_terms(dot, sizes, ragged)
    return _with_ragged_rows(dot, sizes, ragged, *numbers.rhs_group_dimensions)


@checked
def from_chlo(op: Op) -> Instruction:
    """`chlo.ragged_dot`, or the composite or custom call that stands for it."""
    attributes = op.attribute("composite_attributes") or op.mlir.attributes
    has_precision = "precision_config" in attributes
    precision = highest_precision(attributes["precision_config"]) if has_precision else "DEFAULT"
    return _ragged_product(op.operands, _read_numbers(attributes[_NUMBERS]), op.shape.element_type, precision)


@checked
def from_jax(op: Op) -> Instruction | Sequence[Instruction]:
    """The composite that JAX emits for our platforms.

    Its decomposition is a masked product, which gives the types and the precision.
    """
    lhs, rhs, sizes = op.operands
    masked = op.scope.importer.function(op.value("decomposition"))
    numbers = _read_numbers(op.attribute("composite_attributes")[_NUMBERS])
    (ragged,) = numbers.lhs_ragged_dimensions
    if lhs.dimensions[ragged] - 1 > largest_integers(sizes.element_type)[1]:
        # JAX counts the rows in the sizes' type, in which they then wrap around.
        return op.scope.unpack(ops.call(masked, op.operands))
    (dot,) = (x for x in masked.walk() if x.opcode == "dot_general")
    factors = [ops.convert(x, y.element_type) for x, y in zip((lhs, rhs), dot.operands, strict=True)]
    product = _ragged_product([*factors, sizes], numbers, dot.element_type, dot.attributes.precision)
    return ops.convert(product, op.shape.element_type)


COMPOSITES: dict[str, Rule] = {"chlo.ragged_dot": from_chlo, JAX_COMPOSITE: from_jax}
RULES: dict[str, Rule] = {"chlo.ragged_dot": from_chlo}
