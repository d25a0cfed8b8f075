"""Estimates what it costs to compute a value again in each kernel that needs it, instead of storing it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering.elementwise import elementwise_cost

_INDEXING = opcodes.MOVEMENT | {"iota"}
"""Ops that only choose which element to read."""
_INDEXING_COSTS = {"concatenate": 2, "dynamic_update_slice": 2, "gather": 5, "pad": 2}
"""The vector instructions of those that are not free."""

_POINTWISE = opcodes.ELEMENTWISE | {"concatenate", "get_tuple_element", "reshape"}
_EPILOGUE_OPS = opcodes.ELEMENTWISE | {"reshape", "transpose"}
_WITH_EPILOGUES = opcodes.PRODUCTS | {"cumulative", "dft", "reduce", "reduce_window"}


def is_inlinable(instruction: Instruction) -> bool:
    """Whether a kernel can compute any one element of this op where it needs it."""
    if instruction.opcode == "constant":
        return instruction.shape.element_count == 1
    if instruction.opcode in opcodes.ELEMENTWISE:
        return True
    has_rule = instruction.opcode in _INDEXING or instruction.opcode == "reduce"
    return has_rule and not traits.is_hero(instruction)


def only_indexes(instruction: Instruction) -> bool:
    """Whether the op is nearly free in a load: it moves data, or widens it."""
    if instruction.opcode == "convert":
        return instruction.element_type.bits >= instruction.operands[0].element_type.bits
    return instruction.opcode in _INDEXING or instruction.opcode == "constant"


def own_cost(instruction: Instruction) -> int:
    """The op's own work: about how many vector instructions it takes for each element."""
    if instruction.opcode in opcodes.ELEMENTWISE:
        return elementwise_cost(instruction)
    if instruction.opcode == "reduce":
        return traits.reduced_count(instruction) * (len(instruction.computations[0].instructions) - 1)
    return _INDEXING_COSTS.get(instruction.opcode, 0)


def arrays_behind(read: Instruction, costs: PassCosts) -> list[Instruction]:
    """The operands of a slice or gather, and the large arrays that a kernel may compute those from."""
    arrays = list(dict.fromkeys(read.operands))
    for value in itertools.islice(arrays, costs.most_traced_producers):
        if is_inlinable(value) and value.shape.element_count > read.shape.element_count:
            arrays += [x for x in dict.fromkeys(value.operands) if x not in arrays]
    return arrays


def spares_work(
    read: Instruction, users: Mapping[Instruction, Sequence[Instruction]], costs: PassCosts
) -> bool:
    """Whether this slice or gather alone uses some costly array, and so little of it that it should be stored
    in that array's stead."""
    if not traits.reads_part(read, costs.sparse_divisor):
        return False
    cone = [read.operands[0]]
    for value in itertools.islice(cone, costs.most_traced_producers):
        is_large = value.shape.element_count >= costs.sparse_divisor * read.shape.element_count
        if is_large and len(users[value]) == 1 and is_inlinable(value):
            if not only_indexes(value):
                return True
            cone += value.operands
    return False


def interleaves_costly_pieces(instruction: Instruction, costs: PassCosts) -> bool:
    """Whether this is a concatenation, as in `stack(axis=-1)`, whose pieces are better stored first.

    A vector of its result holds several pieces, so each of them would be computed in every lane.
    """
    if instruction.opcode != "concatenate" or traits.is_small(instruction):
        return False
    axis = instruction.attributes.dimension
    count = len(instruction.operands)
    if math.prod(instruction.dimensions[axis:]) >= costs.shortest_cut_piece * count:
        return False
    return _elementwise_work(instruction.operands, costs) * (count - 1) > costs.interleaving * count


def takes_costly_elements(hero: Instruction, operand: Instruction, costs: PassCosts) -> bool:
    """Whether an operand is better computed first, several vectors at a time, than as its hero goes.

    A scatter takes its indices and updates one by one, and a scan takes one vector after another.
    """
    if hero.opcode == "cumulative" and operand.shape.element_count >= costs.fewest_stored_scan_elements:
        return _elementwise_work([operand], costs) > costs.most_scanned_work
    if hero.opcode != "scatter" or traits.is_small(operand):
        return False
    sizes = traits.new_values(hero).dimensions
    window = math.prod(sizes[axis] for axis in hero.attributes.update_window_dims)
    return window <= costs.longest_scalar_window and _elementwise_work([operand], costs) > costs.cheap_work


def _elementwise_work(values: Sequence[Instruction], costs: PassCosts) -> int:
    """The cost of the nearest ops that compute the values point by point, whether shared or not."""
    cone = list(dict.fromkeys(values))
    cost = 0
    for value in itertools.islice(cone, costs.most_costed_producers):
        if value.opcode in _POINTWISE or traits.is_unrolled(value):
            cost += own_cost(value)
            cone += [operand for operand in dict.fromkeys(value.operands) if operand not in cone]
    return cost


def _free_lengths(dot: Instruction) -> list[int]:
    """The rows and the columns of each of a product's matrices. Ragged rows count as evenly shared."""
    if dot.opcode == "ragged_dot":
        groups = dot.operands[2].dimensions[-1] if dot.attributes.ragged == "rows" else 1
        return [math.ceil(dot.dimensions[-2] / groups), dot.dimensions[-1]]
    sides = zip(dot.operands, dot_sides(dot), strict=True)
    return [math.prod(operand.dimensions[axis] for axis in side.free) for operand, side in sides]


def interleaves_matrices(transpose: Instruction, batching: Sequence[int], is_read: bool) -> bool:
    """Whether the other side of a transpose has a product's batch as its rows, where no tile could reach the
    elements of one matrix together. The product reads its result, or else writes its operand."""
    permutation = transpose.attributes.permutation
    sizes = transpose.operands[0].dimensions
    axes = [axis for axis in (range(len(sizes)) if is_read else permutation) if sizes[axis] > 1]
    return bool(axes) and (permutation.index(axes[-1]) if is_read else axes[-1]) in batching


def decodes_as_it_reads(dot: Instruction, number: int, costs: PassCosts) -> bool:
    """Whether a product should compute an operand from the arrays behind it, as from quantised weights.

    So it should if the other side has few rows, and those arrays are about as compact as the operand.
    With some more rows they must be smaller than it.
    """
    lengths = _free_lengths(dot)
    rows, columns = lengths[1 - number], lengths[number]
    is_few = rows <= max(costs.most_thin_rows, costs.most_decoding_rows)
    if not is_few or columns <= max(rows, costs.most_thin_rows):
        return False
    factor = dot.operands[number]
    count = factor.shape.element_count
    cone = [factor]
    cost = bytes_read = 0
    for value in itertools.islice(cone, costs.most_costed_producers):
        if has_epilogue(producer(value)):
            return False
        if value.opcode == "broadcast_in_dim" or not is_inlinable(value):
            source = value.operands[0] if value.opcode == "broadcast_in_dim" else value
            bytes_read += min(source.shape.element_count, count) * source.element_type.byte_size
        else:
            cost += own_cost(value)
            sources = (x for x in dict.fromkeys(value.operands) if not traits.is_small(x))
            cone += [source for source in sources if source not in cone]
    # Storing the operand would move its bytes twice more.
    limit = 2 * factor.shape.byte_size if rows <= costs.most_thin_rows else factor.shape.byte_size - 1
    return cost <= costs.most_decoding_work and bytes_read <= limit


def ends_epilogue(
    value: Instruction, users: Mapping[Instruction, Sequence[Instruction]], costs: PassCosts
) -> bool:
    """Whether all uses of some product lead to this value alone, by elementwise ops, as in a GELU."""
    cone = [value]
    for member in itertools.islice(cone, costs.most_costed_producers):
        if member.opcode == "dot_general":
            return True
        for operand in member.operands if member.opcode in opcodes.ELEMENTWISE else ():
            if operand not in cone and all(user in cone for user in users[operand]):
                cone.append(operand)
    return False


def producer(value: Instruction) -> Instruction:
    """The op that makes a value, which may be one of its several results."""
    return value.operands[0] if value.opcode == "get_tuple_element" else value


@dataclass(slots=True)
class Cone:
    """An instruction together with the producers that would be inlined into it."""

    cost: int
    inputs: frozenset[Instruction]
    """The stored values that it reads. Only a cone that may be cheap keeps track of them."""
    follows_hero: bool
    """Whether it alone uses some hero's result, so that it is free as that hero's epilogue."""

    def is_cheap(self, instruction: Instruction, costs: PassCosts, storing_cost: int = 0) -> bool:
        """Whether copies of the cone cost less than writing its result and reading that back."""
        if self.cost == 0:
            return True
        if self.follows_hero:
            return False
        if traits.is_small(instruction):
            return self.cost <= costs.cheap_work_when_small
        return self.cost <= max(costs.cheap_work, storing_cost) and self._reads_little(instruction)

    def only_decodes(self, instruction: Instruction) -> bool:
        """Whether the cone is one array in another form, such as quantised weights times their scales."""
        is_weight = bool(self.inputs) and all(x.opcode in ("constant", "parameter") for x in self.inputs)
        return is_weight and self._reads_little(instruction)

    def _reads_little(self, instruction: Instruction) -> bool:
        count = instruction.shape.element_count
        read = sum(min(x.shape.element_count, count) * x.element_type.byte_size for x in self.inputs)
        # Less than one and a half times what reading the stored result would take.
        return 2 * read < 3 * instruction.shape.byte_size


def estimate_cones(
    computation: Computation, users: Mapping[Instruction, Sequence[Instruction]], costs: PassCosts
) -> dict[Instruction, Cone]:
    """The cone of each inlinable op, which takes in the producers that are cheap or have no other user."""
    cones: dict[Instruction, Cone] = {}
    for instruction in filter(is_inlinable, computation.instructions):
        cost = own_cost(instruction)
        follows_hero = False
        inputs: set[Instruction] = set()
        for operand in set(instruction.operands):
            cone = cones.get(producer(operand))
            is_private = len(users[operand]) == 1
            if cone and (is_private or cone.is_cheap(operand, costs, costs.storing)):
                copies = traits.reduced_count(instruction) if instruction.opcode == "reduce" else 1
                cost += cone.cost * copies
                inputs |= cone.inputs
                follows_hero |= cone.follows_hero
            else:
                inputs.add(operand)
                follows_hero |= is_private and has_epilogue(producer(operand))
        if instruction.opcode not in _EPILOGUE_OPS:
            follows_hero = False
        may_be_cheap = cost <= max(costs.cheap_work_when_small, costs.storing)
        cones[instruction] = Cone(cost, frozenset(inputs if may_be_cheap else ()), follows_hero)
    return cones


def has_epilogue(instruction: Instruction) -> bool:
    """Whether this is a hero whose kernel can go on to compute from each result."""
    if instruction.opcode == "pairwise_fold":
        return len(instruction.result_shapes) == 1 and instruction.attributes.pairwise.folds == ("mix",)
    return instruction.opcode in _WITH_EPILOGUES and traits.is_hero(instruction)
