"""Hands large products to cuBLASLt, with the transposes around them, a bias and an activation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from codegen.targets.costs.libraries import LibraryCosts
from codegen.tensor.index import row_major_strides
from stream_executor.cuda.blas import Gemm, Matrix
from transfer import Shape
from transfer.element_type import BF16, F16, F32, F64, S8, S32
from xla_backend.backends.cuda.library_calls import call_library
from xla_backend.hlo import ops
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import rewrite
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.convolutions.fused_rewriter import EpilogueMatcher

_TYPES = {(BF16, BF16), (BF16, F32), (F16, F16), (F16, F32), (F32, F32), (F64, F64), (S8, S32)}
"""The pairs that the library takes: the type of both operands, and that of the result."""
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


def _suits_library(dot: Instruction, costs: LibraryCosts) -> bool:
    """Whether it is a product that the library takes, and that gains less from fusing with its neighbours."""
    if dot.opcode != "dot_general":
        return False
    lhs, rhs = _sides(dot)
    batch, rows, depth = map(lhs.extent, (lhs.batch, lhs.free, lhs.contracted))
    columns = rhs.extent(rhs.free)
    if dot.element_type is S32 and (depth > _DEEPEST_INTEGER_SUM or rows % 4 or columns % 4 or depth % 4):
        return False
    types = {(operand.element_type, dot.element_type) for operand in dot.operands}
    return (
        len(types) == 1
        and types <= _TYPES
        and min(rows, columns) > 1
        and depth >= costs.shallowest_product
        and rows * columns * depth >= costs.fewest_terms_per_matrix
        and batch * rows * columns * depth >= costs.fewest_product_terms
        and max(batch, rows, columns, depth) <= _LARGEST_EXTENT
    )


def _in_library_types(dot: Instruction, costs: LibraryCosts) -> Instruction | None:
    """A large product of other types, as one of operands that are widened exactly."""
    if dot.opcode != "dot_general" or _suits_library(dot, costs):
        return None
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
    widened = Instruction(dot.opcode, Shape(result_type, dot.dimensions), operands, dot.attributes)
    return ops.convert(widened, dot.element_type) if _suits_library(widened, costs) else None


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


def _call(dot: Instruction, is_swapped: bool, bias: Sequence[Instruction], activation: str) -> Instruction:
    """The product and its epilogue as a library call. With `is_swapped` that makes the transposed product."""
    left, right = reversed(_sides(dot)) if is_swapped else _sides(dot)
    # Integers must be contiguous along the sum.
    orientations = (False, True) if dot.element_type is S32 else (None, None)
    lhs, lhs_matrix = _as_matrix(left.value, [left.batch, left.free, left.contracted], orientations[0])
    rhs, rhs_matrix = _as_matrix(right.value, [right.batch, right.contracted, right.free], orientations[1])
    gemm = Gemm(
        batch=left.extent(left.batch),
        rows=left.extent(left.free),
        columns=right.extent(right.free),
        depth=left.extent(left.contracted),
        lhs=lhs_matrix,
        rhs=rhs_matrix,
        operand_type=lhs.element_type.dtype.name,
        result_type=dot.element_type.dtype.name,
        may_use_tf32=dot.attributes.precision != "HIGHEST",
        has_bias=bool(bias),
        activation=activation,
    )
    order = [*range(len(left.batch)), *left.places, *right.places]
    shape = Shape(dot.element_type, tuple(dot.dimensions[axis] for axis in order))
    operands = [lhs, rhs, *bias]
    (result,) = call_library(
        "__cublas$lt$matmul", gemm, operands, [shape], flops_of(dot), location=dot.location
    )
    return ops.transpose(result, map(order.index, range(dot.rank)))


def _is_wanted_transposed(dot: Instruction, users: Sequence[Instruction]) -> bool:
    if len(users) != 1 or users[0].opcode != "transpose":
        return False
    long = [axis for axis in users[0].attributes.permutation if dot.dimensions[axis] > 1]
    return long[-1] in _sides(dot)[0].places


def _takes_epilogue(dot: Instruction) -> bool:
    """Whether it is one matrix with its columns last, and can bear the library's less exact GELU."""
    left, right = _sides(dot)
    is_plain = left.extent(left.batch) == 1 and right.extent(right.free) == dot.dimensions[-1]
    return is_plain and dot.element_type not in (F64, S32) and dot.attributes.precision != "HIGHEST"


@dataclass(frozen=True)
class GemmRewriter(ComputationPass):
    """Makes the calls before accumulation is widened, and leaves transposes for simplification to cancel."""

    costs: LibraryCosts

    def run_on(self, computation: Computation) -> Computation:
        if any(instruction.opcode == "dot_general" for instruction in computation.instructions):
            computation = rewrite(computation, lambda x: _in_library_types(x, self.costs))
        dots = [x for x in computation.instructions if _suits_library(x, self.costs)]
        if not dots:
            return computation
        matcher = EpilogueMatcher(computation, _ACTIVATIONS)
        matches = {}
        for dot in dots:
            last, bias, fields = matcher.match_product(dot) if _takes_epilogue(dot) else (dot, [], {})
            matches[last] = dot, bias, fields.get("activation", "identity")
        forms = {parameter: parameter for parameter in computation.parameters}
        for instruction in computation.instructions[len(forms) :]:
            if instruction in matches:
                dot, bias, activation = matches[instruction]
                is_swapped = _is_wanted_transposed(dot, matcher.users[dot])
                product = dot.with_operands([forms[x] for x in dot.operands])
                forms[instruction] = _call(product, is_swapped, [forms[x] for x in bias], activation)
            else:
                forms[instruction] = instruction.with_operands([forms[x] for x in instruction.operands])
        return Computation(computation.parameters, [forms[x] for x in computation.results], forms.values())
