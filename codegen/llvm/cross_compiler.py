"""Runs LLVM for any target, in another process: LLVM aborts on what it cannot compile."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from codegen.llvm.resident import run_llc
from codegen.targets.table import TargetDescription, TargetError, near_names

_UNKNOWN_NAME = re.compile(r"'[+-]?([^']*)' is not a recognized (processor|feature|ABI)")
_FRAME_SIZE = re.compile(r"stack frame size \((\d+)\) exceeds limit \(0\) in function '(.*)'")
_MESSAGE_LIMIT = 1000

REPORTS_FRAME = '"warn-stack-size"="0"'
"""The attribute of a function whose frame `Output.frame_bytes` is to hold."""


@dataclass(frozen=True)
class Output:
    content: bytes
    frame_bytes: dict[str, int]
    """By function, for those that have a frame."""


def _run_program(command: list[str]) -> tuple[bool, bytes]:
    try:
        finished = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise TargetError(f"cannot run {command[0]}: {error.strerror}") from None
    return finished.returncode == 0, finished.stdout + finished.stderr


def _run(
    description: TargetDescription, text: str, file_type: str, cpu: str, optimize: bool = False
) -> tuple[bytes | None, str]:
    """The output, unless LLVM failed, and all that LLVM said."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "module.ll"), Path(folder, "output")
        source.write_text(text, "utf-8")
        options = {
            "mtriple": description.triple,
            "mcpu": cpu,
            "mattr": description.features,
            "relocation-model": "pic" if description.position_independent else "static",
            **({"target-abi": description.abi} if description.abi else {}),
            **({"optimize": 2} if optimize else {}),
            "O": 2,
            "filetype": file_type,
            "o": output,
        }
        arguments = [*(f"-{name}={value}" for name, value in options.items()), str(source)]
        if description.llc:
            succeeded, said = _run_program([description.llc, *arguments])
        else:
            # LLVM lists its CPUs only once in a process.
            succeeded, said = run_llc(arguments, is_alone=cpu == "help")
        content = output.read_bytes() if succeeded and output.exists() else None
    return content, said.decode(errors="replace")


def known_names(description: TargetDescription) -> dict[str, list[str]]:
    """The names of each `processor` and each `feature` that LLVM has for the architecture."""
    cpus, _, features = _run(description, "", "asm", "help")[1].partition("Available features")
    listings = {"processor": cpus, "feature": features}
    return {kind: re.findall(r"^  (\S+) +- ", text, re.MULTILINE) for kind, text in listings.items()}


def module_header(description: TargetDescription) -> str:
    layout = f'target datalayout = "{description.data_layout}"\n' if description.data_layout else ""
    return f'source_filename = "xla-backend"\n{layout}target triple = "{description.triple}"'


def cross_compile(
    description: TargetDescription, text: str, file_type: Literal["obj", "asm"], optimize: bool = False
) -> Output:
    """`optimize` runs LLVM's optimiser first, which a description's own `llc` cannot do."""
    content, messages = _run(description, text, file_type, description.cpu, optimize)
    if unknown := _UNKNOWN_NAME.search(messages):
        name, kind = unknown.groups()
        near = near_names(name, known_names(description).get(kind, []))
        raise TargetError(f"{description.triple} has no {kind.replace('processor', 'CPU')} {name!r}{near}")
    if content is None:
        reason = "\n".join(line for line in messages.splitlines() if not _FRAME_SIZE.search(line))
        features = f" and the features {description.features}" if description.features else ""
        raise TargetError(
            f"LLVM cannot compile for {description.triple} with the CPU {description.cpu}{features}: "
            f"{reason.partition('PLEASE submit')[0].strip()[:_MESSAGE_LIMIT] or 'it crashed'}"
        )
    return Output(content, {name: int(size) for size, name in _FRAME_SIZE.findall(messages)})
