"""The attributes of instructions, with their names and types."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from xla_backend.hlo.accuracy import AccuracyRequest
    from xla_backend.hlo.convolution_calls import ConvolutionConfig
    from xla_backend.hlo.ir import Instruction

Integers = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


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
    overwritable: Integers = ()
    inner_results: Integers = ()
    hero_transposes: tuple[tuple[Integers, Integers], ...]

    # Calls
    call_target_name: str
    config: tuple[tuple[str, Any], ...]
    backend_config: bytes
    api_version: int
    operand_layouts: tuple[Integers, ...] = ()
    result_layouts: tuple[Integers, ...] = ()
    collective: tuple[Any, ...] | None = None
    convolution: ConvolutionConfig
    native_op: Instruction
    flops: int = 0


def _field(name: str) -> property:
    if name in vars(Attributes):
        return property(operator.methodcaller("get", name, vars(Attributes)[name]))
    return property(operator.itemgetter(name))


for _name in Attributes.__annotations__:
    setattr(Attributes, _name, _field(_name))
