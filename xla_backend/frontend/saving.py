"""Saves and loads an executable together with its calling convention."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from xla_backend.frontend import stored_conventions
from xla_backend.frontend.convention import Convention
from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.registry import get_devices
from xla_backend.runtime.source import Source
from xla_backend.saved import container, executables, machine_code
from xla_backend.support.errors import UnsupportedError
from xla_backend.support.files import write_file
from xla_backend.support.options import Options


def save(
    path: str | os.PathLike[str],
    source: Source,
    convention: Convention,
    executable: Executable,
    device: Device,
) -> None:
    from xla_backend.importer.parsing import portable_artifact  # Loading MLIR is slow.

    if machine_code.calls_python(executable):
        raise UnsupportedError(f"{executable.module.name} cannot be saved, as it has a callback into Python")
    portable = dataclasses.replace(source, content=portable_artifact(source.joined(), source.is_trusted))
    saved = executables.container_of(portable, executable, device)
    saved.manifest["convention"] = stored_conventions.encode_convention(convention, saved.sections)
    write_file(path, container.pack(saved))


def load(
    path: Path, platform: str | None, options: Options, is_flat: bool = False
) -> tuple[Source, Convention, Executable, Device]:
    """Read a file into what makes a `LoadedExecutable`.

    With `is_flat` the function's pytrees are left out, so their classes need not be known.
    """
    saved = executables.read(path)
    with executables.reading_manifest(str(path)):
        source = executables.source_of(saved)
        platform = platform or saved.manifest["platform"]
        convention = stored_conventions.decode_convention(
            None if is_flat else saved.manifest["convention"], saved.sections
        )
    device = get_devices(platform)[0]
    executable = executables.executable_of(saved, str(path), device, options)
    with executables.reading_manifest(str(path)):
        stored_conventions.check_convention(convention, executable.module)
    return source, convention, executable, device
