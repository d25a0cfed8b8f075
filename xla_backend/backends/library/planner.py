"""Turns placed computations into blocks of steps: orders their ops into few parts, and compiles those."""

from __future__ import annotations

import collections
import graphlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from transfer import Literal, ShapedBuffer
from xla_backend.backends.library.placement import CPU, DEVICE, Placement
from xla_backend.backends.library.steps import Part, Placed, Side, Steering, StepBlock, Transfer
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination

_HOST_STEERS = "steering"
_OTHER = {CPU: DEVICE, DEVICE: CPU}


def _batches(
    computation: Computation, kind_of: Callable[[Instruction], str]
) -> Iterator[tuple[str, list[Instruction]]]:
    """The batches in order, with their kinds. Each takes all ops of its kind that can run by then.

    Side effects keep their order. Parameters and constants are in no batch.
    """
    ops = [x for x in computation.instructions if x.opcode not in ("constant", "parameter")]
    users = computation.users()
    results = set(computation.results)
    numbers = _earliest_batches(ops, computation, kind_of)
    for op in reversed(ops):
        # An array that is larger than what it is made from waits for its first user.
        if op.opcode in ("broadcast_in_dim", "iota") and op not in results:
            first_user = min(users[op], key=numbers.__getitem__)
            if kind_of(first_user) == kind_of(op):
                numbers[op] = numbers[first_user]
    for kind, batch in itertools.groupby(sorted(ops, key=numbers.__getitem__), kind_of):
        yield kind, list(batch)


def _earliest_batches(
    ops: Sequence[Instruction], computation: Computation, kind_of: Callable[[Instruction], str]
) -> dict[Instruction, int]:
    """Number each op's batch. When one kind has no op left to run, that of the earliest ready op follows."""
    positions = {op: position for position, op in enumerate(ops)}
    sorter = graphlib.TopologicalSorter({op: [x for x in op.operands if x in positions] for op in ops})
    for earlier, later in itertools.pairwise(computation.effects):
        sorter.add(later, earlier)
    sorter.prepare()
    ready: dict[str, list[Instruction]] = collections.defaultdict(list)
    numbers: dict[Instruction, int] = {}
    kind = ""
    while sorter.is_active():
        for op in sorter.get_ready():
            ready[kind_of(op)].append(op)
        if kind not in ready:
            kind = kind_of(min(itertools.chain(*ready.values()), key=positions.__getitem__))
            number = len(numbers)
        numbers.update(dict.fromkeys(ready[kind], number))
        sorter.done(*ready.pop(kind))
    return numbers


class PartPlanner:
    """Plans the computations of one program, which share their constants."""

    def __init__(self, name: str, placement: Placement, sides: Mapping[str, Side]) -> None:
        self.placement = placement
        self.sides = sides
        self.part_names = (f"{name}.{number}" for number in itertools.count())
        self._constants: dict[tuple[int, str], ShapedBuffer] = {}

    def plan(self, computation: Computation, result_sides: Sequence[str]) -> StepBlock:
        builder = _BlockBuilder(self, computation)
        for kind, batch in _batches(computation, self._kind):
            if kind != _HOST_STEERS:
                builder.add_part(batch, kind)
                continue
            for op in batch:
                if op.opcode != "get_tuple_element":
                    builder.add_steering(op)
        return builder.finish(list(zip(computation.results, result_sides, strict=True)))

    def _kind(self, op: Instruction) -> str:
        maker = op.operands[0] if op.opcode == "get_tuple_element" else op
        return _HOST_STEERS if maker in self.placement.result_sides else self.placement.sides[op]

    def constant(self, value: Instruction, side: str) -> ShapedBuffer:
        """The constant's buffer on a side. The first request copies it there."""
        array = value.attributes.value
        if (id(array), side) not in self._constants:
            buffer = self._constants[id(array), side] = self.sides[side].allocate(value.shape)
            self.sides[side].write([buffer], [Literal(shape=value.shape, value=array)])
        return self._constants[id(array), side]


class _BlockBuilder:
    """Gathers the steps of one computation, with the transfers that they need."""

    def __init__(self, planner: PartPlanner, computation: Computation) -> None:
        self.planner = planner
        self.block = StepBlock()
        self.users = computation.users()
        self.results = set(computation.results)
        self.numbers = {parameter: number for number, parameter in enumerate(computation.parameters)}
        self.present: set[Placed] = set()

    def _append(self, step: Part | Transfer | Steering) -> None:
        self.block.steps.append(step)
        self.present.update(step.outputs)

    def _provide(self, wanted: Sequence[Placed]) -> None:
        """Have each value on its side, by a transfer unless it is a constant or the caller has it there."""
        moved: dict[str, list[Instruction]] = {CPU: [], DEVICE: []}
        for value, side in dict.fromkeys(wanted):
            if (value, side) in self.present:
                continue
            if value.opcode == "constant":
                self.block.constants[value, side] = self.planner.constant(value, side)
                continue
            home = self.planner.placement.sides.get(value, side)
            if value.opcode == "parameter":
                self.block.parameters[value, home] = self.numbers[value], home
            if home != side:
                moved[side].append(value)
        sides = self.planner.sides
        for side, values in moved.items():
            if values:
                inputs = [(value, _OTHER[side]) for value in values]
                outputs = [(value, side) for value in values]
                self._append(Transfer(inputs, outputs, sides[side], source=sides[_OTHER[side]]))

    def add_part(self, batch: Sequence[Instruction], side: str) -> None:
        members = set(batch)
        outside = list(dict.fromkeys(x for op in batch for x in op.operands if x not in members))
        inputs = [x for x in outside if side == DEVICE or x.opcode != "constant"]
        outputs = [op for op in batch if op in self.results or not members.issuperset(self.users[op])]
        copies = {x: x for x in outside} | {x: ops.parameter(x.shape) for x in inputs}
        for op in batch:
            copies[op] = op.with_operands([copies[operand] for operand in op.operands])
        entry = Computation(*([copies[x] for x in values] for values in (inputs, outputs, batch)))
        # Filled arrays were copied for each use. Two results must not become one, though.
        merged = CommonSubexpressionElimination().run_on(entry)
        if len(set(merged.results)) == len(outputs):
            entry = merged
        read, made = ([(x, side) for x in values] for values in (inputs, outputs))
        self._provide(read)
        executable = self.planner.sides[side].build(Module(name=next(self.planner.part_names), entry=entry))
        self._append(Part(read, made, self.planner.sides[side], batch, executable))

    def add_steering(self, op: Instruction) -> None:
        sides = self.planner.placement.result_sides[op]
        is_branch = op.opcode == "case"
        wanted = [sides] * len(op.computations) if op.opcode != "while" else [[CPU], sides]
        blocks = list(map(self.planner.plan, op.computations, wanted))
        read = [port for block in blocks for port in block.parameters.values()]
        ports = list(dict.fromkeys(read if is_branch else [*enumerate(sides), *read]))
        operands = op.operands[1:] if is_branch else op.operands
        inputs = [(operands[number], side) for number, side in ports]
        if is_branch:
            inputs.append((op.operands[0], CPU))
        picks = [user.attributes.index for user in self.users[op]]
        outputs = [(user, sides[number]) for user, number in zip(self.users[op], picks, strict=True)]
        self._provide(inputs)
        self._append(Steering(op, inputs, outputs, picks, ports, blocks, cpu=self.planner.sides[CPU]))

    def finish(self, results: list[Placed]) -> StepBlock:
        self._provide(results)
        self.block.results = results
        needed = set(results)
        for step in reversed(self.block.steps):
            dying = [x for x in dict.fromkeys([*step.inputs, *step.outputs]) if x not in needed]
            self.block.dying.append(dying)
            needed.update(dying)
        self.block.dying.reverse()
        return self.block
