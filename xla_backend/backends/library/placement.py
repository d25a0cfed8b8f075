"""Decides on which side, the device or the cpu, each value is made.

An op that the device lacks goes to the cpu, and a costly op that it has stays on it. Cheap ops and the
results of loops and branches go where transfers cost least, which is a minimum cut of the program's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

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
_LATENCY_BYTES = 16 << 10
"""Starting a transfer costs as much as moving this much."""
_ASSUMED_TRIPS = 8


def working_ops(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Those that compute something, in loops and branches too."""
    for instruction in instructions:
        if instruction.opcode not in _NO_WORK:
            yield instruction
        elif instruction.opcode in _STEERING:
            for computation in instruction.computations:
                yield from working_ops(computation.instructions)


def unshared(computation: Computation) -> Computation:
    """A copy in which each loop and branch has computations of its own, and each use of a filled array
    its own broadcast, so that they can be placed separately."""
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
    return Computation(
        map(copies.__getitem__, computation.parameters), map(copies.__getitem__, computation.results), order
    )


@dataclass(frozen=True)
class Placement:
    sides: Mapping[Instruction, str]
    """Constants have none, nor have the parameters that stand for a value of an outer computation."""
    result_sides: Mapping[Instruction, Sequence[str]]
    """For each loop, branch and barrier that the host steers. The others run whole on the cpu."""


def place(entry: Computation, is_supported: Callable[[Instruction], bool]) -> Placement:
    """`entry` is `unshared`. If the device has all of its ops, the cpu gets none."""
    graph = _Graph(is_supported, is_mixed=not all(map(is_supported, working_ops(entry.instructions))))
    for parameter in entry.parameters:
        graph.define(parameter, DEVICE, 1)
    graph.add(entry, [DEVICE] * len(entry.results), 1)
    on_cpu = source_side(list(dict.fromkeys(graph.nets.values())), CPU, DEVICE)

    def side(node: Hashable) -> str:
        return CPU if node in on_cpu else DEVICE

    return Placement(
        sides={value: side(node) for value, node in graph.nodes.items()},
        result_sides={op: list(map(side, nodes)) for op, nodes in graph.result_nodes.items()},
    )


class _Graph:
    """A node is a side, or something whose side is to be chosen. A value's net joins its maker and users."""

    def __init__(self, is_supported: Callable[[Instruction], bool], is_mixed: bool) -> None:
        self.is_supported, self.is_mixed = is_supported, is_mixed
        self.nodes: dict[Instruction, Hashable] = {}
        self.result_nodes: dict[Instruction, list[Hashable]] = {}
        self.nets: dict[Instruction, Net] = {}

    def define(self, value: Instruction, node: Hashable, repeats: int) -> None:
        self.nodes[value] = node
        if value.shape.byte_size and not value.shape.is_tuple:
            self.nets[value] = Net(repeats * (1 + value.shape.byte_size // _LATENCY_BYTES), {node: None})

    def _use(self, values: Sequence[Instruction], nodes: Sequence[Hashable]) -> None:
        for value, node in zip(values, nodes, strict=True):
            if value in self.nets:
                self.nets[value].nodes[node] = None

    def _share(self, parameters: Sequence[Instruction], operands: Sequence[Instruction]) -> None:
        """What a loop or branch only reads is transferred before it, once."""
        for parameter, operand in zip(parameters, operands, strict=True):
            if operand in self.nets:
                self.nets[parameter] = self.nets[operand]

    def _is_pinned(self, op: Instruction) -> bool:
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

    def add(self, computation: Computation, result_nodes: Sequence[Hashable], repeats: int) -> None:
        for op in computation.instructions[len(computation.parameters) :]:
            if op.opcode in _STEERING and self._is_steered(op):
                self._add_steered(op, repeats)
            elif op.opcode != "constant":
                self.define(op, self._node(op), repeats)
                self._use(op.operands, [self.nodes[op]] * len(op.operands))
        self._use(computation.results, result_nodes)

    def _add_steered(self, op: Instruction, repeats: int) -> None:
        count = len(op.shape.tuple_shapes)
        results = self.result_nodes[op] = [(op, number) for number in range(count)]
        if op.opcode == "case":
            self._use(op.operands[:1], [CPU])
            for branch in op.computations:
                self._share(branch.parameters, op.operands[1:])
                self.add(branch, results, repeats)
            return
        self._use(op.operands[:count], results)
        predicate: list[Hashable] = [CPU]
        for computation, wanted in zip(op.computations, (predicate, results), strict=False):
            for carry, node in zip(computation.parameters, results, strict=False):
                self.define(carry, node, repeats * _ASSUMED_TRIPS)
            self._share(computation.parameters[count:], op.operands[count:])
            self.add(computation, wanted, repeats * _ASSUMED_TRIPS)
