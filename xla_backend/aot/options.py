"""What an ahead-of-time build is for, and what it writes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.table import is_cpu_name, is_feature_list
from xla_backend.aot.names import check_library_name
from xla_backend.support.options import MOST_THREADS
from xla_backend.support.validation import as_count, as_switch, require

EXTRAS = ("asm", "llvm", "library")


@dataclass(frozen=True, kw_only=True)
class AotCompilationOptions:
    """The target of `compile_ahead_of_time`, and how to build for it."""

    triple: str = "host"
    """A triple, `host` for this very CPU, `c` for C source, or the path of a target's `.toml` file."""
    cpu: str | None = None
    """LLVM's name for the processor; by default the oldest in common use."""
    features: str = ""
    """LLVM's features to add or remove, as `+a,-b`."""
    name: str = "model"
    """The name of the files, and the start of every symbol."""
    threads: int = 1
    """Above one, the threads for which to cut the work into tasks. The code then runs on any number."""
    optimize_size: bool = False
    """Whether small code and little memory matter more than speed."""
    ram_limit: int | None = None
    """The bytes that a call's arguments, results, workspace and stack may take together."""
    extras: Sequence[str] = ()
    """More to write: `asm`, `llvm`, and `library` for a shared library or a WebAssembly module."""

    def __post_init__(self) -> None:
        check_library_name(self.name)
        triple = os.fspath(self.triple) if isinstance(self.triple, os.PathLike) else self.triple
        require(isinstance(triple, str) and "\0" not in triple, "triple", "a string", triple)
        require(self.cpu is None or is_cpu_name(self.cpu), "cpu", "a processor's name", self.cpu)
        require(is_feature_list(self.features), "features", "like +avx2,-fma", self.features)
        are_extras = isinstance(self.extras, list | tuple) and all(extra in EXTRAS for extra in self.extras)
        require(are_extras, "extras", f"a list of some of {', '.join(EXTRAS)}", self.extras)
        plain = {
            "triple": triple,
            "threads": as_count("threads", self.threads, most=MOST_THREADS),
            "optimize_size": as_switch("optimize_size", self.optimize_size),
            "ram_limit": None if self.ram_limit is None else as_count("ram_limit", self.ram_limit, least=0),
            "extras": tuple(self.extras),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
