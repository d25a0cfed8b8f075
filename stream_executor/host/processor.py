"""This machine's processor, as far as the operating system lets the process use it."""

from __future__ import annotations

import dataclasses
import functools

from codegen.targets.host import host_target
from codegen.targets.target import Target
from stream_executor.host import system


@functools.cache
def usable_target() -> Target:
    """The host without the matrix units for which permission is refused. This asks for it."""
    host = host_target()
    usable = (x for x in host.matrix_units if x.tiles is None or system.obtain_permission(x.tiles.permission))
    return dataclasses.replace(host, matrix_units=tuple(usable))
