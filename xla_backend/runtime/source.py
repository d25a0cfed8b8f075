"""A program as it arrives, before any work is done on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from transfer import Shape
from xla_backend.hlo.entry_layouts import as_stored
from xla_backend.hlo.ir import Module
from xla_backend.importer import import_module
from xla_backend.passes.result_accuracy import IgnoreAccuracy
from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.support.garbage_collection import collection_paused
from xla_backend.support.options import Options


@dataclass(frozen=True, kw_only=True)
class Source:
    """A module's text or bytes, and how to read it. `import_module` explains most fields."""

    content: str | bytes | tuple[memoryview, ...]
    """A saved file gives it in pieces, which are joined only if it is read."""
    argument_shapes: Sequence[Shape] | None = None
    platform_index: int = 0
    is_trusted: bool = True
    devices: tuple[int, int] = (1, 1)
    makes_up: bool = False
    checks_accuracy: bool = True
    """False for a file that was saved while every `result_accuracy` was ignored. It must still load."""
    honours_layouts: bool = False
    """Whether the caller's arrays have the layouts that the module asks for. Otherwise all are row-major."""

    def joined(self) -> str | bytes:
        """The content in one piece."""
        return b"".join(self.content) if isinstance(self.content, tuple) else self.content

    def read(self) -> Module:
        module = import_module(
            self.joined(),
            self.argument_shapes,
            platform_index=self.platform_index,
            is_trusted=self.is_trusted,
            devices=self.devices,
            makes_up=self.makes_up,
        )
        if self.honours_layouts:
            module = as_stored(module)
        return module if self.checks_accuracy else IgnoreAccuracy().run(module)

    @collection_paused()
    def compile(self, device: Device, options: Options) -> Executable:
        """Read and compile it. With a `profile_dir`, the executable is reported on at exit."""
        executable = device.compile(self.read(), options)
        if options.profile_dir is not None:
            from xla_backend.runtime.profiling.reports import watch  # Start-up skips the profiler.

            watch(device, executable, options)
        return executable
