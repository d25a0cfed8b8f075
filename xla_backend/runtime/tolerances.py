"""How far a device's results may be from the evaluator's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from xla_backend.hlo import opcodes
from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.validation import as_count, as_switch

_F32_BITS = 24
_ARITHMETIC = opcodes.UNARY | opcodes.BINARY | {"convert"}


@dataclass(frozen=True, kw_only=True)
class Tolerances:
    """The errors that `check` allows a device. The defaults are the numerical contract."""

    ulps: Mapping[str, int] = field(default_factory=dict)
    """By elementwise opcode, the units in the last place by which a float result may miss the right one."""
    product_bits: int = _F32_BITS
    """The significand bits that f32 operands of dots and convolutions keep, unless precision is HIGHEST."""
    keeps_subnormals: bool = True
    """Without it, subnormal operands and results of f32 and narrower floats may count as zero."""

    def __post_init__(self) -> None:
        if not isinstance(self.ulps, Mapping):
            raise InvalidArgumentError(f"ulps must map opcodes to numbers, unlike {self.ulps!r}")
        for opcode, count in self.ulps.items():
            if opcode not in _ARITHMETIC:
                raise InvalidArgumentError(
                    f"ulps names {opcode!r}, not one of {', '.join(sorted(_ARITHMETIC))}"
                )
            as_count(f"the ulps of {opcode}", count, least=0)
        as_count("product_bits", self.product_bits, least=4, most=_F32_BITS)
        as_switch("keeps_subnormals", self.keeps_subnormals)
