"""Finds the products, quotients and roots that are likely to meet subnormals, so that kernels can prepare."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from codegen.targets.costs import CPU_COSTS
from codegen.targets.costs.passes import PassCosts
from transfer.element_type import BF16, F32
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.passes.base import HloPass

_Numbers = tuple[int, ...]
"""Some operands, parameters or results, by their positions."""

_PASSING_ON = opcodes.MOVEMENT | {"abs", "convert", "multiply", "negate", "reduce_precision", "select"}
"""Ops whose result may be tiny if any operand is."""


def _is_difference(x: Instruction) -> bool:
    while x.opcode in ("convert", "reshape", "transpose"):
        (x,) = x.operands
    return x.opcode == "subtract"


def _bare(x: Instruction) -> Instruction:
    """The value before any change of its type or shape."""
    while x.opcode in ("broadcast_in_dim", "convert", "reshape"):
        (x,) = x.operands
    return x


def _terms(total: Instruction, depth: int = 3) -> list[Instruction]:
    """What a short sum adds up, whichever way its selects go."""
    total = _bare(total)
    if not depth or total.opcode not in ("add", "select", "subtract"):
        return [total]
    return [term for operand in total.operands[-2:] for term in _terms(operand, depth - 1)]


def _is_decay(factor: Instruction, terms: Sequence[Instruction]) -> bool:
    """Whether a factor lies between 1/2 and 1, which rounds the smallest subnormals to themselves for ever.

    A scalar that is not constant is taken to, if another term is scaled by one minus it.
    """
    factor = _bare(factor)
    if (value := traits.splat_value(factor)) is not None:
        return 0.5 < abs(float(value)) < 1
    others = (_bare(x) for term in terms if term.opcode == "multiply" for x in term.operands)
    return factor.shape.element_count == 1 and any(
        x.opcode == "subtract" and _bare(x.operands[1]) is factor for x in others
    )


def _decays(computation: Computation, fewest_elements: int) -> Iterator[tuple[Instruction, Instruction]]:
    """Each parameter that decays into a result, as an optimiser's momentum does, with that result."""
    for result in computation.results:
        if result.element_type in (F32, BF16) and result.shape.element_count >= fewest_elements:
            terms = _terms(result)
            for term in (x for x in terms if x.opcode == "multiply"):
                for state, factor in (term.operands, term.operands[::-1]):
                    state = _bare(state)
                    is_state = state.opcode == "parameter" and state.dimensions == result.dimensions
                    if is_state and _is_decay(factor, terms):
                        yield state, result


def _may_be_tiny(instruction: Instruction, tiny_operands: _Numbers) -> bool:
    opcode = instruction.opcode
    if opcode == "exponential":
        return _is_difference(instruction.operands[0])
    if opcode in ("add", "subtract"):
        return len(tiny_operands) == 2
    if opcode == "divide":
        return 0 in tiny_operands
    return bool(tiny_operands) and opcode in _PASSING_ON


class _Marker:
    """Follows tiny values forwards, into and out of loops and branches, but not from trip to trip."""

    def __init__(self, entry: Computation, costs: PassCosts) -> None:
        self._entry = entry
        self._costs = costs
        self._done: dict[tuple[Computation, _Numbers], tuple[Computation, _Numbers]] = {}

    def visit(self, computation: Computation, tiny_parameters: _Numbers) -> tuple[Computation, _Numbers]:
        """The marked computation, and its results that may be tiny."""
        key = computation, tiny_parameters
        if key not in self._done:
            self._done[key] = self._mark(computation, tiny_parameters)
        return self._done[key]

    def _mark(self, computation: Computation, tiny_parameters: _Numbers) -> tuple[Computation, _Numbers]:
        tiny = {computation.parameters[number] for number in tiny_parameters}
        fewest_elements = self._costs.fewest_decaying_elements if computation is self._entry else 1
        for state, result in _decays(computation, fewest_elements):
            tiny |= {state, _bare(result)}
        tiny_results: dict[Instruction, _Numbers] = {}
        """For each op that gives a tuple."""
        copies: dict[Instruction, Instruction] = {}

        def among(values: Sequence[Instruction]) -> _Numbers:
            return tuple(number for number, value in enumerate(values) if value in tiny)

        for x in computation.instructions:
            operands = tuple([copies[operand] for operand in x.operands])
            copy = x if operands == x.operands else x.with_operands(operands)
            suspects = among(x.operands) if tiny else ()
            if x.opcode in ("call", "case", "while"):
                arguments = among(x.operands[1:]) if x.opcode == "case" else suspects
                bodies, results = zip(*(self.visit(body, arguments) for body in x.computations), strict=True)
                tiny_results[x] = sum(results, ())
                copy = copy if bodies == x.computations else copy.changed(computations=bodies)
            elif x.opcode == "optimization_barrier":
                tiny_results[x] = suspects
            elif x.opcode == "get_tuple_element":
                if x.attributes.index in tiny_results.get(x.operands[0], ()):
                    tiny.add(x)
            elif x.opcode == "sqrt" and suspects and x.element_type in (F32, BF16):
                copy = copy.changed(tiny_operands=suspects)
            elif x.element_type.is_float and _may_be_tiny(x, suspects):
                tiny.add(x)
                if x.opcode in ("multiply", "divide") and x.element_type in (F32, BF16):
                    copy = copy.changed(tiny_operands=suspects)
            copies[x] = copy
        results = among(computation.results)
        if any(copy is not x for x, copy in copies.items()):
            outputs = [copies[x] for x in computation.results]
            computation = Computation(computation.parameters, outputs, copies.values())
        return computation, results


@dataclasses.dataclass(frozen=True)
class TinyOperandMarking(HloPass):
    """Gives `tiny_operands` to each multiplication, division and root of what may well be subnormal.

    Softmax and its kin begin with the exponential of a difference, which is subnormal wherever a score lies
    88 to 104 below the highest. State that decays from step to step ends up subnormal wherever its input
    stays zero. A mark changes no value, and costs other data a test for each vector.
    """

    costs: PassCosts = CPU_COSTS.passes

    def run(self, module: Module) -> Module:
        entry, _ = _Marker(module.entry, self.costs).visit(module.entry, ())
        return module if entry is module.entry else dataclasses.replace(module, entry=entry)
