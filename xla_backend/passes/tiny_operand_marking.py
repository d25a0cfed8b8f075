"""Finds the products and quotients that are likely to meet subnormals, so that kernels can prepare."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from transfer.element_type import BF16, F32
from xla_backend.hlo import opcodes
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

    def __init__(self) -> None:
        self._done: dict[tuple[Computation, _Numbers], tuple[Computation, _Numbers]] = {}

    def visit(self, computation: Computation, tiny_parameters: _Numbers) -> tuple[Computation, _Numbers]:
        """The marked computation, and its results that may be tiny."""
        key = computation, tiny_parameters
        if key not in self._done:
            self._done[key] = self._mark(computation, tiny_parameters)
        return self._done[key]

    def _mark(self, computation: Computation, tiny_parameters: _Numbers) -> tuple[Computation, _Numbers]:
        tiny = {computation.parameters[number] for number in tiny_parameters}
        tiny_results: dict[Instruction, _Numbers] = {}
        """For each op that gives a tuple."""
        copies: dict[Instruction, Instruction] = {}

        def among(values: Sequence[Instruction]) -> _Numbers:
            return tuple(number for number, value in enumerate(values) if value in tiny)

        for x in computation.instructions:
            operands = tuple([copies[operand] for operand in x.operands])
            copy = x if operands == x.operands else x.with_operands(operands)
            suspects = among(x.operands) if tiny else ()
            if x.opcode in ("while", "case"):
                arguments = among(x.operands[1:]) if x.opcode == "case" else suspects
                bodies, results = zip(*(self.visit(body, arguments) for body in x.computations), strict=True)
                tiny_results[x] = sum(results, ())
                copy = copy if bodies == x.computations else copy.changed(computations=bodies)
            elif x.opcode == "optimization_barrier":
                tiny_results[x] = suspects
            elif x.opcode == "get_tuple_element":
                if x.attributes.index in tiny_results.get(x.operands[0], ()):
                    tiny.add(x)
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


class TinyOperandMarking(HloPass):
    """Gives `tiny_operands` to each multiplication and division of what may be a tiny probability.

    Softmax and its kin begin with the exponential of a difference, which is subnormal wherever a score lies
    88 to 104 below the highest. A mark changes no value, and costs other data a test for each vector.
    """

    def run(self, module: Module) -> Module:
        entry, _ = _Marker().visit(module.entry, ())
        return module if entry is module.entry else dataclasses.replace(module, entry=entry)
