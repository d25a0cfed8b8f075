"""Steps that add a loop, a branch, a call or a barrier."""

from __future__ import annotations

import numpy as np

from transfer.element_type import PRED, S32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.tools.testing.random_programs.builder import SampleBuilder, Step
from xla_backend.tools.testing.random_programs.movement import updated

_DEEPEST = 2


def _several(builder: SampleBuilder) -> list[Instruction]:
    """A few values, of which some may be the same, or of the same shape so that they can swap."""
    values = [builder.pick()]
    for _ in range(builder.dice.between(0, 3)):
        values.append(builder.of_shape(values[-1].shape) if builder.dice.chance(0.5) else builder.pick())
    return values


def _result(inner: SampleBuilder, like: Instruction) -> Instruction:
    """A result of the shape of the parameter `like`: any parameter, an update of it or a new value."""
    dice = inner.dice
    same = [x for x in inner.values if x.shape == like.shape]
    choice = dice.weighted({"any": 3, "newest": 3, "update": 2, "fitted": 3})
    if choice == "update":
        return updated(inner, like)
    if choice == "fitted":
        return inner.fitted(inner.pick(), like.shape)
    return same[-1] if choice == "newest" else dice.choice(same)


def while_(builder: SampleBuilder) -> Instruction | None:
    if builder.depth >= _DEEPEST:
        return None
    dice = builder.dice
    start = dice.choice([0, 0, 0, 1, -2])
    trips = dice.choice([0, 1, 2, 3, 3, 4, 7])
    step = dice.choice([1, 1, 2])
    end = start + trips * step - dice.randrange(step)
    first, limit = (builder.given(np.array(x, np.int32)) for x in (start, end))
    inner = builder.nested([first, *_several(builder)])
    counter, *carries = inner.parameters
    inner.receive(limit)
    with_rows = [x for x in carries if x.rank and x.dimensions[0]]
    for carry in dice.subset(with_rows, 0.3):  # As a scan reads them.
        starts: list[Instruction | int] = [counter, *[0] * (carry.rank - 1)]
        inner.values.append(ops.dynamic_slice(carry, starts, (1, *carry.dimensions[1:])))
    inner.grow(dice.between(0, 5))
    results = [ops.elementwise("add", counter, step), *(_result(inner, carry) for carry in carries)]
    shapes = [parameter.shape for parameter in inner.parameters]
    condition = ops.trace(lambda *state: ops.compare(state[0], "LT", state[len(results)]), shapes)
    return ops.while_(condition, Computation(inner.parameters, results), inner.operands)


def case(builder: SampleBuilder) -> Instruction | None:
    if builder.depth >= _DEEPEST:
        return None
    dice = builder.dice
    shared = _several(builder)
    inners = [builder.nested(shared) for _ in range(dice.choice([1, 2, 2, 3]))]
    results = []
    for inner in inners:
        inner.grow(dice.between(0, 3))
        results.append([_result(inner, parameter) for parameter in inner.parameters[: len(shared)]])
    branches = []
    for inner, values in zip(inners, results, strict=True):
        parameters = inner.parameters[: len(shared)]
        for other in inners:
            received = other.parameters[len(shared) :]
            parameters += received if other is inner else [ops.parameter(x.shape) for x in received]
        branches.append(Computation(parameters, values))
    index = builder.of_shape(Shape(PRED)) if dice.chance(0.3) else builder.indices((), len(inners) - 1)
    operands = shared + [x for inner in inners for x in inner.operands[len(shared) :]]
    return ops.case(ops.convert(index, S32), branches, operands)


def call(builder: SampleBuilder) -> Instruction | None:
    if builder.depth >= _DEEPEST:
        return None
    inner = builder.nested(_several(builder))
    inner.grow(builder.dice.between(1, 3))
    results = [inner.pick() for _ in range(builder.dice.between(1, 2))]
    return ops.call(Computation(inner.parameters, results), inner.operands)


def optimization_barrier(builder: SampleBuilder) -> Instruction:
    return ops.optimization_barrier(_several(builder))


STEPS: dict[Step, float] = {while_: 3, case: 1.5, call: 0.5, optimization_barrier: 0.7}
