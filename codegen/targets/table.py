"""The processors that objects are built for, as data, and the triples by which people name them."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


class TargetError(ValueError):
    """A triple, CPU, feature or tool that cannot be used."""


@dataclass(frozen=True, kw_only=True)
class TargetDescription:
    """A row of the table of targets: what LLVM must be told about a processor, and cannot be asked."""

    triple: str
    cpu: str = "generic"
    features: str = ""
    abi: str = ""
    pointer_bits: int = 64
    byte_order: Literal["little", "big"] = "little"
    vector_bytes: int = 0
    """The widest vectors to use, if the CPU and its features turn out to have them."""
    vector_registers: int = 16
    position_independent: bool = True
    firmware: bool = False
    """Whether RAM is so scarce that nothing may be copied into it for speed."""
    llc: str = ""
    """A program to use in place of llvmlite's LLVM."""
    data_layout: str = ""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]


_CHOICES: dict[str, tuple[Any, ...]] = {
    "pointer_bits": (32, 64),
    "byte_order": ("little", "big"),
    "vector_bytes": (0, 16, 32, 64),
    "vector_registers": (8, 16, 32, 64),
}

_ALIASES = {
    "amd64": "x86_64",
    "x64": "x86_64",
    "arm64": "aarch64",
    "arm": "armv7",
    "armv7a": "armv7",
    "armv7l": "armv7",
    "ppc64le": "powerpc64le",
    "riscv64gc": "riscv64",
    "riscv32imc": "riscv32",
    "riscv32imac": "riscv32",
    "systemz": "s390x",
    "darwin": "macos",
    "macosx": "macos",
    "win32": "windows",
    "mingw32": "windows-gnu",
    # Objects use no C library, so it makes no difference which one a system has.
    "musl": "gnu",
    "musleabihf": "gnueabihf",
}
_IDLE_PARTS = frozenset({"alpine", "apple", "elf", "emscripten", "ibm", "none", "pc", "redhat", "suse"})
_IDLE_PARTS |= {"conda", "unknown", "w64", "wasi", "wasip1", "wasip2"}
_VERSIONED_SYSTEM = re.compile(r"-(macosx?|ios|darwin|android)(\d[\d.]*)$")
_LLVM_NAME = r"(?!(?:cpu)?help\b)[A-Za-z0-9][A-Za-z0-9_.-]*"
"""The pattern of a CPU's or feature's name. LLVM would take `help` as a request."""


def is_cpu_name(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(_LLVM_NAME, text) is not None


def is_feature_list(text: object) -> bool:
    change = f"[+-]{_LLVM_NAME}"
    return isinstance(text, str) and re.fullmatch(f"({change}(,{change})*)?", text) is not None


def near_names(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    near = difflib.get_close_matches(name, list(known), n=4, cutoff=0.5)
    return f"; did you mean {', '.join(near)}?" if near else ""


def _from_row(row: Mapping[str, Any]) -> TargetDescription:
    """Check a row of the table, or the contents of a user's target file."""
    defaults = dataclasses.asdict(TargetDescription(triple=""))
    for key, value in row.items():
        if key not in defaults:
            raise TargetError(f"unknown key {key!r}{near_names(key, defaults)}")
        if type(value) is not type(defaults[key]):
            raise TargetError(f"{key} must be of the type {type(defaults[key]).__name__}, unlike {value!r}")
        if value not in _CHOICES.get(key, [value]):
            raise TargetError(f"{key} must be one of {_CHOICES[key]}, not {value!r}")
    if not re.fullmatch(r"[\w.]+(-[\w.]+){2,3}", row.get("triple", ""), re.ASCII):
        raise TargetError("it needs a triple that is spelled in full, such as thumbv7em-unknown-none-eabihf")
    if not is_cpu_name(row.get("cpu", "generic")):
        raise TargetError(f"cpu must be a processor's name, not {row['cpu']!r}")
    if not is_feature_list(row.get("features", "")):
        raise TargetError(f"features must be like +m,-c, not {row['features']!r}")
    if not re.fullmatch(r"[\w:-]*", row.get("data_layout", ""), re.ASCII):
        raise TargetError(f"{row['data_layout']!r} is no data layout")
    if "data_layout" in row and "llc" not in row:
        raise TargetError("a data_layout needs an llc to go with it")
    return TargetDescription(**row)


@functools.cache
def built_in_targets() -> list[TargetDescription]:
    rows = tomllib.loads(Path(__file__).with_name("table.toml").read_text("utf-8"))["target"]
    return list(map(_from_row, rows))


def _read_description(path: Path) -> TargetDescription:
    try:
        description = _from_row(tomllib.loads(path.read_text("utf-8-sig")))
    except (OSError, ValueError) as error:
        raise TargetError(f"cannot use the target file {path}: {error}") from None
    if os.sep in description.llc:
        return dataclasses.replace(description, llc=str(path.absolute().parent / description.llc))
    return description


def _essential_parts(triple: str) -> list[str]:
    """The parts of a triple that tell targets apart, each in its usual spelling."""
    parts = _VERSIONED_SYSTEM.sub(r"-\1", triple.lower().replace("x86-64", "x86_64")).split("-")
    return "-".join(_ALIASES.get(part, part) for part in parts if part not in _IDLE_PARTS).split("-")


def find_target(name: str) -> TargetDescription:
    """The target for a triple in any usual spelling, or the one that a `.toml` file describes."""
    if name.lower().endswith(".toml"):
        return _read_description(Path(name))
    wanted = _essential_parts(name)
    candidates = [x for x in built_in_targets() if _essential_parts(x.triple)[: len(wanted)] == wanted]
    if {"none", "elf"} & {*name.split("-")}:
        candidates = [x for x in candidates if "-none" in x.triple]
    if not candidates:
        known = [target.triple.replace("-unknown", "") for target in built_in_targets()]
        near = near_names(name.replace("-unknown", ""), known)
        raise TargetError(f"unknown target {name!r}{near or '; `xla-backend targets` lists them'}")
    version = _VERSIONED_SYSTEM.search(name)
    if version is None or version[1] == "darwin":
        return candidates[0]
    return dataclasses.replace(candidates[0], triple=candidates[0].triple + version[2])
