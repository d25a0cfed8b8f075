"""The commands `aot` and `targets`. They load the compiler only when run, so that `--help` is quick."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xla_backend.aot.options import EXTRAS, AotCompilationOptions
from xla_backend.support.errors import InvalidArgumentError

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)(?:I?B)?", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 4096, 32K or 1M")
    return int(match[1]) * _UNITS[match[2]]


def module_path(text: str) -> Path:
    return Path("/dev/stdin" if text == "-" else text)


def add_build_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        type=module_path,
        nargs="+",
        metavar="FILE",
        help="several become functions named after their stems",
    )
    add("--target", default="host", metavar="TRIPLE", help="see the command `targets` (default: host)")
    add("--cpu", help="LLVM's name for the processor")
    add("--features", default="", help="features to add or remove, as in --features=+avx2,-fma")
    add("--name", default="model", help="that of the files, and the start of every symbol (default: model)")
    add("--threads", type=int, default=1, help="above 1, also take the caller's parallel-for")
    add("--optimize-size", action="store_true", help="prefer small code and little memory to speed")
    add("--ram-limit", type=_byte_count, metavar="BYTES", help="fail if a call needs more, as in 32K")
    add("--extra", choices=EXTRAS, action="append", default=[], help="more to write")
    add("-o", "--output", type=Path, required=True, metavar="DIR")


def build(arguments: argparse.Namespace, examples: Sequence[Any]) -> None:
    from xla_backend.aot.build import compile_ahead_of_time

    options = AotCompilationOptions(
        triple=arguments.target,
        cpu=arguments.cpu,
        features=arguments.features,
        name=arguments.name,
        threads=arguments.threads,
        optimize_size=arguments.optimize_size,
        ram_limit=arguments.ram_limit,
        extras=arguments.extra,
    )
    by_stem = {path.stem: path for path in arguments.files}
    if len(by_stem) < len(arguments.files):
        raise InvalidArgumentError("the files' stems name the functions, so they must differ")
    if examples and len(by_stem) > 1:
        raise InvalidArgumentError("--input sizes one file: size each with the command `compile` first")
    subject = by_stem if len(by_stem) > 1 else arguments.files[0]
    result = compile_ahead_of_time(subject, *examples, options=options)
    result.write(arguments.output)
    print(result)


def list_targets(arguments: argparse.Namespace) -> None:
    """Print the built-in targets, or the CPUs and features of one."""
    from codegen.targets.host import host_target
    from codegen.targets.table import TargetError, built_in_targets, find_target
    from xla_backend.backends.cross_compiler import known_names

    host = host_target()
    if arguments.triple is None:
        rows = [("host", host.cpu, "this machine"), ("c", "", "C99 source for any processor")]
        rows += [(target.triple, target.cpu, target.features) for target in built_in_targets()]
        for triple, cpu, note in rows:
            print(f"{triple:<36}{cpu:<14}{note}".rstrip())
        return
    if arguments.triple == "c":
        print("c has no CPUs or features: those are up to a C compiler")
        return
    try:
        description = find_target(host.triple if arguments.triple == "host" else arguments.triple)
        names = known_names(description)
    except TargetError as error:
        raise InvalidArgumentError(str(error)) from None
    if not names["processor"]:
        raise InvalidArgumentError(f"LLVM lists no CPU for {description.triple}")
    print(description.triple)
    print("CPUs:", *names["processor"])
    print("features:", *names["feature"])
