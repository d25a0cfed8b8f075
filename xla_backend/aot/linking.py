"""Turns an object into a shared library or a WebAssembly module, with a linker that this machine has."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from codegen.targets.host import host_target
from codegen.targets.table import TargetDescription
from xla_backend.support.errors import UnsupportedError

_LINKERS = {
    "elf": ("lib{}.so", "ld.lld"),
    "mach-o": ("lib{}.dylib", "ld64.lld"),
    "coff": ("{}.dll", "lld-link"),
    "wasm": ("{}.wasm", "wasm-ld"),
}
"""By format, the library's name and the linker's."""
_VERSIONS = range(30, 18, -1)
"""Debian adds the version to the names of LLVM's tools, and its unversioned ones may be old."""


def find_tool(name: str) -> str | None:
    """The path of the newest version of one of LLVM's programs."""
    names = [*(f"{name}-{version}" for version in _VERSIONS), name]
    return next(filter(None, map(shutil.which, names)), None)


def _arguments(format: str, description: TargetDescription, exports: Sequence[str], output: str) -> list[str]:
    if format == "coff":
        # Only the C runtime's start-up reads `_fltused`, so any address will do for it.
        options = ["/dll", "/noentry", "/nodefaultlib", f"/alternatename:_fltused={exports[0]}"]
        return [*options, *(f"/export:{name}" for name in exports), f"/out:{output}"]
    if format == "wasm":
        return ["--no-entry", *(f"--export={name}" for name in (*exports, "__heap_base")), "-o", output]
    if format == "elf":
        return ["-shared", "-z", "noexecstack", "-soname", output, "-o", output]
    architecture = description.architecture.replace("aarch64", "arm64")
    named = re.search(r"-([a-z]+os)x?([\d.]*)", description.triple)
    system, version = named.groups() if named else ("macos", "")
    platform = ["-platform_version", system, version or "11.0", version or "11.0"]
    return ["-dylib", "-arch", architecture, *platform, "-install_name", f"@rpath/{output}", "-o", output]


def link_library(
    name: str, image: bytes, format: str, description: TargetDescription, exports: Sequence[str]
) -> tuple[str, bytes]:
    """The library's file name and its content."""
    pattern, tool = _LINKERS[format]
    if format != "wasm" and not description.position_independent:
        raise UnsupportedError(f"{description.triple} has no shared libraries; link the object itself")
    is_native = description.architecture == host_target().architecture and format in ("elf", "mach-o")
    linker = find_tool(tool) or (shutil.which("ld") if is_native else None)
    if linker is None:
        raise UnsupportedError(
            f"a library for {description.triple} needs {tool}, which is part of LLVM's lld"
        )
    output = pattern.format(name)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.o").write_bytes(image)
        command = [linker, *_arguments(format, description, exports, output), "input.o"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            raise UnsupportedError(f"{linker} cannot link {output}: {finished.stderr.strip()}")
        return output, Path(folder, output).read_bytes()
