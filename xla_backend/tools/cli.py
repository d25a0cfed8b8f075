"""The `xla-backend` command."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from transfer import Shape
from xla_backend.frontend import saving
from xla_backend.frontend.api import LoadedExecutable, compile_for, load
from xla_backend.frontend.programs import read_program
from xla_backend.hlo.printer import print_module
from xla_backend.runtime.registry import absent_device, get_devices, platform_names
from xla_backend.saved import executables
from xla_backend.support.errors import Error, InvalidArgumentError
from xla_backend.support.options import Options, given_or_default
from xla_backend.support.version import VERSION
from xla_backend.tools import aot_commands as aot_commands
from xla_backend.tools.array_files import Array, as_arguments, as_examples, read_arrays, write_arrays
from xla_backend.tools.kit import command as check_command
from xla_backend.tools.profiler import profile_runs, profiled
from xla_backend.tools.scaffold import write_package

_logger = logging.getLogger("xla_backend")


def _compile(
    arguments: argparse.Namespace,
    inputs: list[Array],
    options: Options | None = None,
    makes_up: bool = False,
) -> LoadedExecutable:
    """A saved function takes and returns the flat arrays of its module here, as any other file does."""
    path, platform, options = arguments.file, arguments.platform, given_or_default(options)
    if executables.is_saved(path):
        return LoadedExecutable(*saving.load(path, platform, options, is_flat=True))
    return compile_for(get_devices(platform or "cpu")[0], path, as_examples(inputs), options, makes_up)


def _compile_for_absent_device(arguments: argparse.Namespace) -> LoadedExecutable:
    if executables.is_saved(arguments.file):
        raise InvalidArgumentError(
            f"--arch takes StableHLO or HLO, and {arguments.file} is a saved executable"
        )
    device = absent_device(arguments.platform or "cpu", arguments.arch)
    return compile_for(device, arguments.file, as_examples(read_arrays(arguments.input)), None)


def _protect(files: Sequence[Path], output: str | None) -> None:
    """An output may bring a file of its own kind up to date, but not replace another that is read."""
    for file in files:
        if output is not None and os.path.isfile(output) and file.is_file() and file.samefile(output):
            raise InvalidArgumentError(f"the output would overwrite {file}, which is read: name another")


def _compile_to_file(arguments: argparse.Namespace) -> None:
    is_saved = executables.is_saved(arguments.file)
    _protect(arguments.input if is_saved else [arguments.file, *arguments.input], arguments.output)
    if arguments.arch is not None:
        executable = _compile_for_absent_device(arguments)
    elif is_saved:
        executable = load(arguments.file, platform=arguments.platform)
    else:
        executable = _compile(arguments, read_arrays(arguments.input))
    executable.save(arguments.output)


def _aot(arguments: argparse.Namespace) -> None:
    aot_commands.build(arguments, as_examples(read_arrays(arguments.input)))


def _random_input(shape: Shape) -> Array:
    """Floats in [0, 1), and zeros of other types, which may be indices or trip counts."""
    values = np.random.default_rng(0).random(shape.dimensions, np.float32) * shape.element_type.is_float
    return np.asarray(values).astype(shape.element_type.dtype)


def _profile(arguments: argparse.Namespace) -> None:
    _protect([arguments.file, *arguments.input], arguments.trace)
    inputs, options = read_arrays(arguments.input), profiled(None)
    executable = _compile(arguments, inputs, options, makes_up=True)
    if executable.argument_shapes and not inputs:
        _logger.warning("the inputs are made up: floats from 0 to 1, and otherwise zeros")
        inputs = list(map(_random_input, executable.argument_shapes))
    inputs = as_arguments(inputs, executable.argument_shapes)
    profile = profile_runs(executable, inputs, options, arguments.runs)
    print(profile)
    if arguments.trace is not None:
        profile.write_trace(arguments.trace)


def _run(arguments: argparse.Namespace) -> None:
    _protect([arguments.file], arguments.output)
    inputs = read_arrays(arguments.input)
    executable = _compile(arguments, inputs)
    inputs = as_arguments(inputs, executable.argument_shapes)
    outputs = executable(*inputs)
    results = outputs if isinstance(outputs, tuple) else (outputs,)
    if arguments.output is not None:
        write_arrays(arguments.output, results)
        return
    for number, result in enumerate(results):
        print(f"result {number}: {Shape.of(result)}\n{result}")


def _show(arguments: argparse.Namespace) -> None:
    inputs = read_arrays(arguments.input)
    if arguments.stage == "hlo":
        program = read_program(arguments.file, as_examples(inputs), arguments.platform or "cpu")
        print(print_module(dataclasses.replace(program.source, makes_up=True).read()))
    else:
        print(_compile(arguments, inputs, makes_up=True).text(arguments.stage))


def _devices(arguments: argparse.Namespace) -> None:
    for name in platform_names():
        try:
            devices = get_devices(name)
        except Exception as error:  # A missing driver may raise anything, and must not hide the others.
            print(f"{name}\tunavailable: {error}")
            continue
        for device in devices:
            print(f"{name}:{device.executor.ordinal}\t{device.executor.device_kind}\tJAX_PLATFORMS=xb_{name}")


def _new(arguments: argparse.Namespace) -> None:
    name = arguments.name
    write_package(name)
    steps = [f"pip install ./{name}", f"xla-backend check {name}", f"JAX_PLATFORMS=xb_{name} python train.py"]
    print(f"Wrote {name}/, whose README.md says what to change. To try it as it is:", *steps, sep="\n    ")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xla-backend", description="Compile and run StableHLO programs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    program = argparse.ArgumentParser(add_help=False)
    program.add_argument(
        "file",
        type=aot_commands.module_path,
        metavar="FILE",
        help="StableHLO, HLO, an export or a saved executable; - for standard input",
    )
    program.add_argument(
        "--platform", help="see the command `devices` (default: cpu, or the one that saved FILE)"
    )
    inputs = argparse.ArgumentParser(add_help=False)
    inputs.add_argument(
        "--input",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="X.npy",
        help="the arguments in order, from .npy or .npz files; they also size symbolic dimensions",
    )

    run = commands.add_parser("run", parents=[program, inputs], help="run a program")
    run.add_argument("--output", metavar="OUT.npz", help="save the results instead of printing them")
    run.set_defaults(command=_run)
    show = commands.add_parser(
        "show", parents=[program, inputs], help="print a program at a stage of compilation"
    )
    show.add_argument("--stage", choices=["hlo", "optimized", "kernel", "llvm", "asm"], default="optimized")
    show.set_defaults(command=_show)
    profile = commands.add_parser("profile", parents=[program, inputs], help="time a program's kernels")
    profile.add_argument("--runs", type=int, default=10, help="how many runs to add up (default: 10)")
    profile.add_argument("--trace", metavar="OUT.json", help="also write a trace for Perfetto")
    profile.set_defaults(command=_profile)
    save = commands.add_parser("compile", parents=[program, inputs], help="save an executable")
    save.add_argument("--arch", metavar="sm_80", help="the GPU to compile for, which need not be here")
    save.add_argument("-o", "--output", required=True, metavar="FILE.xbx")
    save.set_defaults(command=_compile_to_file)
    aot = commands.add_parser("aot", parents=[inputs], help="build an object and a header for any target")
    aot_commands.add_build_arguments(aot)
    aot.set_defaults(command=_aot)
    targets = commands.add_parser("targets", help="list the targets of `aot`, or one's CPUs and features")
    targets.add_argument("triple", nargs="?", metavar="TRIPLE")
    targets.set_defaults(command=aot_commands.list_targets)
    commands.add_parser("devices", help="list the platforms and their devices").set_defaults(command=_devices)
    new = commands.add_parser("new", help="write the package of a new backend, with a working device")
    new.add_argument("name", metavar="NAME", help="of the platform, and of the folder to make here")
    new.set_defaults(command=_new)
    check_command.add_arguments(commands.add_parser("check", help="test a backend against the evaluator"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except (Error, MemoryError) as error:
        print(f"xla-backend: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("xla-backend: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
