"""Saved executables: a portable module that always loads, beside machine code that may."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xla_backend import __version__
from xla_backend.aot import container, machine_code, trees
from xla_backend.aot.container import Container
from xla_backend.convention import Convention
from xla_backend.device import Device
from xla_backend.errors import Error, InvalidArgumentError, UnsupportedError
from xla_backend.executable import Executable
from xla_backend.files import write_file
from xla_backend.options import Options
from xla_backend.registry import get_devices
from xla_backend.source import Source

_KIND = "executable"
_MOST_SHARED = 128
"""Each search may cross the whole module, so only sections of at least this part of it are looked for."""
_logger = logging.getLogger("xla_backend")


def _store_sharing(content: bytes, sections: list[memoryview]) -> list[int]:
    """The sections that make up the content. Weights that are sections already are not stored twice."""
    found, start = [], 0
    for number, section in enumerate(sections):
        if len(section) > len(content) // _MOST_SHARED:
            # Weights tend to lie in the module in the order in which they are used.
            later = content.find(section, start)
            start = later if later >= 0 else content.find(section, 0, start + len(section))
            found += [(start, number)] if start >= 0 else []
            start = max(start, 0)
    numbers, end = [], 0
    for start, number in sorted(found):
        if start >= end:
            numbers += [len(sections), number]
            sections.append(memoryview(content)[end:start])
            end = start + len(sections[number])
    sections.append(memoryview(content)[end:])
    return [*numbers, len(sections) - 1]


def serialize(
    source: Source, executable: Executable, device: Device, convention: Convention | None = None, **more: Any
) -> memoryview:
    """The source must be a portable artifact. `more` goes into the manifest."""
    assert isinstance(source.content, bytes)
    sections: list[memoryview] = []
    code, shapes = machine_code.store(executable, device, sections), source.argument_shapes
    manifest = {
        "kind": _KIND,
        "producer": f"xla-backend {__version__}",
        "platform": device.platform,
        "module": {
            "sections": _store_sharing(source.content, sections),
            "argument_shapes": None if shapes is None else list(map(trees.encode_shape, shapes)),
            "platform_index": source.platform_index,
            "devices": list(source.devices),
            "checks_accuracy": source.checks_accuracy,
        },
        "convention": trees.encode_convention(convention or Convention(), sections),
        "machine_code": code,
    }
    return container.pack(Container(manifest | more, sections))


@contextlib.contextmanager
def _reading_manifest(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} has a malformed manifest: {error!r}") from None


def source_of(saved: Container) -> Source:
    module = saved.manifest["module"]
    shapes = module["argument_shapes"]
    return Source(
        content=tuple(saved.sections[number] for number in module["sections"]),
        argument_shapes=None if shapes is None else list(map(trees.decode_shape, shapes)),
        platform_index=int(module["platform_index"]),
        devices=tuple(module.get("devices", (1, 1))),
        checks_accuracy=bool(module.get("checks_accuracy")),
    )


def executable_of(saved: Container, name: str, device: Device, options: Options) -> Executable:
    with _reading_manifest(name):
        source, stored = source_of(saved), saved.manifest["machine_code"]
        reason = "it is to be profiled" if options.is_profiled else machine_code.difference(stored, device)
        is_same_platform = saved.manifest["platform"] == device.platform
    if not reason:
        return machine_code.restore(stored, saved.sections, source, device, options)
    is_expected = options.is_profiled or (stored is None and is_same_platform)
    _logger.log(logging.INFO if is_expected else logging.WARNING, "compiling %s again: %s", name, reason)
    return source.compile(device, options)


def save(
    path: str | os.PathLike[str],
    source: Source,
    convention: Convention,
    executable: Executable,
    device: Device,
) -> None:
    from xla_backend.importer.portable import portable_artifact

    if machine_code.calls_python(executable):
        raise UnsupportedError(f"{executable.module.name} cannot be saved, as it has a callback into Python")
    portable = dataclasses.replace(source, content=portable_artifact(source.joined(), source.is_trusted))
    write_file(path, serialize(portable, executable, device, convention))


def is_saved(path: Path) -> bool:
    """A pipe is left unread."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return path.suffix == ".xbx" or file.read(len(container.MAGIC)) == container.MAGIC
    except OSError:
        return False


def _unpack(image: memoryview, name: str) -> Container:
    saved = container.unpack(image, name)
    if saved.manifest.get("kind") != _KIND:
        raise InvalidArgumentError(f"{name} is not a saved executable, but {saved.manifest.get('kind')!r}")
    return saved


def read(path: Path) -> Container:
    try:
        with open(path, "rb", buffering=0) as file:
            return _unpack(container.read_image(file.fileno()), str(path))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None


def source_in(image: bytes) -> Source:
    """The module in a saved executable's bytes."""
    name = "the saved executable"
    with _reading_manifest(name):
        return source_of(_unpack(memoryview(image), name))


def load(
    path: Path, platform: str | None, options: Options, is_flat: bool = False
) -> tuple[Source, Convention, Executable, Device]:
    """With `is_flat` the function's pytrees are left out, so their classes need not be known."""
    saved = read(path)
    with _reading_manifest(str(path)):
        source, platform = source_of(saved), platform or saved.manifest["platform"]
        convention = trees.decode_convention(
            None if is_flat else saved.manifest["convention"], saved.sections
        )
    device = get_devices(platform)[0]
    executable = executable_of(saved, str(path), device, options)
    with _reading_manifest(str(path)):
        trees.check_convention(convention, executable.module)
    return source, convention, executable, device
