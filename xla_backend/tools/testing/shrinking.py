"""Makes a failing program smaller while it goes on failing.

No step changes a value that an op reads, so what the generator made exact stays exact.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline, rewrite
from xla_backend.tools.testing.random_programs import Sample


def shrink(program: Sample, fails: Callable[[Sample], bool], seconds: float = 30) -> Sample:
    deadline = time.monotonic() + seconds
    while True:
        for candidate in _candidates(program):
            if time.monotonic() > deadline:
                return program
            if _size(candidate) < _size(program) and fails(candidate):
                program = candidate
                break
        else:
            return program


def _size(program: Sample) -> tuple[int, int]:
    entry = program.module.entry
    ops_count = sum(instruction.opcode != "parameter" for instruction in entry.walk())
    return ops_count, len(entry.parameters) + len(entry.results) + len(program.module.aliases)


def _assemble(
    program: Sample,
    results: Sequence[Instruction],
    aliases: Mapping[int, int],
    added: Mapping[Instruction, np.ndarray] | None = None,
) -> Sample:
    """A program of these results, without the parameters that they do not need."""
    old = program.module.entry.parameters
    values = dict(zip(old, program.arguments, strict=True)) | dict(added or {})
    needed = {*Computation([], results).instructions, *(old[number] for number in aliases.values())}
    parameters = [parameter for parameter in values if parameter in needed]
    aliases = {result: parameters.index(old[number]) for result, number in aliases.items()}
    module = dataclasses.replace(
        program.module,
        entry=Computation(parameters, results),
        aliases=aliases,
        donated_parameters=frozenset(aliases.values()),
    )
    return Sample(module, [values[parameter] for parameter in parameters])


def _candidates(program: Sample) -> Iterator[Sample]:
    """Smaller programs, the boldest first."""
    entry, aliases = program.module.entry, program.module.aliases
    arrays = [x for x in entry.instructions if x.operands and not x.shape.is_tuple]
    yield _assemble(program, entry.results, {})
    for instruction in arrays:
        yield _assemble(program, [instruction], {})
    for instruction in entry.instructions:
        if instruction.opcode in opcodes.CONTROL_FLOW:
            operands = instruction.operands[instruction.opcode == "case" :]
            for computation in instruction.computations:
                yield _assemble(program, inline(computation, operands), {})
    for dropped in range(len(entry.results) if len(entry.results) > 1 else 0):
        kept = [number for number in range(len(entry.results)) if number != dropped]
        renumbered = {
            kept.index(result): parameter for result, parameter in aliases.items() if result in kept
        }
        yield _assemble(program, [entry.results[number] for number in kept], renumbered)
    values = evaluate(Computation(entry.parameters, arrays), program.arguments)
    for instruction, value in reversed(list(zip(arrays, values, strict=True))):
        parameter = ops.parameter(instruction.shape)
        results = rewrite(entry, {instruction: parameter}.get).results
        yield _assemble(program, results, aliases, {parameter: value})
