"""The passes that turn convolutions into calls of a DNN library."""

from __future__ import annotations

from dataclasses import dataclass

from xla_backend.hlo.ir import Module
from xla_backend.passes.base import HloPass
from xla_backend.passes.convolutions.layout_assignment import (
    PoolingGradientLayoutAssignment,
)


@dataclass(frozen=True)
class IfConvolutions(HloPass):
    """Another pass, which a program with no convolution does not spend time on."""

    inner: HloPass

    @property
    def name(self) -> str:
        return self.inner.name

    def run(self, module: Module) -> Module:
        for instruction in module.entry.walk():
            if instruction.opcode == "convolution" or "convolution" in instruction.attributes:
                return self.inner.run(module)
        return module


def pooling_passes() -> list[HloPass]:
    """They precede expansion."""
    return [IfConvolutions(PoolingGradientLayoutAssignment())]
