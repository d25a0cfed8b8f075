"""The disk cache of machine code. Whatever goes wrong with it costs time, and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import threading
import time
from pathlib import Path

from xla_backend.runtime.device import Device
from xla_backend.runtime.executable import Executable
from xla_backend.runtime.source import Source
from xla_backend.saved import container, machine_code
from xla_backend.saved.container import Container
from xla_backend.support.files import private_folder, write_privately
from xla_backend.support.options import Options

LIMIT_BYTES = 1 << 30
_SLACK = 16
"""A process trims the folder when it first writes, and then whenever it has added this part of the limit."""
_BLOCK_BYTES = 4096
_ABANDONED_SECONDS = 3600
_PAUSE_SECONDS, _MOST_PAUSES = 0.01, 20
_ENTRY = re.compile(r"[0-9a-f]{64}\.xbc")
_DRAFT = re.compile(r"\.[0-9a-f]+\.part")

_logger = logging.getLogger("xla_backend")
_room: dict[Path, int] = {}
"""By folder, the bytes that this process may write before it trims."""
_compiling_threads: set[int] = set()


def _entry_name(source: Source, device: Device, options: Options) -> str:
    """The file name for a program: a digest of all that its machine code depends on."""
    content = source.joined()
    content = content.encode(errors="replace") if isinstance(content, str) else content
    facts = (
        machine_code.cache_key(device, options),
        source.argument_shapes,
        source.platform_index,
        source.devices,
        source.checks_accuracy,
        source.honours_layouts,
    )
    return hashlib.sha256(container.checksum(memoryview(content)) + repr(facts).encode()).hexdigest() + ".xbc"


def _read(root: Path, name: str) -> Container:
    with private_folder(root) as folder:
        descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder)
        try:
            entry = container.unpack(container.read_image(descriptor), name)
            with contextlib.suppress(OSError):
                os.utime(descriptor)
        finally:
            os.close(descriptor)
    if entry.manifest["name"] != name:
        raise ValueError(f"{name} holds another program")
    return entry


def _trim(folder: int, limit: int) -> None:
    """Remove what dead processes left, and the entries that were used longest ago."""
    entries = []
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            status = os.stat(name, dir_fd=folder)
            if _ENTRY.fullmatch(name):
                entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
            elif _DRAFT.fullmatch(name) and status.st_mtime < time.time() - _ABANDONED_SECONDS:
                os.unlink(name, dir_fd=folder)
    total = 0
    for _, size, name in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)


def _write(root: Path, name: str, executable: Executable, device: Device) -> None:
    # The caller needs the GIL until it has started the program, and again for any compile that follows.
    for _ in range(_MOST_PAUSES):
        time.sleep(_PAUSE_SECONDS)
        if not _compiling_threads:
            break
    try:
        sections: list[memoryview] = []
        stored = machine_code.store(executable, device, sections)
        is_too_large = sum(map(len, sections)) > LIMIT_BYTES // 2
        if stored is None or is_too_large or machine_code.calls_python(executable):
            return
        manifest = {"kind": "cache entry", "name": name, "machine_code": stored}
        image = container.pack(Container(manifest, sections))
        slack = LIMIT_BYTES // _SLACK
        with private_folder(root) as folder:
            _room[root] = _room.get(root, 0) - max(len(image), _BLOCK_BYTES)
            if _room[root] < 0:
                _room[root] = slack
                _trim(folder, LIMIT_BYTES - slack - len(image))
            write_privately(folder, name, image)
    except Exception as error:
        _logger.info("cannot write to the cache in %s: %r", root, error)


def compile_cached(source: Source, device: Device, options: Options) -> Executable:
    """Compile through the cache, unless values may be made up, or passes or kernels are being watched.

    A new entry is written by a thread of its own, for which the interpreter waits when it exits.
    """
    is_watched = options.dump_dir is not None or options.is_profiled
    if options.cache_dir is None or source.makes_up or is_watched:
        return source.compile(device, options)
    root = Path(options.cache_dir).absolute()
    name = None
    try:
        name = _entry_name(source, device, options)
        entry = _read(root, name)
        return machine_code.restore(entry.manifest["machine_code"], entry.sections, source, device, options)
    except FileNotFoundError:
        pass
    except Exception as error:  # If the program is at fault, compiling it says so.
        _logger.info("cannot use the cache in %s: %r", root, error)
    _compiling_threads.add(threading.get_ident())
    try:
        executable = source.compile(device, options)
    finally:
        _compiling_threads.discard(threading.get_ident())
    if name is not None:
        with contextlib.suppress(RuntimeError):
            arguments = root, name, executable, device
            threading.Thread(target=_write, args=arguments, name="xla-backend cache", daemon=False).start()
    return executable
