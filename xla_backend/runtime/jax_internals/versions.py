"""The versions of the formats that jaxlib knows. This file does not import JAX itself."""

from __future__ import annotations

from jaxlib.mlir.dialects import stablehlo


def stablehlo_version() -> list[int]:
    """The newest version that jaxlib reads, which is then also what it writes for us."""
    return [int(part) for part in stablehlo.get_current_version().split(".")]
