"""What each op requires of its operands, attributes and computations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from transfer.element_type import F32, F64, PRED, S32, Kind
from transfer.shape import Shape
from xla_backend.hlo import convolution_calls, opcodes, ops, pairwise
from xla_backend.hlo.attributes import Indexing, dot_sides, split_reduction, split_scatter
from xla_backend.hlo.ir import Computation, Instruction

Check = Callable[..., Instruction | None]
"""Takes an instruction and its operands. It may return the op built anew, whose shape has to match."""

CHECKS: dict[str, Check] = {}

_INTEGER = (Kind.SIGNED, Kind.UNSIGNED)
_FLOAT = (Kind.FLOAT,)
_INEXACT = (Kind.FLOAT, Kind.COMPLEX)
_OPERAND_KINDS = {
    opcode: kinds
    for kinds, names in {
        _INTEGER: "count_leading_zeros popcnt shift_left shift_right_arithmetic shift_right_logical",
        (Kind.BOOL, *_INTEGER): "and not or xor",
        _FLOAT: "ceil complex erf floor fma is_finite reduce_precision round_nearest_afz round_nearest_even",
        _INEXACT: "atan2 cbrt cosine exponential exponential_minus_one imag log log_plus_one logistic real "
        "rsqrt sine sqrt tan tanh",
        (*_INTEGER, *_INEXACT): "abs divide negate power remainder sign subtract",
    }.items()
    for opcode in names.split()
}


class Violation(Exception):
    """An instruction breaks a rule; the verifier adds which one it is."""


def check(*names: str) -> Callable[[Check], Check]:
    """Registers the check of an opcode."""

    def register(function: Check) -> Check:
        CHECKS.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: object, violation: str) -> None:
    if not condition:
        raise Violation(violation)


def _same(values: Iterable[object], what: str) -> None:
    require(len(set(values)) == 1, f"{what} differ")


def _axes(axes: Sequence[int], rank: int) -> None:
    is_valid = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
    require(is_valid, f"{tuple(axes)} are not distinct dimensions of rank {rank}")


def _sizes(operand: Instruction, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(operand.dimensions[axis] for axis in axes)


def _shapes(values: Iterable[Instruction]) -> list[Shape]:
    return [value.shape for value in values]


def _scalars(values: Iterable[Instruction]) -> list[Shape]:
    return [Shape(value.element_type) for value in values]


def _signature(computation: Computation, parameters: Sequence[Shape], results: Sequence[Shape]) -> None:
    actual = _shapes(computation.parameters), _shapes(computation.results)
    if actual != (list(parameters), list(results)):
        raise Violation(f"its computation is {actual[0]} -> {actual[1]}, not {parameters} -> {results}")


def _combines(body: Computation, inputs: Sequence[Instruction]) -> None:
    """Checks that the body joins two scalars of each input into one."""
    _same((x.dimensions for x in inputs), "the inputs' dimensions")
    _signature(body, _scalars(inputs) * 2, _scalars(inputs))


# Leaves and elementwise ops

CHECKS["allocate"] = lambda x: ops.allocate(x.shape.tuple_shapes)
CHECKS["parameter"] = lambda x: None
CHECKS["iota"] = lambda x: _axes([x.attributes.iota_dimension], x.rank)
CHECKS["get_tuple_element"] = lambda x, operand: ops.get_tuple_element(operand, x.attributes.index)


@check("constant")
def _constant(x: Instruction) -> None:
    value = x.attributes.value
    is_array = isinstance(value, np.ndarray)
    require(is_array and (value.dtype, value.shape) == (x.element_type.dtype, x.dimensions), "wrong value")


@check(*opcodes.UNARY, *opcodes.BINARY, *opcodes.TERNARY, "reduce_precision")
def _arithmetic(x: Instruction, *operands: Instruction) -> Instruction:
    arity = opcodes.arity(x.opcode)
    require(len(operands) == arity, f"it takes {arity} operands")
    _same(_shapes(operands), "the operands' shapes")
    element_type = operands[0].element_type
    require(element_type.kind in _OPERAND_KINDS.get(x.opcode, Kind), f"it is not defined on {element_type}")
    require(x.opcode != "complex" or element_type in (F32, F64), "no complex type has such parts")
    return ops.elementwise(x.opcode, *operands)


@check("compare")
def _compare(x: Instruction, lhs: Instruction, rhs: Instruction) -> Instruction:
    _same(_shapes([lhs, rhs]), "the operands' shapes")
    direction = x.attributes.comparison_direction
    require(direction in ("EQ", "NE", "LT", "LE", "GT", "GE"), "the direction is unknown")
    return ops.compare(lhs, direction, rhs, x.attributes.total_order)


@check("select")
def _select(x: Instruction, predicate: Instruction, on_true: Instruction, on_false: Instruction) -> None:
    _same(_shapes([x, on_true, on_false]), "the values' shapes")
    require(predicate.shape == Shape(PRED, x.dimensions), "the predicate's shape is wrong")


@check("convert", "bitcast_convert")
def _convert(x: Instruction, operand: Instruction) -> None:
    _same([x.dimensions, operand.dimensions], "the dimensions")
    if x.opcode == "bitcast_convert":
        _same([x.element_type.bits, operand.element_type.bits], "the widths")
        require(not x.element_type.is_complex and not operand.element_type.is_complex, "a type is complex")


# Data movement


@check("reinterpret")
def _reinterpret(x: Instruction, operand: Instruction) -> None:
    _same([x.shape.byte_size, operand.shape.byte_size], "the byte sizes")
    require(min(x.element_type.bits, operand.element_type.bits) >= 8, "a type does not fill whole bytes")


@check("broadcast_in_dim")
def _broadcast(x: Instruction, operand: Instruction) -> Instruction:
    mapping = x.attributes.broadcast_dimensions
    _axes(mapping, x.rank)
    sizes = zip(operand.dimensions, _sizes(x, mapping), strict=True)
    require(all(size in (1, result) for size, result in sizes), "a dimension does not broadcast")
    return ops.broadcast(operand, x.dimensions, mapping)


@check("reshape")
def _reshape(x: Instruction, operand: Instruction) -> Instruction:
    _same([x.shape.element_count, operand.shape.element_count], "the element counts")
    return ops.reshape(operand, x.dimensions)


@check("transpose")
def _transpose(x: Instruction, operand: Instruction) -> Instruction:
    require(sorted(x.attributes.permutation) == list(range(operand.rank)), "it is no permutation")
    return ops.transpose(operand, x.attributes.permutation)


@check("unpack_panels")
def _unpack_panels(x: Instruction, packed: Instruction) -> Instruction:
    _, panels, cells, width, group = packed.dimensions
    _, terms, columns = x.dimensions
    require(terms <= cells * group and columns <= panels * width, "its operand is too small")
    return ops.unpack_panels(packed, terms, columns)


@check("reverse")
def _reverse(x: Instruction, operand: Instruction) -> Instruction:
    _axes(x.attributes.dimensions, operand.rank)
    return operand


@check("slice")
def _slice(x: Instruction, operand: Instruction) -> Instruction:
    bounds = x.attributes.slice_bounds
    for start, limit, stride, size in zip(*bounds, operand.dimensions, strict=True):
        require(0 <= start <= limit <= size and stride > 0, "the bounds are outside the operand")
    return ops.slice_(operand, *bounds)


@check("pad")
def _pad(x: Instruction, operand: Instruction, value: Instruction) -> Instruction:
    require(value.shape == Shape(operand.element_type), "the padding value is not a scalar of its type")
    require(min(x.attributes.interior_padding, default=0) >= 0, "interior padding is negative")
    return ops.pad(operand, value, *x.attributes.pad_amounts)


@check("concatenate")
def _concatenate(x: Instruction, *inputs: Instruction) -> Instruction:
    axis = x.attributes.dimension
    _axes([axis], x.rank)
    _same(((i.element_type, i.dimensions[:axis], i.dimensions[axis + 1 :]) for i in inputs), "the inputs")
    return ops.concatenate(inputs, axis)


def _window_fits(operand: Instruction, sizes: Sequence[int]) -> None:
    fits = all(0 <= size <= limit for size, limit in zip(sizes, operand.dimensions, strict=True))
    require(fits, "the window is larger than the operand")


def _dynamic_window(operand: Instruction, window: Instruction, starts: Sequence[Instruction]) -> None:
    _same([operand.element_type, window.element_type], "the element types")
    _window_fits(operand, window.dimensions)
    are_scalars = all(start.element_type.is_integer and not start.rank for start in starts)
    require(are_scalars and len(starts) == operand.rank, "it needs one integer scalar for each dimension")


CHECKS["dynamic_slice"] = lambda x, operand, *starts: _dynamic_window(operand, x, starts)


@check("dynamic_update_slice")
def _update(x: Instruction, operand: Instruction, update: Instruction, *starts: Instruction) -> Instruction:
    _dynamic_window(operand, update, starts)
    return operand


def _indexes(x: Instruction, operand: Instruction, indices: Instruction, indexing: Indexing) -> None:
    """Checks the rules that gather and scatter share."""
    window_dims, dropped, index_map, operand_batching, indices_batching = indexing
    vector_dim = x.attributes.index_vector_dim
    require(indices.element_type.is_integer, "the indices are not integers")
    _axes([*indices_batching, vector_dim], indices.rank + 1)
    _axes(dropped + operand_batching, operand.rank)
    _axes(index_map + operand_batching, operand.rank)
    require(list(window_dims) == sorted(set(window_dims)), "the window dimensions are not ascending")
    _same([len(window_dims + dropped + operand_batching), operand.rank], "the window's and operand's ranks")
    _same([len(index_map), (*indices.dimensions, 1)[vector_dim]], "the index vector's and its map's lengths")
    _same([_sizes(operand, operand_batching), _sizes(indices, indices_batching)], "the batch sizes")


@check("gather")
def _gather(x: Instruction, operand: Instruction, indices: Instruction) -> Instruction:
    _indexes(x, operand, indices, x.attributes.gather_indexing)
    sizes = x.attributes.slice_sizes
    _window_fits(operand, sizes)
    dropped = x.attributes.collapsed_slice_dims + x.attributes.operand_batching_dims
    require(all(sizes[axis] <= 1 for axis in dropped), "a collapsed dimension is longer than one")
    return ops.gather(operand, indices, **x.attributes)


# Ops with a scalar computation


@check("scatter")
def _scatter(x: Instruction, *operands: Instruction) -> Instruction:
    attributes = x.attributes
    (body,) = x.computations
    inputs, indices, updates = split_scatter(operands)
    _combines(body, inputs)
    _combines(body, updates)
    _indexes(x, inputs[0], indices, attributes.scatter_indexing)
    window_dims = attributes.update_window_dims
    batch = _sizes(updates[0], (axis for axis in range(updates[0].rank) if axis not in window_dims))
    index_axes = (axis for axis in range(indices.rank) if axis != attributes.index_vector_dim)
    _same([batch, _sizes(indices, index_axes)], "the updates' and indices' batch dimensions")
    window = list(_sizes(updates[0], window_dims))
    inserted = attributes.inserted_window_dims + attributes.input_batching_dims
    _window_fits(inputs[0], [0 if axis in inserted else window.pop(0) for axis in range(inputs[0].rank)])
    return ops.scatter(inputs, indices, updates, body, **attributes)


@check("reduce", "reduce_window")
def _reduce(x: Instruction, *operands: Instruction) -> Instruction:
    (body,) = x.computations
    inputs, initial = split_reduction(operands)
    _combines(body, inputs)
    require(_shapes(initial) == _scalars(inputs), "the initial values are not scalars of the inputs' types")
    if x.opcode == "reduce":
        _axes(x.attributes.dimensions, inputs[0].rank)
        return ops.reduce(inputs, initial, x.attributes.dimensions, body)
    _same([inputs[0].rank, *map(len, x.attributes.values())], "the window's and the inputs' ranks")
    return ops.reduce_window(inputs, initial, body, **x.attributes)


@check("cumulative")
def _cumulative(x: Instruction, *inputs: Instruction) -> Instruction:
    _combines(x.computations[0], inputs)
    _axes([x.attributes.dimension], inputs[0].rank)
    return ops.cumulative(inputs, x.attributes.dimension, x.attributes.reverse, x.computations[0])


@check("select_and_scatter")
def _select_and_scatter(
    x: Instruction, operand: Instruction, source: Instruction, initial: Instruction
) -> None:
    select, scatter = x.computations
    _signature(select, [initial.shape] * 2, [Shape(PRED)])
    _combines(scatter, [initial])
    _same([x.shape, operand.shape], "the operand's and result's shapes")
    undilated: dict[str, Any] = dict.fromkeys(("base_dilations", "window_dilations"), (1,) * x.rank)
    pooled = ops.reduce_window([x], [initial], scatter, **undilated, **x.attributes)
    require(pooled.shape.tuple_shapes == (source.shape,), "the source does not have one element per window")


@check("sort")
def _sort(x: Instruction, *inputs: Instruction) -> Instruction:
    _same((i.dimensions for i in inputs), "the inputs' dimensions")
    _axes([x.attributes.dimension], inputs[0].rank)
    _signature(x.computations[0], [shape for shape in _scalars(inputs) for _ in range(2)], [Shape(PRED)])
    return ops.sort(inputs, x.attributes.dimension, x.computations[0])


@check("argsort")
def _argsort(x: Instruction, *keys: Instruction) -> Instruction:
    _same((key.dimensions for key in keys), "the keys' dimensions")
    require(x.dimensions[-1] <= keys[0].dimensions[-1], "it asks for more positions than there are")
    require(x.computations or all(key.element_type.kind is Kind.UNSIGNED for key in keys), "a key is signed")
    return ops.argsort(keys, x.dimensions[-1])


@check("top_k")
def _top_k(x: Instruction, operand: Instruction) -> Instruction:
    require(0 <= x.attributes.k <= operand.dimensions[-1], "k exceeds the last dimension")
    return ops.top_k(operand, x.attributes.k)


# Products and ops that passes expand


@check("dot_general")
def _dot_general(x: Instruction, lhs: Instruction, rhs: Instruction) -> Instruction:
    left, right = dot_sides(x)
    _axes(left.batching + left.contracting, lhs.rank)
    _axes(right.batching + right.contracting, rhs.rank)
    _same([len(left.batching), len(right.batching)], "the counts of batch dimensions")
    paired = _sizes(lhs, left.batching + left.contracting), _sizes(rhs, right.batching + right.contracting)
    _same(paired, "the sizes of paired dimensions")
    contracting = left.contracting, right.contracting
    return ops.dot_general(lhs, rhs, contracting, (left.batching, right.batching), x.element_type)


@check("ragged_dot")
def _ragged_dot(x: Instruction, lhs: Instruction, rhs: Instruction, ends: Instruction) -> Instruction:
    ragged = x.attributes.ragged
    require(ragged in ("rows", "terms"), "neither the rows nor the terms are ragged")
    require(ends.element_type.kind in _INTEGER, "the groups' ends are not integers")
    require(ends.rank and lhs.dimensions[:-2] == ends.dimensions[:-1], "the batch dimensions differ")
    _same([lhs.rank, ends.rank + 1], "the ranks of the left operand and of the groups")
    stack = ends.dimensions if ragged == "rows" else ends.dimensions[:-1]
    _same([rhs.dimensions[:-1], (*stack, lhs.dimensions[-1])], "the sizes of paired dimensions")
    return ops.ragged_dot(lhs, rhs, ends, ragged, x.element_type)


@check("pairwise_fold")
def _pairwise_fold(x: Instruction, *operands: Instruction) -> Instruction:
    form = x.attributes.pairwise
    *batch, kept, folded = form.extents
    factors, inputs, matrices, ceilings = pairwise.split_operands(form, operands)
    blocks = -(-kept // form.block), -(-folded // form.block)
    require(1 <= form.parts <= blocks["cross" not in form.folds], "a part has no block")
    for operand in operands:
        sizes = zip(operand.dimensions[:-2], batch, strict=True)
        require(all(size in (1, extent) for size, extent in sizes), "the batch dimensions differ")
    for left, right in factors:
        _same([left.dimensions[-2:], (kept, right.dimensions[-1])], "the sizes of paired dimensions")
        _same([left.element_type, right.element_type], "the types of a product's factors")
        _same([right.dimensions[-2], folded], "the folded sides")
    for kind, matrix in zip(form.matrix_folds, matrices, strict=True):
        _same([matrix.dimensions[-2], kept if kind == "cross" else folded], "the sides of a mix")
    fits = (y.dimensions[-2] in (1, kept) and y.dimensions[-1] in (1, folded) for y in inputs)
    require(all(fits), "an input does not fit the pairs")
    require(ceilings is None or ceilings.dimensions[-2:] == blocks, "the ceilings do not fit the blocks")
    number = Shape(x.result_shapes[0].element_type)
    scalars = [*[number] * len(factors), *_scalars(inputs)]
    terms, *scoring = x.computations
    _signature(terms, [*scalars, *[number] * len(scoring)], [number] * len(form.folds))
    for score in scoring:
        _signature(score, scalars, [number])
        require({*form.folds} <= {"add", "mix"}, "a fold cannot be rescaled")
    return pairwise.pairwise_fold(form, operands, x.computations, x.attributes.precision)


@check("convolution")
def _convolution(x: Instruction, lhs: Instruction, rhs: Instruction) -> Instruction:
    attributes = x.attributes
    orders = attributes.convolution_orders
    for kind, array, order in zip(("input", "kernel", "output"), (lhs, rhs, x), orders, strict=True):
        is_permutation = sorted(order) == list(range(x.rank))
        require(is_permutation and array.rank == x.rank, f"the {kind} dimensions are wrong")
    batch, features, *_ = _sizes(lhs, orders[0])
    outputs, inputs, *_ = _sizes(rhs, orders[1])
    feature_groups, batch_groups = attributes.feature_group_count, attributes.batch_group_count
    require(min(feature_groups, batch_groups) == 1, "it has both kinds of group")
    _same([features, inputs * feature_groups], "the input's and kernel's features")
    require(batch % batch_groups == outputs % (feature_groups * batch_groups) == 0, "the groups are uneven")
    return ops.convolution(lhs, rhs, attributes, x.element_type)


@check("cholesky")
def _cholesky(x: Instruction, a: Instruction) -> Instruction:
    is_square = a.dimensions[-1] == a.dimensions[-2]
    require(a.element_type.kind in _INEXACT and is_square, "it needs square floats")
    return a


@check("triangular_solve")
def _triangular_solve(x: Instruction, a: Instruction, b: Instruction) -> Instruction:
    size = b.dimensions[-2 if x.attributes.left_side else -1]
    require(a.shape == Shape(b.element_type, (*b.dimensions[:-2], size, size)), "the matrices do not fit")
    return b


@check("fft")
def _fft(x: Instruction, operand: Instruction) -> Instruction:
    kind, lengths = x.attributes.fft_type, x.attributes.fft_length
    require(operand.element_type.is_complex == (kind != "RFFT"), "the operand's type is wrong")
    signal = x if kind == "IRFFT" else operand
    require(signal.dimensions[-len(lengths) :] == lengths, "the lengths are wrong")
    return ops.fft(operand, kind, lengths)


@check("dft")
def _dft(x: Instruction, real: Instruction, imag: Instruction) -> Instruction:
    _same([real.shape, imag.shape], "the parts' shapes")
    count = x.result_dimensions[1]
    require(count <= real.dimensions[2], "it asks for more terms than there are")
    return ops.dft(real, imag, count, x.attributes.is_inverse)


@check("rng_bit_generator")
def _rng_bit_generator(x: Instruction, state: Instruction) -> Instruction:
    require(state.rank == 1 and state.shape.byte_size in (16, 24), "the state is not 128 or 192 bits")
    return ops.rng_bit_generator(state, x.shape.tuple_shapes[1], x.attributes.rng_algorithm)


# Control flow and effects

CHECKS["optimization_barrier"] = lambda x, *operands: ops.optimization_barrier(operands)


@check("call", "fusion")
def _call(x: Instruction, *operands: Instruction) -> None:
    (computation,) = x.computations
    require(x.shape.is_tuple, "its shape is not a tuple")
    _signature(computation, _shapes(operands), x.shape.tuple_shapes)


@check("tiled_call")
def _tiled_call(x: Instruction, *operands: Instruction) -> Instruction:
    (body,) = x.computations
    count = x.attributes.count
    for operand, piece, _ in zip(operands, body.parameters, x.attributes.repeats, strict=True):
        _same([operand.element_type, piece.element_type], "an operand's and its piece's types")
        require(operand.shape.element_count % piece.shape.element_count == 0, "the pieces are uneven")
    return ops.tiled_call(body, count, operands, x.attributes.repeats)


@check("while")
def _while(x: Instruction, *operands: Instruction) -> Instruction:
    condition, body = x.computations
    _signature(condition, _shapes(operands), [Shape(PRED)])
    _signature(body, _shapes(operands), _shapes(operands[: len(body.results)]))
    return ops.while_(condition, body, operands)


@check("case")
def _case(x: Instruction, index: Instruction, *operands: Instruction) -> Instruction:
    require(index.shape == Shape(S32), "the index is not an s32 scalar")
    for branch in x.computations:
        _signature(branch, _shapes(operands), x.shape.tuple_shapes)
    return ops.case(index, x.computations, operands)


@check("convolution_call")
def _convolution_call(x: Instruction, *operands: Instruction) -> None:
    config = x.attributes.convolution
    size = convolution_calls.sizes(x)
    (shape,) = x.shape.tuple_shapes
    _same([shape.element_type, *(extra.element_type for extra in operands[2:])], "the element types")
    places = convolution_calls.output_places(x, config.padding)
    _same([size["y"], (size["x"][0], size["w"][0], *places)], "the dimensions of y and of x * w")
    _same([size["x"][1], size["w"][1] * config.groups], "the channels of x and w")
    extras: list[tuple[int, ...]] = [(size["y"][1],)] if config.has_bias else []
    if config.side_input_scale is not None:
        extras.append(shape.dimensions)
    require(extras == [operand.dimensions for operand in operands[2:]], "the bias or side input does not fit")
    _same([shape, convolution_calls.decompose(x, operands).shape], "the shapes of the call and its meaning")


@check(*opcodes.OPAQUE_CALLS)
def _opaque_call(x: Instruction, *operands: Instruction) -> None:
    require(x.shape.is_tuple, "its shape is not a tuple")
    for result, operand in x.attributes.aliases:
        sizes = x.shape.tuple_shapes[result].byte_size, operands[operand].shape.byte_size
        _same(sizes, "the sizes of an aliased result and operand")
