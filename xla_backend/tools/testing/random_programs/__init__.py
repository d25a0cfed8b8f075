"""Seeded random programs whose results are specified to the bit, approximate elementwise ops apart.

Wherever an implementation has a choice, the generator removes its effect. Sums of floats add whole
numbers small enough to be exact in f32 in any order, and no op sees the sign or payload of a NaN. Such sums
cannot drift, so the long folds are a kind of program apart, judged against f64.
"""

from __future__ import annotations

from xla_backend.hlo.ir import Computation
from xla_backend.tools.testing.random_programs import control_flow, elementwise, movement, reductions
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Style
from xla_backend.tools.testing.random_programs.dice import Dice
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
    return builder.sample(f"seed_{seed}", results)
