"""Turns every form of StableHLO and HLO into our HLO. This is the only package that reads MLIR.

This file imports little until a program needs it, since MLIR is slow to load.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xla_backend.support import limits
from xla_backend.support.compile_times import stage
from xla_backend.support.errors import InvalidArgumentError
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
    from xla_backend.importer import module, parsing, specialization

    if not isinstance(source, str | bytes):
        raise InvalidArgumentError(f"a module is text or bytes, not {type(source).__name__}")
    with parsing.borrowed_context(len(source)):
        mlir = parsing.parse(source, is_trusted, allows_elided=makes_up)
        if makes_up:
            from xla_backend.importer.made_up import make_up

            make_up(mlir, sizes_too=argument_shapes is None)
        specialization.choose_platform(mlir, platform_index, argument_shapes)
        try:
            if devices[1] > 1:
                from xla_backend.importer.sharding.program import import_partitioned

                imported = import_partitioned(mlir, devices)
            else:
                imported = module.convert_fully(mlir, lambda x: module.convert(x, devices), argument_shapes)
            module.check_size(imported.entry)
        except RecursionError:
            raise limits.too_deep() from None
    if argument_shapes is not None:
        module.check_arguments(imported, argument_shapes)
    return imported
