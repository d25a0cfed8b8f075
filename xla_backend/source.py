"""A program as it arrives, before any work is done on it. Internal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from transfer import Shape
from xla_backend.device import Device
from xla_backend.executable import Executable
from xla_backend.hlo.ir import Module
from xla_backend.importer import import_module
from xla_backend.options import Options
from xla_backend.passes.result_accuracy import IgnoreAccuracy


@dataclass(frozen=True, kw_only=True)
class Source:
    """A module, and how to read it. `import_module` explains most fields."""

    content: str | bytes | tuple[memoryview, ...]
    """A saved file gives it in pieces, which are joined only if it is read."""
    argument_shapes: Sequence[Shape] | None = None
    platform_index: int = 0
    is_trusted: bool = True
    devices: tuple[int, int] = (1, 1)
    makes_up: bool = False
    checks_accuracy: bool = True
    """False for a file that was saved while every `result_accuracy` was ignored. It must still load."""

    def joined(self) -> str | bytes:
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
        return module if self.checks_accuracy else IgnoreAccuracy().run(module)

    def compile(self, device: Device, options: Options) -> Executable:
        """Through the disk cache, unless values may be made up, or passes or kernels are being watched."""
        is_watched = options.dump_dir is not None or options.is_profiled
        if options.cache_dir is None or self.makes_up or is_watched:
            return device.compile(self.read(), options)
        from xla_backend.aot.cache import compile_cached

        return compile_cached(self, device, options)
