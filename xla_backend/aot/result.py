"""The files of an ahead-of-time build, and what they cost."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xla_backend.support.errors import InvalidArgumentError
from xla_backend.support.files import write_atomically
from xla_backend.support.validation import as_path


@dataclass(frozen=True, kw_only=True)
class AotCompilationResult:
    """The built files and their sizes. With several functions, each figure of RAM is their maximum."""

    triple: str
    """In LLVM's full spelling, or `c`."""
    files: Mapping[str, bytes] = field(repr=False)
    """The contents by name."""
    code_bytes: int | None
    """All that the object loads, apart from the weights. Only a C compiler knows this for C source."""
    weight_bytes: int
    workspace_bytes: int
    stack_bytes: int | None
    """The deepest that a call on one thread can go, without the support routines' own frames."""
    ram_bytes: int
    """A call's arguments, results, workspace and stack together."""
    support_routines: tuple[str, ...]
    """The object's undefined symbols, which the C compiler's own library supplies."""

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write all of the files, or if that fails none. The folder is made if need be."""
        folder = as_path("the folder", folder)
        files = {folder / name: content for name, content in self.files.items()}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(files)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write to {folder}: {error.strerror}") from None
        return list(files)

    def __str__(self) -> str:
        sizes = {
            "code": self.code_bytes,
            "weights": self.weight_bytes,
            "workspace": self.workspace_bytes,
            "stack": self.stack_bytes,
            "RAM": self.ram_bytes,
        }
        lines = [f"{name:<10}{size:>12} bytes" for name, size in sizes.items() if size is not None]
        if self.support_routines:
            lines.append(f"support routines: {', '.join(self.support_routines)}")
        return "\n".join([f"{', '.join(self.files)} for {self.triple}", *lines])
