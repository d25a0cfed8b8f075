"""StableHLO and HLO text to our HLO. This is the only package that reads MLIR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xla_backend.support.compile_times import stage
from xla_backend.support.garbage_collection import collection_paused

if TYPE_CHECKING:
    from transfer.shape import Shape
    from xla_backend.hlo.ir import Module


@collection_paused()
@stage("import")
def import_module(
    source: str | bytes,
    argument_shapes: Sequence[Shape] | None = None,
    *,
    platform_index: int = 0,
    is_trusted: bool = True,
    devices: tuple[int, int] = (1, 1),
    makes_up: bool = False,
) -> Module:
    """Read StableHLO (text, bytecode or a portable artifact) or HLO text.

    Symbolic dimensions take their sizes from `argument_shapes`. A module that was exported for several
    platforms loses its leading argument to `platform_index`, unless `argument_shapes` counts that argument.
    Bytecode that may be damaged, such as a user's file, is not `is_trusted`. Like all HLO text, it is then
    parsed in another process, which is slow but cannot crash this one.

    With several `devices`, counted as replicas and partitions, the result is the program of each.

    With `makes_up`, a module that is only to be looked at or timed gets random values for its elided
    constants, and without `argument_shapes` its bounded dimensions take their bounds. The log says so.
    """
    from xla_backend.importer.module import read_module  # Loading MLIR is slow.

    return read_module(source, argument_shapes, platform_index, is_trusted, devices, makes_up)
