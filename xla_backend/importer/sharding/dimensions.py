"""The dimensions along which an op moves or combines elements, so that a device cannot do it on a shard.

They come from the op's attributes. Shardy's rules say the same for most, but change with its version, and
some take a dimension for a batch whenever its size stays the same, as in a top-k of all elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _stablehlo

from xla_backend.importer.bindings import read_integers
from xla_backend.importer.rules.custom_calls import MARKERS

Finder = Callable[[ir.Operation], Iterable[int]]
"""Gives those dimensions of an op. One that is negative counts from the last."""


def _integers(operation: ir.Operation, name: str) -> tuple[int, ...]:
    return read_integers(operation.attributes[name]) if name in operation.attributes else ()


def _other_than(usual: int, operation: ir.Operation, *names: str) -> list[int]:
    """Where one of these attributes, which have a number for each dimension, is unusual."""
    return [axis for name in names for axis, x in enumerate(_integers(operation, name)) if x != usual]


def _resized(first: ir.Value, second: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(first.type.shape) if size != second.type.shape[axis]]


def _sliced(operation: ir.Operation) -> list[int]:
    return _resized(operation.operands[0], operation.result)


def _windowed(operation: ir.Operation) -> list[int]:
    padded = [place // 2 for place in _other_than(0, operation, "padding")]
    return [*padded, *_other_than(1, operation, "window_dimensions", "window_strides", "base_dilations")]


def _named(operation: ir.Operation) -> list[int]:
    return [operation.attributes["dimension"].value if "dimension" in operation.attributes else -1]


ALONG_ALL_ARRAYS: dict[str, Finder] = {
    "cholesky": lambda operation: (-2, -1),
    "concatenate": _named,
    "dynamic_slice": _sliced,
    "dynamic_update_slice": lambda operation: _resized(operation.operands[0], operation.operands[1]),
    "fft": lambda operation: range(-len(_integers(operation, "fft_length")), 0),
    "pad": lambda pad: _other_than(0, pad, "edge_padding_low", "edge_padding_high", "interior_padding"),
    "reduce_window": _windowed,
    "reverse": lambda operation: _integers(operation, "dimensions"),
    "select_and_scatter": _windowed,
    "slice": _sliced,
    "sort": _named,
    "triangular_solve": lambda operation: (-2, -1),
}
"""Ops whose operands and results all have the same rank, or are scalars."""


def _gathered(operation: ir.Operation) -> list[int]:
    batch = _stablehlo.GatherDimensionNumbers(operation.attributes["dimension_numbers"]).operand_batching_dims
    sizes = zip(operation.operands[0].type.shape, _integers(operation, "slice_sizes"), strict=True)
    return [axis for axis, (size, taken) in enumerate(sizes) if size != taken and axis not in batch]


def _scattered(operation: ir.Operation) -> set[int]:
    """The dimensions along which a scatter needs its whole target.

    Shardy subtracts a shard's offset from the indices, which serves where an index picks one element.
    """
    numbers = _stablehlo.ScatterDimensionNumbers(operation.attributes["scatter_dimension_numbers"])
    count = len(operation.results)
    target, indices, updates = (operation.operands[x].type for x in (0, count, count + 1))
    indexed, inserted = set(numbers.scattered_dims_to_operand_dims), set(numbers.inserted_window_dims)
    windows = [x for x in range(target.rank) if x not in inserted and x not in numbers.input_batching_dims]
    pairs = zip(windows, numbers.update_window_dims, strict=True)
    partial = {axis for axis, other in pairs if target.shape[axis] != updates.shape[other]}
    holds_offsets = indices.element_type.is_signless and indices.element_type.width >= 32
    return partial | (indexed ^ inserted if holds_offsets else indexed | inserted)


ALONG_FIRST_OPERAND: dict[str, Finder] = {"gather": _gathered, "scatter": _scattered}

BY_TARGET: dict[str, Finder] = {
    **dict.fromkeys((*MARKERS, "mhlo.erf", "mhlo.tan"), lambda call: ()),
    **dict.fromkeys(("TopK", "mhlo.topk"), lambda call: (-1,)),
    "ApproxTopK": lambda call: (call.attributes["mhlo.backend_config"]["reduction_dim"].value,),
}
"""For a custom call that has no sharding rule of its own, the dimensions of its first operand."""
