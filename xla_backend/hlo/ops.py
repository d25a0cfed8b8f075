"""Constructors of instructions, which infer the result's shape.

Opcodes, attribute names and meanings are those of the StableHLO specification, except where a
docstring here says otherwise. Attribute values are hashable, apart from a constant's `value`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from transfer.element_type import C64, C128, F32, PRED, S32, ElementType
from transfer.shape import TOKEN_SHAPE, Shape
from xla_backend.hlo.attributes import Attributes
from xla_backend.hlo.ir import Computation, Instruction

Operand = Instruction | bool | int | float | complex
"""Numbers and rank-0 instructions are broadcast to the other operands of an elementwise op."""
Pairs = Sequence[tuple[int, int]]
Layouts = tuple[tuple[int, ...], ...]


def _array(
    opcode: str, operands: Sequence[Instruction], sizes: Iterable[int], /, **attributes: Any
) -> Instruction:
    """An instruction of its first operand's element type."""
    return Instruction(opcode, Shape(operands[0].element_type, tuple(sizes)), operands, attributes)


def _tuple_shape(values: Iterable[Instruction], dimensions: Sequence[int]) -> Shape:
    return Shape.tuple_of(Shape(value.element_type, tuple(dimensions)) for value in values)


# Leaves and tuples


def parameter(shape: Shape) -> Instruction:
    """An input of a computation. Its number is its place in `Computation.parameters`."""
    return Instruction("parameter", shape)


def constant(value: Any, element_type: ElementType | None = None) -> Instruction:
    array = np.asarray(value, element_type.dtype if element_type else None, order="C")
    return Instruction("constant", Shape.of(array), (), {"value": array})


def token() -> Instruction:
    return Instruction("constant", TOKEN_SHAPE, (), {"value": np.zeros(0, np.bool_)})


def full(shape: Shape, value: Any) -> Instruction:
    return broadcast(constant(value, shape.element_type), shape.dimensions, ())


def iota(shape: Shape, dimension: int) -> Instruction:
    return Instruction("iota", shape, (), {"iota_dimension": dimension})


def allocate(shapes: Sequence[Shape]) -> Instruction:
    """A tuple of arrays that hold anything, for a loop that writes all of each and reads none."""
    return Instruction("allocate", Shape.tuple_of(shapes))


def make_tuple(elements: Sequence[Instruction]) -> Instruction:
    """Stands for an op with several results while a pass replaces it; no finished computation has one."""
    return Instruction("tuple", Shape.tuple_of(element.shape for element in elements), elements)


def get_tuple_element(operand: Instruction, index: int) -> Instruction:
    if operand.opcode == "tuple":
        return operand.operands[index]
    return Instruction("get_tuple_element", operand.shape.tuple_shapes[index], (operand,), {"index": index})


def unpack(operand: Instruction) -> list[Instruction]:
    return [get_tuple_element(operand, index) for index in range(len(operand.shape.tuple_shapes))]


def trace(
    function: Callable[..., Instruction | Sequence[Instruction]], shapes: Iterable[Shape]
) -> Computation:
    """The computation that `function` builds from parameters of the given shapes."""
    parameters = [parameter(shape) for shape in shapes]
    results = function(*parameters)
    return Computation(parameters, [results] if isinstance(results, Instruction) else results)


def combiner(opcode: str, element_type: ElementType) -> Computation:
    """The computation that applies one binary op to two scalars."""
    return trace(lambda x, y: elementwise(opcode, x, y), [Shape(element_type)] * 2)


# Elementwise ops


def _align(operands: Sequence[Operand], leading: Sequence[Instruction] = ()) -> list[Instruction]:
    """The leading instructions and the operands in one shape. Numbers take the first operand's type."""
    instructions = [operand for operand in operands if isinstance(operand, Instruction)]
    dimensions = max((instruction.dimensions for instruction in [*leading, *instructions]), key=len)
    element_type = instructions[0].element_type
    values = [x if isinstance(x, Instruction) else constant(x, element_type) for x in [*leading, *operands]]
    return [x if x.dimensions == dimensions else broadcast(x, dimensions, ()) for x in values]


def elementwise(opcode: str, *operands: Operand) -> Instruction:
    """A unary, binary or ternary op."""
    aligned = _align(operands)
    element_type = aligned[0].element_type
    if opcode in ("abs", "real", "imag"):
        element_type = element_type.real_type
    elif opcode == "is_finite":
        element_type = PRED
    elif opcode == "complex":
        element_type = C64 if element_type is F32 else C128
    return Instruction(opcode, Shape(element_type, aligned[0].dimensions), aligned)


def compare(lhs: Operand, direction: str, rhs: Operand, total_order: bool = False) -> Instruction:
    """Compares by EQ, NE, LT, LE, GT or GE. The operands' type says whether they are signed."""
    aligned = _align([lhs, rhs])
    attributes = {"comparison_direction": direction, "total_order": total_order}
    return Instruction("compare", Shape(PRED, aligned[0].dimensions), aligned, attributes)


def select(predicate: Instruction, on_true: Operand, on_false: Operand) -> Instruction:
    aligned = _align([on_true, on_false], [predicate])
    return Instruction("select", aligned[1].shape, aligned)


def convert(operand: Instruction, element_type: ElementType) -> Instruction:
    if operand.element_type is element_type:
        return operand
    return Instruction("convert", Shape(element_type, operand.dimensions), (operand,))


def bitcast_convert(operand: Instruction, element_type: ElementType) -> Instruction:
    """The same bits, as another real type of the same width. `reinterpret` changes the width."""
    if operand.element_type is element_type:
        return operand
    return Instruction("bitcast_convert", Shape(element_type, operand.dimensions), (operand,))


def reduce_precision(operand: Instruction, exponent_bits: int, mantissa_bits: int) -> Instruction:
    attributes = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
    return Instruction("reduce_precision", operand.shape, (operand,), attributes)


# Data movement


def reinterpret(operand: Instruction, shape: Shape) -> Instruction:
    """The operand's little-endian bytes, read as another shape. Both types fill whole bytes."""
    return operand if operand.shape == shape else Instruction("reinterpret", shape, (operand,))


def broadcast(operand: Instruction, dimensions: Sequence[int], mapping: Iterable[int]) -> Instruction:
    """`broadcast_in_dim`: operand dimension `i` becomes result dimension `mapping[i]`."""
    mapping = tuple(mapping)
    if operand.dimensions == tuple(dimensions) and mapping == tuple(range(operand.rank)):
        return operand
    return _array("broadcast_in_dim", [operand], dimensions, broadcast_dimensions=mapping)


def reshape(operand: Instruction, dimensions: Iterable[int]) -> Instruction:
    dimensions = tuple(dimensions)
    return operand if operand.dimensions == dimensions else _array("reshape", [operand], dimensions)


def transpose(operand: Instruction, permutation: Iterable[int]) -> Instruction:
    permutation = tuple(permutation)
    if permutation == tuple(range(operand.rank)):
        return operand
    dimensions = (operand.dimensions[axis] for axis in permutation)
    return _array("transpose", [operand], dimensions, permutation=permutation)


def reverse(operand: Instruction, dimensions: Iterable[int]) -> Instruction:
    dimensions = tuple(dimensions)
    return _array("reverse", [operand], operand.dimensions, dimensions=dimensions) if dimensions else operand


def slice_(
    operand: Instruction, starts: Sequence[int], limits: Sequence[int], strides: Sequence[int] | None = None
) -> Instruction:
    strides = tuple(strides or (1,) * operand.rank)
    dimensions = tuple(len(range(*bounds)) for bounds in zip(starts, limits, strides, strict=True))
    if dimensions == operand.dimensions:
        return operand
    bounds = {"start_indices": tuple(starts), "limit_indices": tuple(limits), "strides": strides}
    return _array("slice", [operand], dimensions, **bounds)


def slice_in_dimension(
    operand: Instruction, axis: int, start: int, limit: int, stride: int = 1
) -> Instruction:
    starts, limits, strides = [0] * operand.rank, list(operand.dimensions), [1] * operand.rank
    starts[axis], limits[axis], strides[axis] = start, limit, stride
    return slice_(operand, starts, limits, strides)


def pad(
    operand: Instruction,
    value: Operand,
    low: Sequence[int],
    high: Sequence[int],
    interior: Sequence[int] | None = None,
) -> Instruction:
    interior = tuple(interior or (0,) * operand.rank)
    if not any((*low, *high, *interior)):
        return operand
    value = value if isinstance(value, Instruction) else constant(value, operand.element_type)
    dimensions = (
        before + size + max(size - 1, 0) * between + after
        for size, before, after, between in zip(operand.dimensions, low, high, interior, strict=True)
    )
    amounts = {"edge_padding_low": tuple(low), "edge_padding_high": tuple(high), "interior_padding": interior}
    return _array("pad", [operand, value], dimensions, **amounts)


def concatenate(operands: Sequence[Instruction], dimension: int) -> Instruction:
    if len(operands) == 1:
        return operands[0]
    dimensions = list(operands[0].dimensions)
    dimensions[dimension] = sum(operand.dimensions[dimension] for operand in operands)
    return _array("concatenate", operands, dimensions, dimension=dimension)


def _start_indices(starts: Sequence[Instruction | int]) -> list[Instruction]:
    return [start if isinstance(start, Instruction) else constant(start, S32) for start in starts]


def dynamic_slice(
    operand: Instruction, starts: Sequence[Instruction | int], sizes: Sequence[int]
) -> Instruction:
    """A window at computed starts, which may differ in their integer types. Its sizes are the result's."""
    return _array("dynamic_slice", [operand, *_start_indices(starts)], sizes)


def dynamic_update_slice(
    operand: Instruction, update: Instruction, starts: Sequence[Instruction | int]
) -> Instruction:
    return _array("dynamic_update_slice", [operand, update, *_start_indices(starts)], operand.dimensions)


def gather(
    operand: Instruction,
    indices: Instruction,
    *,
    offset_dims: Sequence[int],
    collapsed_slice_dims: Sequence[int],
    start_index_map: Sequence[int],
    index_vector_dim: int,
    slice_sizes: Sequence[int],
    operand_batching_dims: Sequence[int] = (),
    start_indices_batching_dims: Sequence[int] = (),
) -> Instruction:
    dropped = {*collapsed_slice_dims, *operand_batching_dims}
    offsets = [size for axis, size in enumerate(slice_sizes) if axis not in dropped]
    batch = [size for axis, size in enumerate(indices.dimensions) if axis != index_vector_dim]
    rank = len(offsets) + len(batch)
    return _array(
        "gather",
        [operand, indices],
        [(offsets if axis in offset_dims else batch).pop(0) for axis in range(rank)],
        offset_dims=tuple(offset_dims),
        collapsed_slice_dims=tuple(collapsed_slice_dims),
        operand_batching_dims=tuple(operand_batching_dims),
        start_indices_batching_dims=tuple(start_indices_batching_dims),
        start_index_map=tuple(start_index_map),
        index_vector_dim=index_vector_dim,
        slice_sizes=tuple(slice_sizes),
    )


def take(operand: Instruction, indices: Instruction, axis: int) -> Instruction:
    """A gather of slices along one axis. All but the last dimension of `indices` are a shared batch."""
    batch = range(indices.rank - 1)
    whole = [other for other in range(len(batch), operand.rank) if other != axis]
    return gather(
        operand,
        indices,
        offset_dims=whole,
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=indices.rank,
        slice_sizes=[size if other in whole else 1 for other, size in enumerate(operand.dimensions)],
        operand_batching_dims=batch,
        start_indices_batching_dims=batch,
    )


# Ops with a scalar computation. Each has a tuple shape, even with one input.


def scatter(
    inputs: Sequence[Instruction],
    indices: Instruction,
    updates: Sequence[Instruction],
    computation: Computation,
    *,
    update_window_dims: Sequence[int],
    inserted_window_dims: Sequence[int],
    scatter_dims_to_operand_dims: Sequence[int],
    index_vector_dim: int,
    input_batching_dims: Sequence[int] = (),
    scatter_indices_batching_dims: Sequence[int] = (),
    is_sorted: bool = False,
) -> Instruction:
    """Combines windows of updates into the inputs, in the row-major order of their indices.

    A window that is partly outside is skipped whole. `is_sorted` says that the windows are equal or apart,
    that they ascend, and that skipped ones come last. Only a pass that made them so may say it: a program's
    own promise could be false.
    """
    attributes: dict[str, Any] = {
        "update_window_dims": tuple(update_window_dims),
        "inserted_window_dims": tuple(inserted_window_dims),
        "input_batching_dims": tuple(input_batching_dims),
        "scatter_indices_batching_dims": tuple(scatter_indices_batching_dims),
        "scatter_dims_to_operand_dims": tuple(scatter_dims_to_operand_dims),
        "index_vector_dim": index_vector_dim,
    }
    if is_sorted:
        attributes["is_sorted"] = True
    shape = _tuple_shape(inputs, inputs[0].dimensions)
    return Instruction("scatter", shape, [*inputs, indices, *updates], attributes, [computation])


def reduce(
    inputs: Sequence[Instruction],
    initial: Sequence[Instruction],
    dimensions: Iterable[int],
    body: Computation,
) -> Instruction:
    """Folds dimensions away with a body, whose types are the inputs' own."""
    dimensions = tuple(sorted(dimensions))
    kept = [size for axis, size in enumerate(inputs[0].dimensions) if axis not in dimensions]
    shape = _tuple_shape(inputs, kept)
    return Instruction("reduce", shape, [*inputs, *initial], {"dimensions": dimensions}, [body])


def reduce_with(opcode: str, operand: Instruction, initial: Any, dimensions: Iterable[int]) -> Instruction:
    """The array that results from reducing one operand with a binary op."""
    start = constant(initial, operand.element_type)
    body = combiner(opcode, operand.element_type)
    return get_tuple_element(reduce([operand], [start], dimensions, body), 0)


def window_count(
    size: int, window: int, stride: int, padding: tuple[int, int], base: int, dilation: int
) -> int:
    """How many places a dilated window takes along a dilated and padded dimension."""
    padded = (size and (size - 1) * base + 1) + padding[0] + padding[1]
    extent = window and (window - 1) * dilation + 1
    return 0 if padded <= 0 or extent > padded else (padded - extent) // stride + 1


def reduce_window(
    inputs: Sequence[Instruction],
    initial: Sequence[Instruction],
    body: Computation,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Pairs,
    base_dilations: Sequence[int],
    window_dilations: Sequence[int],
) -> Instruction:
    attributes = {
        "window_dimensions": tuple(window_dimensions),
        "window_strides": tuple(window_strides),
        "padding": tuple(padding),
        "base_dilations": tuple(base_dilations),
        "window_dilations": tuple(window_dilations),
    }
    shape = _tuple_shape(inputs, list(map(window_count, inputs[0].dimensions, *attributes.values())))
    return Instruction("reduce_window", shape, [*inputs, *initial], attributes, [body])


def cumulative(
    inputs: Sequence[Instruction], dimension: int, reverse: bool, body: Computation
) -> Instruction:
    """The inclusive prefix reduction along a dimension; with `reverse`, from its end."""
    shape = _tuple_shape(inputs, inputs[0].dimensions)
    return Instruction("cumulative", shape, inputs, {"dimension": dimension, "reverse": reverse}, [body])


def select_and_scatter(
    operand: Instruction,
    source: Instruction,
    initial: Instruction,
    computations: tuple[Computation, Computation],
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Pairs,
) -> Instruction:
    """The gradient of pooling. `computations` are select and scatter. The result is an array."""
    attributes = {
        "window_dimensions": tuple(window_dimensions),
        "window_strides": tuple(window_strides),
        "padding": tuple(padding),
    }
    operands = operand, source, initial
    return Instruction("select_and_scatter", operand.shape, operands, attributes, computations)


def sort(inputs: Sequence[Instruction], dimension: int, comparator: Computation) -> Instruction:
    """Sorts the inputs together, always stably."""
    shape = _tuple_shape(inputs, inputs[0].dimensions)
    return Instruction("sort", shape, inputs, {"dimension": dimension}, [comparator])


def top_k(operand: Instruction, k: int) -> Instruction:
    """The largest values of the last dimension, in total order, and their indices. It is stable."""
    dimensions = (*operand.dimensions[:-1], k)
    shape = Shape.tuple_of([Shape(operand.element_type, dimensions), Shape(S32, dimensions)])
    return Instruction("top_k", shape, [operand], {"k": k})


def argsort(keys: Sequence[Instruction], count: int, comparator: Computation | None = None) -> Instruction:
    """The first `count` positions of the last dimension, in the stable order of their keys.

    The comparator is that of `sort`. Without one the keys are unsigned, and the first is most significant.
    """
    shape = Shape(S32, (*keys[0].dimensions[:-1], count))
    return Instruction("argsort", shape, keys, None, [comparator] if comparator else [])


# Products


def dot_general(
    lhs: Instruction,
    rhs: Instruction,
    contracting: tuple[Sequence[int], Sequence[int]],
    batching: tuple[Sequence[int], Sequence[int]] = ((), ()),
    element_type: ElementType | None = None,
    precision: str = "DEFAULT",
) -> Instruction:
    """A product, whose three types may all differ. `precision` is DEFAULT, HIGH or HIGHEST."""
    dimensions = [lhs.dimensions[axis] for axis in batching[0]]
    for operand, contracted, batched in zip((lhs, rhs), contracting, batching, strict=True):
        paired = {*contracted, *batched}
        dimensions += [size for axis, size in enumerate(operand.dimensions) if axis not in paired]
    attributes = {
        "lhs_batching_dimensions": tuple(batching[0]),
        "rhs_batching_dimensions": tuple(batching[1]),
        "lhs_contracting_dimensions": tuple(contracting[0]),
        "rhs_contracting_dimensions": tuple(contracting[1]),
        "precision": precision,
    }
    shape = Shape(element_type or lhs.element_type, tuple(dimensions))
    return Instruction("dot_general", shape, (lhs, rhs), attributes)


def unpack_panels(packed: Instruction, terms: int, columns: int) -> Instruction:
    """Matrices [batch, term, column], from their form for a matrix unit, in which they are padded with zeros.

    That is [batch, panel, cell, column in the panel, term in the cell].
    """
    return _array("unpack_panels", [packed], (packed.dimensions[0], terms, columns))


def ragged_dot(
    lhs: Instruction,
    rhs: Instruction,
    ends: Instruction,
    ragged: str,
    element_type: ElementType | None = None,
    precision: str = "DEFAULT",
) -> Instruction:
    """Products of stacks of matrices, in which the `ragged` "rows" or "terms" belong to groups.

    With "rows", [..., m, k] by [..., groups, k, n] gives [..., m, n]: each row is multiplied by its group's
    matrix. With "terms", [..., m, k] by [..., k, n] gives [groups, ..., m, n]: each group sums its own terms.

    `ends` is [..., groups], of an integer type. A group runs from the end of the one before, or from zero, up
    to its own end. Any numbers are valid: a row in no group gives zeros, and one in several gives their sum.
    """
    *batch, rows, _ = lhs.dimensions
    groups = ends.dimensions[-1:] if ragged == "terms" else ()
    shape = Shape(element_type or lhs.element_type, (*groups, *batch, rows, rhs.dimensions[-1]))
    return Instruction("ragged_dot", shape, (lhs, rhs, ends), {"ragged": ragged, "precision": precision})


def convolution(
    lhs: Instruction, rhs: Instruction, attributes: Mapping[str, Any], element_type: ElementType | None = None
) -> Instruction:
    """A convolution, with `precision` and each attribute of the specification's but `window_reversal`."""
    attributes = Attributes(attributes)
    input_order, kernel_order, output_order = attributes.convolution_orders
    batch, _, *places = (lhs.dimensions[axis] for axis in input_order)
    features, _, *taps = (rhs.dimensions[axis] for axis in kernel_order)
    steps = attributes.window_strides, attributes.padding, attributes.lhs_dilation, attributes.rhs_dilation
    sizes = [batch // attributes.batch_group_count, features, *map(window_count, places, taps, *steps)]
    dimensions = (sizes[output_order.index(axis)] for axis in range(lhs.rank))
    shape = Shape(element_type or lhs.element_type, tuple(dimensions))
    return Instruction("convolution", shape, (lhs, rhs), attributes)


# Ops that passes expand


def cholesky(operand: Instruction, lower: bool) -> Instruction:
    """The factor, whose other triangle is zero. A matrix that is not positive definite gives NaNs."""
    return Instruction("cholesky", operand.shape, [operand], {"lower": lower})


def triangular_solve(
    a: Instruction, b: Instruction, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Instruction:
    """Solves a x = b or x a = b. `transpose_a` is NO_TRANSPOSE, TRANSPOSE or ADJOINT."""
    flags = {"left_side": left_side, "lower": lower, "unit_diagonal": unit_diagonal}
    return Instruction("triangular_solve", b.shape, [a, b], {**flags, "transpose_a": transpose_a})


def fft(operand: Instruction, fft_type: str, fft_length: Sequence[int]) -> Instruction:
    """A Fourier transform of the last dimensions. `fft_type` is FFT, IFFT, RFFT or IRFFT."""
    shape = operand.shape
    last = fft_length[-1]
    if fft_type == "RFFT":
        element_type = C64 if shape.element_type is F32 else C128
        shape = Shape(element_type, (*shape.dimensions[:-1], last and last // 2 + 1))
    elif fft_type == "IRFFT":
        shape = Shape(shape.element_type.real_type, (*shape.dimensions[:-1], last))
    return Instruction("fft", shape, [operand], {"fft_type": fft_type, "fft_length": tuple(fft_length)})


def dft(real: Instruction, imag: Instruction, count: int, is_inverse: bool) -> Instruction:
    """The first `count` terms of unscaled transforms, as real and imaginary parts.

    From [outer, middle, length, inner] to [outer, count, middle, inner].
    """
    outer, middle, _, inner = real.dimensions
    shape = _tuple_shape([real, imag], (outer, count, middle, inner))
    return Instruction("dft", shape, [real, imag], {"is_inverse": is_inverse})


def rng_bit_generator(state: Instruction, shape: Shape, algorithm: str) -> Instruction:
    """The next state and the bits. `algorithm` is DEFAULT, THREE_FRY or PHILOX."""
    result = Shape.tuple_of([state.shape, shape])
    return Instruction("rng_bit_generator", result, [state], {"rng_algorithm": algorithm})


# Control flow and effects. Each has a tuple shape.


def call(computation: Computation, operands: Sequence[Instruction]) -> Instruction:
    shape = Shape.tuple_of(result.shape for result in computation.results)
    return Instruction("call", shape, operands, None, [computation])


def tiled_call(
    computation: Computation, count: int, operands: Sequence[Instruction], repeats: Sequence[int]
) -> Instruction:
    """Call the computation `count` times, and stack the results.

    Each operand is cut into consecutive pieces of its parameter's size. Call `t` gets piece `t // repeat`,
    modulo the number of pieces.
    """
    shapes = [Shape(x.element_type, (count, *x.dimensions)) for x in computation.results]
    attributes = {"count": count, "repeats": tuple(repeats)}
    return Instruction("tiled_call", Shape.tuple_of(shapes), operands, attributes, [computation])


def while_(condition: Computation, body: Computation, operands: Sequence[Instruction]) -> Instruction:
    """A loop, both of whose computations take all operands. The body returns the leading ones, the carries,
    which are also the loop's results. The remaining operands are invariant."""
    shape = Shape.tuple_of(result.shape for result in body.results)
    return Instruction("while", shape, operands, None, [condition, body])


def case(index: Instruction, branches: Sequence[Computation], operands: Sequence[Instruction]) -> Instruction:
    """Runs one branch, on all operands. An s32 index that is out of range picks the last."""
    shape = Shape.tuple_of(result.shape for result in branches[0].results)
    return Instruction("case", shape, [index, *operands], None, branches)


def optimization_barrier(operands: Sequence[Instruction]) -> Instruction:
    """The operands, once all are ready. Nothing merges or moves across it. It also joins tokens."""
    return Instruction("optimization_barrier", Shape.tuple_of(x.shape for x in operands), operands)


def custom_call(
    target: str,
    operands: Sequence[Instruction],
    shapes: Sequence[Shape],
    *,
    config: tuple[tuple[str, Any], ...] = (),
    backend_config: bytes = b"",
    api_version: int = 4,
    has_side_effect: bool = False,
    aliases: Pairs = (),
    computations: Sequence[Computation] = (),
    layouts: tuple[Layouts, Layouts] | None = None,
    **more: Any,
) -> Instruction:
    """A call of a named target, on row-major arrays: other layouts are transposes around the call.

    `config` holds the typed attributes as (name, value) pairs, sorted by name. A value is a NumPy
    scalar, bytes, an `ArrayAttribute` or nested pairs. `aliases` has (result, operand) pairs that share
    memory. Where the importer transposed, `layouts` becomes the attributes `operand_layouts` and
    `result_layouts` (minor to major, for every array), so that a target can be told the dimensions that
    it expects: dimension `i` of an array here is the target's dimension `layout[::-1][i]`.
    """
    attributes = {
        "call_target_name": target,
        "config": config,
        "backend_config": backend_config,
        "api_version": api_version,
        "has_side_effect": has_side_effect,
        "aliases": tuple(aliases),
        **more,
    }
    if layouts:
        attributes["operand_layouts"], attributes["result_layouts"] = layouts
    return Instruction("custom_call", Shape.tuple_of(shapes), operands, attributes, computations)


def native_call(op: Instruction, flops: int = 0) -> Instruction:
    """Hands an op to the device's `run_native`, whole: no pass sees what it is.

    The attribute `native_op` is the op on parameters, which only give its operands' shapes.
    The call has a tuple shape even if the op has none. `flops` is the op's work, where that is known.
    """
    attributes = {
        "call_target_name": op.name,
        "native_op": op.with_operands(parameter(operand.shape) for operand in op.operands),
        "has_side_effect": op.has_side_effect,
        "aliases": op.attributes.aliases,
        "flops": flops,
    }
    return Instruction("native_call", Shape.tuple_of(op.result_shapes), op.operands, attributes)
