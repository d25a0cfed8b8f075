"""Cases of loops, branches and calls. Their bodies mostly move arrays, so that they take every type."""

from __future__ import annotations

from functools import partial

import numpy as np

from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.tools.kit.catalog.operands import Operands, add, every, only_f32, usual, variant

CUSTOM_CALL_TARGET = "xla_backend_check_reverse"


def custom_call_target(operand: np.ndarray) -> np.ndarray:
    return operand[::-1]


def _vectors(make: Operands, count: int, size: int = 131) -> list[Instruction]:
    return [make.any(*make.sizes(size)) for _ in range(count)]


def _scalar(make: Operands, number: int) -> Instruction:
    return make.given(np.array(number, np.int32))


def _rotation(trips: int, size: int, make: Operands) -> Instruction:
    """The carries trade places, which goes wrong if one is overwritten before it is read."""
    operands = [_scalar(make, trips), *_vectors(make, 3, size)]
    shapes = [x.shape for x in operands]
    condition = ops.trace(lambda left, *_: ops.compare(left, "GT", 0), shapes)
    body = ops.trace(lambda left, x, y, z: [ops.elementwise("add", left, -1), y, z, x], shapes)
    return ops.while_(condition, body, operands)


add("while", "rotating carries", every, partial(_rotation, 4, 131))
add("while", "no trips", only_f32, partial(_rotation, 0, 131))
add("while", "large carries", only_f32, partial(_rotation, 5, 70001))


@variant("while", "accumulating", usual)
def _accumulation(make: Operands) -> Instruction:
    operands = [_scalar(make, 0), *(make.summands(*make.sizes(9, 13)) for _ in range(2))]
    shapes = [x.shape for x in operands]
    condition = ops.trace(lambda trip, *_: ops.compare(trip, "LT", 7), shapes)
    plus = partial(ops.elementwise, "add")
    body = ops.trace(lambda trip, x, y: [plus(trip, 1), plus(x, y)], shapes)
    return ops.while_(condition, body, operands)


def _case(index: int, make: Operands) -> Instruction:
    selector = _scalar(make, index)
    operands = _vectors(make, 2)
    choices = (lambda x, y: [x, x], lambda x, y: [y, x], lambda x, y: [y, y])
    branches = [ops.trace(choice, [x.shape for x in operands]) for choice in choices]
    return ops.case(selector, branches, operands)


add("case", "middle", every, partial(_case, 1))
for _name, _index in (("first", 0), ("negative", -1), ("too large", 3)):
    add("case", _name, only_f32, partial(_case, _index))


@variant("call", "swapping", every)
def _call(make: Operands) -> Instruction:
    operands = _vectors(make, 2)
    return ops.call(ops.trace(lambda x, y: [y, x], [x.shape for x in operands]), operands)


add("optimization_barrier", "two arrays", every, lambda make: ops.optimization_barrier(_vectors(make, 2)))


@variant("custom_call", "Python function", every)
def _custom_call(make: Operands) -> Instruction:
    (operand,) = _vectors(make, 1)
    return ops.custom_call(CUSTOM_CALL_TARGET, [operand], [operand.shape])
