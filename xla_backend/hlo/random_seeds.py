"""The state of StableHLO's `rng`, as a custom call with a side effect: no pass merges or moves one."""

from __future__ import annotations

from transfer.element_type import U64
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction

_TARGET = "rng-get-and-update-state"
_SEED = Shape(U64, (1,))


def next_seed() -> Instruction:
    """A `u64[1]` that no earlier call in the process has given."""
    call = ops.custom_call(_TARGET, [], [_SEED], has_side_effect=True)
    return ops.get_tuple_element(call, 0)


def is_seed(call: Instruction) -> bool:
    """Whether `next_seed` made this custom call."""
    return call.name == _TARGET and call.shape.tuple_shapes == (_SEED,)
