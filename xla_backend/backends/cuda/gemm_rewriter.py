"""Hands large products to cuBLASLt, with the transposes around them, scales, a bias and an activation."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from codegen.targets.costs import Costs
from codegen.tensor.index import row_major_strides
from stream_executor.cuda.blas import Gemm, Matrix
from transfer import Shape
from transfer.element_type import BF16, F16, F32, F64, S8, S32
from xla_backend.backends.cuda.fp8_products import FP8_PAIRS, as_fp8_product
from xla_backend.backends.cuda.library_calls import call_library
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.convolutions.fused_rewriter import EpilogueMatcher
from xla_backend.passes.fusion.work import decodes_as_it_reads

_TYPES = {(BF16, BF16), (BF16, F32), (F16, F16), (F16, F32), (F32, F32), (F64, F64), (S8, S32)}
"""The pairs that the library takes: the type of both operands, and that of the result."""
_FP8_MULTIPLE = 16
"""The terms and the columns of an FP8 product must be multiples of this."""
_LARGEST_EXTENT = 2**31 - 1
_DEEPEST_INTEGER_SUM = 2**17 - 1
"""Such a sum cannot overflow, which the library would saturate."""


def _gelu(x: Instruction, _: float) -> Instruction:
    """The tanh form of GELU, as JAX spells it."""

    def times(*factors: Any) -> Instruction:
        return ops.elementwise("multiply", *factors)

    inner = times(ops.elementwise("add", x, times(times(times(x, x), x), 0.044715)), math.sqrt(2 / math.pi))
    return times(x, times(ops.elementwise("add", ops.elementwise("tanh", inner), 1), 0.5))


_ACTIVATIONS = {"gelu": _gelu}
"""The library also has relu, but some of its kernels turn a NaN into zero there."""


class _Side(NamedTuple):
    """An operand, its axes by their role, and where its free ones lie in the product."""

    value: Instruction
    batch: Sequence[int]
    free: Sequence[int]
    contracted: Sequence[int]
    places: Sequence[int]

    def extent(self, axes: Sequence[int]) -> int:
        return math.prod(self.value.dimensions[axis] for axis in axes)


def _sides(dot: Instruction) -> list[_Side]:
    sides = []
    start = len(dot.attributes.lhs_batching_dimensions)
    for value, (batch, contracted, free) in zip(dot.operands, dot_sides(dot), strict=True):
        sides.append(_Side(value, batch, free, contracted, range(start, start + len(free))))
        start += len(free)
    return sides


def _is_fp8(dot: Instruction) -> bool:
    return tuple(operand.element_type for operand in dot.operands) in FP8_PAIRS


def _is_computed(operand: Instruction) -> bool:
    """Whether it is made by elementwise work, which the library would need stored."""
    while operand.opcode in ("reshape", "transpose"):
        (operand,) = operand.operands
    return operand.opcode in opcodes.ELEMENTWISE or operand.opcode == "concatenate"


def _is_faster_in_own_kernel(dot: Instruction, costs: Costs) -> bool:
    """Whether it is bound by reading one operand, which our kernel does once, whatever form that has."""
    sides, limits = _sides(dot), costs.libraries
    rows, number = min((side.extent(side.free), 1 - number) for number, side in enumerate(sides))
    large = sides[number]
    is_integer = dot.element_type is S32
    has_unit = is_integer or (large.value.element_type.bits == 16 and dot.attributes.precision != "HIGHEST")
    if has_unit and rows <= limits.most_own_rows:
        return True
    most_rows = limits.most_own_decoding_rows if has_unit else limits.most_plain_decoding_rows
    if rows > min(most_rows, large.extent(large.free) // limits.fewest_columns_per_row):
        return False
    if _is_computed(large.value) and decodes_as_it_reads(dot, number, costs.passes):
        return True
    array, _ = _as_matrix(large.value, [large.batch, large.free, large.contracted], False)
    return is_integer and array.opcode == "transpose"


def _takes_types(dot: Instruction, has_fp8: bool) -> bool:
    """Whether the library has a product of these types, for these sizes."""
    lhs, rhs = _sides(dot)
    rows, columns, depth = lhs.extent(lhs.free), rhs.extent(rhs.free), lhs.extent(lhs.contracted)
    if _is_fp8(dot):
        is_aligned = columns % _FP8_MULTIPLE == depth % _FP8_MULTIPLE == 0
        return has_fp8 and is_aligned and dot.element_type is F32 and dot.attributes.precision != "HIGHEST"
    if dot.element_type is S32 and (depth > _DEEPEST_INTEGER_SUM or rows % 4 or columns % 4 or depth % 4):
        return False
    types = {(operand.element_type, dot.element_type) for operand in dot.operands}
    return len(types) == 1 and types <= _TYPES


def _is_large(dot: Instruction, costs: Costs) -> bool:
    """Whether it gains more from the library than from fusing with its neighbours."""
    lhs, rhs = _sides(dot)
    batch, rows, depth = map(lhs.extent, (lhs.batch, lhs.free, lhs.contracted))
    columns = rhs.extent(rhs.free)
    return (
        min(rows, columns) > 1
        and depth >= costs.libraries.shallowest_product
        and rows * columns * depth >= costs.libraries.fewest_terms_per_matrix
        and batch * rows * columns * depth >= costs.libraries.fewest_product_terms
        and max(batch, rows, columns, depth) <= _LARGEST_EXTENT
    )


def _widened(dot: Instruction) -> Instruction | None:
    """The same sums from operands that are widened exactly, to types that the library has."""
    given = [operand.element_type for operand in dot.operands]
    types = {BF16 if type.is_float and type.bits < 16 else type for type in given}
    if all(type.is_float for type in (*types, dot.element_type)):
        sum_type = F64 if F64 in (*types, dot.element_type) else F32
        operand_type = types.pop() if len(types) == 1 and sum_type is F32 else sum_type
    elif types == {S8} and dot.element_type.is_integer:
        operand_type, sum_type = S8, S32
    else:
        return None
    result_type = dot.element_type if (operand_type, dot.element_type) in _TYPES else sum_type
    operands = [ops.convert(operand, operand_type) for operand in dot.operands]
    return Instruction(dot.opcode, Shape(result_type, dot.dimensions), operands, dot.attributes)


def _joint_stride(axes: Sequence[int], dimensions: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride with which the axes can be walked as one, if they can."""
    long = [axis for axis in axes if dimensions[axis] > 1]
    for outer, inner in itertools.pairwise(long):
        if strides[outer] != strides[inner] * dimensions[inner]:
            return None
    return strides[long[-1]] if long else 0


def _as_matrix(
    value: Instruction, groups: Sequence[Sequence[int]], is_transposed: bool | None
) -> tuple[Instruction, Matrix]:
    """An array in which the library can read the value. The groups are its batch, row and column axes.

    With None for `is_transposed`, either orientation will do.
    """
    source = value.operands[0] if value.opcode == "transpose" else value
    strides = list(row_major_strides(source.dimensions))
    if source is not value:
        strides = [strides[axis] for axis in value.attributes.permutation]
    batch, row, column = (_joint_stride(axes, value.dimensions, strides) for axes in groups)
    fits = 1 in {None: (row, column), True: (row,), False: (column,)}[is_transposed]
    if batch is not None and row is not None and column is not None and fits:
        return source, Matrix(is_transposed=column != 1, pitch=max(row, column), batch_stride=batch)
    if is_transposed is None:
        # The copy keeps the contiguous axis last if it can.
        is_transposed = any(strides[axis] == 1 < value.dimensions[axis] for axis in groups[1])
    outer, inner = reversed(groups[1:]) if is_transposed else groups[1:]
    height, pitch = (math.prod(value.dimensions[axis] for axis in axes) for axes in (outer, inner))
    copy = ops.transpose(value, [*groups[0], *outer, *inner])
    return copy, Matrix(is_transposed=is_transposed, pitch=pitch, batch_stride=height * pitch)


class _Epilogue(NamedTuple):
    """What a call does after its product, up to the value `last`."""

    last: Instruction
    scales: Sequence[Instruction] = ()
    bias: Sequence[Instruction] = ()
    activation: str = "identity"


def _call(dot: Instruction, is_swapped: bool, epilogue: _Epilogue) -> Instruction:
    """The product and its epilogue as a library call. With `is_swapped` that makes the transposed product."""
    left, right = reversed(_sides(dot)) if is_swapped else _sides(dot)
    # Bytes must be contiguous along the sum.
    orientations = (False, True) if left.value.element_type.bits == 8 else (None, None)
    lhs, lhs_matrix = _as_matrix(left.value, [left.batch, left.free, left.contracted], orientations[0])
    rhs, rhs_matrix = _as_matrix(right.value, [right.batch, right.contracted, right.free], orientations[1])
    gemm = Gemm(
        batch=left.extent(left.batch),
        rows=left.extent(left.free),
        columns=right.extent(right.free),
        depth=left.extent(left.contracted),
        lhs=lhs_matrix,
        rhs=rhs_matrix,
        lhs_type=lhs.element_type.dtype.name,
        rhs_type=rhs.element_type.dtype.name,
        result_type=epilogue.last.element_type.dtype.name,
        may_use_tf32=dot.attributes.precision != "HIGHEST",
        has_scale=bool(epilogue.scales),
        has_bias=bool(epilogue.bias),
        activation=epilogue.activation,
    )
    order = [*range(len(left.batch)), *left.places, *right.places]
    shape = Shape(epilogue.last.element_type, tuple(dot.dimensions[axis] for axis in order))
    scales = [ops.convert(ops.reshape(scale, ()), F32) for scale in epilogue.scales]
    scale = [functools.reduce(functools.partial(ops.elementwise, "multiply"), scales)] if scales else []
    operands = [lhs, rhs, *scale, *epilogue.bias]
    (result,) = call_library(
        "__cublas$lt$matmul", gemm, operands, [shape], flops_of(dot), location=dot.location
    )
    return ops.transpose(result, map(order.index, range(dot.rank)))


def _is_wanted_transposed(dot: Instruction, users: Sequence[Instruction]) -> bool:
    if len(users) != 1 or users[0].opcode != "transpose" or _is_fp8(dot):
        return False
    long = [axis for axis in users[0].attributes.permutation if dot.dimensions[axis] > 1]
    return long[-1] in _sides(dot)[0].places


def _takes_epilogue(dot: Instruction) -> bool:
    """Whether it is one matrix with its columns last, and can bear the library's less exact GELU."""
    left, right = _sides(dot)
    is_plain = left.extent(left.batch) == 1 and right.extent(right.free) == dot.dimensions[-1]
    return is_plain and dot.element_type not in (F64, S32) and dot.attributes.precision != "HIGHEST"


def _epilogue(dot: Instruction, matcher: EpilogueMatcher) -> _Epilogue:
    """The library scales only FP8 products, and gives them a bias only in 16 bits."""
    last, scales = matcher.match_scales(dot, (BF16, F16, F32)) if _is_fp8(dot) else (dot, [])
    if not _takes_epilogue(dot) or (_is_fp8(dot) and last.element_type is F32):
        return _Epilogue(last, scales)
    last, bias, fields = matcher.match_product(last)
    return _Epilogue(last, scales, bias, fields.get("activation", "identity"))


@dataclass(frozen=True)
class GemmRewriter(ComputationPass):
    """Makes the calls before accumulation is widened, and leaves transposes for simplification to cancel."""

    costs: Costs
    has_fp8: bool
    """Whether the GPU has tensor cores for FP8."""

    def _suits_library(self, dot: Instruction) -> bool:
        if dot.opcode != "dot_general" or not _is_large(dot, self.costs):
            return False
        return _takes_types(dot, self.has_fp8) and (
            _is_fp8(dot) or not _is_faster_in_own_kernel(dot, self.costs)
        )

    def _in_library_types(self, dot: Instruction) -> Instruction | None:
        """A dot's value from a product that suits the library, in FP8 if the operands come from that."""
        if dot.opcode != "dot_general":
            return None
        if (found := as_fp8_product(dot)) and self._suits_library(found[0]):
            return None if _is_fp8(dot) and dot.element_type is F32 else found[1]
        widened = None if self._suits_library(dot) else _widened(dot)
        return ops.convert(widened, dot.element_type) if widened and self._suits_library(widened) else None

    def run_on(self, computation: Computation) -> Computation:
        if any(instruction.opcode == "dot_general" for instruction in computation.instructions):
            computation = rewrite(computation, self._in_library_types)
        dots = list(filter(self._suits_library, computation.instructions))
        if not dots:
            return computation
        matcher = EpilogueMatcher(computation, _ACTIVATIONS)
        epilogues = {dot: _epilogue(dot, matcher) for dot in dots}
        matches = {epilogue.last: dot for dot, epilogue in epilogues.items()}
        forms = {parameter: parameter for parameter in computation.parameters}
        for instruction in computation.instructions[len(forms) :]:
            if instruction in matches:
                dot = matches[instruction]
                epilogue = epilogues[dot]
                scales, bias = ([forms[x] for x in values] for values in (epilogue.scales, epilogue.bias))
                is_swapped = _is_wanted_transposed(dot, matcher.users[dot])
                product = dot.with_operands([forms[x] for x in dot.operands])
                forms[instruction] = _call(product, is_swapped, epilogue._replace(scales=scales, bias=bias))
            else:
                forms[instruction] = instruction.with_operands([forms[x] for x in instruction.operands])
        return Computation(computation.parameters, [forms[x] for x in computation.results], forms.values())
