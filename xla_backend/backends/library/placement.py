"""Decides on which side, the device or the cpu, each value is made.

An op that the device lacks goes to the cpu, and a costly op that it has stays on it. Cheap ops and the
results of loops and branches go where transfers cost least, which is a minimum cut of the program's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

from codegen.targets.costs.steps import StepCosts
from xla_backend.backends.library.minimum_cut import Net, source_side
from xla_backend.hlo import opcodes
from xla_backend.hlo.ir import Computation, Instruction

DEVICE, CPU = "device", "cpu"

_STEERING = frozenset({"case", "optimization_barrier", "while"})
_NO_WORK = _STEERING | {"constant", "get_tuple_element", "parameter"}
_CHEAP = opcodes.ELEMENTWISE | {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "iota", "pad"),
    *("reduce", "reshape", "reverse", "slice", "transpose"),
}


def working_ops(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """The instructions that compute something, in loops and branches too."""
    for instruction in instructions:
        if instruction.opcode not in _NO_WORK:
            yield instruction
        elif instruction.opcode in _STEERING:
            for computation in instruction.computations:
                yield from working_ops(computation.instructions)


def unshared(computation: Computation) -> Computation:
    """A copy that shares no computation between loops or branches, and no filled array between uses.

    Each can then be placed by itself.
    """
    copies: dict[Instruction, Instruction] = {}
    order: list[Instruction] = []
    for x in computation.instructions:
        operands = [copies[operand] for operand in x.operands]
        for position, operand in enumerate(operands):
            is_filled = operand.opcode == "broadcast_in_dim" and operand.operands[0].opcode == "constant"
            if is_filled or operand.opcode == "iota":
                operands[position] = operand.with_operands(operand.operands)
                order.append(operands[position])
        nested = list(map(unshared, x.computations)) if x.opcode in _STEERING else None
        copies[x] = x.with_operands(operands, nested)
        order.append(copies[x])
    parameters = [copies[parameter] for parameter in computation.parameters]
    return Computation(parameters, [copies[result] for result in computation.results], order)


class Placement:
    """The side of each value of an `unshared` entry. If the device has all of its ops, the cpu gets none.

    In its graph, a node is a side or something whose side is to be chosen. A value's net joins its maker
    and its users.
    """

    def __init__(
        self, entry: Computation, is_supported: Callable[[Instruction], bool], costs: StepCosts
    ) -> None:
        self.is_supported = is_supported
        self.costs = costs
        self.is_mixed = not all(map(is_supported, working_ops(entry.instructions)))
        self.nodes: dict[Instruction, Hashable] = {}
        self.result_nodes: dict[Instruction, list[Hashable]] = {}
        self.nets: dict[Instruction, Net] = {}
        for parameter in entry.parameters:
            self._define(parameter, DEVICE, 1)
        self._add(entry, [DEVICE] * len(entry.results), 1)
        self._on_cpu = source_side(list(dict.fromkeys(self.nets.values())), CPU, DEVICE)
        self.sides = {value: self._side(node) for value, node in self.nodes.items()}
        """Constants have none, nor have the parameters that stand for a value of an outer computation."""
        self.result_sides = {op: list(map(self._side, nodes)) for op, nodes in self.result_nodes.items()}
        """For each loop, branch and barrier that the host steers. The others run whole on the cpu."""

    def _side(self, node: Hashable) -> str:
        return CPU if node in self._on_cpu else DEVICE

    def _define(self, value: Instruction, node: Hashable, repeats: int) -> None:
        """Note that the node makes the value, so many times in a run."""
        self.nodes[value] = node
        if value.shape.byte_size and not value.shape.is_tuple:
            cost = 1 + value.shape.byte_size // self.costs.transfer_latency_bytes
            self.nets[value] = Net(repeats * cost, {node: None})

    def _use(self, values: Sequence[Instruction], nodes: Sequence[Hashable]) -> None:
        for value, node in zip(values, nodes, strict=True):
            if value in self.nets:
                self.nets[value].nodes[node] = None

    def _share(self, parameters: Sequence[Instruction], operands: Sequence[Instruction]) -> None:
        """Give parameters their operands' nets: what a loop or branch only reads is transferred once."""
        for parameter, operand in zip(parameters, operands, strict=True):
            if operand in self.nets:
                self.nets[parameter] = self.nets[operand]

    def _is_pinned(self, op: Instruction) -> bool:
        """Whether the op stays on the device, whatever that makes it transfer."""
        return self.is_supported(op) and not (self.is_mixed and op.opcode in _CHEAP)

    def _is_steered(self, op: Instruction) -> bool:
        inner = list(working_ops([op]))
        return all(map(self.is_supported, inner)) or any(map(self._is_pinned, inner))

    def _node(self, op: Instruction) -> Hashable:
        if op.opcode == "get_tuple_element":
            results = self.result_nodes.get(op.operands[0])
            return self.nodes[op.operands[0]] if results is None else results[op.attributes.index]
        if op.opcode in _STEERING or not self.is_supported(op):
            return CPU
        return DEVICE if self._is_pinned(op) else op

    def _add(self, computation: Computation, result_nodes: Sequence[Hashable], repeats: int) -> None:
        for op in computation.instructions[len(computation.parameters) :]:
            if op.opcode in _STEERING and self._is_steered(op):
                self._add_steered(op, repeats)
            elif op.opcode != "constant":
                self._define(op, self._node(op), repeats)
                self._use(op.operands, [self.nodes[op]] * len(op.operands))
        self._use(computation.results, result_nodes)

    def _add_steered(self, op: Instruction, repeats: int) -> None:
        count = len(op.shape.tuple_shapes)
        results = self.result_nodes[op] = [(op, number) for number in range(count)]
        if op.opcode == "case":
            self._use(op.operands[:1], [CPU])
            for branch in op.computations:
                self._share(branch.parameters, op.operands[1:])
                self._add(branch, results, repeats)
            return
        self._use(op.operands[:count], results)
        trips = repeats * self.costs.assumed_trips
        predicate: list[Hashable] = [CPU]
        for computation, wanted in zip(op.computations, (predicate, results), strict=False):
            for carry, node in zip(computation.parameters, results, strict=False):
                self._define(carry, node, trips)
            self._share(computation.parameters[count:], op.operands[count:])
            self._add(computation, wanted, trips)
