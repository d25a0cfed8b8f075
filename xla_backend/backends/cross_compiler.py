"""Compiles LLVM IR for any target, in a child process, since LLVM aborts on what it cannot compile."""

from __future__ import annotations

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import llvmlite

from codegen.llvm.machine_code import run_llc
from codegen.targets.table import TargetDescription, TargetError, near_names
from xla_backend.support.child_process import ChildCrashed, ChildPool, ChildProcess

_UNKNOWN_NAME = re.compile(r"'[+-]?([^']*)' is not a recognized (processor|feature|ABI)")
_FRAME_SIZE = re.compile(r"stack frame size \((\d+)\) exceeds limit \(0\) in function '(.*)'")
_MESSAGE_LIMIT = 1000

REPORTS_FRAME = '"warn-stack-size"="0"'
"""The attribute of a function whose frame `LlvmOutput.frame_bytes` is to hold."""


@dataclass(frozen=True)
class LlvmOutput:
    """An object file or assembly text."""

    content: bytes
    frame_bytes: dict[str, int]
    """The size of the stack frame of each function that has one, and that `REPORTS_FRAME`."""


def _start_llvm() -> ChildProcess:
    roots = [Path(__file__).parents[2], Path(llvmlite.__file__).parents[1]]
    return ChildProcess(roots, skips_site=True)


_compilers = ChildPool(_start_llvm)


def _run_own_llc(program: str, text: str, options: dict[str, str]) -> tuple[bytes | None, str]:
    """Like `_run`, with the `llc` that a target file names."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "module.ll"), Path(folder, "output")
        source.write_text(text, "utf-8")
        flags = [f"-{name}={value}" for name, value in options.items()]
        command = [program, *flags, f"-o={output}", str(source)]
        try:
            finished = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise TargetError(f"cannot run {program}: {error.strerror}") from None
        content = output.read_bytes() if finished.returncode == 0 and output.exists() else None
    return content, (finished.stdout + finished.stderr).decode(errors="replace")


def _run(
    description: TargetDescription, text: str, file_type: str, cpu: str, optimize: bool = False
) -> tuple[bytes | None, str]:
    """Run LLVM. Return its output, or None if it failed, and all that it said."""
    options = {
        "mtriple": description.triple,
        "mcpu": cpu,
        "mattr": description.features,
        "relocation-model": "pic" if description.position_independent else "static",
        **({"target-abi": description.abi} if description.abi else {}),
        "O": "2",
        "filetype": file_type,
    }
    if description.llc:
        return _run_own_llc(description.llc, text, options)
    # LLVM lists its CPUs only once in a process.
    with _start_llvm() if cpu == "help" else _compilers.borrowed() as child:
        try:
            return child.call(run_llc, text, options, optimize, raises=(RuntimeError,)), child.log
        except RuntimeError as error:
            child.stop()  # Nothing says what state LLVM is in now.
            return None, child.log + str(error)
        except ChildCrashed as crash:
            return None, crash.log


def known_names(description: TargetDescription) -> dict[str, list[str]]:
    """The names of each `processor` and each `feature` that LLVM has for the architecture."""
    cpus, _, features = _run(description, "", "asm", "help")[1].partition("Available features")
    listings = {"processor": cpus, "feature": features}
    return {kind: re.findall(r"^  (\S+) +- ", text, re.MULTILINE) for kind, text in listings.items()}


def module_header(description: TargetDescription) -> str:
    """The lines with which a module for this target must begin."""
    layout = f'target datalayout = "{description.data_layout}"\n' if description.data_layout else ""
    return f'source_filename = "xla-backend"\n{layout}target triple = "{description.triple}"'


def cross_compile(
    description: TargetDescription, text: str, file_type: Literal["obj", "asm"], optimize: bool = False
) -> LlvmOutput:
    """Compile a module, or raise `TargetError`.

    `optimize` runs LLVM's optimiser first, which a description's own `llc` cannot do.
    """
    content, messages = _run(description, text, file_type, description.cpu, optimize)
    if unknown := _UNKNOWN_NAME.search(messages):
        name, kind = unknown.groups()
        near = near_names(name, known_names(description).get(kind, []))
        raise TargetError(f"{description.triple} has no {kind.replace('processor', 'CPU')} {name!r}{near}")
    if content is None:
        reason = "\n".join(line for line in messages.splitlines() if not _FRAME_SIZE.search(line))
        reason = reason.partition("PLEASE submit")[0].strip()[:_MESSAGE_LIMIT] or "it crashed"
        features = f" and the features {description.features}" if description.features else ""
        raise TargetError(
            f"LLVM cannot compile for {description.triple} with the CPU {description.cpu}{features}: {reason}"
        )
    return LlvmOutput(content, {name: int(size) for size, name in _FRAME_SIZE.findall(messages)})
