"""The attributes of instructions with their names and types, and views of those that belong together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:  # These hold instructions, which hold attributes.
    from xla_backend.hlo.convolution_calls import ConvolutionConfig
    from xla_backend.hlo.ir import Instruction

_T = TypeVar("_T")
Integers = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
FoldKind = Literal["add", "maximum", "mix", "cross"]
"""A `mix` sums its term times a row of a matrix. It may first round the term to the matrix's type. A `cross`
is a mix along the kept side."""


@dataclass(frozen=True, kw_only=True)
class AccuracyRequest:
    """A `result_accuracy`, which allows an error of `max(atol, abs(exact) * max(rtol, ulps * epsilon))`.

    It is an attribute of a `call` that computes the function as usual. A compiler meets it, and removes it.
    """

    function: str
    """The name of its op, without the dialect."""
    atol: float
    rtol: float
    ulps: int
    build: Callable[[Instruction], Instruction] | None = field(repr=False)
    """Applies the function to an operand of any type. None where only its decomposition is known."""


class CollectiveDescription(NamedTuple):
    """What a collective does, and among which devices: see `collective_calls`."""

    kind: str
    groups: tuple[Integers, ...]
    senders: tuple[int | None, ...]
    """For a `permute`, the device from which each receives."""


class Indexing(NamedTuple):
    """The dimension numbers that gather and scatter share, each under names of its own."""

    window: Integers
    dropped: Integers
    index_map: Integers
    operand_batching: Integers
    indices_batching: Integers


class PairwiseForm(NamedTuple):
    """What a `pairwise_fold` computes: see `pairwise`."""

    extents: Integers
    """Those of the batch, the kept side and the folded side."""
    product_count: int
    folds: tuple[FoldKind, ...]
    block: int
    parts: int
    has_ceilings: bool
    covers_matrices: bool = True
    """Whether the ceilings also hold for a block in which a matrix is not finite."""

    @property
    def matrix_folds(self) -> list[FoldKind]:
        return [kind for kind in self.folds if kind in ("mix", "cross")]


class DotSide(NamedTuple):
    """The dimensions of one operand of a `dot_general`, by their role."""

    batching: Integers
    contracting: Integers
    free: Integers


class Attributes(dict[str, Any]):
    """An instruction's attributes. A backend reads them as a mapping, and we read them as typed fields.

    A field is a view of the key of its name. Reading one that is absent gives its default, or without one
    raises `KeyError`. The constructors in `ops` say what each means.
    """

    __slots__ = ()

    # Leaves, tuples and elementwise ops
    value: np.ndarray
    iota_dimension: int
    index: int
    comparison_direction: str
    total_order: bool = False
    exponent_bits: int
    mantissa_bits: int
    tiny_operands: Integers = ()
    """The operands of a `multiply`, `divide` or `sqrt` of f32 or bf16 on x86-64 that may be subnormal."""
    highest: int | None = None
    """A pass has shown that no result of this `convert` of an index to its unsigned type is greater."""

    # Data movement
    broadcast_dimensions: Integers
    permutation: Integers
    dimension: int
    dimensions: Integers
    start_indices: Integers
    limit_indices: Integers
    strides: Integers
    edge_padding_low: Integers
    edge_padding_high: Integers
    interior_padding: Integers

    # Gather and scatter
    index_vector_dim: int
    offset_dims: Integers
    collapsed_slice_dims: Integers
    operand_batching_dims: Integers
    start_indices_batching_dims: Integers
    start_index_map: Integers
    slice_sizes: Integers
    update_window_dims: Integers
    inserted_window_dims: Integers
    input_batching_dims: Integers
    scatter_indices_batching_dims: Integers
    scatter_dims_to_operand_dims: Integers
    is_sorted: bool = False

    # Windows, scans and sorts
    window_dimensions: Integers
    window_strides: Integers
    padding: Pairs
    base_dilations: Integers
    window_dilations: Integers
    reverse: bool
    k: int

    # Products and convolutions
    precision: str
    lhs_batching_dimensions: Integers
    rhs_batching_dimensions: Integers
    lhs_contracting_dimensions: Integers
    rhs_contracting_dimensions: Integers
    ragged: str
    lhs_dilation: Integers
    rhs_dilation: Integers
    feature_group_count: int
    batch_group_count: int
    input_batch_dimension: int
    input_feature_dimension: int
    input_spatial_dimensions: Integers
    kernel_input_feature_dimension: int
    kernel_output_feature_dimension: int
    kernel_spatial_dimensions: Integers
    output_batch_dimension: int
    output_feature_dimension: int
    output_spatial_dimensions: Integers

    # Linear algebra, Fourier transforms and random bits
    lower: bool
    left_side: bool
    unit_diagonal: bool
    transpose_a: str
    fft_type: str
    fft_length: Integers
    is_inverse: bool
    rng_algorithm: str

    # Control flow and fusions
    count: int
    repeats: Integers
    trip_count: int | None = None
    result_accuracy: AccuracyRequest | None = None
    aliases: Pairs = ()
    """(result, operand) pairs that must share memory."""
    overwritable: Integers = ()
    """A fusion's operands that it reads only where it writes, so that a result may take their memory."""
    inner_results: Integers = ()
    """A fusion's results that have the shape of its reduction's input."""
    hero_transposes: tuple[tuple[Integers, Integers], ...]
    """The operand's dimensions and the permutation of each transpose between a fusion's hero and results."""

    # Calls
    call_target_name: str
    config: tuple[tuple[str, Any], ...]
    backend_config: bytes
    api_version: int
    operand_layouts: tuple[Integers, ...] = ()
    result_layouts: tuple[Integers, ...] = ()
    convolution: ConvolutionConfig
    native_op: Instruction
    flops: int = 0
    has_side_effect: bool = False

    @property
    def collective(self) -> CollectiveDescription | None:
        """The key holds a plain tuple, as saved programs do."""
        return CollectiveDescription(*self["collective"]) if "collective" in self else None

    @property
    def pairwise(self) -> PairwiseForm:
        return PairwiseForm(*self["pairwise"])

    @property
    def slice_bounds(self) -> tuple[Integers, Integers, Integers]:
        return self.start_indices, self.limit_indices, self.strides

    @property
    def pad_amounts(self) -> tuple[Integers, Integers, Integers]:
        return self.edge_padding_low, self.edge_padding_high, self.interior_padding

    @property
    def gather_indexing(self) -> Indexing:
        batching = self.operand_batching_dims, self.start_indices_batching_dims
        return Indexing(self.offset_dims, self.collapsed_slice_dims, self.start_index_map, *batching)

    @property
    def scatter_indexing(self) -> Indexing:
        window = self.update_window_dims, self.inserted_window_dims
        batching = self.input_batching_dims, self.scatter_indices_batching_dims
        return Indexing(*window, self.scatter_dims_to_operand_dims, *batching)

    @property
    def convolution_orders(self) -> tuple[Integers, Integers, Integers]:
        """The dimensions of a `convolution`'s input, kernel and output, as in `ConvolutionConfig`."""
        kernel_features = self.kernel_output_feature_dimension, self.kernel_input_feature_dimension
        return (
            (self.input_batch_dimension, self.input_feature_dimension, *self.input_spatial_dimensions),
            (*kernel_features, *self.kernel_spatial_dimensions),
            (self.output_batch_dimension, self.output_feature_dimension, *self.output_spatial_dimensions),
        )


def dot_sides(dot: Instruction) -> tuple[DotSide, DotSide]:
    """The roles of the dimensions of a `dot_general`'s left and right operand."""

    def side(operand: Instruction, batching: Integers, contracting: Integers) -> DotSide:
        free = tuple(axis for axis in range(operand.rank) if axis not in batching and axis not in contracting)
        return DotSide(batching, contracting, free)

    attributes = dot.attributes
    return (
        side(dot.operands[0], attributes.lhs_batching_dimensions, attributes.lhs_contracting_dimensions),
        side(dot.operands[1], attributes.rhs_batching_dimensions, attributes.rhs_contracting_dimensions),
    )


def split_scatter(operands: Sequence[_T]) -> tuple[Sequence[_T], _T, Sequence[_T]]:
    """A scatter's operands, or their values, as its inputs, its indices and its updates."""
    count = len(operands) // 2
    return operands[:count], operands[count], operands[count + 1 :]


def split_reduction(operands: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
    """The operands of a `reduce` or `reduce_window`, or their values, as its inputs and initial values."""
    return operands[: len(operands) // 2], operands[len(operands) // 2 :]


def _field(name: str) -> property:
    if name in vars(Attributes):
        return property(operator.methodcaller("get", name, vars(Attributes)[name]))
    return property(operator.itemgetter(name))


for _name in Attributes.__annotations__:
    setattr(Attributes, _name, _field(_name))
