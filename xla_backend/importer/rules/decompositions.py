"""Ops that JAX does not emit, in terms of a few core ops: einsum, batch normalisation, `rng` and others."""

from __future__ import annotations

import math

from transfer.element_type import F32, F64, U64
from transfer.shape import Shape
from xla_backend.hlo import collective_calls, ops
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.ops import elementwise
from xla_backend.hlo.random_seeds import next_seed
from xla_backend.importer.scope import Op, Rule, checked
from xla_backend.importer.sharding import exchanges
from xla_backend.importer.sharding.mesh import SEEDED_BY
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

_COUNTER_BITS = 44
"""The low bits of a random generator's counter, which count the elements of one array."""


def _sum_unless_in(operand: Instruction, labels: str, needed: str) -> tuple[Instruction, str]:
    """The operand summed over the labels that are not needed, and the labels that it then has."""
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    summed = ops.reduce_with("add", operand, 0, axes) if axes else operand
    return summed, "".join(label for label in labels if label in needed)


def _einsum(op: Op) -> Instruction:
    config = op.value("einsum_config").replace(" ", "")
    inputs, arrow, output = config.partition("->")
    terms = inputs.split(",")
    if not arrow or "." in config or any(len(set(term)) < len(term) for term in (*terms, output)):
        raise UnsupportedError(f"'{config}' has no '->', or has an ellipsis or a repeated label")
    if list(map(len, terms)) != [x.rank for x in op.operands] or not set(output) <= set(inputs):
        raise InvalidArgumentError(f"'{config}' does not fit the operands")
    result, labels = _sum_unless_in(op.operands[0], terms[0], output + "".join(terms[1:]))
    if len(terms) == 2:
        rhs, right = _sum_unless_in(op.operands[1], terms[1], output + labels)
        batch = [label for label in labels if label in right and label in output]
        summed = [label for label in labels if label not in output]
        contracting, batching = (
            ([labels.index(label) for label in group], [right.index(label) for label in group])
            for group in (summed, batch)
        )
        result = ops.dot_general(result, rhs, contracting, batching, op.shape.element_type)
        labels = "".join(batch + [label for label in labels + right if label not in batch + summed])
    return ops.transpose(result, map(labels.index, output))


def _torch_index_select(op: Op) -> Instruction:
    operand, indices = op.operands
    axis = op.value("dim") % operand.rank
    batch_count = op.value("batch_dims")
    if batch_count < 0:
        batch_count += indices.rank
    index_axes = range(axis, axis + indices.rank - batch_count)
    sizes = enumerate(operand.dimensions)
    return ops.gather(
        operand,
        indices,
        offset_dims=[x for x in range(batch_count, op.shape.rank) if x not in index_axes],
        collapsed_slice_dims=[axis],
        start_index_map=[axis],
        index_vector_dim=indices.rank,
        slice_sizes=[min(size, 1) if x == axis or x < batch_count else size for x, size in sizes],
        operand_batching_dims=range(batch_count),
        start_indices_batching_dims=range(batch_count),
    )


class _BatchNorm:
    """The arithmetic that the three batch normalisation ops share."""

    def __init__(self, op: Op) -> None:
        self.operand = op.operands[0]
        self.feature = op.value("feature_index")
        self.epsilon = op.value("epsilon")
        self.axes = [axis for axis in range(self.operand.rank) if axis != self.feature]
        self.count = float(math.prod(self.operand.dimensions[axis] for axis in self.axes))

    def apply(self, opcode: str, array: Instruction, per_feature: Instruction) -> Instruction:
        return elementwise(opcode, array, ops.broadcast(per_feature, array.dimensions, [self.feature]))

    def total(self, array: Instruction) -> Instruction:
        return ops.reduce_with("add", array, 0, self.axes)

    def mean(self, array: Instruction) -> Instruction:
        wide = ops.convert(array, F64 if array.element_type is F64 else F32)
        return ops.convert(elementwise("divide", self.total(wide), self.count), array.element_type)

    def deviation(self, variance: Instruction) -> Instruction:
        return elementwise("sqrt", elementwise("add", variance, self.epsilon))

    def normalize(self, mean: Instruction, variance: Instruction) -> Instruction:
        return self.apply("divide", self.apply("subtract", self.operand, mean), self.deviation(variance))

    def infer(
        self, scale: Instruction, offset: Instruction, mean: Instruction, variance: Instruction
    ) -> Instruction:
        return self.apply("add", self.apply("multiply", self.normalize(mean, variance), scale), offset)


def _batch_norm_training(op: Op) -> list[Instruction]:
    norm = _BatchNorm(op)
    operand, scale, offset = op.operands
    mean = norm.mean(operand)
    centered = norm.apply("subtract", operand, mean)
    variance = norm.mean(elementwise("multiply", centered, centered))
    return [norm.infer(scale, offset, mean, variance), mean, variance]


def _batch_norm_grad(op: Op) -> list[Instruction]:
    norm = _BatchNorm(op)
    _, scale, mean, variance, gradient = op.operands
    normalized = norm.normalize(mean, variance)
    product = elementwise("multiply", gradient, normalized)
    centered = norm.apply("subtract", gradient, norm.mean(gradient))
    projected = elementwise("subtract", centered, norm.apply("multiply", normalized, norm.mean(product)))
    factor = elementwise("divide", scale, norm.deviation(variance))
    return [norm.apply("multiply", projected, factor), norm.total(product), norm.total(gradient)]


def _random_state(op: Op) -> Instruction:
    """A new key, and a counter that sets the device apart from those of other processes."""
    count = op.scope.importer.device_count
    if count == 1:
        return ops.pad(next_seed(), 0, [0], [1])
    number = ops.convert(ops.reshape(collective_calls.device_number(), [1]), U64)
    state = ops.concatenate([next_seed(), elementwise("shift_left", number, _COUNTER_BITS)], 0)
    pairs = [(source, device) for device, source in enumerate(op.integers(SEEDED_BY))]
    is_shared = any(source != device for source, device in pairs)
    return exchanges.permute(state, pairs, count) if is_shared else state


def _random_bits(op: Op, bits: int) -> Instruction:
    """64-bit integers below `2**bits`, which are new each time that the op runs."""
    generator = ops.rng_bit_generator(_random_state(op), Shape(U64, op.shape.dimensions), "THREE_FRY")
    return elementwise("shift_right_logical", ops.get_tuple_element(generator, 1), 64 - bits)


def _random_fraction(op: Op) -> Instruction:
    return elementwise("multiply", ops.convert(_random_bits(op, 53), F64), 2.0**-53)


def _rng(op: Op) -> Instruction:
    element_type = op.shape.element_type
    a, b = op.operands[:2]
    is_normal = op.enum("rng_distribution") == "NORMAL"
    if not element_type.is_float:
        if is_normal or element_type.is_complex:
            raise InvalidArgumentError("the distribution does not fit the element type")
        low, high = ops.convert(a, U64), ops.convert(b, U64)
        offset = elementwise("remainder", _random_bits(op, 64), elementwise("subtract", high, low))
        return ops.convert(elementwise("add", low, offset), element_type)
    low, high = ops.convert(a, F64), ops.convert(b, F64)
    if is_normal:  # The Box-Muller transform.
        logarithm = elementwise("log", elementwise("subtract", 1, _random_fraction(op)))
        radius = elementwise("sqrt", elementwise("multiply", logarithm, -2))
        cosine = elementwise("cosine", elementwise("multiply", _random_fraction(op), 2 * math.pi))
        scaled = elementwise("multiply", elementwise("multiply", radius, cosine), high)
        return ops.convert(elementwise("add", low, scaled), element_type)
    scaled = elementwise("multiply", _random_fraction(op), elementwise("subtract", high, low))
    sample = ops.convert(elementwise("add", low, scaled), element_type)
    return ops.select(ops.compare(sample, "LT", b), sample, a)  # Rounding may have reached the open end.


RULES: dict[str, Rule] = {
    "batch_norm_grad": _batch_norm_grad,
    "batch_norm_inference": lambda op: _BatchNorm(op).infer(*op.operands[1:]),
    "batch_norm_training": _batch_norm_training,
    "einsum": checked(_einsum),
    "rng": _rng,
    "torch_index_select": checked(_torch_index_select),
    "unary_einsum": checked(_einsum),
}
