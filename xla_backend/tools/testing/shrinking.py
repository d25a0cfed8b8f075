"""Makes a failing sample smaller while it goes on failing."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline, rewrite
from xla_backend.tools.testing.sample import Sample


def shrink(sample: Sample, fails: Callable[[Sample], bool], seconds: float) -> Sample:
    """A smaller sample that still fails. No step changes a value that an op reads, so exact stays exact."""
    deadline = time.monotonic() + seconds
    while True:
        for candidate in _candidates(sample):
            if time.monotonic() > deadline:
                return sample
            if _size(candidate) < _size(sample) and fails(candidate):
                sample = candidate
                break
        else:
            return sample


def _size(sample: Sample) -> tuple[int, int]:
    entry = sample.module.entry
    ops_count = sum(instruction.opcode != "parameter" for instruction in entry.walk())
    return ops_count, len(entry.parameters) + len(entry.results) + len(sample.module.aliases)


def _assemble(
    sample: Sample,
    results: Sequence[Instruction],
    aliases: Mapping[int, int],
    added: Mapping[Instruction, np.ndarray] | None = None,
) -> Sample:
    """A sample with these results, without the parameters that they do not need."""
    old = sample.module.entry.parameters
    values = dict(zip(old, sample.arguments, strict=True)) | dict(added or {})
    needed = {*Computation([], results).instructions, *(old[number] for number in aliases.values())}
    parameters = [parameter for parameter in values if parameter in needed]
    aliases = {result: parameters.index(old[number]) for result, number in aliases.items()}
    entry = Computation(parameters, results)
    donated = frozenset(aliases.values())
    module = dataclasses.replace(sample.module, entry=entry, aliases=aliases, donated_parameters=donated)
    return Sample(module, [values[x] for x in parameters], is_approximate=sample.is_approximate)


def _candidates(sample: Sample) -> Iterator[Sample]:
    """Smaller samples, the boldest first."""
    entry, aliases = sample.module.entry, sample.module.aliases
    arrays = [x for x in entry.instructions if x.operands and not x.shape.is_tuple]
    yield _assemble(sample, entry.results, {})
    for instruction in arrays:
        yield _assemble(sample, [instruction], {})
    for instruction in entry.instructions:
        if instruction.opcode in opcodes.CONTROL_FLOW:
            operands = instruction.operands[1:] if instruction.opcode == "case" else instruction.operands
            for computation in instruction.computations:
                yield _assemble(sample, inline(computation, operands), {})
    for dropped in range(len(entry.results) if len(entry.results) > 1 else 0):
        kept = [number for number in range(len(entry.results)) if number != dropped]
        renumbered = {kept.index(result): donor for result, donor in aliases.items() if result in kept}
        yield _assemble(sample, [entry.results[number] for number in kept], renumbered)
    values = evaluate(Computation(entry.parameters, arrays), sample.arguments)
    for instruction, value in reversed(list(zip(arrays, values, strict=True))):
        parameter = ops.parameter(instruction.shape)
        results = rewrite(entry, {instruction: parameter}.get).results
        yield _assemble(sample, results, aliases, {parameter: value})
