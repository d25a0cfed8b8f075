"""Seeded random programs whose results are specified to the bit, approximate elementwise ops apart.

Wherever an implementation has a choice, the generator removes its effect. Sums of floats add whole
numbers small enough to be exact in f32 in any order, and no op sees the sign or payload of a NaN. Such sums
cannot drift, so the long folds are a kind of program apart, judged against f64.
"""

from __future__ import annotations

from transfer.element_type import S32
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.tools.testing.random_programs import control_flow, elementwise, movement, reductions
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Style
from xla_backend.tools.testing.random_programs.dice import Dice
from xla_backend.tools.testing.random_programs.long_folds import long_fold
from xla_backend.tools.testing.random_programs.twins import grow_twins
from xla_backend.tools.testing.sample import Sample

_FAMILIES = (elementwise, movement, reductions, control_flow)


def generate(seed: int) -> Sample:
    """Up to twenty random ops on a few types, with arguments for them."""
    dice = Dice(seed)
    steps = dict(elementwise.STEPS)
    if dice.chance(0.85):
        # Leaving some ops out of each program makes the others meet more often.
        steps |= {step: x for family in _FAMILIES for step, x in family.STEPS.items() if dice.chance(0.6)}
    style = Style(dice.element_types(), dice.weighted({40: 3, 2_000: 5, 30_000: 3, 300_000: 2}), steps)
    builder = SampleBuilder(dice, style)
    builder.values.append(builder.leaf(builder.shape()))
    builder.grow(dice.between(1, dice.choice([4, 10, 20])))
    instructions = Computation(builder.parameters, builder.values).instructions
    read = {operand for instruction in instructions for operand in instruction.operands}
    results = [x for x in builder.values if x not in read and x.opcode != "parameter"][-5:]
    results += [dice.choice(builder.values + results) for _ in range(dice.between(0 if results else 1, 2))]
    return _sample(seed, builder, results)


def generate_twins(seed: int, element_count: int) -> Sample:
    """Nearly equal stacks of layers, on arrays of at least so many elements."""
    builder = SampleBuilder(Dice(seed), Style([S32], element_count, {}))
    return _sample(seed, builder, grow_twins(builder))


def generate_long_fold(seed: int) -> Sample:
    """One long reduction or scan, whose terms do round."""
    entry, argument, exact = long_fold(Dice(seed))
    return Sample(Module(name=f"seed_{seed}", entry=entry), [argument], exact)


def _sample(seed: int, builder: SampleBuilder, results: list[Instruction]) -> Sample:
    dice = builder.dice
    aliases = _donations(dice, builder.parameters, results) if dice.chance(0.5) else {}
    entry = Computation(builder.parameters, results)
    donated = frozenset(aliases.values())
    module = Module(name=f"seed_{seed}", entry=entry, aliases=aliases, donated_parameters=donated)
    return Sample(module, builder.arguments)


def _donations(dice: Dice, parameters: list[Instruction], results: list[Instruction]) -> dict[int, int]:
    aliases: dict[int, int] = {}
    for number, result in enumerate(results):
        fitting = [i for i, x in enumerate(parameters) if x.shape.byte_size == result.shape.byte_size]
        if free := [i for i in fitting if i not in aliases.values()]:
            aliases[number] = dice.choice(free)
    return aliases
