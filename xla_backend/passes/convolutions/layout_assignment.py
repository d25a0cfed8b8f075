"""Puts the channels of convolutions' data last, and keeps them there through the ops in between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import convolution_calls as calls
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.ir import Computation, Instruction, map_arrays
from xla_backend.passes.base import ComputationPass, RewritePass

Permutation = tuple[int, ...]

_PER_DIMENSION = {
    "pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "reduce_window": ("window_dimensions", "window_strides", "padding", "base_dilations", "window_dilations"),
    "select_and_scatter": ("window_dimensions", "window_strides", "padding"),
    "slice": ("start_indices", "limit_indices", "strides"),
    "concatenate": (),
    **dict.fromkeys(opcodes.ELEMENTWISE, ()),
}
"""The ops that work in any order of dimensions, each with its attributes that have an entry for each."""


def _permuted(values: Sequence[Any], permutation: Permutation) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in permutation)


def _inverse(permutation: Permutation) -> Permutation:
    return tuple(map(permutation.index, range(len(permutation))))


def _permuted_op(
    instruction: Instruction, operands: Sequence[Instruction], permutation: Permutation
) -> Instruction:
    """The op that gives the transposed result from transposed operands."""
    names = _PER_DIMENSION[instruction.opcode]
    changes: dict[str, Any] = {name: _permuted(instruction.attributes[name], permutation) for name in names}
    if instruction.opcode == "concatenate":
        changes["dimension"] = permutation.index(instruction.attributes.dimension)
    shape = map_arrays(
        instruction.shape, lambda x: Shape(x.element_type, _permuted(x.dimensions, permutation))
    )
    return instruction.changed(shape, operands, **changes)


class _Assignment:
    """Gives each value a form in its own order, and some a transposed one. Unused forms are dead code."""

    def __init__(self, costs: PassCosts) -> None:
        self.costs = costs
        self.plain: dict[Instruction, Instruction] = {}
        self.moved: dict[Instruction, tuple[Instruction, Permutation]] = {}

    def _in_order(self, value: Instruction, permutation: Permutation) -> Instruction:
        if value in self.moved and self.moved[value][1] == permutation:
            return self.moved[value][0]
        return ops.transpose(self.plain[value], permutation) if value.rank else self.plain[value]

    def _move(self, original: Instruction, moved: Instruction, permutation: Permutation) -> Instruction:
        """Records the original's transposed form, and gives its plain one."""
        self.moved[original] = moved, permutation
        return moved if moved.shape.is_tuple else ops.transpose(moved, _inverse(permutation))

    def _call(self, call: Instruction) -> Instruction:
        config = call.attributes.convolution
        size = calls.sizes(call)
        roles = calls.roles(call)
        rank = len(config.x_order)
        permutations = dict.fromkeys(roles, tuple(range(rank)))
        for role in "xy":
            order = config.order(role)
            if order[1] != rank - 1 and size[role][1] >= self.costs.fewest_channels_last:
                permutations[role] = (order[0], *order[2:], order[1])
        orders = {f"{x}_order": _permuted(_inverse(permutations[x]), config.order(x)) for x in roles}
        pairs = zip(call.operands, roles, strict=False)
        operands = [self._in_order(x, permutations[role]) for x, role in pairs]
        result = permutations[roles[2]]
        moved = calls.changed(call, operands, _permuted(call.result_dimensions, result), **orders)
        return moved if result == tuple(range(rank)) else self._move(call, moved, result)

    def _reduce(self, reduce: Instruction, permutation: Permutation) -> Instruction | None:
        """The reduction of transposed operands, if kept and reduced dimensions each keep their order."""
        reduced = reduce.attributes.dimensions
        kept = [axis for axis in permutation if axis not in reduced]
        places = tuple(permutation.index(axis) for axis in reduced)
        if kept != sorted(kept) or list(places) != sorted(places):
            return None
        operands = [self._in_order(x, permutation) for x in reduce.operands]
        return reduce.changed(operands=operands, dimensions=places)

    def visit(self, instruction: Instruction) -> Instruction:
        if instruction.opcode == "convolution_call":
            return self._call(instruction)
        source = next((self.moved[x] for x in instruction.operands if x in self.moved), None)
        if source is not None:
            value, permutation = source
            if instruction.opcode == "get_tuple_element":
                part = instruction.changed(value.shape.tuple_shapes[instruction.attributes.index], [value])
                return self._move(instruction, part, permutation)
            if instruction.opcode in _PER_DIMENSION:
                operands = [self._in_order(x, permutation) for x in instruction.operands]
                return self._move(instruction, _permuted_op(instruction, operands, permutation), permutation)
            if instruction.opcode == "reduce" and (reduce := self._reduce(instruction, permutation)):
                return reduce
        if instruction.opcode == "parameter":
            return instruction
        return instruction.with_operands([self.plain[x] for x in instruction.operands])


@dataclass(frozen=True)
class ConvolutionLayoutAssignment(ComputationPass):
    """Moves channels last before the fused rewriter, and leaves transposes for later passes to absorb."""

    costs: PassCosts

    def run_on(self, computation: Computation) -> Computation:
        found = (x for x in computation.instructions if x.opcode == "convolution_call")
        configs = (call.attributes.convolution for call in found)
        if all(x.x_order[1] == x.y_order[1] == len(x.x_order) - 1 for x in configs):
            return computation
        assignment = _Assignment(self.costs)
        for instruction in computation.instructions:
            assignment.plain[instruction] = assignment.visit(instruction)
        results = [assignment.plain[x] for x in computation.results]
        return Computation(computation.parameters, results, assignment.plain.values())


@dataclass(frozen=True)
class PoolingGradientLayoutAssignment(RewritePass):
    """Puts the channels of pooling gradients last before those are expanded into reshapes.

    No layout can follow through the expansion. The transposes cancel with those of the convolutions.
    """

    opcodes = ("reduce_window", "select_and_scatter")

    costs: PassCosts

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        source = instruction.operands[0]
        window = instruction.attributes.window_dimensions
        if window[:2] != (1, 1) or window[-1] == 1 or source.dimensions[1] < self.costs.fewest_channels_last:
            return None
        permutation = (0, *range(2, source.rank), 1)

        def moved(op: Instruction) -> Instruction:
            operands = [ops.transpose(x, permutation) if x.rank else x for x in op.operands]
            return _permuted_op(op, operands, permutation)

        if instruction.opcode == "select_and_scatter":
            return ops.transpose(moved(instruction), _inverse(permutation))
        if source.opcode != "pad" or len(instruction.operands) != 2:
            return None
        sums = _permuted_op(instruction, [moved(source), instruction.operands[1]], permutation)
        return ops.make_tuple([ops.transpose(ops.get_tuple_element(sums, 0), _inverse(permutation))])
